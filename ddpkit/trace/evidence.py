"""What a log or a dump says beyond queues. None means that it does not say.

`rank` is global. `printed_rank` is the number inside a message, which counts within its group.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal, TypeVar

from ddpkit.trace.records import Site, Timeout

Stack = tuple[Site, ...]  # innermost first


@dataclass(frozen=True, slots=True, kw_only=True)
class Wait(Timeout):
    """A rank gave up on a collective."""

    backend: Literal["nccl", "gloo"] = "nccl"
    rank_assumed: bool = False  # `rank` is the printed rank, as the log gives no other
    group_ambiguous: bool = False  # another group may print the same name
    ran_ms: int | None = None
    at: float | None = None  # seconds into the year, by its node's clock
    stack: Stack = ()  # where it was issued

    def as_timeout(self) -> Timeout:
        return Timeout(**{field.name: getattr(self, field.name) for field in fields(Timeout)})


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
    after_timeout: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Symptom:
    """A message that says what happened to a rank, and nothing about the others."""

    rank: int | None
    kind: Literal["peer lost", "watchdog stuck", "unfinished reduction", "reached barrier"]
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


Fact = (
    Wait | DumpSignal | Traceback | Symptom | MissedBarrier | FailedStart | Disagreement | Exit
)
F = TypeVar("F", bound=Fact)


@dataclass(frozen=True, slots=True)
class Run:
    """One start of a job. torchrun's exits are kept by node, since pids and local ranks repeat."""

    facts: tuple[Fact, ...]
    nodes: tuple[tuple[Exit, ...], ...] = ()
    files: tuple[str, ...] = ()

    def all(self, kind: type[F]) -> list[F]:
        return [fact for fact in self.facts if isinstance(fact, kind)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    runs: tuple[Run, ...] = ()
    dumped: tuple[int, ...] = ()  # the ranks that left a Flight Recorder dump
    guessed_groups: tuple[str, ...] = ()  # only the members that used them are known
    notes: tuple[str, ...] = ()  # about the input, such as files that were skipped
