"""A live world, as its dashboard reads it: cheaply, and without keeping it open."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from ddpkit.control.arguments import Ranks
from ddpkit.control.comparison import compare, compare_variables
from ddpkit.control.rewind import tell_outcome
from ddpkit.control.state import WorldState
from ddpkit.diagnosis import Report
from ddpkit.diagnosis.comparison import Comparison
from ddpkit.errors import StateError
from ddpkit.trace import Trace
from ddpkit.trace.faults import Fault


class Steerable(Protocol):
    """The calls of a World that the dashboard's buttons make."""

    world_size: int

    def snapshot(self) -> Trace: ...
    def step(self, ranks: Ranks = None, *, wait: bool = True) -> Trace: ...
    def pause(self, ranks: Ranks = None, *, wait: bool = True) -> Trace: ...
    def resume(self, ranks: Ranks = None, *, wait: bool = True) -> Trace: ...
    def delay(self, rank: int, seconds: float) -> Fault: ...
    def remove(self, fault: Fault) -> None: ...
    def rewind(self, *, wait: bool = True) -> Trace: ...
    def cancel(self) -> None: ...
    def restart(self) -> None: ...


W = TypeVar("W", bound=Steerable)


class DashboardState(NamedTuple):
    """All that one refresh draws. Its trace holds only the last few of the finished calls."""

    trace: Trace
    report: Report
    faults: tuple[Fault, ...] = ()


class DashboardSource:
    """Reads a world through its restarts. `state_of` gives None once the world is closed."""

    def __init__(self, world: W, state_of: Callable[[W], WorldState | None]) -> None:
        self.world_size = world.world_size
        self._world = reference = weakref.ref(world)

        def current() -> WorldState | None:
            return None if (alive := reference()) is None else state_of(alive)

        self._current = current
        self._judged: tuple[object, Report] | None = None
        self.hide_verdict = self._state.settings.hide_verdict

    @property
    def closed(self) -> bool:
        """Whether it is gone for good. A world that restarts has no ranks only for a moment."""
        return self._current() is None

    @property
    def world(self) -> Steerable:
        if (world := self._world()) is None:
            raise StateError("This world is closed.")
        return world

    def version(self) -> object:
        return self._state.version()

    def read(self) -> DashboardState:
        state = self._state
        trace = state.trace(brief=True)
        return DashboardState(trace, self._report(state, trace), state.faults)

    def whole_trace(self, all_stacks: bool = False) -> Trace:
        return self._state.trace(all_stacks=all_stacks)

    def output(self) -> list[str]:
        return self._state.recent_output()

    def compare(self, expression: str, timeout: float) -> Comparison:
        return compare(self._state, expression, list(range(self.world_size)), timeout)

    def variables(self, timeout: float) -> Comparison:
        return compare_variables(self._state, list(range(self.world_size)), timeout)

    def await_rewind(self) -> str | None:
        """Wait for a rewound run to stop, and say how it went. None if another has replaced it."""
        state = self._state
        run = state.latest_run
        while not state.wait_until_settled(1):
            pass
        return tell_outcome(state) if state.latest_run is run else None

    @property
    def _state(self) -> WorldState:
        if (state := self._current()) is None:
            raise StateError("This world is closed.")
        return state

    def _report(self, state: WorldState, brief: Trace) -> Report:
        """The verdict. A brief trace shows that there is one, and its details are read once."""
        report = state.report(brief)
        if not report.findings and any(rank.cell is not None for rank in brief.ranks):
            return replace(report, warnings=[])
        gist = [
            (finding.headline, finding.culprits, finding.waiting) for finding in report.findings
        ]
        key = (state, brief.since, gist)
        if self._judged is None or self._judged[0] != key:
            self._judged = (key, state.report(state.trace()))
        return self._judged[1]
