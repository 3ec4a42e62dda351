"""Which ranks a log shows to exist, and which of them it accounts for."""

from ddpkit.trace.evidence import DumpSignal, Exit, FailedStart, Run, Wait
from ddpkit.trace.records import DEFAULT_GROUP

_MOST_RANKS = 1 << 17


class KnownRanks:
    """The ranks of one run. `complete` says that torchrun listed a process for each."""

    def __init__(self, run: Run) -> None:
        self.exits = run.all(Exit)
        named = [fact.rank for fact in run.facts] + [s.source for s in run.all(DumpSignal)]
        named += [each.local_rank for each in self.exits]
        # Ranks count from 0, so every rank below a named one exists too.
        least = 1 + max((rank for rank in named if rank is not None), default=-1)

        sizes = {wait.group_size for wait in run.all(Wait) if wait.group == DEFAULT_GROUP}
        sizes |= {start.expected for start in run.all(FailedStart) if start.first_group}
        sizes.discard(None)
        size = sizes.pop() if len(sizes) == 1 else None
        self.world_size = size if size and least <= size <= _MOST_RANKS else None

        # torchrun lists its own node's processes only, so this never proves a world size.
        self.known = range(self.world_size or max(least, min(len(self.exits), _MOST_RANKS)))
        self.complete = bool(self.known) and len(self.exits) == len(self.known)
        self.terminated = sum(each.code is None for each in self.exits)
