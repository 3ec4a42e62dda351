"""Where a rank stops: pauses, steps, delays and the other faults."""

import math
import os
import random
import signal
import sys
import time
from dataclasses import replace
from types import FrameType
from typing import Literal

from ddpkit.rank import frames
from ddpkit.rank.calls import Call, Ledger
from ddpkit.rank.guard import Scout
from ddpkit.rank.lines import LineTracer
from ddpkit.rank.origin import acts_for_main
from ddpkit.rank.status import Status
from ddpkit.trace import Collective, Site, Span, user_site
from ddpkit.trace.faults import Fault, Place
from ddpkit.wire import journal
from ddpkit.wire.messages import Fired, Nudge, Pace, Spent, Standing


class InjectedError(RuntimeError):
    """Raised by a planted fault."""


class Gate:
    """The agent's thread calls `set_pace`, `wake`, `plant` and `remove`; the cell's, the rest."""

    def __init__(self, status: Status, ledger: Ledger, scout: Scout) -> None:
        self.wants_pause = False  # as soon as possible, not only before a collective
        self._status = status
        self._ledger = ledger
        self._scout = scout
        self._lines = LineTracer(self._at_line)
        self._main_file = ""
        self._pace = Pace("resume")
        self._permit = False  # one collective may pass
        self._held = False
        self._naps = 0
        self._woken = 0
        self._nap_fault: Fault | None = None
        self._faults: dict[Fault, random.Random] = {}

    def set_pace(self, pace: Pace) -> None:
        with self._status.lock:
            self._pace = pace
            self.wants_pause = pace.how == "pause" and not self._held
            self._permit = self._held and pace.how == "step"
            if self._held and pace.how != "pause":
                self._held = False
                self._status.publish(journal.RUNNING)
            elif self.wants_pause and self._status.activity in (journal.DELAYED, journal.SLEEPING):
                self._status.publish(journal.RUNNING)
            self._status.changed.notify_all()

    def wake(self, nap: int) -> None:
        with self._status.lock:
            self._woken = max(self._woken, nap)
            if nap == self._naps and self._status.activity in (journal.DELAYED, journal.SLEEPING):
                self._status.publish(journal.RUNNING)
            self._status.changed.notify_all()

    def plant(self, fault: Fault) -> None:
        self._faults = self._faults | {fault: random.Random(f"{fault.seed} {fault.rank}")}

    def remove(self, fault: Fault) -> None:
        with self._status.lock:
            self._faults = {other: rng for other, rng in self._faults.items() if other != fault}
            if fault == self._nap_fault:
                self.wake(self._naps)

    def begin_cell(self, file: str, paused: bool) -> None:
        """Called before the cell starts. A pause asked of an idle rank applies to it."""
        self._main_file = file
        self._permit = self.wants_pause = False
        if paused:
            self._pace = Pace("step")

    def end_cell(self) -> None:
        self._lines.stop()
        self._pace, self.wants_pause = Pace("resume"), False

    @property
    def needs_tracer(self) -> bool:
        """The cell's thread has yet to start watching lines."""
        return self._watches_lines() and not self._lines.active

    def sync_tracer(self) -> None:
        if self._watches_lines():
            self._lines.start()
        else:
            self._lines.stop()

    def admit(self, call: Call, mid_batch: bool = False) -> bool:
        """Stop before `call` for as long as need be. False if it is to be skipped."""
        if (self._pace.how == "resume" and not self._faults) or not acts_for_main():
            return True
        upcoming = self._ledger.upcoming(call)
        in_one_step = mid_batch and self._pace.how != "run to"
        if not in_one_step and self._stops_before(call, upcoming):
            self.hold(upcoming)
        self._permit = False
        for fault in self._faults:
            place, site = fault.place, upcoming.site
            if place.line is None:
                due = place.is_call(upcoming)
            else:
                due = fault.kind == "skip" and site is not None and self._is_at(place, site)
            if due:
                self._fire(fault, upcoming)
                self._permit = False
                if fault.kind == "skip":
                    return False
        return True

    def hold(self, upcoming: Collective | None = None) -> None:
        """Stay paused until the world says otherwise."""
        status, start = self._status, time.monotonic()
        with status.lock:
            self._held, self.wants_pause = True, False
            site = self._stand(journal.PAUSED, self._standing(upcoming))
            try:
                status.block(lambda: not self._held)
            finally:
                self._held = False
                self._move_on("paused", start, site)

    def breakpoint(self, *args: object, **kwargs: object) -> None:
        if self._status.in_rank_process and acts_for_main():
            self._pace = Pace("step")
            self.hold()

    def sleep(self, seconds: float) -> None:
        if self._status.in_rank_process and acts_for_main():
            self._nap("sleep", seconds, None)
        else:
            time.sleep(seconds)

    def _stops_before(self, call: Call, upcoming: Collective) -> bool:
        pace = self._pace
        if pace.how == "scout":
            return upcoming.seq is None or not self._scout.all_agree(call, upcoming.seq)
        if pace.how == "run to":
            return pace.place is not None and not pace.place.line and pace.place.is_call(upcoming)
        return pace.how in ("pause", "step") and not self._permit

    def _watches_lines(self) -> bool:
        pace = self._pace
        if pace.how == "step line" or (pace.place and pace.place.line):
            return True
        return any(fault.place.line and fault.kind != "skip" for fault in self._faults)

    def _at_line(self, frame: FrameType) -> None:
        if not self._status.in_rank_process:
            return
        site, pace = frames.site_of(frame), self._pace
        if pace.how == "step line" or (pace.place and self._is_at(pace.place, site)):
            self.hold()
        for fault in self._faults:
            if fault.kind != "skip" and self._is_at(fault.place, site):
                self._fire(fault, None)

    def _is_at(self, place: Place, site: Site) -> bool:
        return place.is_line(site.file, site.line, self._main_file)

    def _fire(self, fault: Fault, upcoming: Collective | None) -> None:
        with self._status.lock:
            if (rng := self._faults.get(fault)) is None:
                return
            if not fault.every:
                self.remove(fault)
        now = time.monotonic()
        span = Span(kind="fault", start=now, end=now, site=user_site(_stack()), label=fault.kind)
        self._status.tell(Fired(fault, span, _stack()))
        if fault.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault.kind == "exception":
            raise InjectedError(f"planted: {fault}")
        elif fault.kind != "skip":
            seconds = fault.seconds if fault.seed is None else rng.uniform(0, fault.seconds)
            self._nap("delayed", math.inf if fault.kind == "hang" else seconds, upcoming, fault)

    def _nap(
        self,
        kind: Literal["delayed", "sleep"],
        seconds: float,
        upcoming: Collective | None,
        fault: Fault | None = None,
    ) -> None:
        """Sleep on the world's clock, which says when to wake."""
        status, began = self._status, time.monotonic()
        with status.lock:
            self._naps += 1
            self._nap_fault, nap = fault, self._naps
            standing = replace(
                self._standing(upcoming), nap=nap, nap_began=began, nap_seconds=seconds
            )
            while self._woken < nap:
                if self.wants_pause:
                    self.hold(upcoming)
                    continue
                start = time.monotonic()
                site = self._stand(journal.ACTIVITIES.index(kind), standing)
                try:
                    status.block(lambda: status.activity == journal.RUNNING)
                finally:
                    self._move_on(kind, start, site)

    def _standing(self, upcoming: Collective | None) -> Standing:
        groups = {upcoming.group: self._ledger.members[upcoming.group]} if upcoming else {}
        return Standing(_stack(), upcoming, groups)

    def _stand(self, activity: int, standing: Standing) -> Site | None:
        self._status.publish(activity, note=self._status.journal.write_note(standing))
        self._status.tell(Nudge())
        return user_site(standing.stack)

    def _move_on(
        self, kind: Literal["paused", "delayed", "sleep"], start: float, site: Site | None
    ) -> None:
        self._status.publish(journal.RUNNING)
        self._status.tell(Spent(Span(kind=kind, start=start, end=time.monotonic(), site=site)))
        self.sync_tracer()


def _stack() -> tuple[Site, ...]:
    return frames.stack(sys._getframe()) or frames.stack(frames.main_frame())
