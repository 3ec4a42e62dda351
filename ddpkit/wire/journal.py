"""A rank's calls and its status, in memory that it shares with its world.

The rank writes and the world reads, with no lock and no system call, so the record stays readable
when the rank is stopped, holds the GIL or is dead. Each rank has a header, a ring of call slots,
and a ring of pickled notes for whatever is too long for those and seldom changes.
"""

import mmap
import pickle
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

SLOTS = 8192
_NOTES_SIZE = 4 << 20

CALL_STATES = ("held", "started", "finished", "failed", "cancelled")
HELD, STARTED, FINISHED, FAILED, CANCELLED = range(5)
ACTIVITIES = ("running", "waiting", "paused", "delayed", "sleep")
RUNNING, WAITING, PAUSED, DELAYED, SLEEPING = range(5)
ANY_CALL = -1
INFERRED = -2  # any call, going only by a host that stands still


class Header(NamedTuple):
    version: int = 0
    last_id: int = 0
    notes_end: int = 0
    commands: int = 0  # how many of the world's commands this status reflects
    activity: int = RUNNING
    since: float = 0
    awaited: int = 0  # a call's id, ANY_CALL or INFERRED
    may_wake: bool = False
    note: int = 0  # where it stands, unless it is running or waiting


class Slot(NamedTuple):
    """The parts of a call that change from one to the next. Zero means none."""

    id: int
    note: int
    state: int
    seq: int
    turn: int
    peer: int  # -1 for none
    visit: int
    iteration: int
    issued_at: float
    started_at: float
    blocked_at: float
    finished_at: float


_HEADER = struct.Struct("=QQQQBdq?Q")
_SLOT = struct.Struct("=QQBQQiQQdddd")
_LENGTH = struct.Struct("=I")
_RECORD_SIZE = 96
_NOTES_START = (1 + SLOTS) * _RECORD_SIZE
SIZE = -(-(_NOTES_START + _NOTES_SIZE) // (1 << 16)) << 16  # a whole number of pages anywhere


def open_memory(descriptor: int, rank: int) -> mmap.mmap:
    return mmap.mmap(descriptor, SIZE, offset=rank * SIZE)


def _slot_start(call_id: int) -> int:
    return (1 + call_id % SLOTS) * _RECORD_SIZE


class Writer:
    """Not thread-safe: the rank's lock covers it."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._version = 0
        self._last_id = 0
        self._notes_end = 1
        self._owners = [0] * SLOTS
        self._status: tuple[Any, ...] = Header()[3:]
        self._write_header()

    def next_id(self, is_needed: Callable[[int], bool]) -> int:
        """An id whose slot is free. Some slot must be."""
        call_id = self._last_id + 1
        while is_needed(self._owners[call_id % SLOTS]):
            call_id += 1
        self._owners[call_id % SLOTS] = self._last_id = call_id
        return call_id

    def write_slot(self, call_id: int, *fields: float) -> None:
        self._seal(_slot_start(call_id), _SLOT.pack(call_id, *fields))
        self._write_header()

    def write_status(self, *status: float) -> None:
        """`status` is the fields of Header from `commands` on."""
        self._status = status
        self._write_header()

    def write_note(self, note: object) -> int:
        body = pickle.dumps(note)
        data = _LENGTH.pack(len(body)) + body
        if self._notes_end % _NOTES_SIZE + len(data) > _NOTES_SIZE:
            self._notes_end += -self._notes_end % _NOTES_SIZE
        offset = self._notes_end
        self._notes_end += len(data)
        self._write_header()  # first, so that a reader knows which notes are about to go
        start = _NOTES_START + offset % _NOTES_SIZE
        self._memory[start : start + len(data)] = data
        return offset

    def is_recent(self, note: int) -> bool:
        """The note is far from being overwritten, so a new call may point to it."""
        return note > 0 and self._notes_end - note < _NOTES_SIZE // 4

    def _write_header(self) -> None:
        self._version += 1
        self._seal(0, _HEADER.pack(self._version, self._last_id, self._notes_end, *self._status))

    def _seal(self, start: int, data: bytes) -> None:
        # The checksum lets a reader tell a record that it caught half written.
        self._memory[start : start + len(data) + 4] = data + _LENGTH.pack(zlib.crc32(data))


class Reader:
    """Each method gives None for what is half written, or already overwritten."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    def header(self) -> Header | None:
        fields = self._unseal(0, _HEADER)
        return None if fields is None else Header._make(fields)

    def slot(self, call_id: int) -> Slot | None:
        """What is in this id's slot: that call, or an older or newer one."""
        fields = self._unseal(_slot_start(call_id), _SLOT)
        return None if fields is None else Slot._make(fields)

    def note(self, offset: int) -> Any:
        start = _NOTES_START + offset % _NOTES_SIZE + _LENGTH.size
        (length,) = _LENGTH.unpack_from(self._memory, start - _LENGTH.size)
        body = self._memory[start : start + length]
        header = self.header()
        intact = header is not None and header.notes_end - offset <= _NOTES_SIZE
        return pickle.loads(body) if intact else None

    def close(self) -> None:
        self._memory.close()

    def _unseal(self, start: int, layout: struct.Struct) -> tuple[Any, ...] | None:
        for _ in range(100):
            data = self._memory[start : start + layout.size + 4]
            if data[-4:] == _LENGTH.pack(zlib.crc32(data[:-4])):
                return layout.unpack_from(data)
        return None
