"""Running a script that was written for GPUs on the CPU: gloo for NCCL, the CPU for CUDA.

Libraries are told the truth, that there is no GPU, and take their own CPU paths. Only the places
where a device is named are patched. A torch function mode would catch more of them, but it is off
inside backward, and it slows every op.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from ddpkit.rank import frames, internals
from ddpkit.trace import user_site

_CPU = torch.device("cpu")
_LIKE = ["empty", "full", "ones", "rand", "randint", "randn", "zeros"]
_NEW = ["empty", "full", "ones", "tensor", "zeros"]


def swap_cuda_for_cpu() -> None:
    _swap_tensors()
    _swap_groups()
    _swap_devices()


def _swap_tensors() -> None:
    for name in [*internals.factory_names(), "normal", *(f"{stem}_like" for stem in _LIKE)]:
        internals.wrap_factory(name, _placed)
    for stem in _NEW:
        internals.wrap(torch.Tensor, f"new_{stem}", _placed)
    for owner in torch.Tensor, torch.nn.Module:
        internals.wrap(owner, "to", _moved)
        internals.wrap(owner, "cuda", _stays)
    internals.wrap(torch.nn.Module, "to_empty", _placed)
    internals.wrap(torch.Tensor, "pin_memory", _stays)
    internals.wrap_default_device(_moved)
    torch.serialization.register_package(
        19,  # just ahead of torch's own loader for CUDA
        lambda storage: None,
        lambda storage, location: storage if _is_cuda(location) else None,
    )


def _swap_groups() -> None:
    internals.wrap_group_factory(_on_gloo)
    internals.wrap_everywhere(dist.init_process_group, partial(_without, ["device_id"]))
    internals.wrap_new_group(partial(_without, ["device_id"]))
    internals.wrap_everywhere(dist.barrier, partial(_without, ["device_ids"]))
    placement = partial(_without, ["device_ids", "output_device"])
    internals.wrap(DistributedDataParallel, "__init__", placement)
    internals.wrap(DeviceMesh, "__init__", _mesh)


def _swap_devices() -> None:
    index, count = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    both = {"device_count": count, "synchronize": None, "reset_peak_memory_stats": None}
    answers = {
        torch.cuda: {
            **both,
            "set_device": None,
            "current_device": index,
            "get_device_name": "CPU",
            "is_bf16_supported": True,
        },
        torch.accelerator: {
            **both,
            "set_device_index": None,
            "current_device_index": index,
            "current_accelerator": _CPU,
        },
    }
    for module, by_name in answers.items():
        for name in by_name.keys() & vars(module).keys():
            internals.wrap(module, name, partial(_answered, by_name[name]))
        internals.wrap(module, "is_available", _available)
    internals.wrap(dist, "is_nccl_available", _available)
    internals.wrap(torch.cuda.device, "__init__", lambda init, context, _: init(context, -1))


def _is_cuda(device: object) -> bool:
    """A bare number is a GPU's index."""
    if isinstance(device, torch.device | str):
        return str(device).startswith("cuda")
    return type(device) is int


def _placed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _is_cuda(kwargs.get("device")):
        kwargs["device"] = _CPU
        _say_once()
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    return original(*args, **kwargs)


def _moved(original: Callable[..., Any], what: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and _is_cuda(args[0]):
        args = (_CPU, *args[1:])
        _say_once()
    return _placed(original, what, *args, **kwargs)


def _stays(original: object, what: Any, /, *_: object, **__: object) -> Any:
    _say_once()
    return what


def _without(names: list[str], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    for name in names:
        if call.arguments.pop(name, None) is not None:
            _say_once()
    return original(**call.arguments)


def _on_gloo(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if "nccl" in str(given["backend"]):
        given |= {"backend": dist.Backend.GLOO, "backend_options": None}
        _say_once()
    return original(**given)


def _mesh(
    original: Callable[..., None], mesh: Any, device_type: str, *args: Any, **kwargs: Any
) -> None:
    if _is_cuda(device_type):
        device_type = "cpu"
        _say_once()
    original(mesh, device_type, *args, **kwargs)


def _answered(answer: object, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if frames.is_library(_caller().f_code.co_filename):
        return original(*args, **kwargs)
    _say_once()
    return answer


def _available(original: Callable[[], bool]) -> bool:
    """A script with a CPU path takes it. One that would only give up is told there is a GPU."""
    caller = _caller()
    if frames.is_library(file := caller.f_code.co_filename):
        return original()
    if demanded := caller.f_lineno in _demands(file):
        _say_once()
    return demanded


@functools.cache
def _demands(file: str) -> set[int]:
    """The lines of conditions on which a file asserts, raises or exits."""

    def gives_up(block: list[ast.stmt]) -> bool:
        match block[-1:]:
            case [ast.Raise() | ast.Expr(ast.Call(ast.Name("exit") | ast.Attribute(attr="exit")))]:
                return True
        return False

    return {
        line
        for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
        if isinstance(node, ast.Assert | ast.If)
        if isinstance(node, ast.Assert) or gives_up(node.body) or gives_up(node.orelse)
        for line in range(node.test.lineno, (node.test.end_lineno or 0) + 1)
    }


def _caller() -> FrameType:
    frame = sys._getframe()
    while frames.is_own(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return frame


@functools.cache
def _say_once() -> None:
    """The first rank to create the file speaks for all."""
    with contextlib.suppress(OSError):
        Path(multiprocessing.util.get_temp_dir(), "swapped").touch(exist_ok=False)
        site = user_site(frames.stack(sys._getframe()))
        since = f" (first at {os.path.basename(site.file)}:{site.line})" if site else ""
        print(
            f"ddpkit: swapped NCCL for gloo and CUDA for the CPU{since}. "
            "Turn that off with --no-cpu-swap, or cpu_swap=False.",
            file=sys.stderr,
        )
