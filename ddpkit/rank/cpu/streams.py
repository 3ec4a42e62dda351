"""CUDA's streams and events on the CPU, where all earlier work has always finished."""

import time
from typing import NoReturn


class _Handle:
    def __reduce__(self) -> NoReturn:
        """As with CUDA's own. A pickle of this one could not be loaded without ddpkit."""
        raise TypeError(f"cannot pickle '{type(self).__name__}' object")


class Event(_Handle):
    __module__ = "torch.cuda"

    def __init__(self, *_: object, **__: object) -> None:
        self._at = 0.0

    def record(self, stream: object = None) -> None:
        self._at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event._at - self._at)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        """There is nothing to wait for."""

    synchronize = wait


class Stream(_Handle):
    __module__ = "torch.cuda"

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, *_: object, **__: object) -> None:
        """There is nothing to wait for."""

    wait_stream = wait_event = synchronize
