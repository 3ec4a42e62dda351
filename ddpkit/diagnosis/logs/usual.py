"""The usual causes of a timeout, each with the step that would confirm it."""

from typing import NamedTuple

from ddpkit.diagnosis import advice, lessons


class Lead(NamedTuple):
    cause: str
    step: str = ""  # none, if only more evidence can tell
    lesson: str = ""


SET_UP = Lead(advice.SET_UP, advice.TEST_SET_UP)
HARDWARE = Lead(advice.TRANSPORT, advice.TEST_TRANSPORT)
ASCEND = Lead(
    "the network or an NPU failed. Then every rank is in the same call.",
    "run `npu-smi info` on each node, then HCCL's own test on the same NPUs.",
)
ELSEWHERE = Lead(
    "another rank was slow, stuck, or had caught an error. Its own log or stack shows which.",
    lesson=lessons.SLOW_EVALUATION,
)
SKIPPED = Lead(
    "another rank skipped this call, or ran out of batches. Then it is further on, or ended.",
    lesson=lessons.UNEVEN_DATA,
)
LATE_START = Lead(
    "a rank was still starting: loading the model, preparing data or compiling. Then its stack "
    "changes, and a longer timeout gets past this.",
    lesson=lessons.SLOW_EVALUATION,
)
UNEVEN_DATA = Lead(
    "the ranks had uneven data: a peer ran out of batches and finished without this call.",
    "print each rank's number of batches. Make them equal with DistributedSampler, or wrap the "
    "loop in DDP's join().",
    lessons.UNEVEN_DATA,
)
DIFFERENT_MODULES = Lead(
    "under ZeRO-3, the ranks ran different modules in this step, as with experts or a branch on "
    "the data, and so gathered different parameters.",
    "run the same modules on every rank. For a mixture of experts, pass its block to "
    "deepspeed.utils.set_z3_leaf_modules.",
    lessons.PAIRING,
)
PARTIAL_SAVE = Lead(
    "the save has collectives inside, as for a sharded model, and only some ranks call it. Then no "
    "timeout is long enough.",
    "call the save on every rank, and let only rank 0 write the file.",
    lessons.RANK0_SAVE,
)
UNEVEN_EVALUATION = Lead(
    "the evaluation makes collectives, and the ranks make different ones: they have different "
    "numbers of batches, or only rank 0 evaluates, through the DDP wrapper.",
    "evaluate the same number of batches on every rank, or use model.module on rank 0 alone.",
    lessons.BUFFER_BROADCAST,
)
SYNC_BATCH_NORM = [
    Lead(
        "another rank failed or stalled earlier in the step and did not exit, after running out of "
        "memory, say. Its own log or stack shows that.",
        lesson=f"{lessons.CAUGHT_ERROR} {lessons.SKIPPED_SYNCBN}",
    ),
    Lead(
        "a branch that depends on the data skipped a SyncBatchNorm layer on one rank. Then that "
        "rank waits too, in a different call."
    ),
]
