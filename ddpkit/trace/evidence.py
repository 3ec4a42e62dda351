"""What a log or a dump says beyond queues. None means that it does not say.

`rank` is global. `printed_rank` is the number inside a message, which counts within its group.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Literal, TypeVar

from ddpkit.trace import ops
from ddpkit.trace.records import Site, Timeout

Stack = tuple[Site, ...]  # innermost first
SymptomKind = Literal["peer lost", "watchdog stuck", "unfinished reduction", "reached barrier"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Wait(Timeout):
    """A rank gave up on a collective."""

    backend: Literal["nccl", "gloo"] = "nccl"
    rank_assumed: bool = False  # `rank` is the printed rank, as the log gives no other
    description: str | None = None  # of the group
    group_ambiguous: bool = False  # another group may print the same name
    ran_ms: int | None = None
    at: float | None = None  # seconds into the year, by its node's clock
    stack: Stack = ()  # where it was issued

    @property
    def torch_op(self) -> str | None:
        return self.op and ops.from_log(self.op).name

    @property
    def group_size(self) -> int | None:
        """Two ops give it away, as the ratio of their element counts."""
        counts = {
            "_ALLGATHER_BASE": (self.numel_out, self.numel_in),
            "_REDUCE_SCATTER_BASE": (self.numel_in, self.numel_out),
        }
        whole, part = counts.get(self.op or "", (None, None))
        return whole // part if whole and part and whole % part == 0 else None

    @property
    def queued_behind(self) -> int | None:
        if self.last_enqueued is None or self.seq is None or self.last_enqueued < self.seq:
            return None
        return self.last_enqueued - self.seq

    def as_timeout(self) -> Timeout:
        return Timeout(**{each.name: getattr(self, each.name) for each in fields(Timeout)})


@dataclass(frozen=True, slots=True, kw_only=True)
class DumpSignal:
    """A live rank heard of a timeout. The counters are the default group's, whichever hung."""

    rank: int | None
    source: int | None = None  # the rank that timed out
    last_enqueued: int | None = None
    last_completed: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Traceback:
    rank: int | None
    stack: Stack
    error: str | None  # None when the log ends, or another traceback starts, before its last line
    after_timeout: bool = field(default=False, compare=False)  # a second copy is no later


@dataclass(frozen=True, slots=True, kw_only=True)
class Symptom:
    """A message that says what happened to a rank, and nothing about the others."""

    rank: int | None
    kind: SymptomKind
    printed_rank: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class MissedBarrier:
    """The verdict of monitored_barrier, in its group's numbering."""

    rank: int | None
    absent: tuple[int, ...]
    timeout_ms: int


@dataclass(frozen=True, slots=True, kw_only=True)
class FailedStart:
    rank: int | None
    stage: Literal["connect", "clients", "store barrier", "communicator"]
    joined: int | None = None
    expected: int | None = None
    first_group: bool = False  # so `expected` is the world size


@dataclass(frozen=True, slots=True, kw_only=True)
class Fingerprint:
    printed_rank: int
    seq: int | None
    op: str
    shape: str | None
    dtype: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Disagreement:
    """Debug mode compared a rank's call with a peer's, which old releases do not print."""

    rank: int | None
    own: Fingerprint
    peer: Fingerprint | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Exit:
    """torchrun's word on one process. With no code, it was alive until torchrun ended it."""

    pid: int
    code: int | None = None
    rank: int | None = None
    local_rank: int | None = None

    @property
    def first_rank(self) -> int | None:
        """The lowest rank on its node."""
        if self.rank is None or self.local_rank is None:
            return None
        return max(0, self.rank - self.local_rank)


Fact = Wait | DumpSignal | Traceback | Symptom | MissedBarrier | FailedStart | Disagreement | Exit
F = TypeVar("F", bound=Fact)


@dataclass(frozen=True, slots=True)
class Run:
    """One start of a job."""

    facts: tuple[Fact, ...]
    files: tuple[str, ...] = ()

    def all(self, kind: type[F]) -> list[F]:
        return [fact for fact in self.facts if isinstance(fact, kind)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    runs: tuple[Run, ...] = ()
    dumped: tuple[int, ...] = ()  # the ranks that left a Flight Recorder dump
    guessed_groups: tuple[str, ...] = ()  # only the members that used them are known
    notes: tuple[str, ...] = ()  # about the input, such as files that were skipped
