"""Who waits for whom, and who can never move again."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from ddpkit.diagnosis.pairing import Need, Pairing
from ddpkit.diagnosis.streams import as_devices_run_them
from ddpkit.trace import STARTUP, Collective, RankSnapshot, Trace


class Waits(Pairing):
    """The wait-for graph of a trace.

    `ranks` replaces the trace's own, to look at the moment of a timeout. By then even a rank that
    might have woken by itself counts as blocked. A `partial` trace may lack ranks or early calls.
    """

    def __init__(
        self, trace: Trace, ranks: Sequence[RankSnapshot] | None = None, partial: bool = False
    ) -> None:
        on_devices = as_devices_run_them(ranks or trace.ranks, trace.groups, trace.since)
        super().__init__(on_devices, trace.groups, trace.since)
        self.trace = trace
        self.partial = partial
        self.at_timeout = ranks is not None
        self.awaited = {rank.rank: calls for rank in self.ranks if (calls := rank.awaited)}

    def call_of(self, rank: int) -> Collective:
        return self.awaited[rank][0]

    def is_blocked(self, rank: int) -> bool:
        """It moves only if another rank does."""
        if not (calls := self.awaited.get(rank)):
            return False
        if self.ranks[rank].may_wake and not self.at_timeout:
            return all(map(self._is_past_saving, calls))
        return not any(self.need(call).met for call in calls)

    def _is_past_saving(self, call: Collective) -> bool:
        """The wait has no deadline, and no other thread can bring back a rank that has left."""
        endless = (call.blocking and call.op != "monitored_barrier") or call.iteration
        need = self.need(call)
        return bool(endless) and not need.any_one and any(map(self.has_left, need.absent))

    def is_moving(self, rank: int) -> bool:
        """It will go on with no help from the user or from another rank."""
        state = self.ranks[rank].state
        return state in ("running", "delayed") or (state == "waiting" and not self.is_blocked(rank))

    def has_ended(self, rank: int, cell: int | None) -> bool:
        """It came to the end of that cell. A rank that was never given the cell has not."""
        snapshot = self.ranks[rank]
        return self.has_left(rank) or (snapshot.state == "idle" and cell in snapshot.finished_cells)

    def has_left(self, rank: int) -> bool:
        """It has ended for good, and by its own choice."""
        snapshot = self.ranks[rank]
        destroyed = snapshot.left_at is not None and not snapshot.failure
        return snapshot.exited or (destroyed and not self._is_regrouping)

    @cached_property
    def _is_regrouping(self) -> bool:
        """A rank that has destroyed its default group may yet join the next one."""
        return any(call.group == STARTUP for rank in self.ranks for call in rank.queue)

    def is_gone(self, rank: int, cell: int | None) -> bool:
        return self.ranks[rank].state in ("failed", "dead") or self.has_ended(rank, cell)

    @cached_property
    def _crowds(self) -> dict[tuple[tuple[Need, ...], int | None], set[int]]:
        """Blocked ranks, by what they need. This keeps the graph small in a large world."""
        crowds = defaultdict(set)
        for rank, calls in self.awaited.items():
            if self.is_blocked(rank):
                crowds[tuple(map(self.need, calls)), self.ranks[rank].cell].add(rank)
        return crowds

    @cached_property
    def stuck(self) -> set[int]:
        """The blocked ranks that nothing the other ranks do can release."""
        stuck: set[int] = set().union(*self._crowds.values())

        def can_finish(need: Need, cell: int | None) -> bool:
            may_come = (r not in stuck and not self.is_gone(r, cell) for r in need.absent)
            return not need.mismatched and (any(may_come) if need.any_one else all(may_come))

        while freed := [
            crowd
            for (needs, cell), crowd in self._crowds.items()
            if crowd <= stuck and any(can_finish(need, cell) for need in needs)
        ]:
            stuck.difference_update(*freed)
        return stuck

    def ahead_of(self, ranks: Iterable[int]) -> set[int]:
        """Every rank that these wait for, directly or through others."""
        return _reach(set(ranks), self._edges)

    def behind(self, ranks: Iterable[int]) -> set[int]:
        """Every rank that waits for these, directly or through others."""
        return _reach(set(ranks), [(absent, crowd) for crowd, absent in self._edges])

    @cached_property
    def _edges(self) -> list[tuple[set[int], set[int]]]:
        return [
            (crowd, set().union(*(need.absent for need in needs)))
            for (needs, _), crowd in self._crowds.items()
        ]

    def undecided(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` whose next call may still tip a vote."""
        return [rank for rank in ranks if self.is_moving(rank)]

    def awaited_idle(self) -> set[int]:
        """Ranks that others wait for, and that the user has not given the code to."""
        waiters = [rank for rank in self.awaited if rank not in self.stuck]
        return {rank for rank in self.ahead_of(waiters) if self.ranks[rank].state == "idle"}


def _reach(start: set[int], edges: list[tuple[set[int], set[int]]]) -> set[int]:
    reached: set[int] = set()
    frontier = start
    while frontier:
        found = set().union(*(ends for sources, ends in edges if not sources.isdisjoint(frontier)))
        frontier = found - reached
        reached |= found
    return reached
