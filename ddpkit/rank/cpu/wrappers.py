"""DDP, FSDP and the gradient scaler, which are handed a GPU or look for one."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from ddpkit.rank import internals
from ddpkit.rank.cpu.groups import without
from ddpkit.rank.cpu.notice import say_once
from ddpkit.rank.cpu.streams import Stream
from ddpkit.rank.cpu.tensors import CPU, landing


def swap_wrappers() -> None:
    placement = partial(without, ["device_ids", "output_device"])
    internals.wrap(DistributedDataParallel, "__init__", placement)
    internals.wrap(FullyShardedDataParallel, "__init__", _fsdp)
    internals.let_fsdp_take_cpu()
    for name in "synchronize", "record_event", "wait_event":  # FSDP calls these on the CPU too
        if not hasattr(torch.cpu.Stream, name):
            setattr(torch.cpu.Stream, name, getattr(Stream, name))
    internals.wrap(torch.amp.GradScaler, "__init__", _scaler)


def _fsdp(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """FSDP runs on the CPU only if it is told to."""
    call = inspect.signature(init).bind(*args, **kwargs)
    call.arguments["device_id"] = CPU
    say_once()
    init(*call.args, **call.kwargs)


def _scaler(
    init: Callable[..., None], scaler: Any, /, device: str = "cuda", *args: Any, **kwargs: Any
) -> None:
    """It would turn itself off, and FSDP's would then leave out its all_reduce."""
    init(scaler, str(landing(device)), *args, **kwargs)
