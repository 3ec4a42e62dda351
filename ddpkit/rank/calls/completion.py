"""Telling whether a call that was passed straight on has finished."""

from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ddpkit.rank.calls.operators import Operator, tensors
from ddpkit.rank.signals import is_from_signal

# True once the call has finished. Raises RuntimeError if it has failed.
IsDone = Callable[[], bool]

_SUCCESS = 0  # of torch's WorkResult
_MOST_SHELLS = 8192


def stream_of(op: Operator, args: tuple[Any, ...]) -> torch.cuda.Stream:
    """By the call's own device: asking for another would put a context on that GPU."""
    first = next(tensor for side in args[: op.group_at] for tensor in tensors(side))
    return torch.cuda.current_stream(first.device)


def on_device(work: Any, stream: torch.cuda.Stream) -> IsDone:
    """For a call that has just been queued. Its own future only says that it has been."""
    if work is None:  # a synchronous call runs on the caller's stream
        event = stream.record_event()

        def has_passed() -> bool:
            with torch.cuda.device(stream.device):
                return bool(event.query())

        return has_passed
    try:
        result = work.get_future_result()
    except RuntimeError as error:  # gloo takes GPU tensors too
        if is_from_signal(error):
            raise
        return on_host(work)
    # The watchdog also resolves it for a call that timed out, which the device has not finished.
    return lambda: result.done() and int(result.value()) == _SUCCESS


def on_host(work: Any) -> IsDone:
    if work is None:
        return lambda: True
    if isinstance(work, NotedWork):
        return work.has_finished
    if (future := future_of(work)) is None:
        return work.is_completed  # type: ignore[no-any-return]  # once it has been waited for

    def is_done() -> bool:
        if done := bool(future.done()):
            future.wait()
        return done

    return is_done


def future_of(work: Any) -> Any:
    """None for gloo's send, recv and reduce_scatter."""
    try:
        return work.get_future()
    except RuntimeError as error:
        if is_from_signal(error):
            raise
        return None


class NotedWork(dist.Work):
    """Stands for a Work that never says that it has finished, as gloo's reduce_scatter does not.

    Its `wait` makes the last copy, so only the caller may wait. C++ holds only the base of this
    object, and needs the rest: the recorder keeps it until the wait, and then it stays as a shell.
    """

    _shells: ClassVar[deque["NotedWork"]] = deque(maxlen=_MOST_SHELLS)

    def __init__(self, work: dist.Work) -> None:
        super().__init__()
        self._work: dist.Work | None = work
        self._error: RuntimeError | None = None
        self._shells.append(self)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if (work := self._work) is not None:
            try:
                work.wait(timeout)
            except RuntimeError as error:
                self._error = None if is_from_signal(error) else RuntimeError(str(error))
                raise
            self._work = None
        return True

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def has_finished(self) -> bool:
        if self._error:
            raise self._error
        return self.is_completed()
