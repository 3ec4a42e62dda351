"""Findings from Flight Recorder dumps: the live analysis, less what a dump cannot show."""

from dataclasses import replace

from ddpkit.diagnosis import lessons
from ddpkit.diagnosis.deadlock import find_cycles
from ddpkit.diagnosis.mismatch import find_mismatches
from ddpkit.diagnosis.pairing import position
from ddpkit.diagnosis.recorded import advice
from ddpkit.diagnosis.recorded.phrases import grouped, name
from ddpkit.diagnosis.report import Finding, Mark
from ddpkit.diagnosis.sides import (
    Side,
    describe,
    marks,
    place,
    queued_behind,
    ranks_of,
    split,
)
from ddpkit.diagnosis.waits import Waits
from ddpkit.trace import DEFAULT_GROUP, Collective, Trace
from ddpkit.trace.evidence import Evidence
from ddpkit.words import count, name_group

_MOST_FINDINGS = 5


def find_in_dumps(trace: Trace, evidence: Evidence) -> list[Finding]:
    dumped = set(evidence.dumped)
    # A rank without a dump is not absent, only unknown.
    groups = {g: tuple(m for m in members if m in dumped) for g, members in trace.groups.items()}
    partial = groups != trace.groups or any(rank.dropped for rank in trace.ranks)
    waits = Waits(replace(trace, groups=groups), trace.ranks, partial)
    findings = [_hedged(waits, trace, dumped, found) for found in find_mismatches(waits, False)]
    findings += find_cycles(waits, _involved(findings), patient=False)
    findings = findings or _cycles_through_unlisted_groups(waits, evidence)

    explained = _involved(findings)
    heads = (waits.call_of(rank) for rank in waits.awaited if rank not in explained)
    sides = split(heads, position)[::-1]
    # A rank that waits for a waiting rank is a victim twice over, and part of that one's finding.
    for same in grouped(sides, lambda side: _away(waits, side)):
        if _away(waits, same[0]):
            findings.append(_absent(waits, dumped, same[0]))
    if not findings:
        findings = [_unfinished(waits, evidence, trace, s) for s in sides if waits.need(s[0]).met]
    return findings[:_MOST_FINDINGS]


def _away(waits: Waits, side: Side) -> frozenset[int]:
    """The ranks that this call needs, and that wait for no one themselves."""
    return frozenset(
        rank
        for rank in waits.need(side[0]).absent
        if rank not in waits.awaited or _done_elsewhere(waits, waits.call_of(rank))
    )


def _done_elsewhere(waits: Waits, call: Collective) -> bool:
    """A call is retired some time after it ends, so one rank's dump can lag behind its peers'."""
    peers = waits.calls[position(call)]
    return waits.need(call).met and any(peer.state == "finished" for peer in peers)


def _involved(findings: list[Finding]) -> set[int]:
    return {rank for finding in findings for rank in finding.waiting + finding.culprits}


def _hedged(waits: Waits, trace: Trace, dumped: set[int], finding: Finding) -> Finding:
    """Ranks without a dump could overturn a vote."""
    if not (calls := waits.calls[finding.group, finding.seq]):
        return finding
    unknown = len(set(trace.groups[calls[0].group]) - dumped)
    outvoted = len(finding.culprits) + unknown >= len(calls) - len(finding.culprits)
    return replace(finding, culprits=[]) if unknown and outvoted else finding


def _cycles_through_unlisted_groups(waits: Waits, evidence: Evidence) -> list[Finding]:
    """A group's first call waits for a member that no dump names. If every candidate is stuck
    behind the callers, there is a cycle whichever it is."""
    for side in split(map(waits.call_of, waits.awaited), position):
        call = side[0]
        if call.group in evidence.guessed_groups and call.seq == 1:
            candidates = set(evidence.dumped).difference(ranks_of(side))
            if candidates and candidates <= waits.behind(ranks_of(side)):
                groups = {**waits.groups, call.group: evidence.dumped}
                assumed = Waits(replace(waits.trace, groups=groups), waits.ranks)
                caveat = (
                    f"The dumps do not list the members of {name_group(call.group)}; "
                    f"it is assumed to include some of {name(candidates)}."
                )
                cycles = find_cycles(assumed, set(), patient=False)
                return [replace(cycle, seen=[*cycle.seen, caveat]) for cycle in cycles]
    return []


def _absent(waits: Waits, dumped: set[int], side: Side) -> Finding:
    call, callers = side[0], ranks_of(side)
    away = sorted(_away(waits, side))
    if not dumped.issuperset(away):  # the peer of a send or recv
        return _undecided(waits, side, f"{name(away, 'has', 'have')} no dump")
    waiting = sorted(waits.behind(away) | set(callers))
    causes = [
        f"{name(away, 'was', 'were')} slow or stuck after the last call shown. A stack says which.",
        f"{name(away)} had finished or failed, or {name(callers)} made a call too many: uneven "
        "data, or a branch on the rank. Then no timeout is long enough.",
    ]
    blamed = len(away) <= len(waiting)
    seen = queued_behind(waits, side)
    if call.state == "failed":
        seen.append(
            "Gloo has retired the call, as it does after a timeout. In a healthy job, dumps taken "
            "at different moments look the same."
        )
    wanted = "the matching call" if call.point_to_point else "it"
    return Finding(
        kind="absent-rank",
        certainty="likely",
        headline=f"{name(callers)} called {describe(call)} and {name(away)} had not issued "
        f"{wanted} ({place(call)})",
        group=call.group,
        seq=call.seq,
        culprits=away if blamed else [],
        waiting=waiting,
        sites=[*_last_calls(waits, away), *marks(waits, side)],
        seen=[*seen, "Dumps show neither what a rank did between calls nor whether it came later."],
        likely=advice.ranked(causes if blamed else causes[::-1]),
        help=f"read what {name(away)} printed last. {advice.STACKS} "
        + (lessons.RANK0_VALIDATION if blamed else lessons.PAIRING),
    )


def _last_calls(waits: Waits, ranks: list[int]) -> list[Mark]:
    last: list[Collective] = [c for rank in ranks for c in waits.ranks[rank].collectives[-1:]]
    return [
        Mark(ranks=ranks_of(side), site=call.site, note=f"last call: {call.op}, {place(call)}")
        for side in split(last, lambda call: (call.site, position(call)))
        if (call := side[0])
    ]


def _unfinished(waits: Waits, evidence: Evidence, trace: Trace, side: Side) -> Finding:
    """Every member that is known has issued the call."""
    call = side[0]
    members = () if call.point_to_point else trace.groups[call.group]
    if missing := sorted(set(members).difference(evidence.dumped)):
        return _undecided(waits, side, f"{name(missing, 'has', 'have')} no dump")
    if call.group == DEFAULT_GROUP and trace.world_size is None and not call.point_to_point:
        return _undecided(waits, side, "there may be ranks without a dump")
    if call.group in evidence.guessed_groups:
        return _undecided(waits, side, "the dumps do not list the group's members")
    calls = waits.calls[position(call)]
    return Finding(
        kind="stalled-collective",
        certainty="unknown" if _done_elsewhere(waits, call) else "likely",
        headline=f"{name(ranks_of(calls))} all issued {describe(call)}, and it is unfinished on "
        f"{name(ranks_of(side))} ({place(call)})",
        group=call.group,
        seq=call.seq,
        waiting=ranks_of(side),
        sites=marks(waits, calls),
        seen=["No rank is absent, and ops and sizes agree.", *queued_behind(waits, side)],
        likely=advice.ranked(
            [
                "the network or a GPU failed, or an earlier kernel never ended.",
                "the ranks disagree on the root or the splits, which dumps do not record.",
                "the job was healthy, and the dumps caught this call in flight.",
            ]
        ),
        help="check the root, then the network."
        if trace.backend == "gloo"
        else advice.TEST_TRANSPORT,
    )


def _undecided(waits: Waits, side: Side, gap: str) -> Finding:
    call = side[0]
    return Finding(
        kind="absent-rank",
        certainty="unknown",
        headline=f"{name(ranks_of(side), 'waits', 'wait')} in {describe(call)} ({place(call)}), "
        f"and {gap}",
        group=call.group,
        seq=call.seq,
        waiting=ranks_of(side),
        sites=marks(waits, side),
        seen=["No dump shows a member that has not issued it.", *queued_behind(waits, side)],
        likely=advice.ranked(
            [
                "a member that the dumps do not show never issued it. A rank that dies, or is "
                "stuck holding the GIL, writes no dump.",
                "the network or a GPU failed.",
            ]
        ),
        help=f"add any other dumps, and the job's log. {advice.STACKS}",
    )


def describe_dumps(trace: Trace, evidence: Evidence, findings: list[Finding]) -> list[str]:
    note = f"Read the dumps of {name(evidence.dumped)}."
    if missing := sorted(set(range(len(trace.ranks))).difference(evidence.dumped)):
        note += f" There is none for {name(missing)}."
    if not findings:
        calls = sum(len(rank.collectives) for rank in trace.ranks)
        note += f" None of their {count(calls, 'call')} is unfinished or mismatched."
        if trace.backend in (None, "gloo"):
            note += " Gloo records no send or recv, and marks a call that timed out as finished."
    return [note]
