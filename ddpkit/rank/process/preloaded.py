"""Keeping the modules that the fork server has imported from standing in for the user's own."""

import os
import sys
import sysconfig
from collections.abc import Collection, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from itertools import takewhile
from types import ModuleType

_STDLIB = sysconfig.get_path("stdlib")

_preloaded: set[str] = set()  # the top-level modules that a new Python would not have
_not_from_torch: set[str] = set()  # those of them that `import torch` would not bring either


def note_preloaded(at_start: Collection[str], with_torch: Collection[str]) -> None:
    names = {name for name in sys.modules if "." not in name and _origin(name)}
    _preloaded.update(names.difference(at_start, ["torch", "ddpkit"]))
    _not_from_torch.update(_preloaded.difference(with_torch))


def forget_shadowed() -> None:
    """Forget each module that a folder at the front of `sys.path` has its own of."""
    folders = list(takewhile(lambda folder: folder != _STDLIB, sys.path))
    for name in _preloaded & sys.modules.keys():
        found = PathFinder.find_spec(name, folders)
        if found and found.has_location and not _is_same(found, sys.modules[name]):
            _take_package(name)


def defer_standard_modules() -> None:
    """Have `import` search for those that only ddpkit needed, since `sys.path` may yet change."""
    names = _not_from_torch & sys.stdlib_module_names & sys.modules.keys()
    sys.meta_path.insert(0, _Deferred({name: _take_package(name) for name in names}))


class _Deferred(MetaPathFinder, Loader):
    """Hands back a preloaded module when the search finds its file, so that there is one copy."""

    def __init__(self, packages: dict[str, dict[str, ModuleType]]) -> None:
        self._packages = packages

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        found = PathFinder.find_spec(name) if name in self._packages else None
        if found and _is_same(found, self._packages[name][name]):
            found.loader = self
            return found
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update(self._packages.pop(module.__name__))


def _origin(name: str) -> str | None:
    """A built-in or frozen module has no file, and nothing can shadow it."""
    spec = getattr(sys.modules[name], "__spec__", None)
    return spec.origin if spec and spec.has_location else None


def _is_same(found: ModuleSpec, module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or ""
    return os.path.realpath(found.origin or "") == os.path.realpath(file)


def _take_package(name: str) -> dict[str, ModuleType]:
    members = [each for each in sys.modules if each == name or each.startswith(name + ".")]
    return {each: sys.modules.pop(each) for each in members}
