"""Splitting ranks into sides, and the words for what each side did."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from ddpkit.diagnosis.queues.pairing import Pairing
from ddpkit.diagnosis.report import Mark
from ddpkit.trace import STARTUP, Collective, RankSnapshot
from ddpkit.trace.issuers import Issuer
from ddpkit.trace.words import count, name_group, name_ranks, ordinal

Side = list[Collective]


def split(calls: Iterable[Collective], key: Callable[[Collective], Hashable]) -> list[Side]:
    """Group calls by `key`, the smallest side first."""
    sides: dict[Hashable, Side] = {}
    for call in sorted(calls, key=lambda call: call.rank):
        sides.setdefault(key(call), []).append(call)
    return sorted(sides.values(), key=len)


def ranks_of(calls: Iterable[Collective]) -> list[int]:
    return sorted({call.rank for call in calls})


def describe(call: Collective) -> str:
    """The call in the user's terms: `all_reduce for gradient bucket 0 of iteration 3`."""
    if call.op == "send":
        return f"send to rank {call.peer}"
    if call.op == "recv":
        return "recv from any rank" if call.peer is None else f"recv from rank {call.peer}"
    if call.issued_by is Issuer.BUFFER_BROADCAST:
        return "DDP's buffer broadcast"
    if call.iteration:
        return f"{call.op} for {call.issuer} of iteration {call.iteration}"
    within = call.via if call.issued_by is Issuer.USER else call.issuer
    return f"{call.op} inside {within}" if within else call.op


def place(call: Collective) -> str:
    """`default group, seq 4`."""
    if call.point_to_point:
        return name_group(call.group) + (f", tag {call.tag}" if call.tag else "")
    if call.group == STARTUP:
        return "start-up"
    if call.op == "new_group":
        return f"the {ordinal(call.seq or 1)} group created"
    return f"{name_group(call.group)}, seq {call.seq}"


def passes(rank: RankSnapshot, other: Collective) -> int:
    """How often `rank` has made the call that `other` is making."""
    same = (other.site, other.callers, other.issuer)
    for call in reversed(rank.collectives):
        if (call.site, call.callers, call.issuer) == same:
            return call.visit or 0
    return 0


def passes_note(rank: RankSnapshot, other: Collective) -> str:
    made = passes(rank, other)
    if not made or other.site is None or made >= (other.visit or 0):
        return ""
    return f"after {count(made, 'pass', 'passes')} of line {other.site.line}"


def marks(pairing: Pairing, calls: Sequence[Collective]) -> list[Mark]:
    """One mark for each line that these calls stand on, the smallest side first."""
    sides = split(calls, lambda c: (c.site, c.op, c.group, c.issuer, c.via, c.signature, c.visit))
    several_groups = len({call.group for call in calls}) > 1
    found = []
    for side in sides:
        call, ranks = side[0], ranks_of(side)
        rivals = (other[0] for other in sides if other[0].site != call.site)
        note = next(filter(None, (passes_note(pairing.ranks[call.rank], r) for r in rivals)), "")
        if not note and (call.visit or 0) > 1:
            note = f"on {'its' if len(ranks) == 1 else 'their'} {ordinal(call.visit or 0)} pass"
        if several_groups:
            note = f"{name_group(call.group)}, {note}".rstrip(", ")
        if call.via and call.via not in describe(call):
            note = f"inside {call.via}, {note}".rstrip(", ")
        found.append(Mark(ranks=ranks, site=call.site, op=call.op, note=note))
    return found


def matched_before(call: Collective, partial: bool) -> str:
    """What is known of the queue ahead of the first call that went wrong."""
    if partial or call.seq is None or call.seq == 1 or call.op == "new_group":
        return ""
    return f"seq {'1' if call.seq == 2 else f'1-{call.seq - 1}'} matched on all ranks. "


def queued_behind(pairing: Pairing, calls: Sequence[Collective]) -> list[str]:
    """Sentences such as `ranks 1-3 have 7 more collectives queued behind it`."""

    def depth(call: Collective) -> int:
        queue = pairing.ranks[call.rank].queue
        return sum(other.group == call.group and other.id > call.id for other in queue)

    return [
        f"{name_ranks(ranks_of(side), 'has', 'have')} "
        f"{count(depth(side[0]), 'more collective')} queued behind it."
        for side in split(calls, depth)
        if depth(side[0])
    ]
