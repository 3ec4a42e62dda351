"""Debug PyTorch distributed hangs from Jupyter."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ddpkit.explaining import explain

__all__ = ["explain"]

# Each name is imported on first use, so that `import ddpkit` loads neither torch nor Jupyter.
_HOMES = {"explain": "ddpkit.explaining"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ddpkit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
