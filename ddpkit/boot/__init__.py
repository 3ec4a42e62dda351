"""What runs in the processes of a job that ddpkit did not start.

It needs only the standard library of Python 3.8, and imports neither torch nor the rest of ddpkit.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType

from .imports import when_imported

C10D = "torch.distributed.distributed_c10d"
WATCH_VARIABLE = "DDPKIT_WATCH"  # the monitor's settings, as JSON
RECORD_VARIABLE = "DDPKIT_RECORD"  # the recorder's folder

_PR_SET_PTRACER = 0x59616D61


def pass_on(variable: str, value: str) -> None:
    """Have every Python process that is started from now on call `start`."""
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
    path = os.environ.get("PYTHONPATH")
    if folder not in (path or "").split(os.pathsep):
        os.environ["PYTHONPATH"] = folder + os.pathsep + path if path else folder
    os.environ[variable] = value


def start() -> None:
    """Nothing more happens in a process that never joins a group."""
    if settings := os.environ.get(WATCH_VARIABLE):
        _admit_monitor(settings)
        when_imported(C10D, lambda c10d: _watch(c10d, settings))
    if folder := os.environ.get(RECORD_VARIABLE):
        when_imported(C10D, lambda _: _record(folder))


def _watch(c10d: ModuleType, settings: str) -> None:
    from .agent import watch_groups

    watch_groups(c10d, settings)


def _record(folder: str) -> None:
    __import__("ddpkit.record")
    sys.modules["ddpkit.record"].start(folder)


def _admit_monitor(settings: str) -> None:
    """Yama lets only a process's ancestors read it, and the one process that it names."""
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as scope:
            is_restricted = scope.read().strip() == "1"
    except OSError:
        return
    if is_restricted:
        import ctypes
        import json

        monitor = json.loads(settings)
        if monitor["host"] == os.uname().nodename:
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(monitor["pid"]), 0, 0, 0)
