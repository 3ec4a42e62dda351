"""Causes to offer, and what to collect next.

In a help text, a line that starts with two spaces is a command, which views never wrap.
"""

from collections.abc import Iterable

NO_TIMEOUT = (
    "The log holds no collective timeout, and no other sign of a distributed hang. If the job is "
    "hanging now, NCCL's watchdog speaks only after 10 to 30 minutes, on standard error."
)

STACKS = "During the hang, `ddpkit attach` shows where each rank is."
# The older names of these settings are the ones that every release from 2.2 on reads.
RECORD_NCCL = """\
To collect dumps, run this on every node, rerun the job, and then run `ddpkit explain dumps`:
  mkdir -p dumps
  export TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1
  export TORCH_NCCL_DEBUG_INFO_TEMP_FILE="$PWD/dumps/rank_"
"""
RECORD_GLOO = "To see every rank's calls, rerun under `ddpkit watch -- COMMAND`."
NO_RECORDER = (
    "These lines look like torch 2.1 or older, which has no Flight Recorder. There, "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL compares the ranks' calls."
)
ASCEND_LOGS = "HCCL keeps more in each node's plog files, under ~/ascend/log."

TEST_TRANSPORT = (
    "read `dmesg` on each node for Xid and network errors, then run nccl-tests on the same GPUs."
)
TEST_SET_UP = (
    "rerun with NCCL_DEBUG=INFO, and read which interface and transport NCCL picks. If "
    "NCCL_P2P_DISABLE=1 cures the hang, peer-to-peer is at fault; across nodes, set "
    "NCCL_SOCKET_IFNAME and try NCCL_IB_DISABLE=1."
)
TRANSPORT = "the network or a GPU failed. Then every rank is in the same call."
SET_UP = (
    "the GPUs cannot reach each other: PCIe ACS or the IOMMU breaks peer-to-peer (P2P) traffic, or "
    "NCCL picked the wrong network interface. NCCL_DEBUG=INFO shows its choices."
)


def ranked(causes: Iterable[str]) -> list[str]:
    return [f"{place}. {cause}" for place, cause in enumerate(causes, 1)]


def steps(*sentences: str) -> str:
    """One help text, in which whatever follows a command starts a line of its own."""
    return "".join(
        text if text.endswith("\n") else f"{text} " for text in sentences if text
    ).strip()
