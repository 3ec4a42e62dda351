"""What an exercise asks for, and what is seen of an attempt at it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ddpkit.diagnosis.report import FindingKind


class NotYet(Exception):
    """The attempt falls short. The arguments are the reason, then any lines of detail."""


@dataclass(frozen=True)
class Call:
    """A call of a watched function. Tensors, lists and the values of dicts are nested tuples."""

    arguments: tuple[Any, ...]
    result: Any


@dataclass(frozen=True, kw_only=True)
class Tally:
    """What one rank did in a trial."""

    steps: int  # optimizer steps that changed a weight
    weights: str  # a digest of them at the end
    finite: bool
    calls: Mapping[str, list[Call]]  # by the function's name


# Takes each rank's tally, and says what was achieved or raises NotYet.
Goal = Callable[[list[Tally]], str]


@dataclass(frozen=True)
class Trial:
    """One run of the learner's code."""

    source: str  # it calls the functions that the notebook defines
    steps: int  # the fewest optimizer steps that count as training
    goal: Goal | None = None
    may_raise: tuple[str, ...] = ()  # the errors that are allowed to end the job


@dataclass(frozen=True, kw_only=True)
class Exercise:
    """Later trials move the fault, so that a fix cannot be fitted to one rank or one batch."""

    trials: list[Trial]
    world_size: int = 4
    watched: tuple[str, ...] = ()
    replicas: tuple[tuple[int, ...], ...] = ((0, 1, 2, 3),)  # ranks whose weights must agree
    # What a finding means in this exercise, by its kind and the op of a call in it.
    remarks: Mapping[tuple[FindingKind, str], str] = field(default_factory=dict)


def calls_of(name: str, tallies: list[Tally]) -> list[Call]:
    """The calls of one watched function, on all ranks."""
    return [call for tally in tallies for call in tally.calls[name]]


def numbers(value: object) -> list[float]:
    """The numbers in an argument or a result, however the learner has packed them."""
    if isinstance(value, tuple):
        return [number for item in value for number in numbers(item)]
    return [value] if isinstance(value, int | float) else []
