"""Telling whether a call that was passed straight on has finished."""

from collections.abc import Callable
from typing import Any

import torch

from ddpkit.rank.calls.operators import Operator, tensors

# True once the call has finished. Raises RuntimeError if it has failed.
IsDone = Callable[[], bool]

_SUCCESS = 0  # of torch's WorkResult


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
    except RuntimeError:  # gloo takes GPU tensors too
        return on_host(work)
    # The watchdog also resolves it for a call that timed out, which the device has not finished.
    return lambda: result.done() and int(result.value()) == _SUCCESS


def on_host(work: Any) -> IsDone:
    if work is None:
        return lambda: True
    try:
        future = work.get_future()
    except RuntimeError:  # a send or recv counts as completed once it has been waited for
        return work.is_completed  # type: ignore[no-any-return]

    def is_done() -> bool:
        if done := bool(future.done()):
            future.wait()
        return done

    return is_done
