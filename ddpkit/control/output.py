"""What the ranks print, with equal lines folded into one."""

import math
import time
from collections import Counter, deque
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from ddpkit.trace import Failure
from ddpkit.trace.words import count, ranges
from ddpkit.wire.messages import Ended

_HOLD = 0.3  # how long a line waits for its twins from other ranks
_TIE = 0.05  # lines this close together have no order worth showing
_MOST_PENDING = 24_000  # lines, shared out among the ranks; older ones are dropped
_LONGEST_LINE = 10_000
_LOOKAHEAD = 20
_RECENT = 1000


class Line(NamedTuple):
    stream: str
    text: str  # with its label


_Queue = deque[tuple[float, bytes]]  # each line with the time that it came


class Output:
    """The lines, values and errors that no one has been shown yet, in bounded memory."""

    def __init__(self, world_size: int) -> None:
        self.recent: deque[Line] = deque(maxlen=_RECENT)
        self._share = _MOST_PENDING // world_size
        self._pending: dict[str, list[_Queue]] = {
            stream: [deque(maxlen=self._share) for _ in range(world_size)]
            for stream in ("stdout", "stderr")
        }
        self._partial: dict[tuple[int, str], bytes] = {}
        self._unshown: deque[Line] = deque(maxlen=_MOST_PENDING)
        self._dropped = 0
        self._values: dict[int, str] = {}
        self._failures: dict[int, Failure] = {}

    @property
    def has_unshown(self) -> bool:
        return bool(self._unshown or self._failures)

    def feed(self, rank: int, stream: str, data: bytes) -> None:
        *lines, rest = (self._partial.pop((rank, stream), b"") + data).split(b"\n")
        if rest:
            rest = rest[rest.rfind(b"\r", 0, -1) + 1 :]  # a progress bar's earlier states
            self._partial[rank, stream] = rest[: _LONGEST_LINE + 1]
        pending, now = self._pending[stream][rank], time.monotonic()
        self._dropped += max(len(pending) + len(lines) - self._share, 0)
        pending.extend((now, _final(line)) for line in lines[-self._share :])

    def add_ending(self, rank: int, ended: Ended) -> None:
        """Keep the value or the error that a rank's cell ended with."""
        if ended.shown is not None:
            self._values[rank] = ended.shown
        if ended.failure:
            self._failures[rank] = ended.failure

    def fold(self, speakers: Collection[int], everything: bool = False) -> None:
        """Let go of the lines that all `speakers` have printed, or that have waited long enough.

        With `everything`, nothing is held back, and the values of cells follow the lines.
        """
        if everything:
            for rank, stream in list(self._partial):
                self.feed(rank, stream, b"\n")
        overdue = math.inf if everything else time.monotonic() - _HOLD
        for stream in self._pending:
            self._fold(stream, set(speakers), overdue)
        if everything:
            self._emit_values()

    def _fold(self, stream: str, speakers: set[int], overdue: float) -> None:
        turns: Counter[int] = Counter()
        while queues := {rank: queue for rank, queue in enumerate(self._pending[stream]) if queue}:
            heads: dict[bytes, list[int]] = {}
            for rank, queue in queues.items():
                heads.setdefault(queue[0][1], []).append(rank)
            complete = len(heads) == 1 and queues.keys() >= speakers
            if not complete and all(queue[0][0] > overdue for queue in queues.values()):
                return
            line = _first(heads, queues, turns)
            turns.update(heads[line])
            for rank in heads[line]:
                queues[rank].popleft()
            self._emit(stream, heads[line], _decode(line))

    def _emit_values(self) -> None:
        values, self._values = self._values, {}
        for text in dict.fromkeys(values[rank] for rank in sorted(values)):
            for line in text.splitlines():
                self._emit("stdout", [rank for rank in values if values[rank] == text], line)

    def take_failures(self) -> dict[int, Failure]:
        """The errors that no caller has shown yet, by rank."""
        failures, self._failures = self._failures, {}
        return dict(sorted(failures.items()))

    def take(self) -> tuple[list[Line], int]:
        """The lines that no caller has shown yet, and how many were dropped before them."""
        lines, dropped = list(self._unshown), self._dropped
        self._unshown.clear()
        self._dropped = 0
        return lines, dropped

    def clear(self) -> None:
        self.take()
        self.recent.clear()

    def _emit(self, stream: str, ranks: list[int], text: str) -> None:
        line = Line(stream, f"[{ranges(ranks)}] {text}")
        self._dropped += len(self._unshown) == self._unshown.maxlen
        self._unshown.append(line)
        self.recent.append(line)


def _first(
    heads: dict[bytes, list[int]],
    queues: dict[int, _Queue],
    turns: Counter[int],
) -> bytes:
    """The oldest line, unless another rank is about to come to it. At a tie, ranks take turns."""
    if len(heads) == 1:
        return next(iter(heads))
    later = {
        line
        for queue in queues.values()
        for _, line in islice(queue, 1, _LOOKAHEAD)
        if line != queue[0][1]
    }
    ready = {line: heads[line][0] for line in heads.keys() - later or heads}
    oldest = min(queues[rank][0][0] for rank in ready.values())
    tied = [line for line, rank in ready.items() if queues[rank][0][0] < oldest + _TIE]
    return min(tied, key=lambda line: (turns[ready[line]], ready[line]))


def _final(line: bytes) -> bytes:
    """What a terminal would be left showing."""
    line = line.rstrip(b"\r")
    return line[line.rfind(b"\r") + 1 :][: _LONGEST_LINE + 1]


def _decode(line: bytes) -> str:
    cut = f" … (cut at {count(_LONGEST_LINE, 'byte')})" if len(line) > _LONGEST_LINE else ""
    return line[:_LONGEST_LINE].decode(errors="replace") + cut
