"""Causes to offer, and what to collect next."""

from collections.abc import Iterable

NO_TIMEOUT = (
    "The log holds no collective timeout, and no other sign of a distributed hang. If the job is "
    "hanging now, NCCL's watchdog speaks only after 10 to 30 minutes, on standard error."
)
NO_TIMEOUT_BUT_ERROR = (
    "The log holds no collective timeout. It does show a traceback or a failed process, but no "
    "rank that was left waiting: read it as an ordinary error."
)

RECORD_NCCL = (
    "rerun with TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1 "
    "TORCH_FR_DUMP_TEMP_FILE=DIR/rank_ (in older releases, TORCH_NCCL_DEBUG_INFO_TEMP_FILE), "
    "then `ddpkit explain DIR`."
)
RECORD_GLOO = (
    "on each rank, write torch._C._distributed_c10d._dump_fr_trace() to DIR/rank_N from a timer "
    "thread, then `ddpkit explain DIR`."
)
STACKS = "During the hang, `py-spy dump --pid PID` shows where each rank is."
TEST_TRANSPORT = (
    "run nccl-tests on the same GPUs, read `dmesg` for Xid errors, and rerun with NCCL_DEBUG=INFO. "
    "If NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 cures it, that link is at fault."
)
TRANSPORT = "the network or a GPU failed. Then dumps show the same call on every rank."


def collect(backend: str | None) -> str:
    return f"{RECORD_GLOO if backend == 'gloo' else RECORD_NCCL} {STACKS}"


def ranked(causes: Iterable[str]) -> list[str]:
    return [f"{place}. {cause}" for place, cause in enumerate(causes, 1)]
