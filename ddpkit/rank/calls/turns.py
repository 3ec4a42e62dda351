"""Counting the sends or recvs of each tag, in memory that does not grow with the tags."""

from bisect import bisect_right
from math import inf


class TurnCounts:
    """A count for every tag. The step is often the tag, so a run of equal counts is one entry."""

    def __init__(self) -> None:
        self._starts: list[float] = [-inf]  # the first tag of each run
        self._counts = [0]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, tag: int) -> int:
        return self._counts[bisect_right(self._starts, tag) - 1]

    def __setitem__(self, tag: int, count: int) -> None:
        first, end = bisect_right(self._starts, tag - 1), bisect_right(self._starts, tag + 1)
        runs = [(tag, count)] * (count != self[tag - 1])
        runs += [(tag + 1, self[tag + 1])] * (count != self[tag + 1])
        self._starts[first:end] = [start for start, _ in runs]
        self._counts[first:end] = [each for _, each in runs]
