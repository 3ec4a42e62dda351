"""Environment variables that a script sets before `import torch`, which a rank has long done."""

import builtins
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

_READ_AT_IMPORT = re.compile(r"(OMP|GOMP|KMP|MKL|OPENBLAS|ATEN|PYTORCH|TORCH\w*?)_\w+")
_READ_LATER = re.compile(r"TORCH_(NCCL|FR)_\w+|TORCH_HOME|PYTORCH_NVML_\w+|\w+_ALLOC_CONF")
_THREAD_COUNTS = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")  # in torch's order of precedence


def set_thread_count() -> None:
    counts = (os.environ.get(name, "") for name in _THREAD_COUNTS)
    if threads := next((int(count) for count in counts if count.isdigit() and int(count)), 0):
        torch.set_num_threads(threads)


def apply_at_torch_import() -> None:
    """When the script first imports torch, honour what it has set, or say that it came too late."""
    before, original = dict(os.environ), builtins.__import__

    def import_(name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] == "torch" and builtins.__import__ is import_:
            builtins.__import__ = original
            _apply(before)
        return original(name, *args, **kwargs)

    builtins.__import__ = import_


def _apply(before: Mapping[str, str]) -> None:
    changed = {name for name, value in os.environ.items() if before.get(name) != value}
    if changed.intersection(_THREAD_COUNTS):
        set_thread_count()
    for name in sorted(changed.difference(_THREAD_COUNTS)):
        if _READ_AT_IMPORT.fullmatch(name) and not _READ_LATER.fullmatch(name):
            print(
                f"ddpkit: torch was imported before the script set {name}, so it may have no "
                "effect. Set it in the shell instead.",
                file=sys.stderr,
            )
