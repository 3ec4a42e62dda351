"""A rank's main loop, and the thread that takes its world's commands."""

import contextlib
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

import torch
import torch.distributed as dist

from ddpkit import sleeping
from ddpkit.rank import frames, internals
from ddpkit.rank.cells import Cells, describe_error
from ddpkit.rank.cuda_swap import swap_cuda_for_cpu
from ddpkit.rank.flow import Flow
from ddpkit.rank.gate import Gate
from ddpkit.rank.guard import Scout
from ddpkit.rank.mailbox import Mailbox
from ddpkit.rank.rendezvous import Rendezvous
from ddpkit.rank.status import Cancelled, Status
from ddpkit.rank.survey import surveying
from ddpkit.rank.tap import EVAL_THREAD, Tap
from ddpkit.trace import Span
from ddpkit.wire import framing
from ddpkit.wire import messages as m

_ATTENTION = signal.SIGUSR2
# A rank that is asked to pause gets this long to reach a collective, the natural place for it.
_PAUSE_GRACE = 0.25
# Time for `finally` blocks to run, before a cell that swallowed the cancel gets another.
_CANCEL_AGAIN = 0.3
_CANCEL_PATIENCE = 2.0
_MOST_PUT_OFF = 5  # signals in a row, for a context manager to finish entering or leaving


class Agent:
    def __init__(
        self, world: m.Fork, rank: int, status: Status, mailbox: Mailbox, cells: Cells
    ) -> None:
        self._status = status
        self._mailbox = mailbox
        self._cells = cells
        self._on_cpu = world.backend == "gloo"
        self._flow = Flow(status, mailbox, guarded=world.mode == "guard")
        self._scout = Scout(status, mailbox)
        self._gate = Gate(status, self._flow.ledger, self._scout)
        self._tap = Tap(rank, world.world_size, self._flow, self._gate)
        self._runs: queue.SimpleQueue[m.Run] = queue.SimpleQueue()
        self._busy = False
        self._cancelled_at = 0.0
        self._put_off = 0
        sys.breakpointhook = self._gate.breakpoint
        sleeping.on_world_clock = self._gate.sleep

    def listen(self, channel: socket.socket) -> NoReturn:
        try:
            while True:
                command, _ = framing.receive(channel)
                self._obey(command)
                if isinstance(command, m.MOVES):
                    self._status.count_command()
        finally:
            os.killpg(0, signal.SIGKILL)  # the world is gone; so go this rank and its workers

    def run_cells(self) -> NoReturn:
        while True:
            cell = self._runs.get()
            start = time.monotonic()
            with surveying(self._status) if cell.survey else contextlib.nullcontext():
                ended = self._run(cell)
            for stream in sys.stdout, sys.stderr:
                with contextlib.suppress(Exception):
                    stream.flush()
            span = Span(kind="cell", start=start, end=time.monotonic(), label=cell.file)
            with self._status.lock:
                self._gate.end_cell()
                self._busy = False
                self._status.tell(m.Spent(span))
                self._status.tell(ended)
                self._status.changed.notify_all()

    def _run(self, cell: m.Run) -> m.Ended:
        signal.signal(_ATTENTION, self._attend)
        grad_was_enabled = torch.is_grad_enabled()
        try:
            self._tap.begin_cell()
            if cell.script:
                self._prepare_for(cell.script)
            self._gate.sync_tracer()
            shown, site = self._cells.run(cell)
        except BaseException as error:
            if self._status.cancelling:
                # `with set_grad_enabled(...)` acts before it is entered, and may never have been.
                torch.set_grad_enabled(grad_was_enabled)
                return m.Ended(cell=cell.cell)
            if cell.script and isinstance(error, SystemExit) and not error.code:
                return m.Ended(cell=cell.cell, site=describe_error(error)[0].site, exited=True)
            raised, call = self._flow.failed_wait or (None, None)
            call = call if raised is error else None
            failure, stack = describe_error(error, in_collective=call is not None)
            return m.Ended(cell=cell.cell, failure=failure, stack=stack, failed_call=call)
        finally:
            self._flow.failed_wait = None
        exited = cell.script is not None or not dist.is_initialized()
        return m.Ended(cell=cell.cell, shown=shown, site=site, exited=exited)

    def _prepare_for(self, script: m.Script) -> None:
        Rendezvous(self._status, self._tap)
        if script.cpu_swap and self._on_cpu:
            swap_cuda_for_cpu()

    def _obey(self, command: m.Command) -> None:
        match command:
            case m.Notebook():
                frames.learn(command)
            case m.Run():
                with self._status.lock:
                    self._busy = True
                    self._gate.begin_cell(frames.label(command.file), command.paused)
                self._runs.put(command)
            case m.Pace():
                with self._status.lock:
                    if self._busy or command.if_idle:
                        self._gate.set_pace(command)
                if command.how == "pause":
                    self._nag(lambda: self._gate.wants_pause, after=_PAUSE_GRACE)
            case m.Wake(nap):
                self._gate.wake(nap)
            case m.Plant(fault):
                self._gate.plant(fault)
            case m.Remove(fault):
                self._gate.remove(fault)
            case m.Ask(_, m.Locate()):
                self._answer(command)
            case m.Ask(_, question):
                name = EVAL_THREAD if isinstance(question, m.Evaluate) else "ddpkit-answer"
                threading.Thread(
                    target=self._answer, args=[command], name=name, daemon=True
                ).start()
        if isinstance(command, m.Pace | m.Plant):
            self._nag(lambda: self._gate.needs_tracer)

    def _answer(self, ask: m.Ask) -> None:
        frame = frames.main_frame() if self._busy else None
        value: object = None
        try:
            match ask.question:
                case m.Locate():
                    value = frames.stack(frame)
                case m.Evaluate():
                    value = self._cells.evaluate(ask.question, frames.user_frame(frame))
                case m.Assign():
                    self._cells.assign(ask.question, frames.user_frame(frame))
                case m.Cancel(phase):
                    del frame
                    with self._status.lock:
                        value = self._cancel(phase)
        except BaseException as error:
            self._status.tell(m.Answer(ask.id, error=describe_error(error)[0].summary))
        else:
            self._status.tell(m.Answer(ask.id, value))

    def _cancel(self, phase: str) -> bool:
        """False if the phase could not be completed."""
        status, flow = self._status, self._flow
        if phase == "freeze":
            flow.guard.frozen = True
            return status.changed.wait_for(lambda: self._mailbox.is_flushed, _CANCEL_PATIENCE)
        if phase == "unwind":
            status.cancelling = True
            records = [call.description.record for call in flow.cancel_held()]
            # A rank does not wait for a group that it is not in, so torch has counted those.
            internals.forget_groups_created(
                sum(record.op == "new_group" and not record.blocking for record in records)
            )
            status.changed.notify_all()
            self._nag(lambda: status.cancelling)
            return status.changed.wait_for(
                lambda: not self._busy and not flow.ledger.unfinished, _CANCEL_PATIENCE
            )
        if phase == "realign":
            self._scout.forget()
            self._tap.models.reset()
            status.cancelling = False
        if not status.cancelling:
            flow.guard.thaw()
        status.changed.notify_all()
        return True

    def _nag(self, while_: Callable[[], bool], after: float = 0) -> None:
        """Signal the cell's thread until it attends. A signal also ends `time.sleep`."""

        def nag() -> None:
            time.sleep(after)
            while self._busy and while_():
                signal.pthread_kill(frames.MAIN_THREAD, _ATTENTION)
                time.sleep(0.05)

        if self._busy and while_():
            threading.Thread(target=nag, name="ddpkit-nag", daemon=True).start()

    def _attend(self, _: int, frame: FrameType | None) -> None:
        if not frames.is_interruptible(frame):
            return
        self._put_off = self._put_off + 1 if frames.is_changing_context(frame) else 0
        if 0 < self._put_off <= _MOST_PUT_OFF:
            return
        self._put_off = 0
        if self._status.cancelling:
            if time.monotonic() - self._cancelled_at > _CANCEL_AGAIN:
                self._cancelled_at = time.monotonic()
                raise Cancelled
        elif self._gate.wants_pause:
            self._gate.hold()
        else:
            self._gate.sync_tracer()
