"""Running a script that was written for GPUs on the CPU: gloo for NCCL, the CPU for CUDA.

Libraries see no GPU, and take their own CPU paths. Only the places where a device is named are
patched. A torch function mode would catch more of them, but it is off inside backward, and it slows
every op.
"""

import functools
import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from ddpkit.rank import internals
from ddpkit.rank.calls import backends
from ddpkit.rank.calls.groups import NEVER
from ddpkit.rank.cpu.devices import swap_devices
from ddpkit.rank.cpu.frameworks import swap_frameworks
from ddpkit.rank.cpu.host import Host
from ddpkit.rank.cpu.notice import say_once

_CPU = torch.device("cpu")
_LIKE = ["empty", "full", "ones", "rand", "randint", "randn", "zeros"]
_NEW = ["empty", "full", "ones", "tensor", "zeros"]


def swap_cuda_for_cpu(host: Host) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # there may be GPUs, only too few
    _swap_tensors()
    _swap_groups()
    swap_devices(host.gpu_count)
    swap_frameworks()


def _swap_tensors() -> None:
    for name in [*internals.factory_names(), "normal", *(f"{stem}_like" for stem in _LIKE)]:
        internals.wrap_factory(name, _placed)
    for stem in _NEW:
        internals.wrap_tensor_method(f"new_{stem}", _placed)
    for name in "cuda", "pin_memory", "record_stream":
        internals.wrap_tensor_method(name, _stays)
    internals.wrap_tensor_method("to", _moved)
    internals.wrap(torch.nn.Module, "cuda", _stays)
    internals.wrap(torch.nn.Module, "to", _moved)
    internals.wrap(torch.nn.Module, "to_empty", _placed)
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


def _is_cuda(device: object) -> bool:
    """A bare number is a GPU's index."""
    if isinstance(device, torch.device | str):
        return str(device).startswith("cuda")
    return type(device) is int


def _placed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _is_cuda(kwargs.get("device")):
        kwargs["device"] = _CPU
        say_once()
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    return original(*args, **kwargs)


def _moved(original: Callable[..., Any], what: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and _is_cuda(args[0]):
        args = (_CPU, *args[1:])
        say_once()
    return _placed(original, what, *args, **kwargs)


def _stays(original: object, what: Any, /, *_: object, **__: object) -> Any:
    say_once()
    return what


def _without(names: list[str], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    for name in names:
        if call.arguments.pop(name, None) is not None:
            say_once()
    return original(**call.arguments)


def _on_gloo(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    mixed = backends.is_mixed(given["backend"])
    if "nccl" in str(given["backend"]):
        given |= {"backend": dist.Backend.GLOO, "backend_options": None}
        _accept_nccl_shapes()
        say_once()
    elif given["backend"] == dist.Backend.UNDEFINED:  # a build for CUDA would choose NCCL
        given["backend"] = dist.Backend.GLOO
    group, store = original(**given)
    if mixed and isinstance(group, dist.ProcessGroup):
        backends.add_host_twin(group, store, NEVER)
    return group, store


@functools.cache
def _accept_nccl_shapes() -> None:
    """NCCL gathers into a stack as well as a concatenation. Gloo takes only the latter."""

    def as_concatenation(original: Callable[..., Any], group: Any, *args: Any, **kw: Any) -> Any:
        pair = args[:2]
        if len(pair) == 2 and pair[0].dim() != pair[1].dim():
            args = (*(t.view(-1) if t.is_contiguous() else t for t in pair), *args[2:])
        return original(group, *args, **kw)

    internals.wrap_single_tensor_collectives(as_concatenation)


def _mesh(
    original: Callable[..., None], mesh: Any, /, device_type: str, *args: Any, **kwargs: Any
) -> None:
    if _is_cuda(device_type):
        device_type = "cpu"
        say_once()
    original(mesh, device_type, *args, **kwargs)
