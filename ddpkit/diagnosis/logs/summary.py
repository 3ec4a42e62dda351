"""Who was where when a run timed out, as far as its log shows."""

from collections.abc import Iterator, Sequence

from ddpkit.diagnosis.logs.incidents import Incidents
from ddpkit.diagnosis.logs.own_output import OwnOutput
from ddpkit.diagnosis.logs.phrases import (
    Stacks,
    by_product,
    call_name,
    issued_from,
    known,
    place,
    queue_facts,
    waited,
    who,
)
from ddpkit.diagnosis.logs.places import heads, places, representative
from ddpkit.diagnosis.report import Finding, FindingKind
from ddpkit.trace import DEFAULT_GROUP
from ddpkit.trace.evidence import DumpSignal, Fact, FailedStart, Folded, Run, Wait
from ddpkit.trace.incidents import ModelMismatch, TransportError
from ddpkit.trace.known_ranks import KnownRanks
from ddpkit.trace.words import count, name_many

# torchrun ends the rest when the first rank dies, so many silent ranks may only have been late.
_WAITERS_PER_SUSPECT = 10


class TimeoutSummary:
    """The timeouts of one run, by collective, and what is known of the ranks without one."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.known_ranks = KnownRanks(run)
        self.stacks = Stacks(run)
        self.waits = heads(run.all(Wait))
        self.places = places(self.waits, self.stacks)
        self.first = representative(self.places[0])
        self.own_output = OwnOutput(run, self.first)
        self.folded = max((each.count for each in run.all(Folded)), default=0)
        self._one_group = self.in_one_group(self.waits)
        self.group_size = self._group_size()

        timed_out = set(known(wait.rank for wait in self.waits))
        # Their own lines are missing, but a dump signal says that they timed out.
        self.signalling = known({s.source for s in run.all(DumpSignal)} - timed_out)
        timed_out.update(self.signalling)
        lost: list[Fact] = [*run.symptoms("peer lost"), *run.all(TransportError)]
        self.cut_off = known({each.rank for each in lost} - timed_out)
        # A rank whose watchdog thread is stuck cannot report, so its silence says nothing.
        self.muted = any(each.rank not in timed_out for each in run.symptoms("watchdog stuck"))
        # Ranks that said that they had not issued the call, and those that said that they had.
        self.behind, self.joined = self._answers_to_dump_signal(timed_out)
        self.waiting = sorted({*timed_out, *self.joined, *self.cut_off})
        all_shown = not self.folded and all(wait.rank is not None for wait in self.waits)
        heard = {*self.waiting, *self.behind}
        self.silent = [rank for rank in self.known_ranks.known if all_shown and rank not in heard]

    def _group_size(self) -> int | None:
        world_size = self.known_ranks.world_size
        if self.first.group == DEFAULT_GROUP:
            return world_size
        if not self._one_group:
            return None
        return self.first.group_size or (world_size if len(self.waits) == world_size else None)

    def _answers_to_dump_signal(self, timed_out: set[int]) -> tuple[list[int], list[int]]:
        first, seq = self.first, self.first.seq
        if (
            first.group != DEFAULT_GROUP
            or seq is None
            or first.point_to_point
            or len(self.places) > 1
        ):
            return [], []
        # Sends and recvs overwrite these counters with their own. A member cannot be further back
        # than the last call that was completed, so a lower number is one of those.
        floor = min(seq - 1, first.last_completed or seq) or -1
        answers = [
            s for s in self.run.all(DumpSignal) if s.last_enqueued and s.rank not in timed_out
        ]
        behind = (s for s in answers if floor <= (s.last_enqueued or 0) < seq)
        joined = (s for s in answers if (s.last_completed or 0) < seq <= (s.last_enqueued or 0))
        return known(s.rank for s in behind), known(s.rank for s in joined)

    @property
    def is_first_call(self) -> bool:
        return not self.first.point_to_point and (
            self.first.seq == 1 or self.first.last_completed == -1
        )

    @property
    def is_old_release(self) -> bool:
        """Tags of the global rank came with torch 2.2, as did the Flight Recorder."""
        return all(
            (wait.rank_assumed or wait.rank is None)
            and wait.printed_rank is not None
            and wait.backend == "nccl"
            and not wait.group
            and not wait.at
            for wait in self.waits
        )

    @property
    def peers_had_ended(self) -> bool:
        """torchrun had no process left but those that timed out, which must have had peers."""
        exits = self.known_ranks.exits
        if sum(each.announced for each in exits) != 1 or len(exits) > len(self.waits):
            return False
        if self.folded or self.behind or self.joined or self.signalling or self.muted:
            return False
        if len(self.waits) == 1:
            return True
        # Below a local rank, every other exists on the same node.
        return len(exits) == len(self.waits) <= max(e.local_rank or 0 for e in exits)

    @property
    def is_alone_among_many(self) -> bool:
        others = max(self.known_ranks.terminated, len(self.behind))
        return len(self.waits) == 1 and others > 1 and not self.folded and not self.signalling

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
        return in_default and whole and self._one_group

    def suspects(self) -> list[int]:
        """Ranks that said they had not issued the call, or the few that alone are silent."""
        if self.behind:
            return self.behind if len(self.behind) <= len(self.waiting) else []
        if self.muted or self.first.point_to_point:
            return []
        if self.own_output.moving_bar and self.silent == [0] and self._involves_everyone():
            return self.silent  # it is the rank that draws progress bars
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
        if self.first.seq is None or self.first.point_to_point or not self._one_group:
            return False
        if self.behind or self.own_output.shows_progress or len(self.waits) + len(self.joined) < 2:
            return False
        if self.group_size:
            return len(self.waits) + len(self.joined) == self.group_size
        everyone = len(self.waits) + len(self.joined) >= len(self.known_ranks.known)
        return self.known_ranks.complete and self._involves_everyone() and everyone

    def who_waited(self) -> str:
        call = call_name(self.first, self.stacks.any_of(self.waits))
        waits = self.places[0]
        return f"{who(waits)} {waited(waits)} in {call}{place(self.first)}"

    def finding(self, kind: FindingKind, headline: str) -> Finding:
        """A finding with the facts filled in, and no verdict yet."""
        first, stack = self.first, self.stacks.any_of(self.waits)
        return Finding(
            kind=kind,
            certainty="unknown",
            headline=headline,
            group=first.group,
            seq=first.seq,
            waiting=self.waiting,
            sites=self.stacks.marks(self.waits),
            seen=[*queue_facts(self.places[0], stack), *issued_from(first.stack), *self.context()],
        )

    def context(self) -> list[str]:
        incidents = Incidents(self.run).beside_timeouts(set(self.waiting))
        return [*self.own_output.sentences(), *incidents, *self._others(), *self._caveats()]

    def _others(self) -> Iterator[str]:
        if self.folded:
            yield "Ray's folded line hides which other ranks timed out, and in which calls."
        if self.signalling:
            yield f"A dump signal says that {name_many(self.signalling)} timed out as well."
        if self.first.awaited_peer is not None:
            peer = f"the group's rank {self.first.awaited_peer}"
            yield f"HCCL was waiting for {peer} (EI0002), which may have been waiting too."
        if self.behind:
            yield f"{name_many(self.behind, 'was', 'were')} alive, and had not enqueued it."
        if self.joined:
            yield f"{name_many(self.joined)} had enqueued it too, and had yet to time out."
        if self.cut_off:
            yield f"{name_many(self.cut_off)} lost the connection, as happens when a peer gives up."

        known_ranks = self.known_ranks
        alive = f"{count(known_ranks.terminated, 'other process', 'other processes')} still alive"
        silent = f"{name_many(self.silent)} reported no timeout"
        if self.peers_had_ended:
            yield "torchrun had no other process left to end, so any others on the node had exited."
        elif self.silent and known_ranks.complete and len(self.silent) == known_ranks.terminated:
            yield f"{silent}. torchrun found {alive} on the node."
        elif self.silent and known_ranks.complete:
            yield f"torchrun accounts for {len(known_ranks.exits):,} processes, and {silent}."
        elif self.silent:
            outside = "" if self._involves_everyone() else "outside the group, "
            yield f"{silent}: absent, {outside}ended too early to speak, or just not in this log."
        if not known_ranks.complete and not self.group_size and not known_ranks.world_size:
            yield "The log does not show how many ranks there are."

        failed = [each for each in known_ranks.exits if not each.terminated]
        blamed = max(failed, key=lambda each: each.root_cause, default=None)
        if blamed and blamed.rank in self.waiting and len(self.waiting) > 1:
            yield f'torchrun\'s "Root Cause", rank {blamed.rank}, is only the first to die.'

    def _caveats(self) -> Iterator[str]:
        if garbage := [error for error in self.run.all(ModelMismatch) if error.is_garbage]:
            yield by_product(garbage[0])
        if self.first.backend == "nccl2":
            yield "This back end prints no op or seq, so the calls may have differed."
        if self.group_size and self.first.group_size and self.first.group != DEFAULT_GROUP:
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
