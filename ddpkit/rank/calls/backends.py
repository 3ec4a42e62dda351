"""Groups with one back end for the CPU and another for GPUs, each of which counts its own calls.

Under the CPU swap, no tensor shows which of the two it was meant for. Such a group exists so that
a background thread can use the CPU while the main thread uses the GPU. So there the calls of
background threads go to a twin of the group.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ddpkit.rank import internals

_twins: dict[Any, Any] = {}


def is_mixed(backend: object) -> bool:
    return "gloo" in str(backend) and "nccl" in str(backend)


def add_host_twin(group: dist.ProcessGroup, store: dist.Store, timeout: timedelta) -> None:
    store = dist.PrefixStore("host", store)
    _twins[group] = internals.unregistered_gloo_group(store, group.rank(), group.size(), timeout)


def on_host_twin(args: tuple[Any, ...], group_at: int) -> tuple[Any, ...]:
    """A call's arguments, with its group's twin in place of the group if it has one."""
    twin = _twins and _twins.get(dist.ProcessGroup.unbox(args[group_at]))
    return (*args[:group_at], twin.boxed(), *args[group_at + 1 :]) if twin else args


def group_of_twin(twin: Any) -> Any:
    return next((group for group, each in _twins.items() if each is twin), None)
