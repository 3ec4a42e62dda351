"""The diagnosis of a recorded job, whose ranks wrote their state at different moments."""

from dataclasses import replace

from ddpkit.diagnosis import lessons
from ddpkit.diagnosis.hazards import find_warnings
from ddpkit.diagnosis.live import find
from ddpkit.diagnosis.pairing import position
from ddpkit.diagnosis.report import Finding, Mark, Report
from ddpkit.diagnosis.sides import Side, describe, marks, place, queued_behind, ranks_of, split
from ddpkit.diagnosis.slow import find_slow
from ddpkit.diagnosis.streams import earlier_in_other_queues
from ddpkit.diagnosis.waits import Waits
from ddpkit.trace import Collective, Expiry, RankSnapshot, Site, Trace
from ddpkit.trace.watchdog import as_timeout
from ddpkit.words import duration, name_ranks

# A living rank's record is never older than this.
_FRESH = 10.0


def diagnose_job(trace: Trace) -> Report:
    # A rank without a record is not absent, only unknown.
    unknown = {rank.rank for rank in trace.ranks if rank.state == "unknown"}
    groups = {
        g: tuple(m for m in members if m not in unknown) for g, members in trace.groups.items()
    }
    waits = Waits(replace(trace, groups=groups), trace.ranks, partial=True)

    # The back end's errors follow from a cause, unless nothing else explains them.
    findings: list[Finding] = []
    echoes: list[Finding] = []
    for finding in find(waits):
        failures = [trace.ranks[rank].failure for rank in finding.culprits]
        is_echo = finding.kind == "rank-failed" and all(f and f.in_collective for f in failures)
        (echoes if is_echo else findings).append(_hedged(finding, unknown))
    sides = split(map(waits.call_of, waits.awaited), position)[::-1]
    if not findings:
        findings = _late(waits, sides) or _undecided(waits, trace, sides, unknown) or echoes

    notes = list(trace.notes)
    if not findings:
        notes.append("No rank had been waiting for more than a moment when it last wrote.")
    return Report(
        world_size=trace.world_size,
        findings=findings,
        warnings=find_warnings(waits),
        timeouts=[as_timeout(trace, call) for side in sides for call in side if _timed_out(call)],
        notes=notes,
        sources=trace.sources,
    )


def _hedged(finding: Finding, unknown: set[int]) -> Finding:
    """Ranks without a record could overturn a vote."""
    voters = {rank for mark in finding.sites for rank in mark.ranks}
    outvoted = 2 * len(finding.culprits) + len(unknown) >= len(voters)
    by_vote = finding.kind != "rank-failed"
    return replace(finding, culprits=[]) if unknown and by_vote and outvoted else finding


def _timed_out(call: Collective) -> bool:
    return call.timeout is not None and (call.waited or 0) >= 0.99 * call.timeout


def _late(waits: Waits, sides: list[Side]) -> list[Finding]:
    """The first call that waits for ranks which were last seen running."""
    for side in sides:
        absent = waits.need(side[0]).absent
        holdups = (waits.ranks[rank] for rank in sorted(absent | waits.ahead_of(absent)))
        if not (late := [rank for rank in holdups if rank.state == "running"]):
            continue
        longest = max(side, key=lambda call: call.waited or 0)
        waited = longest.waited or 0
        # Its own clock shows that it was still there, working, for as long as the others waited.
        slack = min(_FRESH, waited / 2)
        lived = all(_quiet_for(waits, rank) > waited - slack for rank in late)
        if lived and _timed_out(longest):
            overdue = tuple(sorted(side, key=lambda call: call is not longest))
            if slow := find_slow(waits, Expiry(at=0, overdue=overdue, ranks=())):
                return [slow]
        return [_absent(waits, side, late, waited, lived)]
    return []


def _quiet_for(waits: Waits, rank: RankSnapshot) -> float:
    return (waits.trace.now or 0) - (rank.since or 0)


def _absent(
    waits: Waits, side: Side, late: list[RankSnapshot], waited: float, lived: bool
) -> Finding:
    call, culprits = side[0], [rank.rank for rank in late]
    lines: dict[Site | None, list[int]] = {}
    for rank in late:
        lines.setdefault(rank.site, []).append(rank.rank)
    limit = f" of the {duration(call.timeout)} timeout" if call.timeout else ""
    likely = "slow work that the others do not share, or a loader or a file system that is stuck."
    if not lived or call.state == "failed":
        likely = f"{name_ranks(culprits, 'was', 'were')} killed, frozen, or busy in another group."
    return Finding(
        kind="absent-rank",
        certainty="likely",
        headline=f"{name_ranks(culprits)} kept {name_ranks(ranks_of(side))} waiting in "
        f"{describe(call)} ({place(call)})",
        group=call.group,
        seq=call.seq,
        culprits=culprits,
        waiting=sorted(waits.behind(culprits) | set(ranks_of(side))),
        sites=[
            *(
                Mark(ranks=ranks, site=site, note="last seen running")
                for site, ranks in lines.items()
            ),
            *marks(waits, side),
        ],
        seen=[f"The wait had lasted {duration(waited)}{limit}.", *queued_behind(waits, side)],
        likely=[likely],
        help=f"if the job is still running, explain it again to see whether {name_ranks(culprits)} "
        f"moves. Otherwise read the end of its log. {lessons.RANK0_VALIDATION}",
    )


def _undecided(waits: Waits, trace: Trace, sides: list[Side], unknown: set[int]) -> list[Finding]:
    """A call that no recorded rank is absent from."""
    for side in sides:
        call = side[0]
        members = [call.peer] if call.point_to_point else trace.groups[call.group]
        missing = unknown.intersection(members)
        # Gloo does not say that a send or recv is over until it has been waited for.
        open_everywhere = not call.point_to_point and all(
            peer.unfinished for peer in waits.calls[position(call)]
        )
        if missing or (waits.need(call).met and open_everywhere):
            gap = f"{name_ranks(missing)} left no record" if missing else "all members issued it"
            return [
                Finding(
                    kind="absent-rank" if missing else "stalled-collective",
                    certainty="unknown",
                    headline=f"{name_ranks(ranks_of(side))} waited {duration(call.waited or 0)} in "
                    f"{describe(call)} ({place(call)}), and {gap}",
                    group=call.group,
                    seq=call.seq,
                    waiting=ranks_of(side),
                    sites=marks(waits, side),
                    likely=earlier_in_other_queues(waits, side),
                    help="add the records from every node's folder."
                    if missing
                    else "explain it again. If it stands still, test the network and the GPUs.",
                )
            ]
    return []
