"""The order in which the rules apply, so that each rank's trouble is told once, by its cause."""

from dataclasses import replace

from ddpkit.diagnosis.queues.absence import find_absent, find_unexplained
from ddpkit.diagnosis.queues.behind import find_behind
from ddpkit.diagnosis.queues.deadlock import find_assumed_cycles, find_cycles, find_missing
from ddpkit.diagnosis.queues.failure import find_failures
from ddpkit.diagnosis.queues.mismatch import find_mismatches
from ddpkit.diagnosis.queues.pairing import position
from ddpkit.diagnosis.queues.slow import after_earlier, find_late, find_slow
from ddpkit.diagnosis.queues.streams import held_up_by
from ddpkit.diagnosis.queues.waits import Waits
from ddpkit.diagnosis.report import Finding

_MOST_OPEN_WAITS = 5


def find(waits: Waits, provisional: bool = False) -> list[Finding]:
    """The findings alone, the cause first."""
    findings = [_hedged(waits, finding) for finding in _find_proofs(waits, provisional)]
    if waits.trace.origin != "live":
        findings = _with_open_waits(waits, findings)
    return findings


def _find_proofs(waits: Waits, provisional: bool) -> list[Finding]:
    """What the queues, the failures and the expired timeouts show by themselves."""
    mismatches = find_mismatches(waits, provisional)
    deadlocks = _deadlocks(waits, mismatches, provisional)

    slow: dict[object, Finding] = {}
    for index, expired in enumerate(waits.trace.expiries):
        then = Waits(waits.trace, expired.ranks)
        expiry = held_up_by(then, expired)
        if then.can_never_finish(expiry.overdue[0]):
            if not mismatches and not deadlocks:
                deadlocks = _deadlocks(then, [], provisional) or find_missing(
                    then, provisional, expiry.overdue
                )
        elif finding := find_slow(then, expiry):
            key = tuple((*mark.ranks, mark.site) for mark in finding.sites)
            earlier = {position(each.overdue[0]): each for each in waits.trace.expiries[:index]}
            if position(expired.overdue[0]) in earlier:  # another rank's deadline for that call
                slow.setdefault(key, finding)
            else:  # the ranks stand at the latest, so it leads, and replaces one at its lines
                slow.pop(key, None)
                slow = {key: after_earlier(finding, list(earlier.values())), **slow}

    victims = {rank for finding in [*deadlocks, *slow.values()] for rank in finding.waiting}
    victims -= {rank.rank for rank in waits.ranks if rank.state == "dead"}
    failures = find_failures(waits, victims | _involved(mismatches))
    return [*mismatches, *failures, *deadlocks, *(slow.values() or find_late(waits))]


def _deadlocks(waits: Waits, mismatches: list[Finding], provisional: bool) -> list[Finding]:
    missing = find_missing(waits, provisional)
    failed = {rank.rank for rank in waits.ranks if rank.failure}
    explained = _involved(mismatches + missing) | failed
    return missing + find_cycles(waits, explained, provisional)


def _with_open_waits(waits: Waits, findings: list[Finding]) -> list[Finding]:
    """Add the waits that a world would go on watching, since this trace has no later moment."""

    def is_echo(finding: Finding) -> bool:
        failures = (waits.ranks[rank].failure for rank in finding.culprits)
        return finding.kind == "rank-failed" and all(f and f.in_collective for f in failures)

    # The back end's errors follow from a cause, unless nothing else explains them.
    proofs = [finding for finding in findings if not is_echo(finding)] or find_assumed_cycles(waits)
    if not proofs and (behind := find_behind(waits)):
        return behind
    absences = find_absent(waits, _involved(proofs))[:_MOST_OPEN_WAITS]
    return proofs + absences or find_unexplained(waits)[:_MOST_OPEN_WAITS] or findings


def _hedged(waits: Waits, finding: Finding) -> Finding:
    """The finding without its culprits, if ranks that are not on record could outvote them."""
    unknown = waits.unrecorded
    if not unknown or finding.kind == "rank-failed":
        return finding
    if finding.kind != "wait-cycle" and finding.group:
        unknown = unknown.intersection(waits.trace.groups[finding.group])
    voters = {rank for mark in finding.sites for rank in mark.ranks}
    outvoted = unknown and 2 * len(finding.culprits) + len(unknown) >= len(voters)
    return replace(finding, culprits=[]) if outvoted else finding


def _involved(findings: list[Finding]) -> set[int]:
    return {
        rank
        for finding in findings
        for ranks in (finding.waiting, *(mark.ranks for mark in finding.sites))
        for rank in ranks
    }
