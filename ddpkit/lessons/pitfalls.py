"""The exercises on the other common kinds of hang."""

import math
from functools import partial

from ddpkit.lessons.exercise import Call, Exercise, NotYet, Tally, Trial, calls_of, numbers
from ddpkit.trace.words import count


def _lockstep(name: str, tallies: list[Tally]) -> list[tuple[Call, ...]]:
    """The ranks' first calls of a function, their second calls, and so on."""
    calls = [tally.calls[name] for tally in tallies]
    if not calls[0] or len({len(own) for own in calls}) > 1:
        made = ", ".join(str(len(own)) for own in calls)
        raise NotYet(f"every rank must call {name} alike, and they called it {made} times.")
    return list(zip(*calls, strict=True))


def _logged_mean(tallies: list[Tally]) -> str:
    for calls in _lockstep("mean_loss", tallies):
        mean = sum(sum(numbers(call.arguments[:1])) for call in calls) / len(calls)
        got = numbers(calls[0].result)
        if len(got) != 1 or not math.isclose(got[0], mean, rel_tol=1e-4):
            shown = ", ".join(f"{number:.6g}" for number in got) or "no number"
            raise NotYet(f"mean_loss gave rank 0 {shown}, and the ranks' mean is {mean:.6g}.")
    return "Rank 0 got the mean of all ranks' losses."


def _stopped_by(most: int, tallies: list[Tally]) -> str:
    if (steps := max(tally.steps for tally in tallies)) > most:
        raise NotYet(f"training took {steps} steps, and every rank's time was up after {most}.")
    return "Training stopped in time."


def _accumulated(batches: int, tallies: list[Tally]) -> str:
    if max(tally.steps for tally in tallies) >= batches:
        raise NotYet("the optimizer steps after every batch, so nothing is accumulated.")
    return f"Gradients were accumulated over {batches} batches."


def _validated_each(epochs: int, tallies: list[Tally]) -> str:
    if (done := len(tallies[0].calls["accuracy"])) < epochs:
        raise NotYet(f"rank 0 called accuracy {count(done, 'time')} in {epochs} epochs.")
    return "Rank 0 validated after each epoch."


def _gathered(tallies: list[Tally]) -> str:
    for calls in _lockstep("gather_all", tallies):
        everyone = [value for call in calls for value in numbers(call.arguments[:1])]
        got = numbers(calls[0].result)
        if len(got) != len(everyone):
            raise NotYet(
                f"nothing hangs, but rank 0 got {count(len(got), 'value')}, and the ranks hold "
                f"{len(everyone)}. A mean over them is wrong."
            )
        if got != everyone:
            raise NotYet("nothing hangs, but rank 0 did not get the ranks' values in rank order.")
    return "Rank 0 got every value once."


def _pairs_apart(tallies: list[Tally]) -> str:
    if tallies[0].weights == tallies[2].weights:
        raise NotYet("all four ranks train one model. Each pair must train its own.")
    return "Each pair trained its own model."


def _passed_round(tallies: list[Tally]) -> str:
    for calls in _lockstep("pass_on", tallies):
        for rank, call in enumerate(calls):
            before = (rank - 1) % len(calls)
            if numbers(call.result) != numbers(calls[before].arguments[:1]):
                raise NotYet(f"pass_on did not give rank {rank} the tensor of rank {before}.")
    return f"{count(len(calls_of('pass_on', tallies)), 'tensor')} went round the ring."


EXERCISES = {
    "synced-logging": Exercise(
        trials=[Trial("train()", steps=3, goal=_logged_mean)],
        watched=("mean_loss",),
        remarks={
            ("collective-mismatch", "barrier"): "A barrier cannot stand in for the call that the "
            "other side makes."
        },
    ),
    "uneven-data": Exercise(
        trials=[
            Trial("train(load(sizes=[4, 4, 3, 4]))", steps=3),
            Trial("train(load(sizes=[5, 7, 7, 6]))", steps=5),
        ],
        remarks={
            ("collective-mismatch", "barrier"): "The barrier meets another rank's gradient bucket. "
            "It cannot supply the gradients that they wait for."
        },
    ),
    "early-stop": Exercise(
        trials=[
            Trial("train_until(budget([4, 3, 4, 4]))", steps=3, goal=partial(_stopped_by, 4)),
            Trial("train_until(budget([6, 7, 7, 7]))", steps=6, goal=partial(_stopped_by, 7)),
        ],
        remarks={
            ("missing-collective", "all_reduce"): "One rank may decide, but every rank must hear "
            "the decision before it goes on."
        },
    ),
    "skipped-batch": Exercise(
        trials=[
            Trial("train(load(corrupt_at={3: 1}))", steps=3),
            Trial("train(load(corrupt_at={0: 0, 1: 2}))", steps=2),
            Trial("train(load(corrupt_at={}))", steps=4),
        ]
    ),
    "accumulation": Exercise(
        trials=[
            Trial("accumulate(load_text([32, 32, 64, 32]))", 2, partial(_accumulated, 8)),
            Trial("accumulate(load_text([64, 32, 32, 32]))", 2, partial(_accumulated, 8)),
        ]
    ),
    "buffer-broadcast": Exercise(
        trials=[Trial("train()", steps=6, goal=partial(_validated_each, 2))],
        watched=("accuracy",),
        remarks={
            ("missing-collective", "broadcast"): "The broadcast is still there. Before the last "
            "epoch it can pair with the others' next forward pass, but after it none is left."
        },
    ),
    "ragged-gather": Exercise(
        trials=[
            Trial("train(sizes=[3, 3, 3, 2])", steps=2, goal=_gathered),
            Trial("train(sizes=[1, 6, 4, 4])", steps=2, goal=_gathered),
        ],
        watched=("gather_all",),
    ),
    "group-creation": Exercise(
        trials=[Trial("train_in_pairs()", steps=3, goal=_pairs_apart)],
        replicas=((0, 1), (2, 3)),
        remarks={
            ("group-mismatch", "new_group"): "new_group calls pair up by their order, so the "
            "order must be the same on every rank."
        },
    ),
    "send-order": Exercise(
        trials=[Trial("train_in_ring()", steps=3, goal=_passed_round)],
        watched=("pass_on",),
        remarks={
            ("wait-cycle", "recv"): "If every rank receives first, no rank sends. The cycle only "
            "changed direction."
        },
    ),
}
