"""The views that a live world and a loaded trace have in common."""

from abc import ABC, abstractmethod

from ddpkit.diagnosis import Report, diagnose
from ddpkit.trace import Collective, Trace


class Inspector(ABC):
    @abstractmethod
    def snapshot(self) -> Trace:
        """Where every rank stands, and what it has issued."""

    def _snapshot_with_stacks(self) -> Trace:
        """Like `snapshot`, with a fresh stack for waiting ranks too, which takes a round trip."""
        return self.snapshot()

    def queues(self) -> tuple[list[Collective], ...]:
        """Each rank's unfinished collectives, oldest first."""
        return tuple(rank.queue for rank in self.snapshot().ranks)

    def diagnose(self) -> Report:
        """The verdict: what the queues prove, and on which rank and line."""
        return diagnose(self.snapshot())
