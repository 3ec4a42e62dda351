"""Process groups and device meshes: gloo for NCCL."""

import functools
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ddpkit.rank import internals
from ddpkit.rank.calls import backends
from ddpkit.rank.calls.groups import NEVER
from ddpkit.rank.cpu.attention import shard_attention_on_cpu
from ddpkit.rank.cpu.callers import is_program_asking
from ddpkit.rank.cpu.notice import say_once
from ddpkit.rank.cpu.tensors import landing

# The back end that the program asked for, where the group got another.
_asked_for: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_every_backend_asked_for: set[str] = set()


def swap_groups() -> None:
    internals.wrap_group_factory(_on_gloo)
    internals.wrap_everywhere(dist.init_process_group, partial(without, ["device_id"]))
    internals.wrap_new_group(_new_group)
    internals.wrap_everywhere(dist.barrier, partial(without, ["device_ids"]))
    internals.wrap(DeviceMesh, "__init__", _mesh)
    internals.wrap_query(dist, "get_backend", _backend)


def chose_gloo() -> bool:
    """Whether the program would be on gloo without the swap too."""
    return _every_backend_asked_for == {dist.Backend.GLOO}


def without(names: list[str], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    for name in names:
        if call.arguments.pop(name, None) is not None:
            say_once()
    return original(**call.arguments)


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    group = without(["device_id"], original, *args, **kwargs)
    inherits = not inspect.signature(original).bind(*args, **kwargs).arguments.get("backend")
    if inherits and isinstance(group, dist.ProcessGroup) and dist.group.WORLD in _asked_for:
        _asked_for[group] = _asked_for[dist.group.WORLD]
    return group


def _on_gloo(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    asked = given["backend"]
    _every_backend_asked_for.add(str(asked))
    if "nccl" in str(asked):
        given |= {"backend": dist.Backend.GLOO, "backend_options": None}
        _accept_nccl_shapes()
        say_once()
    elif asked == dist.Backend.UNDEFINED:  # a build for CUDA would choose NCCL
        given["backend"] = dist.Backend.GLOO
    group, store = original(**given)
    if isinstance(group, dist.ProcessGroup):
        if "nccl" in str(asked):
            _asked_for[group] = asked
        if backends.is_mixed(asked):
            backends.add_host_twin(group, store, NEVER)
    return group, store


def _backend(original: Callable[..., str], group: Any = None) -> str:
    actual, asked = original(group), _asked_for.get(group or dist.group.WORLD)
    return asked if asked and is_program_asking() else actual


@functools.cache
def _accept_nccl_shapes() -> None:
    """NCCL gathers into a stack too, and into a tensor that requires grad. Gloo does neither."""

    def as_concatenation(original: Callable[..., Any], group: Any, *args: Any, **kw: Any) -> Any:
        pair = _without_grad(list(args[:2]))
        if len(pair) == 2 and pair[0].dim() != pair[1].dim():
            pair = [t.view(-1) if t.is_contiguous() else t for t in pair]
        return original(group, *pair, *args[2:], **kw)

    def into_list(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        return original(group, *map(_without_grad, args), **kwargs)

    internals.wrap_single_tensor_collectives(as_concatenation)
    internals.wrap(dist.ProcessGroup, "allgather", into_list)


def _without_grad(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_grad(each) for each in value]
    return value.data if getattr(value, "requires_grad", False) else value


def _mesh(
    original: Callable[..., None], mesh: Any, /, device_type: str, *args: Any, **kwargs: Any
) -> None:
    shard_attention_on_cpu()
    original(mesh, str(landing(device_type)), *args, **kwargs)
