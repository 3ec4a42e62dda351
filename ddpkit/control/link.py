"""All that a world knows about one of its ranks."""

import signal
import time
from collections import deque
from dataclasses import replace

from ddpkit.control.clock import Clock
from ddpkit.control.history import KEPT, History
from ddpkit.trace import Failure, RankSnapshot, Site, Span, user_site
from ddpkit.trace.records import RankState
from ddpkit.wire import journal
from ddpkit.wire.messages import Ended, Membership, ProcessEvent, Standing, Survey

# An agent thread that takes this long to answer is being kept from the GIL.
SILENCE = 1.0
_KEPT_IN_BRIEF = 8

_STATES: dict[int, RankState] = {
    journal.RUNNING: "running",
    journal.WAITING: "waiting",
    journal.PAUSED: "paused",
    journal.DELAYED: "delayed",
    journal.SLEEPING: "running",  # ddpkit.sleep stands for work
}


class Link:
    def __init__(self, rank: int, history: History, time_: Clock) -> None:
        self.rank = rank
        self.history = history
        self.pid: int | None = None
        self.cell: int | None = 0  # the one that it is running; start-up is cell 0
        self.cell_file = ""
        self.began = time.monotonic()
        self.ended: Ended | None = None  # its latest cell
        self.finished_cells: set[int] = set()
        self.departure: Membership | None = None
        self.survey = Survey()
        self.death: Failure | None = None
        self.stopped_by: str | None = None
        self.moves_sent = 0
        self.stack: tuple[Site, ...] = ()  # where it was last seen
        self.located_since: float | None = None  # when it was asked, until it answers
        self.spans: deque[Span] = deque(maxlen=KEPT)
        self._time = time_

    @property
    def busy(self) -> bool:
        return self.cell is not None and self.death is None

    @property
    def failed_cell(self) -> int | None:
        return self.ended.cell if self.ended and self.ended.failure else None

    def begin(self, cell: int, file: str) -> None:
        self.cell, self.cell_file, self.began = cell, file, time.monotonic()
        self.ended, self.departure, self.stack = None, None, ()

    def end(self, ended: Ended) -> None:
        if ended.failure and ended.failure.at:
            failure = replace(ended.failure, at=self._time.at(ended.failure.at))
            ended = replace(ended, failure=failure)
        self.cell, self.ended, self.began = None, ended, time.monotonic()
        self.finished_cells.add(ended.cell)

    def add_span(self, span: Span) -> None:
        start, end = self._time.at(span.start), self._time.at(span.end)
        self.spans.append(replace(span, start=start, end=end))

    def hear(self, event: ProcessEvent) -> None:
        if event.event == "started":
            self.pid = event.number
        elif event.event != "ended":
            self.stopped_by = _signal_name(event.number) if event.number else None
        elif event.number < 0:
            self.die(f"killed by {_signal_name(-event.number)}")
        else:
            self.die(f"exited with status {event.number}")

    def die(self, how: str) -> None:
        if self.busy and self.cell:  # it cannot report the cell that it was in
            end = time.monotonic()
            self.add_span(Span(kind="cell", start=self.began, end=end, label=self.cell_file))
        if self.death is None:
            self.death, self.stopped_by = Failure(summary=how, at=self._time.now()), None

    def activity(self) -> int:
        """Its status, unless a command that it has yet to see is about to change that."""
        header = self.history.header
        if not self.busy or (header.commands < self.moves_sent and header.note):
            return journal.RUNNING
        return header.activity

    def nap(self) -> Standing | None:
        napping = self.activity() in (journal.DELAYED, journal.SLEEPING)
        return self.history.standing() if napping else None

    def wakes_in(self, nap: Standing) -> float:
        return max(self._time.at(nap.nap_began) + nap.nap_seconds - self._time.now(), 0)

    def snapshot(self, brief: bool, steady: bool, live_cells: set[int | None]) -> RankSnapshot:
        """A rank that is not `steady` moved while it was read, so its status cannot be trusted."""
        history, ended = self.history, self.ended
        common = RankSnapshot(
            rank=self.rank,
            state="idle",
            pid=self.pid,
            since=self._time.at(self.began),
            unresponsive=self._unresponsive(),
            cell=self.cell,
            finished_cells=tuple(self.finished_cells & live_cells),
            left_at=self.departure.site if self.departure else None,
            collectives=history.collectives(_KEPT_IN_BRIEF if brief else KEPT),
            dropped=history.dropped,
            last_seq=dict(history.last_seq),
            spans=() if brief else (*self.spans, *history.cancelled_waits),
        )
        if self.death and not (ended and ended.exited):
            calls = [c for c in common.collectives[-1:] if (c.issued_at or 0) > (common.since or 0)]
            site = user_site(self.stack) or (calls[0].site if calls else None)
            failure = replace(self.death, site=site)
            return replace(
                common, state="dead", since=failure.at, site=site, stack=self.stack, failure=failure
            )
        if self.busy:
            return self._busy_snapshot(
                common, self.activity() if steady else journal.RUNNING, brief
            )
        if ended and ended.failure:
            return replace(
                common,
                state="failed",
                site=ended.failure.site,
                stack=ended.stack,
                failure=ended.failure,
                awaiting=(ended.failed_call,) if ended.failed_call else (),
                cell=ended.cell,
            )
        return replace(common, site=ended.site, exited=ended.exited) if ended else common

    def _busy_snapshot(self, common: RankSnapshot, activity: int, brief: bool) -> RankSnapshot:
        header, now = self.history.header, self._time.now()
        since = self._time.at(max(header.since, self.began))
        standing = self.history.standing() if activity > journal.WAITING else None
        stack = standing.stack if standing else self.stack
        site = user_site(stack)

        awaited = []
        if activity == journal.WAITING:
            awaited = [
                call
                for call in self.history.queue()
                if header.awaited in (call.id, journal.ANY_CALL, journal.INFERRED)
            ]
            site = awaited[0].site if awaited else site
        spans = list(common.spans)
        if not brief:
            spans.append(Span(kind="cell", start=common.since or 0, end=now, label=self.cell_file))
            if standing:
                kind = journal.ACTIVITIES[activity]
                spans.append(Span(kind=kind, start=since, end=now, site=site))  # type: ignore[arg-type]
        return replace(
            common,
            state="running" if activity == journal.WAITING and not awaited else _STATES[activity],
            since=since,
            site=site,
            stack=stack,
            awaiting=tuple(call.id for call in awaited),
            may_wake=bool(awaited) and header.may_wake,
            inferred=bool(awaited) and header.awaited == journal.INFERRED,
            upcoming=standing.upcoming if standing else None,
            wakes_in=self.wakes_in(standing) if standing and standing.nap else None,
            spans=tuple(spans),
        )

    def _unresponsive(self) -> str | None:
        if self.stopped_by:
            return f"stopped by {self.stopped_by}"
        asked = self.located_since
        silent = self.death is None and asked is not None and time.monotonic() - asked >= SILENCE
        return "not responding" if silent else None


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
