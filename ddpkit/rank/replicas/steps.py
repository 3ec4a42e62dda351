"""Counting a DDP model's optimizer steps.

A step shows as a change of the weights after a forward. So it needs no hook in the optimizer, which
torch.compile would have to trace, and an update that is written by hand counts too.
"""

from dataclasses import dataclass
from typing import Any

from ddpkit.rank import internals


@dataclass
class StepCount:
    steps: int = 0
    stepped_in: int = 0  # the latest iteration that had a step
    steps_alone: bool = False  # that step took gradients that were not averaged
    is_sound: bool = True
    was_trained: bool = False  # in the latest cell
    _version: int = 0
    _iteration: int = 0  # that of the latest forward, until its step
    _is_synced: bool = True

    def note_forward(self, model: Any, iteration: int) -> None:
        self.look(model)
        self._iteration, self._is_synced = iteration, model.require_backward_grad_sync
        self.was_trained = True

    def look(self, model: Any) -> None:
        version = internals.count_writes(internals.replicated_parameters(model))
        if version != self._version and self._iteration:
            self.steps += 1
            self.stepped_in, self.steps_alone = self._iteration, not self._is_synced
            self._iteration, self.was_trained = 0, True
        self._version = version

    def take_over(self, steps: int) -> None:
        """The weights are now another rank's, after this many steps."""
        self.steps, self.is_sound, self._iteration = steps, True, 0
