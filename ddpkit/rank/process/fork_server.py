"""The fork server: a clean process with torch imported, which forks ranks and sees them out.

The kernel itself is never forked, because that hangs once it has used threads or CUDA. The server
outlives a killed kernel just long enough to end every rank.
"""

import contextlib
import gc
import os
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from dataclasses import dataclass, field
from importlib import import_module
from typing import NoReturn

import torch
import torch.distributed as dist

from ddpkit.rank.process.fresh import become_fresh_rank
from ddpkit.rank.process.start import Descriptors, become_rank, hide_from_compiler
from ddpkit.wire import framing
from ddpkit.wire.messages import Bug, CountGpus, Fork, ProcessEvent


@dataclass
class RankProcesses:
    """The ranks of one world. They live for as long as the world keeps `line` open."""

    line: socket.socket
    scratch: str
    ranks: dict[int, int] = field(default_factory=dict)  # by pid

    def report(self, event: ProcessEvent | Bug) -> None:
        with contextlib.suppress(OSError):
            framing.send(self.line, event)

    def reap(self) -> None:
        for pid, rank in list(self.ranks.items()):
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not changed:
                continue
            if os.WIFSTOPPED(status):
                self.report(ProcessEvent(rank, "stopped", os.WSTOPSIG(status)))
            elif os.WIFCONTINUED(status):
                self.report(ProcessEvent(rank, "continued", 0))
            else:
                _kill_group(pid)
                del self.ranks[pid]
                self.report(ProcessEvent(rank, "ended", os.waitstatus_to_exitcode(status)))

    def end(self) -> None:
        for pid in self.ranks:
            _kill_group(pid)
        for pid in self.ranks:
            os.waitpid(pid, 0)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.line.close()


class _Server:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._worlds: list[RankProcesses] = []
        self._selector = selectors.PollSelector()  # it has no descriptor for a fork to inherit
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._selector.register(channel, selectors.EVENT_READ)
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())

    def serve(self, parent: int) -> None:
        try:
            # A child of the kernel can keep the channel open after the kernel has died.
            while os.getppid() == parent:
                for key, _ in self._selector.select(timeout=1):
                    self._handle(key)
        except (EOFError, ConnectionError):
            pass
        except Exception:
            for processes in self._worlds:
                processes.report(Bug("in the process that starts ranks", traceback.format_exc()))
            raise
        finally:
            for processes in self._worlds:
                processes.end()

    def _handle(self, key: selectors.SelectorKey) -> None:
        if key.fileobj is self._wakeup_reader:
            self._wakeup_reader.recv(4096)
            for processes in self._worlds:
                processes.reap()
        elif key.fileobj is self._channel:
            request, descriptors = framing.receive(self._channel)
            if isinstance(request, CountGpus):
                with socket.socket(fileno=descriptors[0]) as line, contextlib.suppress(OSError):
                    framing.send(line, _count_gpus(request.environ))
            else:
                self._fork_world(request, *descriptors)
        else:
            self._selector.unregister(key.fileobj)
            self._worlds.remove(key.data)
            key.data.end()

    def _fork_world(self, world: Fork, line: int, journal: int, listener: int) -> None:
        processes = RankProcesses(socket.socket(fileno=line), tempfile.mkdtemp(prefix="ddpkit-"))
        self._worlds.append(processes)
        self._selector.register(processes.line, selectors.EVENT_READ, processes)
        pipes = [os.pipe() for _ in range(world.world_size)]
        inboxes, outboxes = [pipe[0] for pipe in pipes], [pipe[1] for pipe in pipes]
        for descriptor in inboxes + outboxes:
            os.set_blocking(descriptor, False)

        if world.join:  # its ranks will run cells, and can share this
            import_module("ddpkit.rank.process.shell.shell")
            gc.freeze()

        for rank, inbox in enumerate(inboxes):
            channel, stdout, stderr, displays = framing.receive(self._channel)[1]
            if (pid := os.fork()) == 0:
                unused = inboxes[rank + 1 :] + [listener] * (rank != 0)
                store = listener if rank == 0 else None
                own = Descriptors(
                    channel, stdout, stderr, displays, journal, store, inbox, outboxes
                )
                self._leave_for(world, rank, own, unused, processes.scratch)
            with contextlib.suppress(OSError):  # whichever of the two is first makes the group
                os.setpgid(pid, pid)
            processes.ranks[pid] = rank
            processes.report(ProcessEvent(rank, "started", pid))
            _close(channel, stdout, stderr, displays, inbox)
        _close(journal, listener, *outboxes)

    def _leave_for(
        self, world: Fork, rank: int, own: Descriptors, unused: list[int], scratch: str
    ) -> NoReturn:
        try:
            os.setpgid(0, 0)  # so that the rank's own children can be ended with it
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            _close(*unused)
            for line in (
                self._channel,
                self._wakeup_reader,
                self._wakeup_writer,
                *(b.line for b in self._worlds),
            ):
                line.close()
            become = become_fresh_rank if world.fresh_interpreters else become_rank
            become(world, rank, own, scratch)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _count_gpus(environ: dict[str, str]) -> int:
    """Count in a throwaway fork, because asking can start CUDA, and no later fork could use it."""
    if not dist.is_nccl_available():
        return 0
    if (pid := os.fork()) == 0:
        try:
            os.environ.clear()
            os.environ.update(environ)
            os._exit(min(torch.cuda.device_count(), 255) if torch.cuda.is_available() else 0)
        finally:
            os._exit(0)
    return max(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), 0)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def main(channel: int, parent: int) -> None:
    hide_from_compiler()
    gc.freeze()  # or each rank's collector would copy the pages that they share
    gc.enable()
    _Server(socket.socket(fileno=channel)).serve(parent)
