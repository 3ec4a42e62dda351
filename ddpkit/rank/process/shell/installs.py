"""Ranks share one environment, so only one of them may run a command that installs into it."""

import fcntl
import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_INSTALLS = re.compile(r"\b(pip[\d.]*|conda|mamba|micromamba)['\"]? .*\b(un)?install\b")


class Installs:
    """Lets the first rank that comes to an install run it, while the others wait for its end."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._cell = self._count = 0

    def begin_cell(self, cell: int) -> None:
        self._cell, self._count = cell, 0

    @contextmanager
    def once(self, command: str) -> Iterator[bool]:
        """Whether this rank is to run `command`."""
        if not _INSTALLS.search(command):
            yield True
            return
        self._count += 1
        entry = f"{self._cell} {self._count} {command!r}\n"
        with (self._scratch / "installs").open("a+") as done:
            fcntl.flock(done, fcntl.LOCK_EX)
            done.seek(0)
            yield entry not in done.readlines()
            done.write(entry)
        importlib.invalidate_caches()
