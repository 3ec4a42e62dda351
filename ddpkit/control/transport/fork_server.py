"""This process's one fork server, started when it is first needed."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence

from ddpkit.errors import StateError
from ddpkit.wire import framing
from ddpkit.wire.messages import CountGpus, Fork

_PROGRAM = """\
import gc, sys
gc.disable()
channel, parent, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from ddpkit.rank.process.fork_server import main
main(int(channel), int(parent))
"""


def rank_environ() -> dict[str, str]:
    # One thread a rank is torchrun's default too. The kernel's way to show plots needs a shell.
    return {"OMP_NUM_THREADS": "1", **os.environ, "MPLBACKEND": "agg"}


class _ForkServer:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.channel, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - open until stop()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(self.owner), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                env=rank_environ(),
                start_new_session=True,  # Interrupt is for the kernel alone
            )

    def stop(self) -> None:
        self.channel.close()
        self.log.close()


_server: _ForkServer | None = None
_lock = threading.Lock()


def count_gpus() -> int:
    """How many GPUs NCCL could use."""
    with _channel() as channel:
        # On a socket of its own, so that an Interrupt leaves no stale answer in the channel.
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                framing.send(channel, CountGpus(rank_environ()), [theirs.fileno()])
            return int(framing.receive(ours)[0])


def fork(world: Fork, shared: Sequence[int], each_rank: Sequence[Sequence[int]]) -> None:
    """Ask for a world's ranks. The server reports on them through the first shared descriptor."""
    with _channel() as channel:
        framing.send(channel, world, shared)
        for descriptors in each_rank:
            framing.send(channel, None, descriptors)


def resume() -> None:
    """Let the server go on if it was stopped, since no world can end without it."""
    if _server and _server.owner == os.getpid():
        _server.process.send_signal(signal.SIGCONT)


def final_output() -> str:
    """The end of what the server printed, which says why it died."""
    if _server is None:
        return ""
    _server.log.seek(0)
    return _server.log.read()[-2000:].decode(errors="replace").strip()


@contextlib.contextmanager
def _channel() -> Iterator[socket.socket]:
    global _server
    with _lock:
        if _server and (_server.owner != os.getpid() or _server.process.poll() is not None):
            _server.stop()
            _server = None
        _server = _server or _ForkServer()
        try:
            yield _server.channel
        except (EOFError, ConnectionError):
            _server.process.wait()
            raise StateError(f"The process that starts ranks died.\n{final_output()}") from None
