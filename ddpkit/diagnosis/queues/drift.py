"""Where the ranks first fell out of step, which can be long before they hang.

A call too many pairs up with the peers' next one if their ops and sizes happen to agree. From then
on each call meets the wrong partner, and the line that finally hangs is innocent.
"""

from dataclasses import replace

from ddpkit.diagnosis.queues.guesses import parting
from ddpkit.diagnosis.queues.pairing import Pairing
from ddpkit.diagnosis.queues.sides import Side, describe, ranks_of, split
from ddpkit.diagnosis.report import Finding, FindingKind, Mark
from ddpkit.trace import Collective
from ddpkit.trace.issuers import Issuer
from ddpkit.trace.words import name_ranks

_KINDS: tuple[FindingKind, ...] = ("collective-mismatch", "argument-mismatch", "missing-collective")


def with_drift(pairing: Pairing, finding: Finding) -> Finding:
    """The finding, with the earlier call that put its ranks out of step if there is one."""
    if finding.kind not in _KINDS or finding.seq is None:
        return finding
    extra = None
    for seq in range(finding.seq - 1, 0, -1):
        calls = pairing.calls.get((finding.group, seq), [])
        if pairing.is_past(calls) or len({(_line(call), call.visit) for call in calls}) < 2:
            break
        extra = _extra_call(pairing, calls) or extra
    if extra is None:
        return finding

    side, met = extra
    call, who = side[0], name_ranks(ranks_of(side))
    if any(mark.site == call.site and call.rank in mark.ranks for mark in finding.sites):
        return finding  # it is shown already
    note = f"seq {call.seq}, where the ranks fell out of step"
    cause = parting(pairing.ranks, pairing.calls[call.group, call.seq], [])
    assert call.site is not None
    assert met.site is not None
    other_line = f"line {met.site.line}" if met.site.file == call.site.file else met.site
    return replace(
        finding,
        sites=[*finding.sites, Mark(ranks=ranks_of(side), site=call.site, op=call.op, note=note)],
        seen=[
            *finding.seen,
            f"At seq {call.seq}, {describe(call)} on {who} paired with the call at "
            f"{other_line}, which {who} reached only afterwards.",
        ],
        likely=cause.likely,
        help=cause.help,
    )


def _line(call: Collective) -> object:
    return (call.site, call.callers, call.issuer)


def _extra_call(pairing: Pairing, calls: list[Collective]) -> tuple[Side, Collective] | None:
    """A side whose next call is the one that the other side has just made.

    Ranks that meet from different lines on purpose never go on to each other's line.
    """
    sides = split(calls, _line)
    if len(sides) != 2 or any(call.issued_by is Issuer.JOIN or call.site is None for call in calls):
        return None
    for side, other in sides, sides[::-1]:
        me, met = side[0], other[0]
        later = (call for call in pairing.ranks[me.rank].collectives if call.id > me.id)
        moved_on = next((c for c in later if c.group == me.group and _line(c) != _line(me)), None)
        if moved_on and (_line(moved_on), moved_on.visit) == (_line(met), met.visit):
            return side, met
    return None
