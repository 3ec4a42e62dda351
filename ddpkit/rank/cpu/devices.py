"""What `torch.cuda` answers when the user's own code asks about its GPU."""

import ast
import contextlib
import functools
import linecache
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ddpkit.rank import frames, internals
from ddpkit.rank.cpu.notice import say_once


def swap_devices(count: int) -> None:
    index = int(os.environ["LOCAL_RANK"])
    both = {"device_count": count, "synchronize": None, "reset_peak_memory_stats": None}
    answers: dict[Any, dict[str, Any]] = {
        torch.cuda: {
            **both,
            "set_device": None,
            "current_device": index,
            "get_device_name": "CPU",
            "is_bf16_supported": True,
            "current_stream": _Stream(),
            "stream": contextlib.nullcontext(),
        },
        torch.cuda.nvtx: dict.fromkeys(["range_push", "range_pop", "mark"]),
        torch.accelerator: {
            **both,
            "set_device_index": None,
            "current_device_index": index,
            "current_accelerator": torch.device("cpu"),
        },
    }
    for module, by_name in answers.items():
        for name in by_name.keys() & vars(module).keys():
            internals.wrap_query(module, name, partial(_answered, by_name[name]))
    for module in torch.cuda, torch.accelerator:
        internals.wrap_query(module, "is_available", _available)
    # A library that was handed a CUDA device may use these too.
    vars(torch.cuda).update(Event=_Event, Stream=_Stream)
    internals.wrap(torch.cuda, "get_rng_state", lambda *_, **__: torch.get_rng_state())
    internals.wrap(torch.cuda, "set_rng_state", lambda *_, **__: None)
    internals.wrap(dist, "is_nccl_available", _available)
    internals.wrap(torch.cuda.device, "__init__", lambda init, context, _: init(context, -1))


class _Event:
    def __init__(self, *_: object, **__: object) -> None:
        self._at = 0.0

    def record(self, stream: object = None) -> None:
        self._at = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end._at - self._at)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        """On the CPU, all earlier work has finished."""

    synchronize = wait


class _Stream:
    def __init__(self, *_: object, **__: object) -> None:
        pass

    def synchronize(self, other: object = None) -> None:
        """On the CPU, all earlier work has finished."""

    wait_stream = wait_event = synchronize


def _answered(answer: object, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if frames.is_library(_caller().f_code.co_filename):
        return original(*args, **kwargs)
    say_once()
    return answer


def _available(original: Callable[[], bool]) -> bool:
    """A script with a CPU path takes it. One that would only give up is told there is a GPU."""
    caller = _caller()
    if frames.is_library(file := caller.f_code.co_filename):
        return original()
    if demanded := caller.f_lineno in _demands(file):
        say_once()
    return demanded


@functools.cache
def _demands(file: str) -> set[int]:
    """The lines where a file asks for a GPU, and would assert, raise or exit without one."""
    lines: set[int] = set()
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _gives_up(node.orelse)):
            lines.update(_true_calls(node.test, wanted=True))
        elif isinstance(node, ast.If) and _gives_up(node.body):
            lines.update(_true_calls(node.test, wanted=False))
    return lines


def _gives_up(block: list[ast.stmt]) -> bool:
    match block[-1:]:
        case [ast.Raise() | ast.Expr(ast.Call(ast.Name("exit") | ast.Attribute(attr="exit")))]:
            return True
    return False


def _true_calls(condition: ast.expr, wanted: bool) -> Iterator[int]:
    """The lines of the queries that help the condition come out as `wanted` by being true."""
    match condition:
        case ast.UnaryOp(ast.Not(), operand):
            yield from _true_calls(operand, not wanted)
        case ast.BoolOp(values=values):
            for value in values:
                yield from _true_calls(value, wanted)
        case ast.Call(ast.Attribute(attr="is_available" | "is_nccl_available")) if wanted:
            yield condition.lineno


def _caller() -> FrameType:
    frame = sys._getframe()
    while frames.is_own(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return frame
