"""The views that a live world and a loaded trace have in common."""

from abc import ABC, abstractmethod

from ddpkit.diagnosis import Report, diagnose
from ddpkit.trace import Trace, file
from ddpkit.views.queues import Queues
from ddpkit.views.watchdog import WatchdogLog, watchdog_log


class Inspector(ABC):
    @abstractmethod
    def snapshot(self) -> Trace:
        """Where every rank stands, and what it has issued."""

    def _snapshot_with_stacks(self) -> Trace:
        """Like `snapshot`, with a fresh stack for waiting ranks too, which takes a round trip."""
        return self.snapshot()

    def queues(self) -> Queues:
        """Each rank's unfinished collectives, oldest first: `queues()[0]` is rank 0's list."""
        return Queues.of(self.snapshot())

    def diagnose(self) -> Report:
        """The verdict: what the queues prove, and on which rank and line."""
        return diagnose(self.snapshot())

    def watchdog_log(self) -> WatchdogLog:
        """What NCCL's watchdog would print for this hang, as text that is marked as simulated."""
        return watchdog_log(self.snapshot())

    def save(self, path: file.FilePath) -> None:
        """Write a trace for `ddpkit.load`."""
        file.write(self._snapshot_with_stacks(), path)
