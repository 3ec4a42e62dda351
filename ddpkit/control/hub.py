"""The thread that carries bytes between a world and its ranks. No caller ever blocks on a rank."""

import contextlib
import os
import selectors
import socket
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from ddpkit.control import forkserver
from ddpkit.wire import framing, journal
from ddpkit.wire.messages import Ended, Fork, ProcessEvent

_CHUNK = 1 << 18


class Listener(Protocol):
    """Called on the hub's thread, with the lock held."""

    def on_message(self, rank: int, message: object) -> None: ...
    def on_output(self, rank: int, stream: str, data: bytes) -> None: ...
    def on_shutdown(self) -> None: ...


@dataclass
class _Line:
    channel: socket.socket
    pipes: dict[str, int] = field(default_factory=dict)
    received: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)


class Hub:
    def __init__(self, world: Fork, lock: threading.Condition, listener: Listener) -> None:
        self._lock = lock
        self._listener = listener
        self._selector = selectors.PollSelector()
        self._open = True
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            pair = partial(_socket_pair, ours, theirs)
            self._alarm, self._bell = _socket_pair(ours, ours)
            supervisor, far_supervisor = pair()
            self._supervisor = _Line(supervisor)

            # Unlinked from the start, so that not even SIGKILL can leave it behind.
            folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            memory = theirs.enter_context(tempfile.TemporaryFile(dir=folder))
            memory.truncate(world.world_size * journal.SIZE)
            ranks = range(world.world_size)
            self.journals = [journal.Reader(journal.open_memory(memory.fileno(), r)) for r in ranks]
            store = theirs.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))

            self._lines: list[_Line] = []
            far_ends = []
            for _ in ranks:
                channel, far_channel = pair()
                out, far_out = _pipe(ours, theirs)
                err, far_err = _pipe(ours, theirs)
                self._lines.append(_Line(channel, {"stdout": out, "stderr": err}))
                far_ends.append([far_channel.fileno(), far_out, far_err])
            shared = [far_supervisor.fileno(), memory.fileno(), store.fileno()]
            forkserver.fork(replace(world, port=store.getsockname()[1]), shared, far_ends)
            self._resources = ours.pop_all()
        self._thread = threading.Thread(target=self._serve, name="ddpkit-hub", daemon=True)

    def start(self) -> None:
        self._watch(self._alarm, lambda: self._alarm.recv(_CHUNK))
        self._watch(self._supervisor.channel, self._hear_supervisor)
        for rank, line in enumerate(self._lines):
            self._watch(line.channel, partial(self._hear_rank, rank))
            for stream, pipe in line.pipes.items():
                self._watch(pipe, partial(self._read_output, rank, stream))
        self._thread.start()

    def send(self, rank: int, data: bytes) -> None:
        """The caller holds the lock."""
        if self._open:
            line = self._lines[rank]
            line.unsent += data
            if not self._flush(line):
                with contextlib.suppress(BlockingIOError):
                    self._bell.send(b"!")

    def hang_up(self) -> None:
        """Have the ranks killed. Safe anywhere, in a finalizer too."""
        with contextlib.suppress(OSError):
            self._supervisor.channel.shutdown(socket.SHUT_WR)

    def join(self) -> None:
        self._thread.join()

    def _serve(self) -> None:
        try:
            while self._open:
                sending = any(line.unsent for line in self._lines)
                ready = self._selector.select(0.001 if sending else None)
                with self._lock:
                    for key, _ in ready:
                        key.data()
                    for line in self._lines if sending else ():
                        self._flush(line)
        finally:
            with self._lock:
                self._open = False
                self._resources.close()
                self._listener.on_shutdown()

    def _watch(self, source: socket.socket | int, on_ready: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_ready)

    def _forget(self, source: socket.socket | int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(source)

    def _flush(self, line: _Line) -> bool:
        try:
            while line.unsent:
                del line.unsent[: line.channel.send(line.unsent[:_CHUNK])]
        except BlockingIOError:
            return False
        except OSError:
            line.unsent.clear()  # the rank is dead, which the supervisor reports
        return True

    def _receive(self, line: _Line) -> list[object] | None:
        """None at the end of the line."""
        try:
            data = line.channel.recv(_CHUNK)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            self._forget(line.channel)
            return None
        line.received += data
        return framing.take_messages(line.received)

    def _hear_supervisor(self) -> None:
        events = self._receive(self._supervisor)
        self._open = events is not None
        for event in events or ():
            assert isinstance(event, ProcessEvent)
            self._hear_rank(event.rank)
            self._drain_output(event.rank)
            self._listener.on_message(event.rank, event)

    def _hear_rank(self, rank: int) -> None:
        for message in self._receive(self._lines[rank]) or ():
            if isinstance(message, Ended):
                self._drain_output(rank)
            self._listener.on_message(rank, message)

    def drain_output(self) -> None:
        """Take in all that has been printed so far. The caller holds the lock."""
        for rank in range(len(self._lines) if self._open else 0):
            self._drain_output(rank)

    def _drain_output(self, rank: int) -> None:
        for stream in self._lines[rank].pipes:
            self._read_output(rank, stream)  # one read is more than a pipe holds

    def _read_output(self, rank: int, stream: str) -> None:
        pipe = self._lines[rank].pipes[stream]
        with contextlib.suppress(BlockingIOError):
            if data := os.read(pipe, _CHUNK):
                self._listener.on_output(rank, stream, data)
            elif threading.current_thread() is self._thread:
                self._forget(pipe)


def _socket_pair(
    near: contextlib.ExitStack, far: contextlib.ExitStack
) -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    theirs.setblocking(near is not far)
    return near.enter_context(ours), far.enter_context(theirs)


def _pipe(near: contextlib.ExitStack, far: contextlib.ExitStack) -> tuple[int, int]:
    ours, theirs = os.pipe()
    near.callback(os.close, ours)
    far.callback(os.close, theirs)
    os.set_blocking(ours, False)
    return ours, theirs
