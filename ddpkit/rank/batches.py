"""Calls that NCCL launches together, as it does for `batch_isend_irecv`.

Each member passes the tap, but nothing is launched until the batch ends, outside the dispatcher.
Only that end has a Work, so the members are recorded then, and finish with it.
"""

import itertools
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ddpkit.rank import internals
from ddpkit.rank.calls import Call

# Records the calls, runs the launch, and gives what that returns.
PassOn = Callable[[list[Call], torch.cuda.Stream, Callable[[], Any]], Any]


class Batches:
    def __init__(self, pass_on: PassOn) -> None:
        self._pass_on = pass_on
        self._numbers = itertools.count()
        self._open: dict[int, list[tuple[Call, torch.cuda.Stream]]] = {}  # by thread, as in NCCL
        internals.wrap_batch_start(self._start)
        internals.wrap_batch_end(self._end)

    @property
    def has_members(self) -> bool:
        """This thread is in the middle of a batch."""
        return bool(self._open.get(threading.get_ident()))

    def join(self, call: Call, stream: torch.cuda.Stream) -> bool:
        """False if this thread has no batch open."""
        members = self._open.get(threading.get_ident())
        if members is not None:
            members.append((call, stream))
        return members is not None

    def _start(self, original: Callable[..., None], *args: Any) -> None:
        original(*args)
        self._open.setdefault(threading.get_ident(), [])

    def _end(self, original: Callable[..., Any], *args: Any) -> Any:
        members = self._open.pop(threading.get_ident(), None)
        if not members:
            return original(*args)
        calls, number = [call for call, _ in members], 1 + next(self._numbers) % 2**31
        for call in calls:
            call.batch = number
        return self._pass_on(calls, members[-1][1], partial(original, *args))
