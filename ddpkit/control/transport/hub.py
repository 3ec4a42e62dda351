"""Carrying bytes between a world and its ranks. No caller ever blocks on a rank."""

import contextlib
import os
import selectors
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from ddpkit.control.transport import fork_server
from ddpkit.journal import ring
from ddpkit.wire import framing
from ddpkit.wire.messages import Bug, Ended, Fork, ProcessEvent

_CHUNK = 1 << 18
_STREAMS = ("stdout", "stderr", "display")


class Listener(Protocol):
    """Who is told of all that arrives."""

    def on_message(self, rank: int, message: object) -> None: ...
    def on_output(self, rank: int, stream: str, data: bytes) -> None: ...
    def on_bug(self, bug: Bug) -> None: ...


@dataclass
class _Connection:
    channel: socket.socket
    pipes: dict[str, int] = field(default_factory=dict)
    received: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)


Ready = list[tuple[selectors.SelectorKey, int]]


class Hub:
    """The sockets, pipes and shared memory of one world. Creating it starts the ranks.

    It has no thread or lock of its own. One thread calls `wait` and then `deliver` in a loop, and
    only `wait` and `hang_up` may be called without the world's lock.
    """

    def __init__(self, world: Fork, listener: Listener) -> None:
        self._listener = listener
        self._selector = selectors.PollSelector()
        self._open = True
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            pair = partial(_socket_pair, ours, theirs)
            self._wakeup_reader, self._wakeup_writer = _socket_pair(ours, ours)
            supervisor, far_supervisor = pair()
            self._supervisor = _Connection(supervisor)

            # Unlinked from the start, so that not even SIGKILL can leave it behind.
            folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            memory = theirs.enter_context(tempfile.TemporaryFile(dir=folder))
            memory.truncate(world.world_size * ring.SIZE)
            ranks = range(world.world_size)
            self.journals = [ring.Reader(ring.open_memory(memory.fileno(), r)) for r in ranks]
            store = theirs.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))

            self._connections: list[_Connection] = []
            far_ends = []
            for _ in ranks:
                channel, far_channel = pair()
                near, far = zip(*(_pipe(ours, theirs) for _ in _STREAMS), strict=True)
                pipes = dict(zip(_STREAMS, near, strict=True))
                self._connections.append(_Connection(channel, pipes))
                far_ends.append([far_channel.fileno(), *far])
            shared = [far_supervisor.fileno(), memory.fileno(), store.fileno()]
            fork_server.fork(replace(world, port=store.getsockname()[1]), shared, far_ends)
            self._resources = ours.pop_all()

        self._watch(self._wakeup_reader, lambda: self._wakeup_reader.recv(_CHUNK))
        self._watch(self._supervisor.channel, self._hear_supervisor)
        for rank, connection in enumerate(self._connections):
            self._watch(connection.channel, partial(self._hear_rank, rank))
            for stream, pipe in connection.pipes.items():
                self._watch(pipe, partial(self._hear_output, rank, stream))

    @property
    def is_open(self) -> bool:
        return self._open

    def send(self, rank: int, data: bytes) -> None:
        """Queue bytes for a rank, and send as many as it takes now."""
        if self._open:
            connection = self._connections[rank]
            connection.unsent += data
            if not self._flush(connection):
                with contextlib.suppress(BlockingIOError):
                    self._wakeup_writer.send(b"!")

    def hang_up(self) -> None:
        """Have the ranks killed. Safe anywhere, in a finalizer too."""
        with contextlib.suppress(OSError):
            self._supervisor.channel.shutdown(socket.SHUT_WR)

    def wait(self) -> Ready:
        """Block until something has arrived, or until it is time to try sending again."""
        return self._selector.select(
            0.001 if any(connection.unsent for connection in self._connections) else None
        )

    def deliver(self, ready: Ready) -> None:
        for key, _ in ready:
            key.data()
        for connection in self._connections:
            self._flush(connection)

    def close(self) -> None:
        self._open = False
        self._resources.close()

    def _watch(self, source: socket.socket | int, on_ready: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_ready)

    def _forget(self, source: socket.socket | int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(source)

    def _flush(self, connection: _Connection) -> bool:
        try:
            while connection.unsent:
                del connection.unsent[: connection.channel.send(connection.unsent[:_CHUNK])]
        except BlockingIOError:
            return False
        except OSError:
            connection.unsent.clear()  # the rank is dead, which the supervisor reports
        return True

    def _receive(self, connection: _Connection) -> list[object] | None:
        """The whole messages that have arrived, or None at the end of the connection."""
        try:
            data = connection.channel.recv(_CHUNK)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            self._forget(connection.channel)
            return None
        connection.received += data
        return framing.take_messages(connection.received)

    def _hear_supervisor(self) -> None:
        events = self._receive(self._supervisor)
        self._open = events is not None
        for event in events or ():
            if isinstance(event, Bug):
                self._listener.on_bug(event)
                continue
            assert isinstance(event, ProcessEvent)
            self._hear_rank(event.rank)
            self._drain_output(event.rank)
            self._listener.on_message(event.rank, event)

    def _hear_rank(self, rank: int) -> None:
        for message in self._receive(self._connections[rank]) or ():
            if isinstance(message, Ended):
                self._drain_output(rank)
            self._listener.on_message(rank, message)

    def drain_output(self) -> None:
        """Take in all that has been printed so far."""
        for rank in range(len(self._connections) if self._open else 0):
            self._drain_output(rank)

    def _drain_output(self, rank: int) -> None:
        for stream in self._connections[rank].pipes:
            self._read_output(rank, stream)  # one read is more than a pipe holds

    def _hear_output(self, rank: int, stream: str) -> None:
        if not self._read_output(rank, stream):
            self._forget(self._connections[rank].pipes[stream])

    def _read_output(self, rank: int, stream: str) -> bool:
        """Pass on what a pipe holds. False at its end."""
        try:
            data = os.read(self._connections[rank].pipes[stream], _CHUNK)
        except BlockingIOError:
            return True
        if data:
            self._listener.on_output(rank, stream, data)
        return bool(data)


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
