"""Watches a trial from inside a rank, without asking anything of how the code is written."""

import sys
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import numpy as np
import torch

from ddpkit.lessons.exercise import Exercise, Trial
from ddpkit.lessons.probe.calls import CallProbe, plain
from ddpkit.lessons.probe.exits import exit_of, keep_the_rank
from ddpkit.lessons.probe.printing import copy_output
from ddpkit.lessons.probe.training import TrainingProbe
from ddpkit.lessons.tally import Exit, Tally


class Probe:
    """A context around one trial, which gives the trial's data and leaves the rank as it was."""

    def __init__(self, exercise: Exercise, trial: Trial) -> None:
        self._exercise, self._trial = exercise, trial
        self._namespace = vars(sys.modules["__main__"])
        self._undo = ExitStack()
        self._exit: Exit | None = None

    def __enter__(self) -> Any:
        undo, trial, rank = self._undo, self._trial, torch.distributed.get_rank()
        undo.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(rank)  # the same code always gets the same verdict
        keep_the_rank(undo)
        self._printed = copy_output(undo)
        self._training = TrainingProbe(undo)
        self._calls = CallProbe(undo, self._training.steps)
        for name in self._exercise.watched:
            self._calls.watch(self._namespace, name, trial.wrappers.get(name))
        return _as_tensors(trial.data[rank]) if trial.data else None

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._undo.close()
        self._exit = exit_of(error, self._namespace) if error else None
        return self._exit is not None and self._exit.status == 0

    def tally(self) -> Tally:
        names = self._namespace.keys() & self._exercise.variables
        return Tally(
            steps=self._training.steps,
            weights=self._training.weights(),
            evaluations=self._training.evaluations,
            calls=self._calls.calls,
            variables={name: plain(self._namespace[name]) for name in names},
            printed=self._printed.getvalue(),
            exit=self._exit,
            slept_in_thread=self._calls.slept_in_thread,
        )


def _as_tensors(data: object) -> object:
    if isinstance(data, list | tuple):
        return type(data)(map(_as_tensors, data))
    return torch.tensor(data) if isinstance(data, np.ndarray) else data
