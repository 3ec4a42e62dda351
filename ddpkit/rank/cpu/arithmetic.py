"""What the user's code computes from tensors of one known device is on that device too."""

import sys
from typing import Any

import torch

from ddpkit.rank import frames
from ddpkit.rank.cpu import tracking

_OPERATORS = ["add", "sub", "mul", "truediv", "radd", "rmul", "neg", "lt", "le", "gt", "ge"]
_METHODS = [
    *(f"__{name}__" for name in _OPERATORS),
    *("clone", "float", "double", "half", "bfloat16", "int", "long", "bool"),
    *("sum", "mean", "any", "all"),
]


def track_arithmetic() -> None:
    for name in _METHODS:
        setattr(torch.Tensor, name, _Tracked(name))


class _Tracked:
    """Not a function: torch knows a method by what the class gives for it, which must stay."""

    def __init__(self, name: str) -> None:
        self._original = getattr(torch.Tensor, name)

    def __get__(self, tensor: object, owner: type | None = None) -> Any:
        method, caller = self._original.__get__(tensor, owner), sys._getframe().f_back
        is_users = caller and not frames.is_library(caller.f_code.co_filename)
        return _Bound(method, tensor) if is_users and tracking.device_of(tensor) else method


class _Bound:
    def __init__(self, method: Any, tensor: object) -> None:
        self._method = method
        self._tensor = tensor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result, device = self._method(*args, **kwargs), tracking.device_of(self._tensor)
        others = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
        if result is not self._tensor and all(tracking.device_of(t) is device for t in others):
            tracking.record(result, device, tracking.placed_by(self._tensor))
        return result

    def __reduce__(self) -> Any:
        return self._method.__reduce__()
