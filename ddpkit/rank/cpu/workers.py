"""Carrying the swap into processes that start as a new Python, such as DataLoader workers."""

import multiprocessing.spawn
import multiprocessing.util
import sys
from collections.abc import Callable
from typing import Any

from ddpkit.rank import internals

_PROGRAM = """\
import multiprocessing, sys
sys.path[:] = path
multiprocessing.current_process()._config["tempdir"] = folder
from ddpkit.rank.cpu.swap import swap_in_worker
swap_in_worker(count, current)
"""


def swap_workers(count: int, current: int) -> None:
    def prepare(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        folder = multiprocessing.util.get_temp_dir()  # which says whether the user has been told
        given = {"path": sys.path, "folder": folder, "count": count, "current": current}
        return original(name) | {"ddpkit": _RunWhenUnpickled(given)}

    internals.wrap(multiprocessing.spawn, "get_preparation_data", prepare)


class _RunWhenUnpickled:
    """A child unpickles this before it imports the script, whose top level may use the GPU."""

    def __init__(self, variables: dict[str, object]) -> None:
        self._variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_PROGRAM, self._variables)
