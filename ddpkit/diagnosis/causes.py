"""The usual reason why ranks part ways, and its usual fix. These are guesses, and shown as such."""

from collections.abc import Sequence
from dataclasses import dataclass

from ddpkit.diagnosis import lessons
from ddpkit.diagnosis.sides import passes, ranks_of
from ddpkit.trace import Collective, RankSnapshot
from ddpkit.words import name_ranks


@dataclass(frozen=True)
class Cause:
    likely: list[str]
    help: str


def parting(ranks: Sequence[RankSnapshot], calls: Sequence[Collective], ended: list[int]) -> Cause:
    """Why the ranks that made `calls`, and those that `ended`, did not all make the same call."""
    everyone = ranks_of(calls) + ended
    examples = list({(call.site, call.issuer): call for call in calls}.values())

    buffers = [call for call in calls if call.issuer == "buffer broadcast"]
    if buffers and 2 * len(buffers) <= len(everyone) and not _behind(ranks, everyone, buffers[0]):
        return Cause(
            [
                f"{name_ranks(ranks_of(buffers))} ran a forward through the DDP wrapper that the "
                "others did not, and that broadcasts the model's buffers."
            ],
            "to use the model on some ranks only, call model.module(...). If a batch was skipped, "
            f"skip it on all ranks. {lessons.BUFFER_BROADCAST}",
        )
    if any("SyncBatchNorm" in call.issuer for call in calls):
        return Cause(
            ["a branch that depends on the data skipped a SyncBatchNorm layer, or a whole batch."],
            "run every SyncBatchNorm layer forward and backward on every rank, with a "
            f"zero-weighted loss term if need be, or use BatchNorm there. {lessons.SKIPPED_SYNCBN}",
        )
    for call in examples:
        if behind := _behind(ranks, everyone, call):
            what = "gradient syncs" if call.issuer.startswith("gradient") else "passes"
            return Cause(
                [
                    f"{name_ranks(behind)} made fewer {what}: fewer batches, a skipped batch, or "
                    "a loop left alone."
                ],
                "give every rank the same number of iterations, agree across ranks on each skip "
                f"or break, or use Join. {lessons.UNEVEN_DATA}",
            )
    return Cause(
        ["a branch that depends on the rank or on its data."],
        "every member of a group must make the same calls in the same order: move the call out of "
        f"the branch. {lessons.PAIRING}",
    )


def _behind(ranks: Sequence[RankSnapshot], among: list[int], call: Collective) -> list[int]:
    return [rank for rank in among if 0 < passes(ranks[rank], call) < (call.visit or 0)]
