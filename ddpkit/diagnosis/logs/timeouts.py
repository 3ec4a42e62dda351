"""What the timeouts of one run show: who waited, who is silent, and what could explain it."""

from dataclasses import replace

from ddpkit.diagnosis import advice, lessons
from ddpkit.diagnosis.logs.phrases import (
    call_name,
    place,
    waited,
    who,
)
from ddpkit.diagnosis.logs.summary import TimeoutSummary
from ddpkit.diagnosis.report import Finding, FindingKind
from ddpkit.diagnosis.votes import grouped, minority
from ddpkit.trace import DEFAULT_GROUP, ops
from ddpkit.trace.evidence import Run, Wait
from ddpkit.trace.issuers import SYNC_BATCH_NORM
from ddpkit.trace.stacks import issuer_of
from ddpkit.trace.words import count, name_many

# Sends and batches do not pair by seq.
_UNPAIRED = {None, "SEND", "RECV", "COALESCED"}
_MOST_PLACES = 4


def find_timeouts(run: Run) -> Finding | None:
    if not run.all(Wait):
        return None
    summary = TimeoutSummary(run)
    for waits in summary.places:
        if mismatch := _mismatch(summary, waits):
            return mismatch
    if len(summary.places) > 1:
        return _scattered(summary)
    if suspects := summary.suspects():
        return _absent(summary, suspects)
    return _stalled(summary) if summary.all_arrived() else _unexplained(summary)


def _mismatch(summary: TimeoutSummary, waits: list[Wait]) -> Finding | None:
    first = waits[0]
    waits = [wait for wait in waits if wait.op not in _UNPAIRED]
    if first.seq is None or not summary.in_one_group(waits):
        return None
    sides = grouped(waits, lambda wait: wait.op)
    kind: FindingKind
    kind, fix = "collective-mismatch", f"make the same calls on every rank. {lessons.PAIRING}"
    if len(sides) == 1 and ops.from_log(waits[0].op or "").agreed_in_logs:
        sized = (wait for wait in waits if wait.numel_in is not None)
        sides = grouped(sized, lambda wait: wait.numel_in)
        kind, fix = "argument-mismatch", f"make the sizes agree. {lessons.SHAPES}"
    if len(sides) < 2:
        return None

    def deed(side: list[Wait]) -> str:
        size = f" with {count(side[0].numel_in or 0, 'element')}" * (kind == "argument-mismatch")
        return f"{who(side)} called {call_name(side[0], summary.stacks.any_of(side))}{size}"

    # Ranks that the log does not show could be on either side, so the vote must survive them.
    unheard = len(summary.silent) if first.group in (None, DEFAULT_GROUP) else 0
    decided = len(sides[0]) > len(sides[1]) + unheard
    named = all(wait.group for wait in waits)
    proviso = "" if named else ", if this is one group: the lines do not all name theirs"
    numbered = all(wait.rank is not None for wait in waits)
    culprits = minority([w.rank or 0 for w in side] for side in sides) if numbered else []
    smaller = [deed(side) for side in sides[1:3]] + ["others differed"] * (len(sides) > 3)
    return replace(
        summary.finding(kind, f"{' and '.join(smaller)} where {deed(sides[0])}{place(first)}"),
        certainty="proven" if named else "likely",
        group=first.group,
        seq=first.seq,
        culprits=culprits if decided else [],
        waiting=sorted(set(summary.waiting).difference(culprits if decided else [])),
        seen=[f"A longer timeout cannot help{proviso}.", *summary.context()],
        likely=[
            "a rank skipped or added a call, here or earlier: a branch on the rank or on its data, "
            "or an uneven number of batches."
        ],
        help=f"{fix} To see the lines, {advice.RECORD_NCCL}",
    )


def _absent(summary: TimeoutSummary, suspects: list[int]) -> Finding:
    first = summary.waits[0]
    they, they_were = name_many(suspects), name_many(suspects, "was", "were")
    return replace(
        summary.finding("absent-rank", f"{they} did not show up while {summary.who_waited()}"),
        certainty="likely",
        culprits=suspects,
        likely=advice.ranked(
            [
                f"{they_were} busy with other work, such as evaluation, a save "
                "or loading data. Then its stack changes, and a longer timeout gets past this.",
                f"{they_were} stuck: in a data loader, after a caught error, "
                "or in another group's collective. Then its stack never changes.",
                f"{they} timed out too, and torchrun was quicker than the watchdog. Then dumps "
                "show the same call on every rank.",
            ]
        ),
        help=f"read what {they} printed last. To be sure, {advice.collect(first.backend)} "
        + (lessons.RANK0_VALIDATION if first.queued_behind else lessons.SLOW_EVALUATION),
    )


def _stalled(summary: TimeoutSummary) -> Finding:
    first = summary.waits[0]
    causes = [
        "peer-to-peer traffic never worked here: PCIe ACS, the IOMMU or the network interface."
        if first.seq == 1 or first.last_completed == -1
        else "the network or a GPU failed.",
        "the calls differ in a way that this log does not print. Dumps show sizes and lines.",
    ]
    if summary.group_size is None:
        causes.insert(0, "if the job has other nodes, a rank there is absent. Add their logs.")
    return replace(
        summary.finding(
            "stalled-collective", f"{summary.who_waited()}, and the log shows no rank absent"
        ),
        certainty="likely" if summary.group_size else "unknown",
        likely=advice.ranked(causes),
        help=f"{advice.TEST_TRANSPORT} To compare the calls, {advice.RECORD_NCCL}",
    )


def _unexplained(summary: TimeoutSummary) -> Finding:
    first = summary.waits[0]
    elsewhere = (
        "another rank was slow, stuck, or had caught an error. Its own log or stack shows which."
    )
    alone = (
        f"{who(summary.waits)} made a call that the others did not: a save or a barrier on that "
        "rank alone, say. Then the others are in a different call, and no timeout is long enough."
    )
    if issuer_of(summary.stacks.any_of(summary.waits)) in SYNC_BATCH_NORM:
        ending, lesson = "", f"{lessons.CAUGHT_ERROR} {lessons.SKIPPED_SYNCBN}"
        causes = [
            "another rank failed or stalled earlier in the step and did not exit, after running "
            "out of memory, say. Its own log or stack shows that.",
            "a branch that depends on the data skipped a SyncBatchNorm layer on one rank. Then "
            "that rank waits too, in a different call.",
        ]
    elif len(summary.waits) == 1 and (
        summary.known_ranks.terminated > 1 or len(summary.behind) > 1
    ):
        ending, lesson = ", and no other rank reported", lessons.RANK0_SAVE
        causes = [alone, f"{elsewhere} The rest were ended before their watchdogs spoke."]
    else:
        ending, lesson = "", lessons.PAIRING
        causes = [elsewhere, alone] if len(summary.waits) == 1 else [elsewhere, _SKIPPED]
        if summary.silent and len(summary.silent) < len(summary.waits):
            ending = f"; {name_many(summary.silent, 'is', 'are')} silent"
            lesson = lessons.SLOW_EVALUATION
    return replace(
        summary.finding("absent-rank", summary.who_waited() + ending),
        likely=advice.ranked([*causes, advice.TRANSPORT]),
        help=f"add the output of every rank, and torchrun's. Or {advice.collect(first.backend)} "
        + lesson,
    )


_SKIPPED = "another rank skipped this call, or ran out of batches. Then it is further on, or ended."


def _scattered(summary: TimeoutSummary) -> Finding:
    """Ranks timed out in different collectives."""
    places = [
        f"{who(waits)} {waited(waits[0])} in "
        f"{call_name(waits[0], summary.stacks.any_of(waits))}{place(waits[0])}."
        for waits in summary.places
    ]
    if len(places) > _MOST_PLACES:
        places[_MOST_PLACES - 1 :] = [f"and {len(places) - _MOST_PLACES + 1:,} more like these."]
    causes = [
        "ranks make their calls in different orders, and wait for each other. Look for a function "
        "with collectives inside that only some ranks call.",
        "one rank is slow or stuck, and the rest wait for it through their groups. It is silent.",
    ]
    if summary.silent:
        causes.reverse()
    if any(waits[0].group is None for waits in summary.places):
        causes.append("the lines are from different runs. Explain each run's log alone.")
    headline = f"{who(summary.waits)} timed out in {len(summary.places):,} different collectives"
    return replace(
        summary.finding("absent-rank", headline),
        group=None,
        seq=None,
        seen=[*places, *summary.context()],
        likely=advice.ranked(causes),
        help=f"{advice.collect(summary.waits[0].backend)} {lessons.RANK0_SAVE}",
    )
