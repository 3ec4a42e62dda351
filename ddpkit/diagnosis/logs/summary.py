"""Who was where when a run timed out, as far as its log shows."""

from collections.abc import Iterator, Sequence

from ddpkit.diagnosis.logs.phrases import (
    Stacks,
    call_name,
    known,
    place,
    queue_facts,
    waited,
    who,
)
from ddpkit.diagnosis.report import Finding, FindingKind
from ddpkit.diagnosis.votes import grouped
from ddpkit.trace import DEFAULT_GROUP
from ddpkit.trace.evidence import DumpSignal, FailedStart, Run, Symptom, Wait
from ddpkit.trace.known_ranks import KnownRanks
from ddpkit.trace.stacks import op_of
from ddpkit.trace.words import count, name_many

# torchrun ends the rest when the first rank dies, so many silent ranks may only have been late.
_WAITERS_PER_SUSPECT = 10


class TimeoutSummary:
    """The timeouts of one run, by collective, and what is known of the ranks without one."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.known_ranks = KnownRanks(run)
        self.stacks = Stacks(run)
        self.waits = _heads(run.all(Wait))
        self.places = _places(self.waits, self.stacks)
        first = self.places[0][0]
        self.group_size = first.group_size if self.in_one_group(self.waits) else None
        if first.group == DEFAULT_GROUP:
            self.group_size = self.known_ranks.world_size

        timed_out = set(known(wait.rank for wait in self.waits))
        self.cut_off = known(
            symptom.rank
            for symptom in run.all(Symptom)
            if symptom.kind == "peer lost" and symptom.rank not in timed_out
        )
        # A rank whose watchdog thread is stuck cannot report, so its silence says nothing.
        stuck = (each.rank for each in run.all(Symptom) if each.kind == "watchdog stuck")
        self.muted = any(rank not in timed_out for rank in stuck)
        self.behind: list[int] = []  # they said that they had not issued the call
        self.joined: list[int] = []  # they said that they had
        if first.group == DEFAULT_GROUP and first.seq is not None and len(self.places) == 1:
            enqueued = {s.rank: s.last_enqueued for s in run.all(DumpSignal) if s.last_enqueued}
            completed = {s.rank: s.last_completed for s in run.all(DumpSignal) if s.last_enqueued}
            for rank in known(enqueued.keys() - timed_out):
                if (enqueued[rank] or 0) < first.seq:
                    self.behind.append(rank)
                elif (completed[rank] or 0) < first.seq:
                    self.joined.append(rank)
        self.waiting = sorted({*timed_out, *self.joined, *self.cut_off})
        numbered = all(wait.rank is not None for wait in self.waits)
        heard = {*self.waiting, *self.behind}
        self.silent = [rank for rank in self.known_ranks.known if numbered and rank not in heard]

    def in_one_group(self, waits: Sequence[Wait]) -> bool:
        """Whether these waits are in one group, by its name or by ranks that fit the default."""
        unnamed = (wait for wait in waits if wait.group is None)
        return (
            all(
                wait.rank is not None and wait.printed_rank in (None, wait.rank) for wait in unnamed
            )
            and len({wait.group for wait in waits} - {None}) <= 1
            and not any(wait.group_ambiguous for wait in waits)
        )

    def _involves_everyone(self) -> bool:
        in_default = all(wait.group in (None, DEFAULT_GROUP) for wait in self.waits)
        whole = self.group_size in (None, len(self.known_ranks.known))
        return in_default and whole and self.in_one_group(self.waits)

    def suspects(self) -> list[int]:
        """Ranks that said they had not issued the call, or the few that alone are silent."""
        if self.behind:
            return self.behind if len(self.behind) <= len(self.waiting) else []
        if self.muted:
            return []
        few = len(self.silent) <= max(1, len(self.waiting) // _WAITERS_PER_SUSPECT)
        if (
            self.known_ranks.complete
            and self._involves_everyone()
            and few
            and len(self.waiting) > 1
        ):
            return self.silent
        return []

    def all_arrived(self) -> bool:
        """Gloo prints no seq, so its ranks may have been in different calls."""
        if self.waits[0].seq is None or self.behind or not self.in_one_group(self.waits):
            return False
        if self.group_size:
            return len(self.waits) + len(self.joined) == self.group_size
        return self.known_ranks.complete and self._involves_everyone() and not self.silent

    def who_waited(self) -> str:
        first = self.places[0][0]
        call = call_name(first, self.stacks.any_of(self.waits))
        return f"{who(self.waits)} {waited(first)} in {call}{place(first)}"

    def finding(self, kind: FindingKind, headline: str) -> Finding:
        """A finding with the facts filled in, and no verdict yet."""
        first = self.places[0][0]
        return Finding(
            kind=kind,
            certainty="unknown",
            headline=headline,
            group=first.group,
            seq=first.seq,
            waiting=self.waiting,
            sites=self.stacks.marks(self.waits),
            seen=[*queue_facts(self.places[0], self.stacks.any_of(self.waits)), *self.context()],
        )

    def context(self) -> list[str]:
        return [*self._others(), *self._caveats()]

    def _others(self) -> Iterator[str]:
        if self.behind:
            yield f"{name_many(self.behind, 'was', 'were')} alive, and had not enqueued it."
        if self.joined:
            yield f"{name_many(self.joined)} had enqueued it too, and had yet to time out."
        if self.cut_off:
            yield f"{name_many(self.cut_off)} lost the connection, as happens when a peer gives up."

        known_ranks = self.known_ranks
        alive = f"{count(known_ranks.terminated, 'other process', 'other processes')} still alive"
        silent = f"{name_many(self.silent)} reported no timeout"
        if self.silent and known_ranks.complete and len(self.silent) == known_ranks.terminated:
            yield f"{silent}. torchrun found {alive} on the node."
        elif self.silent and known_ranks.complete:
            yield f"torchrun accounts for {len(known_ranks.exits):,} processes, and {silent}."
        elif self.silent:
            outside = "" if self._involves_everyone() else "outside the group, "
            yield f"{silent}: absent, {outside}ended too early to speak, or just not in this log."
        if not known_ranks.complete and not self.group_size:
            yield "The log does not show how many ranks there are."

        blamed = next((each for each in known_ranks.exits if each.code is not None), None)
        if blamed and blamed.rank in self.waiting and len(self.waiting) > 1:
            yield f'torchrun\'s "Root Cause", rank {blamed.rank}, is only the first to die.'

    def _caveats(self) -> Iterator[str]:
        first = self.places[0][0]
        if self.group_size and first.group != DEFAULT_GROUP:
            yield f"The element counts show that the group has {self.group_size} ranks."
        if any(wait.rank_assumed for wait in self.waits):
            yield "This torch release names no group; ranks are read as the default group's."
        elif printed := known(w.printed_rank for w in self.waits if w.rank is None):
            yield f"The log prints {name_many(printed)} within a group, and no global rank."
        if any(not wait.stack and wait.backend == "nccl" for wait in self.waits) and (
            self.stacks.marks(self.waits)
        ):
            yield "A traceback shows where a waiting rank noticed, not where the fault was."
        if self.muted:
            yield "A watchdog thread got stuck as well, so a silent rank may have been waiting too."
        if failed := self.run.all(FailedStart):
            ranks = known(start.rank for start in failed)
            yield f"{name_many(ranks)} also logged a failed start-up."


def _heads(waits: list[Wait]) -> list[Wait]:
    """Each rank's earliest wait in each group. Later ones were only queued behind it."""
    queues = grouped(waits, lambda w: id(w) if w.rank is None else (w.rank, w.group))
    return [min(queue, key=lambda wait: wait.seq or 0) for queue in queues]


def _places(waits: list[Wait], stacks: Stacks) -> list[list[Wait]]:
    """Waits by collective. One whose group or op was not printed joins the only one that fits."""
    named: dict[int | None, set[str]] = {}
    for wait in waits:
        if wait.group:
            named.setdefault(wait.seq, set()).add(wait.group)

    ops = sorted({op for wait in waits if (op := wait.op or op_of(stacks.of(wait)))})

    def collective(wait: Wait) -> object:
        if wait.seq is None:
            return wait.op or op_of(stacks.of(wait)) or (ops[0] if len(ops) == 1 else None)
        groups = named.get(wait.seq, set())
        return wait.seq, wait.group or (min(groups) if len(groups) == 1 else None)

    places = grouped(waits, collective)
    return [sorted(each, key=lambda wait: (not wait.group, not wait.op)) for each in places]
