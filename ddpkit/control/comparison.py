"""An expression's value on every rank, side by side."""

import pickle
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ddpkit.control.session import Session
from ddpkit.diagnosis.sides import minority
from ddpkit.display import Displayed
from ddpkit.errors import RankError, StateError, UsageError
from ddpkit.wire import messages as m


class Side(NamedTuple):
    """Ranks on which a part has one value. With no digest, its content could not be read."""

    ranks: list[int]
    words: str
    digest: str | None


@dataclass(frozen=True)
class Part:
    """A tensor or a plain value within the expression's."""

    path: str
    sides: list[Side]

    @property
    def differs(self) -> bool:
        # Unreadable objects may print a rank or a handle and still be alike.
        return len({side.digest for side in self.sides}) > 1

    @property
    def odd(self) -> list[int]:
        return minority(side.ranks for side in self.sides) if self.differs else []


@dataclass(frozen=True, repr=False)
class Comparison(Displayed, view="comparison"):
    """`errors` holds, by rank, why a rank gave no value."""

    expression: str
    errors: Mapping[int, str]
    _parts: list[Part]

    @property
    def agree(self) -> bool:
        """Every rank gave a value, and all of it was found equal, bit for bit."""
        sides = [part.sides for part in self._parts]
        return not self.errors and all(len(each) == 1 and each[0].digest for each in sides)

    @property
    def differing(self) -> list[str]:
        """The paths of the parts that differ, such as the keys of a state dict."""
        return [part.path or self.expression for part in self._parts if part.differs]

    @property
    def odd(self) -> list[int]:
        """The ranks that are in the minority on some part. An even split has none."""
        return sorted({rank for part in self._parts for rank in part.odd})


def compare(session: Session, expression: str, ranks: list[int], timeout: float) -> Comparison:
    if not isinstance(expression, str):
        raise UsageError(f'compare takes source text, as in "model", not {expression!r}.')
    return _gather(session, expression, "parts", ranks, timeout)


def compare_variables(session: Session, ranks: list[int], timeout: float) -> Comparison:
    """Every variable that the frame of each rank can see."""
    return _gather(session, "globals()", "variables", ranks, timeout)


@dataclass(frozen=True)
class _Reducer:
    """Unpickles as a function of `ddpkit.rank.summary`, which would import torch here."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"ddpkit.rank.summary:{self.name}",)


def _gather(
    session: Session, expression: str, reducer: str, ranks: list[int], timeout: float
) -> Comparison:
    answers = session.ask(ranks, m.Evaluate(expression, pickle.dumps(_Reducer(reducer))), timeout)
    errors = {rank: answer.error for rank, answer in answers.items() if answer.error}
    if len(errors) == len(answers):
        first = answers[ranks[0]]
        kind = StateError if first.silent else RankError
        raise kind(f"No rank could evaluate {expression!r}. On rank {ranks[0]}: {first.error}")

    values = {rank: pickle.loads(answers[rank].value) for rank in ranks if rank not in errors}
    parts = []
    for path in dict.fromkeys(path for value in values.values() for path in value):
        sides: dict[object, Side] = {}
        for rank, value in values.items():
            words, digest = value.get(path, ("(absent)", "absent"))
            sides.setdefault(digest or words, Side([], words, digest)).ranks.append(rank)
        parts.append(Part(path, list(sides.values())))
    return Comparison(expression, errors, parts)
