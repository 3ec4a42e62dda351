"""Small messages between ranks, through one pipe for each."""

import os
import select
import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ddpkit.rank.status import Status

VOTE, OFFER, ACCEPT, INTENT = range(4)


class Letter(NamedTuple):
    kind: int
    sender: int
    group: int  # a digest
    number: int  # a seq, or a tag
    digest: int = 0
    balance: int = 0


_LETTER = struct.Struct("=BiQqQQ")  # far below PIPE_BUF, so that each write is atomic
_ATTENTION_SPAN = 0.002
_REST = 0.02


class Mailbox:
    """Handlers run with the lock held, and nothing here blocks for long: a peer may be stopped.

    A thread reads the inbox. Waking it costs more than a small collective takes, so it rests while
    the callers find their letters for themselves.
    """

    def __init__(self, status: Status, rank: int, inbox: int, outboxes: list[int]) -> None:
        self.handlers: dict[int, Callable[[Letter], None]] = {}
        self._status = status
        self._rank = rank
        self._inbox = inbox
        self._outboxes = outboxes
        self._backlog: dict[int, list[bytes]] = {}
        self._attended = False
        self._roused = threading.Condition(status.lock)
        self._poller = _poller(inbox)  # for callers
        threading.Thread(target=self._serve, name="ddpkit-mail", daemon=True).start()

    @property
    def is_flushed(self) -> bool:
        return not self._backlog

    def post(self, letter: Letter, ranks: tuple[int, ...]) -> None:
        data = _LETTER.pack(*letter)
        for rank in ranks:
            if rank != self._rank and (rank in self._backlog or not self._write(rank, data)):
                if not self._backlog:
                    self._write(self._rank, _LETTER.pack(255, 0, 0, 0, 0, 0))  # wakes _serve
                    self._rouse()
                self._backlog.setdefault(rank, []).append(data)

    def attend(self, until: Callable[[], bool], span: float = _ATTENTION_SPAN) -> None:
        """Read the inbox for a moment. If that is not enough, the mail thread goes on with it."""
        with self._status.lock:  # kept, or the mail thread could take the letter that we poll for
            deadline, left = time.monotonic() + span, span
            # With a backlog, the inbox may hold the letter that wakes the mail thread.
            while not (met := until()) and not self._backlog and left >= 0:
                if self._poller.poll(left * 1000):
                    self.collect()
                left = deadline - time.monotonic()
            if met:
                self._attended = True
            else:
                self._rouse()

    def collect(self) -> None:
        """Handle every letter that has arrived."""
        size = 1024 * _LETTER.size
        while True:
            try:
                data = os.read(self._inbox, size)
            except BlockingIOError:
                return
            for fields in _LETTER.iter_unpack(data):
                if handler := self.handlers.get(fields[0]):
                    handler(Letter._make(fields))
            if len(data) < size:
                return

    def _rouse(self) -> None:
        self._attended = False
        self._roused.notify()

    def _write(self, rank: int, data: bytes) -> bool:
        try:
            os.write(self._outboxes[rank], data)
        except BlockingIOError:
            return False
        except BrokenPipeError:
            pass  # the peer is dead, which the world reports
        return True

    def _serve(self) -> None:
        poller = _poller(self._inbox)
        while True:
            poller.poll(10 if self._backlog else None)
            with self._status.lock:
                self.collect()
                for rank, letters in list(self._backlog.items()):
                    while letters and self._write(rank, letters[0]):
                        del letters[0]
                    if not letters:
                        del self._backlog[rank]
                        self._status.changed.notify_all()
                if self._attended and not self._backlog:
                    self._attended = False
                    self._roused.wait(_REST)


def _poller(descriptor: int) -> "select.poll":
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return poller
