"""A live world, as its dashboard reads it: cheaply, and without keeping it open."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ddpkit.control.comparison import Comparison, compare_variables
from ddpkit.control.session import Session
from ddpkit.diagnosis import Report
from ddpkit.errors import StateError
from ddpkit.trace import Trace
from ddpkit.trace.faults import Fault
from ddpkit.wire import journal

if TYPE_CHECKING:
    from ddpkit.control.world import World

_LOCATE_PATIENCE = 0.1


class Glance(NamedTuple):
    """The trace holds the queues and the last few finished calls, however long the run."""

    trace: Trace
    report: Report
    faults: tuple[Fault, ...] = ()


class Feed:
    def __init__(self, world: World) -> None:
        self.world_size = world.world_size
        self.hide_verdict = world._session.hide_verdict
        self._world = weakref.ref(world)
        self._judged: tuple[object, Report] | None = None

    @property
    def closed(self) -> bool:
        """For good. A world that is restarting has no ranks either, but only for a moment."""
        world = self._world()
        return world is None or world._closed

    @property
    def world(self) -> World:
        if (world := self._world()) is None:
            raise StateError("This world is closed.")
        return world

    def stamp(self) -> object:
        """It changes with everything but the clocks and the line of a running rank."""
        session = self.world._session
        crew = session.crew
        with crew.lock:
            headers = [link.history.header for link in crew.links]
            return (session, crew.stirs, headers, session.monitor.patient)

    def glance(self) -> Glance:
        session = self.world._session
        crew = session.crew
        with crew.lock:
            running = [link for link in crew.links if link.activity() == journal.RUNNING]
            crew.locate(running, _LOCATE_PATIENCE)
            session.require_open()
            trace = crew.trace(brief=True)
            if any(rank.site and rank.site.file not in crew.sources for rank in trace.ranks):
                crew.trace()  # reads the files
            timeout_in = session.monitor.timeout_in()
            trace = replace(trace, timeout_in=timeout_in, sources=dict(crew.sources))
            faults = tuple(crew.faults)
        return Glance(trace, self._report(session, trace), faults)

    def output(self) -> list[str]:
        return self.world._session.recent_output()

    def variables(self, timeout: float) -> Comparison:
        return compare_variables(self.world._session, list(range(self.world_size)), timeout)

    def _report(self, session: Session, brief: Trace) -> Report:
        """A brief trace shows that there is a finding. Its full story is worked out once."""
        report = session.report(brief)
        if not report.findings and any(rank.cell is not None for rank in brief.ranks):
            return replace(report, warnings=[])
        gist = [
            (finding.headline, finding.culprits, finding.waiting) for finding in report.findings
        ]
        key = (session, brief.since, gist)
        if self._judged is None or self._judged[0] != key:
            self._judged = (key, session.report(session.trace()))
        return self._judged[1]
