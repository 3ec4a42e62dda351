"""Debug PyTorch distributed hangs from Jupyter."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddpkit.errors import DdpkitError, RankError, ReadError, StateError, UsageError
from ddpkit.sleeping import sleep

if TYPE_CHECKING:
    from ddpkit.checking import check
    from ddpkit.control.schedule import Schedule
    from ddpkit.control.world import World, spawn
    from ddpkit.explaining import explain
    from ddpkit.launching import launch
    from ddpkit.recording import load

__all__ = [
    "DdpkitError",
    "RankError",
    "ReadError",
    "Schedule",
    "StateError",
    "UsageError",
    "World",
    "check",
    "explain",
    "launch",
    "load",
    "sleep",
    "spawn",
]

# Each name is imported on first use, so that `import ddpkit` loads neither torch nor Jupyter.
_HOMES = {
    "Schedule": "ddpkit.control.schedule",
    "World": "ddpkit.control.world",
    "check": "ddpkit.checking",
    "explain": "ddpkit.explaining",
    "launch": "ddpkit.launching",
    "load": "ddpkit.recording",
    "spawn": "ddpkit.control.world",
}


def __getattr__(name: str) -> Any:
    if name == "record":
        return import_module("ddpkit.record")
    if name not in _HOMES:
        raise AttributeError(f"module 'ddpkit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: Any) -> None:
    """Register `%%ranks`. Importing ddpkit in IPython does this too."""
    import_module("ddpkit.magics").register(shell)


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)
