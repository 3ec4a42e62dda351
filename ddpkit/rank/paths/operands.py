"""The values in a condition: finding them in the source, and reading them with no effect.

Reading never runs code of the user's. So there is no property, no `__len__` or `__repr__` of
theirs, and no tensor that is not in the host's memory.
"""

import ast
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.utils import data

from ddpkit.rank import internals

# An operand's text, the variable that it starts from, and the steps from there.
Step = tuple[str, Any]
Operand = tuple[str, str, tuple[Step, ...]]

_MOST_OPERANDS = 6
_LONGEST = 40
_MOST_ELEMENTS = 4
_PLAIN = (bool, int, float, str, type(None))
_VIEWS = [type(view) for view in (vars().keys(), vars().values(), vars().items())]
_SIZED = (list, tuple, dict, set, frozenset, range, str, *_VIEWS)
_UNREADABLE = object()
# torch's classes whose length follows from one attribute's, and from nothing of the user's.
_LENGTH_FROM: dict[type, str | None] = {
    data.DataLoader: "batch_sampler",
    data.BatchSampler: "sampler",
    data.RandomSampler: "data_source",
    data.SequentialSampler: "data_source",
    data.Subset: "indices",
    data.DistributedSampler: None,
    data.TensorDataset: None,
}


def operands_of(test: ast.expr, certain: bool = False) -> list[Operand]:
    """Those of a condition. With `certain`, only the ones that it is sure to have evaluated."""
    return list(dict.fromkeys(_find(test, certain)))[:_MOST_OPERANDS]


def _find(node: ast.AST, certain: bool) -> Iterator[Operand]:
    if isinstance(node, ast.expr) and (path := _as_path(node)):
        yield (ast.unparse(node), *path)
        return
    parts: list[ast.AST]
    match node:
        case ast.Call(ast.Attribute(receiver), arguments):
            parts = [receiver, *arguments]
        case ast.Call(_, arguments):
            parts = [*arguments]
        case ast.BoolOp(values=[first, *_]) | ast.IfExp(first) if certain:
            parts = [first]
        case ast.Compare(left, comparators=[right, *_]) if certain:
            parts = [left, right]
        case ast.NamedExpr(target):
            parts = [target]
        case ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            parts = []
        case _:
            parts = list(ast.iter_child_nodes(node))
    for part in parts:
        yield from _find(part, certain)


def _as_path(node: ast.expr) -> tuple[str, tuple[Step, ...]] | None:
    step: Step
    match node:
        case ast.Name(name):
            return name, ()
        case ast.Attribute(inner, name):
            step = ("attribute", name)
        case ast.Subscript(inner, ast.Constant(key)) if type(key) in (int, str):
            step = ("item", key)
        case ast.Call(ast.Name("len"), [inner]):
            step = ("length", None)
        case _:
            return None
    path = _as_path(inner)
    return path and (path[0], (*path[1], step))


def read(value: object, steps: tuple[Step, ...]) -> str | None:
    """The words for what lies at the end of these steps, or None if that cannot be read."""
    for how, key in steps:
        if how == "attribute":
            value = _attribute(value, key)
        elif how == "length":
            value = _UNREADABLE if (length := length_of(value)) is None else length
        elif type(value) is dict:
            value = value.get(key, _UNREADABLE)
        elif type(value) in (list, tuple, torch.Size):
            items: Any = value
            value = items[key] if type(key) is int and key < len(items) else _UNREADABLE
        else:
            return None
    return None if value is _UNREADABLE else brief(value)


def brief(value: Any) -> str | None:
    """A few words for a value that can decide a branch."""
    kind = type(value)
    if kind is float:
        return f"{value:.6g}"
    if kind is int and value.bit_length() > 100:
        return None
    if kind in _PLAIN:
        return repr(value[:_LONGEST] if kind is str else value)
    if kind is torch.Tensor:
        return _tensor(value)
    if issubclass(kind, numpy.number | numpy.bool_):
        return brief(value.item())
    if issubclass(kind, types.ModuleType | types.FunctionType | type):
        return None
    length = length_of(value)
    return f"a {kind.__name__}" + ("" if length is None else f" of {length}")


def length_of(value: Any) -> int | None:
    kind = type(value)
    if kind in _LENGTH_FROM:
        source = _LENGTH_FROM[kind]
        if kind is data.DataLoader and issubclass(type(value.dataset), data.IterableDataset):
            return None
        return None if source and length_of(getattr(value, source)) is None else len(value)
    with internals.without_torch_function():
        sized = kind in _SIZED or (kind in (torch.Tensor, numpy.ndarray) and value.ndim)
        try:
            return len(value) if sized else None
        except OverflowError:
            return None


def _attribute(owner: Any, name: str) -> object:
    kind = type(owner)
    if kind is torch.Tensor and name == "shape":
        with internals.without_torch_function():
            return owner.shape
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _UNREADABLE)
    try:
        if type(found) is types.MemberDescriptorType:
            return found.__get__(owner)
        if hasattr(type(found), "__get__"):
            return _UNREADABLE
        return object.__getattribute__(owner, "__dict__").get(name, found)
    except AttributeError:
        return found if type(found) in _PLAIN else _UNREADABLE


def _tensor(tensor: torch.Tensor) -> str | None:
    with internals.without_torch_function():
        try:
            if tensor.is_cpu and 0 < tensor.numel() <= _MOST_ELEMENTS and internals.is_eager():
                content = tensor.tolist()
                while type(content) is list and len(content) == 1:
                    content = content[0]
                return repr(content) if type(content) is list else brief(content)
            return f"a tensor of shape {list(tensor.shape)}"
        except (RuntimeError, TypeError):  # sparse, nested, or inside vmap
            return None
