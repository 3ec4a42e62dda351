"""A rank's output. It goes to the world by descriptor, so C++ and child processes are heard too."""

import faulthandler
import fcntl
import io
import os
import sys
import termios
import threading
import time

_LONGEST_WAIT = 1.0  # for a world that has stopped reading
_NO_BYTES = bytes(4)


class Streams:
    """Redirects stdout and stderr, and has a third pipe for rich output.

    Bytes in different pipes have no order. So if they are to stay `in_order`, a write to one pipe
    waits until the world has emptied the others.
    """

    def __init__(self, stdout: int, stderr: int, displays: int, in_order: bool) -> None:
        self._pipes = (stdout, stderr, displays)
        self._displays = displays
        self._displaying = threading.Lock()
        self._world_reads = True
        for name, number, pipe in ("stdout", 1, stdout), ("stderr", 2, stderr):
            os.dup2(pipe, number)
            raw = (
                _Ordered(self, number, pipe) if in_order else io.FileIO(number, "w", closefd=False)
            )
            buffered = io.BufferedWriter(raw)
            text = io.TextIOWrapper(buffered, "utf-8", "backslashreplace", line_buffering=True)
            setattr(sys, name, text)
        faulthandler.enable(all_threads=False)

    def display(self, line: bytes) -> None:
        with self._displaying, open(self._displays, "wb", closefd=False) as pipe:
            self.await_others(self._displays)
            pipe.write(line + b"\n")

    def await_others(self, pipe: int) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT * self._world_reads
        while any(_holds_bytes(other) for other in self._pipes if other != pipe):
            if time.monotonic() >= deadline:
                self._world_reads = False
                return
            time.sleep(0.0001)
        self._world_reads = True


class _Ordered(io.FileIO):
    def __init__(self, streams: Streams, number: int, pipe: int) -> None:
        super().__init__(number, "w", closefd=False)
        self._streams = streams
        self._pipe = pipe

    def write(self, data: "bytes | memoryview") -> int:  # type: ignore[override]
        self._streams.await_others(self._pipe)
        return super().write(data)


def _holds_bytes(pipe: int) -> bool:
    return fcntl.ioctl(pipe, termios.FIONREAD, _NO_BYTES) != _NO_BYTES
