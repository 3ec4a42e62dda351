"""Putting together the several lines that tell of one timeout, or of one process."""

from dataclasses import fields, replace
from operator import attrgetter

from ddpkit.trace.evidence import Exit, Fact, Wait
from ddpkit.trace.incidents import Incident

_FIELDS = [each.name for each in fields(Wait)]
_values = attrgetter(*_FIELDS)


def is_repeat(first: Wait, second: Wait) -> bool:
    """Whether two lines tell of one timeout. Each line has only some of its fields."""
    if first.seq != second.seq or first.backend != second.backend:
        return False
    pairs = (
        (first.rank, second.rank),
        (first.group, second.group),
        (first.op, second.op),
        (first.ran_ms, second.ran_ms),
        (first.numel_in, second.numel_in),
    )
    return not [a for a, b in pairs if a != b and a is not None and b is not None]


def merged(first: Wait, second: Wait) -> Wait:
    """The first, with its gaps filled from the second."""
    known = _values(first)
    pairs = zip(known, _values(second), strict=True)
    filled = tuple([b if a is None or a is False or a == () else a for a, b in pairs])
    return first if filled == known else Wait(**dict(zip(_FIELDS, filled, strict=True)))


def merged_exit(first: Exit | None, second: Exit) -> Exit:
    """torchrun speaks of a process as it ends, and again in its summary, which has its rank."""
    if first is None:
        return second
    return replace(
        first if second.rank is None else second,
        signalled=first.terminated or second.terminated,
        root_cause=first.root_cause or second.root_cause,
        announced=first.announced or second.announced,
    )


def after_timeout(fact: Fact) -> Fact:
    return replace(fact, after_timeout=True) if isinstance(fact, Incident) else fact
