"""Following DistributedDataParallel models: their iterations and buckets, and their reset."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ddpkit.rank import internals
from ddpkit.rank.ops import tensors
from ddpkit.rank.origin import GRADIENTS, Origin, hooked_bucket
from ddpkit.rank.work import StandIn


@dataclass
class _Progress:
    parameters: set[int]
    iteration: int = 0
    next_bucket: int = 0


class Models:
    def __init__(self) -> None:
        self.forwards = 0
        self._models: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()
        self._latest = _Progress(set())
        internals.wrap_ddp_forward_end(self._after_forward)
        internals.wrap_ddp_setup(self._set_up)
        internals.wrap_join_handle(_hand_over_real_work)

    def bucket(self, origin: Origin, sent: Any) -> tuple[str, int]:
        """The issuer and the iteration of a call that a reducer is making."""
        parameter = id(getattr(internals.autograd_node(), "variable", None))
        progress = self._latest
        if parameter not in progress.parameters:
            owners = (other for other in self._models.values() if parameter in other.parameters)
            progress = next(owners, progress)
        if origin.in_comm_hook:
            return f"{GRADIENTS} {hooked_bucket()}", progress.iteration
        if tensors(sent)[0].dtype == torch.int32:
            return "unused-parameter check", progress.iteration
        progress.next_bucket += 1
        return f"{GRADIENTS} {progress.next_bucket - 1}", progress.iteration

    def reset(self) -> None:
        """Ranks that were cancelled at different points would disagree about what comes next."""
        for model in list(self._models):
            internals.reset_ddp(model)
            self._models[model].iteration = 0

    def _progress(self, model: Any) -> _Progress:
        if model not in self._models:
            self._models[model] = _Progress({id(parameter) for parameter in model.parameters()})
        return self._models[model]

    def _set_up(self, original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        self._progress(model)

    def _after_forward(self, original: Callable[..., Any], model: Any, output: Any) -> Any:
        self.forwards += 1
        if torch.is_grad_enabled():
            self._latest = self._progress(model)
            self._latest.iteration += 1
            self._latest.next_bucket = 0
        return original(model, output)


def _hand_over_real_work(
    original: Callable[..., None], reducer: Any, work: Any, static_world_size: bool
) -> None:
    # The reducer reads this Work's result from C++, where Python cannot stand in for it.
    if isinstance(work, StandIn) and not static_world_size:
        work = work.real()
    original(reducer, work, static_world_size)
