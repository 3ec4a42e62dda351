"""Watches a trial from inside a rank, without asking anything of how the code is written."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ddpkit.lessons.exercise import Call, Tally

_attached: list["_Probe"] = []


def attach(watched: Iterable[str]) -> None:
    if _attached:
        detach()  # an Interrupt cut the last check short
    _attached.append(_Probe(watched))


def detach() -> Tally:
    return _attached.pop().close()


class _Probe:
    """Counts every optimizer's steps, and records the calls of the `watched` functions."""

    def __init__(self, watched: Iterable[str]) -> None:
        self._steps = 0
        self._before_step = ""
        self._weights: dict[int, torch.Tensor] = {}
        self._calls: dict[str, list[Call]] = {name: [] for name in watched}
        self._undo = ExitStack()
        self._undo.enter_context(register_optimizer_step_pre_hook(self._note_weights))
        self._undo.enter_context(register_optimizer_step_post_hook(self._count_step))
        namespace = vars(sys.modules["__main__"])
        for name in self._calls.keys() & namespace.keys():
            namespace[name] = recording = _recording(namespace[name], self._calls[name])
            self._undo.callback(_restore, namespace, name, recording)

    def close(self) -> Tally:
        self._undo.close()
        return Tally(
            steps=self._steps,
            weights=self._digest(),
            finite=all(weight.isfinite().all() for weight in self._weights.values()),
            calls=self._calls,
        )

    def _note_weights(self, optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            self._weights.update({id(weight): weight for weight in group["params"]})
        self._before_step = self._digest()

    def _count_step(self, *_: object) -> None:
        self._steps += self._digest() != self._before_step

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for weight in self._weights.values():
            digest.update(weight.detach().double().cpu().numpy().tobytes())
        return digest.hexdigest()


def _recording(function: Callable[..., Any], calls: list[Call]) -> Callable[..., Any]:
    @functools.wraps(function)
    def record(*args: Any, **kwargs: Any) -> Any:
        # Copied first, because a collective overwrites its tensor.
        arguments = _plain(inspect.signature(function).bind(*args, **kwargs).args)
        result = function(*args, **kwargs)
        calls.append(Call(arguments, _plain(result)))
        return result

    return record


def _restore(namespace: dict[str, Any], name: str, recording: Any) -> None:
    if name in namespace and namespace[name] is recording:  # unless it was redefined since
        namespace[name] = recording.__wrapped__


def _plain(value: object) -> Any:
    """A value that the kernel can read without importing torch."""
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    elif isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str) else None
