"""From the messages of one file to segments: stretches that cannot span a restart."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace

from ddpkit.errors import ReadError
from ddpkit.readers import limits
from ddpkit.readers.logs.grammar import (
    CallStack,
    Counters,
    Frame,
    Launch,
    Message,
    SummaryEntry,
    TracebackEdge,
)
from ddpkit.trace import DEFAULT_GROUP, Site
from ddpkit.trace.evidence import Exit, Fact, Traceback, Wait

_LAUNCHER = ("distributed/launcher/api.py", "distributed/run.py", "distributed/launch.py")
# How far back a repeat is looked for among one rank's timeouts, which keeps reading linear.
_RECENT = 16

Speaker = tuple[int | None, int | None]  # the global rank or, failing that, the printed one


@dataclass
class LogSegment:
    file: str
    waits: dict[Speaker, list[Wait]] = field(default_factory=dict)
    facts: dict[Fact, None] = field(default_factory=dict)  # an ordered set
    exits: dict[int, Exit] = field(default_factory=dict)  # by pid
    code: dict[Site, str] = field(default_factory=dict)

    @property
    def all_waits(self) -> list[Wait]:
        return [wait for waits in self.waits.values() for wait in waits]


def segments(file: str, messages: Iterable[Message]) -> list[LogSegment]:
    reader = _Reader(file)
    for message in messages:
        reader.add(message)
    reader.cut()
    return reader.done


def _speaker(rank: int | None, printed_rank: int | None) -> Speaker:
    return (None, printed_rank) if rank is None else (rank, None)


class _Reader:
    def __init__(self, file: str) -> None:
        self.done: list[LogSegment] = []
        self._segment = LogSegment(file)
        self._frames: dict[int | None, deque[Site]] = defaultdict(
            lambda: deque(maxlen=limits.STACK_FRAMES)
        )
        self._entry = SummaryEntry(None, None)
        self._torchrun_failed = False
        self._latest: float | None = None
        self._kept = 0

    def add(self, message: Message) -> None:
        match message:
            case Launch():
                self.cut()
            case Frame(rank, site, code):
                self._frames[rank].appendleft(site)
                if code:
                    self._segment.code[site] = code
            case TracebackEdge(rank, error):
                self._end_traceback(rank, error)
            case SummaryEntry():
                self._entry = message
            case Exit():
                self._add_exit(message)
            case Counters():
                self._add_counters(message)
            case CallStack(tags, stack):
                if waits := self._segment.waits.get(_speaker(tags.rank, None)):
                    waits[-1] = replace(waits[-1], stack=stack)
            case Wait():
                self._add_wait(message)
            case _:
                self._add_fact(message)

    def cut(self) -> None:
        for rank in list(self._frames):
            self._end_traceback(rank, None, may_cut=False)
        self._start_segment()

    def _start_segment(self) -> None:
        segment = self._segment
        if segment.waits or segment.facts or segment.exits:
            self.done.append(segment)
            self._segment = LogSegment(segment.file)
        self._torchrun_failed, self._latest = False, None

    def _count(self) -> None:
        self._kept += 1
        if self._kept > limits.MESSAGES:
            raise ReadError(f"it holds over {limits.MESSAGES:,} distinct errors: pass part of it")

    def _add_fact(self, fact: Fact, may_cut: bool = True) -> None:
        if self._torchrun_failed and may_cut:
            self._start_segment()
        if fact not in self._segment.facts:
            self._count()
            self._segment.facts[fact] = None

    def _end_traceback(self, rank: int | None, error: str | None, may_cut: bool = True) -> None:
        stack = tuple(self._frames.pop(rank, ()))
        if stack and not any(site.file.endswith(_LAUNCHER) for site in stack):
            late = bool(self._segment.waits) and not self._torchrun_failed
            traceback = Traceback(rank=rank, stack=stack, error=error, after_timeout=late)
            self._add_fact(traceback, may_cut)

    def _add_exit(self, message: Exit) -> None:
        in_summary = message.code is not None and message.local_rank is None
        if in_summary:
            message = replace(message, rank=self._entry.rank, local_rank=self._entry.local_rank)
            self._entry = SummaryEntry(None, None)
        elif self._torchrun_failed and message.pid not in self._segment.exits:
            self._start_segment()  # another node's torchrun, or the next run's
        known = self._segment.exits.get(message.pid)
        if known is None:
            self._count()
        if known is None or message.rank is not None:
            self._segment.exits[message.pid] = message
        self._torchrun_failed |= message.code is not None

    def _add_wait(self, wait: Wait) -> None:
        speaker = _speaker(wait.rank, wait.printed_rank)
        if self._torchrun_failed or self._is_later_run(wait, speaker):
            self._start_segment()
        self._latest = wait.at or self._latest
        waits = self._segment.waits.setdefault(speaker, [])
        for index in range(max(0, len(waits) - _RECENT), len(waits)):
            if is_repeat(waits[index], wait):
                waits[index] = merged(waits[index], wait)
                return
        self._count()
        waits.append(wait)

    def _is_later_run(self, wait: Wait, speaker: Speaker) -> bool:
        """A timeout ends the job, and the next one takes a whole timeout to come about."""
        gap = abs(wait.at - self._latest) if wait.at and self._latest else 0
        if wait.timeout_ms and 1000 * gap > wait.timeout_ms:
            return True
        earlier = self._segment.waits.get(speaker, [])[-_RECENT:]
        if wait.rank is None or wait.seq is None or any(is_repeat(w, wait) for w in earlier):
            return False
        # Its next timeout in this run could only be for a call that it had already queued.
        return wait.op is not None and any(
            (old.seq, old.op) == (wait.seq, wait.op)
            or (old.group == DEFAULT_GROUP and wait.seq > (old.last_enqueued or wait.seq))
            for old in earlier
        )

    def _add_counters(self, counters: Counters) -> None:
        tags = counters.tags
        counted = Wait(
            rank=tags.rank,
            printed_rank=tags.printed_rank,
            group=tags.group,
            description=tags.description,
            group_ambiguous=tags.group_ambiguous,
            seq=counters.seq,
            op=None,
            timeout_ms=None,
            last_enqueued=counters.last_enqueued,
            last_completed=counters.last_completed,
            at=tags.at,
        )
        self._add_wait(counted)


def is_repeat(first: Wait, second: Wait) -> bool:
    """Whether two lines tell of one timeout. Each line has only some of its fields."""
    pairs = (
        (first.rank, second.rank),
        (first.group, second.group),
        (first.op, second.op),
        (first.ran_ms, second.ran_ms),
        (first.numel_in, second.numel_in),
    )
    same_call = (first.backend, first.seq) == (second.backend, second.seq)
    return same_call and all(a is None or b is None or a == b for a, b in pairs)


def merged(first: Wait, second: Wait) -> Wait:
    gaps = (each.name for each in fields(Wait) if getattr(first, each.name) is None)
    return replace(
        first,
        **{name: getattr(second, name) for name in gaps},
        stack=first.stack or second.stack,
        group_ambiguous=first.group_ambiguous or second.group_ambiguous,
    )
