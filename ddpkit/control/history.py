"""Turning one rank's journal into records."""

from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from ddpkit.control.clock import Clock
from ddpkit.trace import Collective, Site, Span
from ddpkit.wire import journal
from ddpkit.wire.journal import Header, Slot
from ddpkit.wire.messages import Standing

KEPT = 2000  # finished calls a rank, as in torch's Flight Recorder

_Fields = dict[str, Any]


class History:
    def __init__(
        self,
        reader: journal.Reader,
        time: Clock,
        patience: Clock,
        timeout_of: Callable[[float | None], float | None],
    ) -> None:
        self.header = Header()
        self.last_seq: dict[str, int] = {}
        self.groups: dict[str, tuple[int, ...]] = {}
        self.files: set[str] = set()  # those that hold a call's site
        self.pinned: dict[int, Collective] = {}  # evidence, kept however old it grows
        self.cancelled_waits: deque[Span] = deque(maxlen=KEPT)
        self._reader = reader
        self._time = time
        self._patience = patience
        self._timeout_of = timeout_of
        self._notes: dict[int, _Fields] = {}
        self._standing: tuple[int, Standing | None] = (0, None)
        self._unfinished: dict[int, tuple[Slot, _Fields]] = {}
        self._finished: deque[Collective] = deque(maxlen=KEPT)
        self._finished_count = 0
        # Sends and recvs are matched by counting, which takes each channel's latest call.
        self._latest_of_channel: OrderedDict[object, Collective] = OrderedDict()

    @property
    def dropped(self) -> int:
        return self._finished_count - len(self._finished)

    def is_current(self) -> bool:
        return self._reader.header() == self.header

    def catch_up(self) -> None:
        header = self._reader.header()
        if header is None or header == self.header:
            return
        seen = self.header.last_id
        first_new = max(seen, header.last_id - journal.SLOTS) + 1
        slots: dict[int, tuple[Slot, _Fields]] = {}
        for call_id in [*self._unfinished, *range(first_new, header.last_id + 1)]:
            if (slot := self._reader.slot(call_id)) is None:
                return
            if seen < slot.id <= header.last_id or slot.id in self._unfinished:
                if (fields := self._fields(slot.note)) is None:
                    return
                slots[slot.id] = (slot, fields)

        self._finished_count += first_new - seen - 1 + len(self._unfinished.keys() - slots.keys())
        self._unfinished = {}
        for call_id in sorted(slots):
            self._take(*slots[call_id])
        self.header = header

    def standing(self) -> Standing | None:
        note = self.header.note
        if note and note != self._standing[0] and (standing := self._reader.note(note)):
            self._standing = (note, standing)
            self.groups |= standing.groups
        return self._standing[1] if note == self._standing[0] else None

    def issued_at(self, call_id: int) -> float:
        """When an unfinished call was issued, by `time.monotonic()`."""
        return self._unfinished[call_id][0].issued_at

    def collectives(self, latest: int) -> tuple[Collective, ...]:
        """All that it takes to tell who waits for whom, and the `latest` finished calls."""
        finished = islice(reversed(self._finished), latest)
        unfinished = [self._record(*call) for call in self._unfinished.values()]
        calls = {c.id: c for c in (*finished, *self._latest_of_channel.values(), *unfinished)}
        calls |= {call.id: call for call in self.pinned.values() if call.id not in calls}
        return tuple([calls[call_id] for call_id in sorted(calls)])

    def close(self) -> None:
        self._reader.close()

    def _take(self, slot: Slot, fields: _Fields) -> None:
        group = fields["group"]
        if slot.state == journal.CANCELLED:
            if slot.seq:
                self.last_seq[group] = min(self.last_seq.get(group, slot.seq), slot.seq - 1)
            if slot.blocked_at:
                start, end = self._time.at(slot.blocked_at), self._time.at(slot.finished_at)
                wait = Span(kind="cancelled", start=start, end=end, label=fields["op"])
                self.cancelled_waits.append(wait)
            return
        if slot.seq > self.last_seq.get(group, 0):
            self.last_seq[group] = slot.seq
        if slot.state <= journal.STARTED:
            self._unfinished[slot.id] = (slot, fields)
            return
        call = self._record(slot, fields)
        self._finished.append(call)
        self._finished_count += 1
        if call.point_to_point:
            channel = (call.op, group, call.peer, call.tag)
            latest = self._latest_of_channel.pop(channel, call)
            self._latest_of_channel[channel] = max(latest, call, key=lambda c: c.turn or 0)
            if len(self._latest_of_channel) > KEPT:
                self._latest_of_channel.popitem(last=False)

    def _fields(self, note: int) -> _Fields | None:
        if note not in self._notes:
            if (found := self._reader.note(note)) is None:
                return None
            if len(self._notes) > 4 * KEPT:
                self._notes.clear()
            fields, self.groups[found[0]["group"]] = found
            self._notes[note] = fields | {"timeout": self._timeout_of(fields["timeout"])}
            sites: list[Site | None] = [fields["site"], *fields["callers"]]
            self.files.update(site.file for site in sites if site)
        return self._notes[note]

    def _record(self, slot: Slot, fields: _Fields) -> Collective:
        time, patience = self._time.at, self._patience
        end = patience.at(slot.finished_at) if slot.finished_at else patience.now()
        return Collective(
            **fields,
            id=slot.id,
            state=journal.CALL_STATES[slot.state],  # type: ignore[arg-type]
            seq=slot.seq or None,
            turn=slot.turn or None,
            peer=None if slot.peer < 0 else slot.peer,
            visit=slot.visit or None,
            iteration=slot.iteration or None,
            issued_at=time(slot.issued_at),
            started_at=time(slot.started_at) if slot.started_at else None,
            blocked_at=time(slot.blocked_at) if slot.blocked_at else None,
            finished_at=time(slot.finished_at) if slot.finished_at else None,
            waited=end - patience.at(slot.issued_at),
        )
