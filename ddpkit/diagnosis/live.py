"""The diagnosis of a world whose every rank is known."""

from ddpkit.diagnosis.deadlock import find_cycles, find_missing
from ddpkit.diagnosis.drift import with_drift
from ddpkit.diagnosis.failure import find_failures
from ddpkit.diagnosis.hazards import find_warnings
from ddpkit.diagnosis.mismatch import find_mismatches
from ddpkit.diagnosis.pairing import position
from ddpkit.diagnosis.report import Finding, Report
from ddpkit.diagnosis.sides import describe, place, ranks_of, split
from ddpkit.diagnosis.slow import find_slow
from ddpkit.diagnosis.startup import as_startup
from ddpkit.diagnosis.streams import held_up_by
from ddpkit.diagnosis.waits import Waits
from ddpkit.trace import STARTUP, Trace
from ddpkit.words import name_ranks


def diagnose_live(trace: Trace, patient: bool = False) -> Report:
    """While `patient`, name no culprit by a vote that a moving rank could still tip."""
    waits = Waits(trace)
    findings = find(waits, patient)
    return Report(
        world_size=trace.world_size,
        findings=[with_drift(waits, finding) for finding in findings],
        warnings=find_warnings(waits),
        timeouts=[timeout for timeout in trace.timeouts if timeout.group != STARTUP],
        notes=[] if findings else who_waits(waits),
        sources=trace.sources,
    )


def find(waits: Waits, patient: bool = False) -> list[Finding]:
    """The findings alone, the cause first."""
    mismatches = find_mismatches(waits, patient)
    deadlocks = _deadlocks(waits, mismatches, patient)

    slow: dict[object, Finding] = {}
    for expired in waits.trace.expiries:
        then = Waits(waits.trace, expired.ranks)
        expiry = held_up_by(then, expired)
        overdue = expiry.overdue[0]
        absent = then.need(overdue).absent
        cell = then.ranks[overdue.rank].cell
        doomed = overdue.rank in then.stuck or any(then.is_gone(rank, cell) for rank in absent)
        if doomed or then.need(overdue).mismatched:
            if not mismatches and not deadlocks:
                deadlocks = _deadlocks(then, [], patient) or find_missing(
                    then, patient, expiry.overdue
                )
        elif finding := find_slow(then, expiry):
            slow.setdefault(tuple((*mark.ranks, mark.site) for mark in finding.sites), finding)

    victims = {rank for finding in [*deadlocks, *slow.values()] for rank in finding.waiting}
    victims -= {rank.rank for rank in waits.ranks if rank.state == "dead"}
    failures = find_failures(waits, victims | _involved(mismatches))
    return [as_startup(waits, f) for f in (*mismatches, *failures, *deadlocks, *slow.values())]


def _deadlocks(waits: Waits, mismatches: list[Finding], patient: bool) -> list[Finding]:
    missing = find_missing(waits, patient)
    failed = {rank.rank for rank in waits.ranks if rank.failure}
    explained = _involved(mismatches + missing) | failed
    return missing + find_cycles(waits, explained, patient)


def _involved(findings: list[Finding]) -> set[int]:
    return {
        rank
        for finding in findings
        for ranks in (finding.waiting, *(mark.ranks for mark in finding.sites))
        for rank in ranks
    }


def who_waits(waits: Waits) -> list[str]:
    """A sentence for each unfinished call that some rank has yet to join."""
    heads = [
        (rank.awaited or queue)[0]
        for rank in waits.ranks
        if (queue := rank.queue) and rank.state in ("waiting", "idle")
    ]
    sentences = []
    for side in split(heads, lambda call: (position(call), waits.ranks[call.rank].state)):
        call, ranks = side[0], ranks_of(side)
        if absent := waits.need(call).absent:
            states = sorted({waits.ranks[rank].state for rank in absent})
            if waits.ranks[call.rank].state == "waiting":
                who = f"{name_ranks(ranks, 'waits', 'wait')} in"
            else:
                who = f"{name_ranks(ranks)} left unfinished an async"
            sentences.append(
                f"{who} {describe(call)} ({place(call)}), which needs {name_ranks(absent)} "
                f"({', '.join(states)})."
            )
    return sentences
