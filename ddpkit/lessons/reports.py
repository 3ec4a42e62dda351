"""The exercises of the five reported cases."""

from collections import Counter
from functools import partial

from ddpkit.lessons.exercise import Exercise, NotYet, Tally, Trial, calls_of, numbers
from ddpkit.trace.words import count, ranges

_EPOCHS, _SPLITS = 2, 9
_IMAGES, _FEWEST_IMAGES = 100, 20
_SAVES, _BACKBONE = (5, 10), 32
_GIVING_UP = ("OutOfMemoryError", "RuntimeError", "SystemExit")


def _evaluated(tallies: list[Tally]) -> str:
    done = {call.arguments[:2] for call in calls_of("evaluate", tallies)}
    for epoch in range(_EPOCHS):
        if missed := [split for split in range(_SPLITS) if (epoch, split) not in done]:
            raise NotYet(
                f"no rank called evaluate for epoch {epoch}, split {ranges(missed)}.",
                "To move the evaluation out of the job, call it after the training loop.",
            )
    return f"All {_SPLITS} splits were evaluated for each epoch."


def _validated(tallies: list[Tally]) -> str:
    images = {call.arguments[:1] for call in calls_of("score", tallies)}
    if len(images) < _FEWEST_IMAGES:
        raise NotYet(f"{count(len(images), 'image')} got a score, and {_FEWEST_IMAGES} are needed.")
    return f"{len(images)} of the {_IMAGES} images got a score."


def _saved(tallies: list[Tally]) -> str:
    written = [call.arguments for call in calls_of("write", tallies)]
    for save in _SAVES:
        # The notebook numbers the backbone's weights, so each value stands for one weight.
        times = Counter(numbers(tuple(given[1:2] for given in written if given[:1] == (save,))))
        if missed := set(range(_BACKBONE)) - times.keys():
            raise NotYet(
                f"the checkpoint of iteration {save} lacks {len(missed)} of the backbone's "
                f"{_BACKBONE} weights."
            )
        if (most := max(times.values())) > 1:
            raise NotYet(
                f"the checkpoint of iteration {save} is written {most} times over.",
                "Ranks that write the same file at once can corrupt it.",
            )
    return f"{count(len(_SAVES), 'checkpoint')}, each with every weight once."


def _boxes_trained(batches_with_boxes: int, tallies: list[Tally]) -> str:
    trained = sum(bool(numbers(call.arguments[1:2])) for call in calls_of("box_loss", tallies))
    if trained < batches_with_boxes:
        raise NotYet(
            f"box_loss ran on {trained} of the {batches_with_boxes} batches that have boxes.",
            "A rank without boxes must not stop the others from learning from theirs.",
        )
    return f"box_loss ran on all {batches_with_boxes} batches that have boxes."


EXERCISES = {
    "slow-evaluation": Exercise(
        trials=[Trial("train()", steps=6, goal=_evaluated)],
        watched=("evaluate",),
        remarks={
            ("slow-rank", "all_reduce"): "Without the barrier, the others wait just as long in "
            "their next collective."
        },
    ),
    "rank0-validation": Exercise(
        trials=[Trial("train()", steps=4, goal=_validated)],
        watched=("score",),
        remarks={
            ("slow-rank", "barrier"): "A barrier is a collective too, and has a timeout like any "
            "other. It only moves the wait."
        },
    ),
    "rank0-save": Exercise(
        trials=[Trial("train(iterations=12, save_every=5)", steps=12, goal=_saved)],
        world_size=8,
        watched=("write",),
        replicas=(tuple(range(8)),),
        remarks={
            (
                "wait-cycle",
                "barrier",
            ): "Each side waits for the other, so no timeout is long enough."
        },
    ),
    "skipped-syncbn": Exercise(
        trials=[
            Trial("train(load(empty_at={1: 2}))", steps=4, goal=partial(_boxes_trained, 15)),
            Trial("train(load(empty_at={0: 3, 2: 1}))", steps=4, goal=partial(_boxes_trained, 14)),
        ],
        watched=("box_loss",),
        remarks={
            ("collective-mismatch", "all_gather"): "A layer runs on some ranks only. "
            "find_unused_parameters makes up for a missing gradient, never for a layer's own "
            "collective."
        },
    ),
    "caught-error": Exercise(
        trials=[
            Trial("train(load(crowded_at={}))", steps=4),
            Trial("train(load(crowded_at={3: 2}))", steps=3, may_raise=_GIVING_UP),
            Trial("train(load(crowded_at={0: 1}))", steps=3, may_raise=_GIVING_UP),
        ],
        remarks={
            ("collective-mismatch", "all_reduce"): "One rank has left the iteration alone, while "
            "the others are still in its backward pass."
        },
    ),
}
