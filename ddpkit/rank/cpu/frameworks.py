"""Frameworks that pick the device themselves, and would run alone or give up without a GPU."""

import importlib.machinery
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ddpkit.rank import internals
from ddpkit.rank.cpu.notice import say_once


def swap_frameworks() -> None:
    os.environ["ACCELERATE_USE_CPU"] = "true"
    sys.meta_path.insert(0, _PatchOnImport())


def _accelerate(init: Callable[..., None], state: Any, cpu: bool = False, **options: Any) -> None:
    init(state, True, **options)


def _lightning(init: Callable[..., None], runner: Any, *args: Any, **options: Any) -> None:
    if options.get("accelerator", "auto") in ("auto", "cuda", "gpu"):
        say_once()
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        options |= {"accelerator": "cpu", "devices": devices, "num_nodes": 1}
    init(runner, *args, **options)


# By module: the class whose constructor is wrapped, and the wrapper.
_PATCHES: dict[str, tuple[str, Callable[..., None]]] = {
    "accelerate.state": ("PartialState", _accelerate),
    "lightning.fabric": ("Fabric", _lightning),
    "lightning.pytorch": ("Trainer", _lightning),
    "pytorch_lightning": ("Trainer", _lightning),
}


class _PatchOnImport:
    """Importing a framework just to patch it would cost every script seconds."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            internals.wrap(spec.loader, "exec_module", _execute_and_patch)
        return spec


def _execute_and_patch(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    execute(module)
    name, wrapper = _PATCHES[module.__name__]
    if hasattr(module, name):
        internals.wrap(getattr(module, name), "__init__", wrapper)
