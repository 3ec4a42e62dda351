"""Small messages between ranks, through one pipe for each."""

import os
import select
import struct
import threading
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


class Mailbox:
    """Handlers run with the lock held, and nothing here blocks: a peer may be stopped."""

    def __init__(self, status: Status, rank: int, inbox: int, outboxes: list[int]) -> None:
        self.handlers: dict[int, Callable[[Letter], None]] = {}
        self._status = status
        self._rank = rank
        self._inbox = inbox
        self._outboxes = outboxes
        self._backlog: dict[int, list[bytes]] = {}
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
                self._backlog.setdefault(rank, []).append(data)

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

    def _write(self, rank: int, data: bytes) -> bool:
        try:
            os.write(self._outboxes[rank], data)
        except BlockingIOError:
            return False
        except BrokenPipeError:
            pass  # the peer is dead, which the world reports
        return True

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(self._inbox, select.POLLIN)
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
