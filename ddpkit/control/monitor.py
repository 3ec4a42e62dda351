"""The thread that keeps the clocks, wakes delayed ranks and decides when a world has settled."""

import math
import threading
import time
from dataclasses import replace

from ddpkit.control.crew import Crew
from ddpkit.diagnosis.live import find
from ddpkit.diagnosis.pairing import position
from ddpkit.diagnosis.waits import Waits
from ddpkit.errors import StateError
from ddpkit.trace import Collective, Expiry, RankSnapshot
from ddpkit.trace.watchdog import as_timeout
from ddpkit.wire.messages import Wake

# A rank does not announce a wait, because that would slow every collective. The monitor looks soon
# after anything has happened, and less often the longer nothing does.
_SOONEST, _LATEST, _AT_REST = 0.0003, 0.1, 5.0
_EPSILON = 1e-6


class Monitor:
    """Use it with the crew's lock held."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._examined = -1  # the crew's stirs at the latest look
        self._quiet = False
        self._found_at: dict[object, float] = {}  # when each finding appeared
        self._known: set[object] = set()  # the findings from before the user's latest move
        self._excused_until = 0.0  # a call from before a timeout does not time out again
        self._missed: set[tuple[int, int]] = set()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="ddpkit-monitor", daemon=True)
        self._thread.start()

    @property
    def settled(self) -> bool:
        """No rank can move by itself, or a new finding has had its time to be completed."""
        if not self._crew.alive:
            return True
        if self._error:
            raise StateError(
                f"ddpkit has stopped watching this world ({self._error!r}), which is a bug in "
                "ddpkit. world.restart() starts fresh ranks."
            ) from self._error
        ripe = (self._is_ripe(key) for key in self._found_at if key not in self._known)
        return self._examined == self._crew.stirs and (self._quiet or any(ripe))

    @property
    def patient(self) -> bool:
        """Ranks that are still moving may yet change whom a finding blames."""
        return not self._found_at or not all(map(self._is_ripe, self._found_at))

    @property
    def has_findings(self) -> bool:
        return bool(self._found_at)

    @property
    def expired(self) -> bool:
        return not self._crew.time.running

    def acknowledge(self) -> None:
        """The user has moved on knowing the findings so far, so those settle nothing any more."""
        self._known = set(self._found_at)

    def restart_clocks(self) -> None:
        self._crew.time.run(True)
        self._crew.stir()

    def turn_page(self) -> None:
        """Forget the verdicts on what has already happened."""
        crew = self._crew
        self.restart_clocks()
        crew.since = crew.time.now()
        crew.expiries.clear()
        crew.timeouts.clear()
        crew.audit.forget_mismatches()
        self._found_at.clear()
        self._known.clear()

    def timeout_in(self) -> float | None:
        return 0 if self.expired else min(map(_time_left, self._timed()), default=None)

    def join(self) -> None:
        self._thread.join()

    def _is_ripe(self, key: object) -> bool:
        return time.monotonic() - self._found_at[key] >= self._crew.settings.grace

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as error:  # or every caller would wait for ever
            self._error = error
            raise

    def _watch(self) -> None:
        crew, interval = self._crew, _SOONEST
        with crew.lock:
            while crew.alive:
                stirred = self._examined != crew.stirs
                interval = _SOONEST if stirred else min(interval * 1.5, _LATEST)
                stirs = crew.stirs
                self._examined = -1  # a look can let go of the lock, and is not over until here
                at_rest, next_event = self._examine()
                self._examined = stirs
                crew.lock.notify_all()
                crew.lock.wait_for(
                    lambda: self._examined != crew.stirs,
                    min(_AT_REST if at_rest else interval, next_event),
                )

    def _examine(self) -> tuple[bool, float]:
        """Whether only a clock can change anything, and the seconds until one next does."""
        crew = self._crew
        waits = Waits(crew.trace(brief=True))
        active = self._is_active(waits)
        trace = waits.trace

        held = any(rank.state == "paused" for rank in trace.ranks) or waits.awaited_idle()
        crew.patience.run(crew.time.running and not held)
        self._note_missed_deadlines(waits)
        self._note_findings(waits)
        # The back end has an unguarded mismatch, and may yet finish it or crash on it.
        active |= bool(trace.mode == "observe" and waits.mismatches and self._is_ripening())
        if self.expired:
            self._quiet = not active
            return not active and not self._is_ripening(), math.inf

        naps = {link: nap for link in crew.links if (nap := link.nap()) and not link.stopped_by}
        wakes_in = {link: link.wakes_in(nap) for link, nap in naps.items()}
        for link, seconds in wakes_in.items():
            if seconds < _EPSILON:
                crew.send([link.rank], Wake(naps[link].nap))
        next_wake = min(wakes_in.values(), default=math.inf)
        timeout_in = self.timeout_in() if crew.patience.running else None
        next_event = min(next_wake, math.inf if timeout_in is None else timeout_in)

        if timeout_in is not None and timeout_in < _EPSILON <= next_wake:
            self._expire()
        elif crew.settings.fast_forward and not active and _EPSILON <= next_event < math.inf:
            crew.time.jump(next_event)
            crew.patience.jump(next_event)
            crew.stir()
        self._quiet = not active and next_wake == math.inf
        return not active and not self._is_ripening(), max(next_event, 0)

    def _is_ripening(self) -> bool:
        return not all(map(self._is_ripe, self._found_at))

    def _is_active(self, waits: Waits) -> bool:
        """Something will happen that takes real time, which no clock can skip."""
        stopped = {link.rank for link in self._crew.links if link.stopped_by}

        def is_in_flight(call: Collective) -> bool:
            involved = [call.rank, call.peer] if call.point_to_point else waits.groups[call.group]
            return waits.need(call).met and stopped.isdisjoint(involved)

        def is_working(rank: RankSnapshot) -> bool:
            if rank.rank in stopped or rank.state == "dead":
                return False
            if rank.state == "running" and rank.wakes_in is None:
                return True
            return rank.may_wake or any(map(is_in_flight, rank.queue))

        return any(map(is_working, waits.ranks))

    def _note_findings(self, waits: Waits) -> None:
        found_at: dict[object, float] = {}
        for finding in find(waits):
            key = (finding.kind, finding.group, finding.seq)
            if finding.kind == "rank-failed":
                key = (finding.kind, None, finding.culprits[0])
            # A timeout is a fact of one moment: there is nothing to wait for.
            now = -math.inf if finding.kind == "slow-rank" or self.expired else time.monotonic()
            found_at[key] = self._found_at.get(key, now)
        self._found_at = found_at

    def _timed(self) -> list[Collective]:
        """The calls that can time out, as of the latest trace."""
        return [
            call
            for link in self._crew.links
            if link.busy
            for call in link.history.queue()
            if link.history.issued_at(call.id) > self._excused_until
            and (call.blocking or call.op != "new_group")
        ]

    def _expire(self) -> None:
        crew = self._crew
        crew.time.run(False)
        crew.patience.run(False)
        page = crew.since
        crew.locate(link for link in crew.links if link.nap() is None)
        trace, timed = crew.trace(brief=True), self._timed()
        first = min(timed, key=_time_left, default=None)
        if first is None or _time_left(first) > _EPSILON or crew.since != page:
            self.restart_clocks()  # it finished at the last moment
            return
        # Ranks reach a call moments apart, and their watchdogs would fire moments apart.
        slack = max(1.0, (first.timeout or 0) / 100)
        overdue = [
            call for call in timed if position(call) == position(first) and _time_left(call) < slack
        ]
        overdue.sort(key=lambda call: call is not first)
        crew.expiries.append(Expiry(at=crew.time.now(), overdue=tuple(overdue), ranks=trace.ranks))
        crew.timeouts += [as_timeout(trace, call) for call in sorted(overdue, key=lambda c: c.rank)]
        self._excused_until = time.monotonic()
        crew.stir()

    def _note_missed_deadlines(self, waits: Waits) -> None:
        """A rank whose own deadline passed has failed, but only because another was late."""
        crew = self._crew
        for rank in waits.ranks:
            for call in rank.awaited if rank.state == "failed" else ():
                if call.unfinished and (rank.rank, call.id) not in self._missed:
                    self._missed.add((rank.rank, call.id))
                    crew.locate(crew.links)
                    overdue = (replace(call, timeout=call.waited),)
                    ranks = crew.trace(brief=True).ranks
                    crew.expiries.append(Expiry(at=crew.time.now(), overdue=overdue, ranks=ranks))
                    crew.stir()


def _time_left(call: Collective) -> float:
    return (call.timeout or math.inf) - (call.waited or 0)
