"""Warning where the user's code asks a tensor for its device, which the swap cannot hide.

The swap does not know which tensors would be on a GPU. So they all answer that they are on the CPU,
and code that tests the answer may take another path than on GPUs.
"""

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddpkit.rank import frames
from ddpkit.rank.cpu.notice import has_swapped

_FLAGS = ("is_cuda", "is_cpu")
_WARNING = (
    "the script tests which device a tensor is on. Under the CPU swap that is always the CPU, so "
    "it may have taken another branch than on GPUs"
)


def watch_device_tests(warn: Callable[[str], None]) -> None:
    @functools.cache
    def note(name: str, file: str, line: int) -> None:
        if name in _FLAGS or line in _lines_that_test(file):
            warn(_WARNING)

    for name in *_FLAGS, "device":
        setattr(torch.Tensor, name, _Watched(name, note))


class _Watched:
    """Not a property: torch knows an attribute by what the class gives for it, which must stay."""

    def __init__(self, name: str, note: Callable[[str, str, int], None]) -> None:
        self._name = name
        self._note = note
        self._original = getattr(torch.Tensor, name)

    def __get__(self, tensor: object, owner: type | None = None) -> Any:
        if tensor is not None and (caller := sys._getframe().f_back):
            file = caller.f_code.co_filename
            if not frames.is_library(file) and has_swapped():
                self._note(self._name, file, caller.f_lineno)
        return self._original.__get__(tensor, owner)

    def __set__(self, tensor: object, value: object) -> None:
        self._original.__set__(tensor, value)


@functools.cache
def _lines_that_test(file: str) -> set[int]:
    """Where a `.device` is compared with a kind of device, at once or through a variable."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return set()
    lines = set()
    for scope in ast.walk(tree):
        if isinstance(scope, ast.Module | ast.FunctionDef):
            nodes = list(_in_scope(scope))
            tested = [part for node in nodes if _names_a_kind(node) for part in ast.walk(node)]
            names = {part.id for part in tested if isinstance(part, ast.Name)}
            for node in nodes:
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in names:
                    tested += _attribute_chain(node.value)
            lines |= {part.end_lineno or 0 for part in tested if _is_device(part)}  # type: ignore[attr-defined]
    return lines


def _in_scope(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        if not isinstance(node, ast.FunctionDef):
            yield node
            yield from _in_scope(node)


def _names_a_kind(node: ast.AST) -> bool:
    texts = (str(part.value) for part in ast.walk(node) if isinstance(part, ast.Constant))
    return isinstance(node, ast.Compare) and any(t.startswith(("cuda", "cpu")) for t in texts)


def _attribute_chain(node: ast.AST) -> Iterator[ast.AST]:
    while isinstance(node, ast.Attribute):
        yield node
        node = node.value


def _is_device(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "device"
