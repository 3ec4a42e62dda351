"""The lines that GPUs, NCCL, launchers and other back ends print, spelt as their sources do."""

from tests.samples.logs import timeout

OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.50 GiB. GPU 1 has a total "
    "capacity of 39.39 GiB of which 1.02 GiB is free."
)
ASSERT = "CUDA error: device-side assert triggered"
REMOTE = (
    "remote process exited or there was a network error",
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting",
)
SYSTEM = (
    "unhandled system error (run with NCCL_DEBUG=INFO for details)",
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed",
)
USAGE = (
    "invalid usage (run with NCCL_DEBUG=WARN for details)",
    "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
)


def head(rank, file="ProcessGroupNCCL.cpp", at="13:30:30"):
    return f"[rank{rank}]:[E122 {at}.100200300 {file}:77]"


def untagged(text):
    """As torch 2.1 prints a traceback."""
    return "".join(line.partition("]: ")[2] for line in text.splitlines(keepends=True))


def watchdog_died(rank, error, at="13:20:30"):
    return (
        f"{head(rank, at=at)} [PG ID 0 PG GUID 0(default_pg) Rank {rank}] Process group watchdog "
        f"thread terminated with exception: {error}\n"
    )


def nccl_error(rank, result, detail):
    lines = [
        "torch.distributed.DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/c10d/"
        f"NCCLUtils.cpp:77, {result[0]}, NCCL version 2.26.2",
        result[1],
        "Last error:",
        detail,
    ]
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)


def async_error(rank, detail):
    """The watchdog's account of a call that failed, with the counters that a timeout has too."""
    return (
        f"{head(rank)} [Rank {rank}] Collective WorkNCCL(SeqNum=50, OpType=BROADCAST, NumelIn=4, "
        "NumelOut=4, Timeout(ms)=600000) raised the following async exception: NCCL error: "
        f"{REMOTE[0]}, NCCL version 2.26.2\n{REMOTE[1]}\nLast error:\n{detail}\n"
        + timeout(rank).splitlines(keepends=True)[1]
    )


def warning(text, host="gpu-07"):
    return f"\n{host}:311:402 [2] transport/net_ib.cc:1698 NCCL WARN {text}\n"


def communicator(size):
    return f"gpu-07:311:402 [2] NCCL INFO comm 0x5a10 rank 1 nranks {size} cudaDev 1 - Init START\n"


def nccl2(rank, message="Operation timed out after 300021 ms", group="0", index=None):
    index = rank if index is None else index
    return f"{head(rank, 'WorkNCCL.cpp')} [TC][rank={index}][name={group}] {message}\n"


def hccl(text):
    return text.replace("NCCL(", "HCCL(").replace("ProcessGroupNCCL.cpp", "compiler_depend.ts")


def desync(verdicts, snapshot=()):
    lines = [
        "[0] Timeout at collective: ALLREDUCE, #50",
        "To our best knowledge, the lagging/dead/mismatched ranks that caused the desync are:",
        *verdicts,
        *(["Snapshot of ranks' latest states:", *snapshot] if snapshot else []),
    ]
    return "".join(f"\t - {line}\n" for line in lines)


def in_barrier(ranks, size=4, key=1):
    return "".join(
        "INFO:root:Waiting in store based barrier to initialize process group for rank: "
        f"{rank}, key: store_based_barrier_key:{key} (world_size={size}, "
        f"worker_count={len(ranks)}, timeout=0:30:00)\n"
        for rank in ranks
    )


def slurm(reason):
    return (
        f"slurmstepd: error: *** JOB 8841 ON gpu-07 CANCELLED AT 2025-01-22T14:00:02{reason} ***\n"
    )


def bar(done, elapsed, label="Caching images: "):
    return f"{label} 40%|████      | {done}/9000 [{elapsed}<14:03,  6.10it/s]"
