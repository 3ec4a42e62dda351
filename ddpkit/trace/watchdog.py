"""A call, as NCCL's watchdog would describe it."""

from ddpkit.trace.records import Collective, Timeout, Trace

_OP_TYPES = {
    "all_reduce": "ALLREDUCE",
    "barrier": "ALLREDUCE",
    "monitored_barrier": "ALLREDUCE",
    "all_reduce_coalesced": "ALLREDUCE_COALESCED",
    "all_gather": "ALLGATHER",
    "all_gather_coalesced": "COALESCED",
    "all_gather_into_tensor": "_ALLGATHER_BASE",
    "all_gather_into_tensor_coalesced": "COALESCED",
    "reduce_scatter_tensor": "_REDUCE_SCATTER_BASE",
    "reduce_scatter_tensor_coalesced": "COALESCED",
    "all_to_all": "ALLTOALL",
    "all_to_all_single": "ALLTOALL_BASE",
}


def as_timeout(trace: Trace, call: Collective) -> Timeout:
    rank = trace.ranks[call.rank]
    barrier = call.op.endswith("barrier")  # NCCL runs it as an all_reduce of one element
    last_enqueued = rank.last_seq.get(call.group, 0)
    queued = [other.seq for other in rank.queue if other.group == call.group and other.seq]
    return Timeout(
        rank=call.rank,
        printed_rank=trace.groups[call.group].index(call.rank),
        group=call.group,
        seq=call.seq or call.turn,
        op=_OP_TYPES.get(call.op, call.op.upper()),
        timeout_ms=None if call.timeout is None else round(call.timeout * 1000),
        numel_in=1 if barrier else call.numel_in,
        numel_out=1 if barrier else call.numel_out,
        last_enqueued=last_enqueued or -1,
        last_completed=min(queued, default=last_enqueued + 1) - 1 or -1,
    )
