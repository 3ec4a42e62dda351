"""The views that a live world and a loaded trace have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from ddpkit.diagnosis import Report, diagnose
from ddpkit.trace import Trace, file
from ddpkit.views.chrome import chrome_trace
from ddpkit.views.queues import Queues
from ddpkit.views.stacks import Stacks
from ddpkit.views.watchdog import WatchdogLog, watchdog_log

# matplotlib and ipywidgets are slow to import, so each waits for the view that needs it.
if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ddpkit.control.feed import Feed
    from ddpkit.views.dashboard import Dashboard


class Inspector(ABC):
    _dashboard: Dashboard | None = None

    @abstractmethod
    def snapshot(self) -> Trace:
        """Where every rank stands, and what it has issued."""

    def queues(self) -> Queues:
        """Each rank's unfinished collectives, oldest first: `queues()[0]` is rank 0's list."""
        return Queues.of(self.snapshot())

    def stacks(self) -> Stacks:
        """All ranks' Python stacks, merged where they agree."""
        return Stacks(self._snapshot_with_stacks())

    def diagnose(self) -> Report:
        """The verdict: what the queues prove, and on which rank and line."""
        return diagnose(self.snapshot())

    def timeline(self) -> Figure:
        """How each rank spent the latest cell, and who kept whom waiting."""
        from ddpkit.views.timeline import draw

        return draw(self.snapshot())

    def watchdog_log(self) -> WatchdogLog:
        """What NCCL's watchdog would print for this hang, as text that is marked as simulated."""
        return watchdog_log(self.snapshot())

    def dashboard(self) -> Dashboard:
        """The verdict, the controls, the grid and the tabs. It follows a live world by itself."""
        from ddpkit.control.feed import Glance
        from ddpkit.views.dashboard import Dashboard

        feed = self._feed()
        if self._dashboard is None:
            self._dashboard = Dashboard(feed or Glance(self.snapshot(), self.diagnose()))
        return self._dashboard

    def save(self, path: file.FilePath) -> None:
        """Write a trace for `ddpkit.load`, or to a path that ends in .html a report to read."""
        trace = self._snapshot_with_stacks()
        if file.as_path(path).suffix.lower() in (".html", ".htm"):
            from ddpkit.views.page import page

            feed = self._feed()
            file.write_atomically(path, page(trace, diagnose(trace), feed.output() if feed else []))
        else:
            file.write(trace, path)

    def export_chrome_trace(self, path: file.FilePath) -> None:
        """Write the timeline in Chrome's trace format, which Perfetto opens."""
        file.write_atomically(path, chrome_trace(self.snapshot()))

    def _snapshot_with_stacks(self) -> Trace:
        """Like `snapshot`, with a fresh stack for waiting ranks too, which takes a round trip."""
        return self.snapshot()

    def _feed(self) -> Feed | None:
        """Only a live world has one."""
        return None
