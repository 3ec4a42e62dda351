"""One run of a program on fresh ranks with no one steering, until it ends or has a finding."""

import math
import time
from collections.abc import Iterable

from ddpkit.control.console import Console
from ddpkit.control.session import Session
from ddpkit.control.settings import Settings
from ddpkit.trace.faults import Fault
from ddpkit.wire.messages import Pace, Run

_SLICE = 0.05


class Unattended:
    def __init__(self, settings: Settings, cell: Run, faults: Iterable[Fault] = ()) -> None:
        self.session = Session(settings)
        try:
            for fault in faults:
                self.session.plant(fault)
            self.session.start_cell(list(range(settings.world_size)), cell)
        except BaseException:
            self.session.close()
            raise

    def __enter__(self) -> "Unattended":
        return self

    def __exit__(self, *exception: object) -> None:
        self.session.close()

    def finish(self, deadline: float = math.inf, echo: bool = False) -> bool:
        """False if `time.monotonic()` passes the deadline first. `echo` shows the ranks' output."""
        crew = self.session.crew
        while time.monotonic() < deadline:
            with crew.lock:
                if crew.lock.wait_for(self._is_over, _SLICE):
                    return True
                self._pass_breakpoints()
            if echo:
                Console(crew).show()  # a new one each time, as one would cap a long run's output
        return False

    def _is_over(self) -> bool:
        crew, monitor = self.session.crew, self.session.monitor
        if not monitor.settled:
            return False
        return monitor.has_findings or monitor.expired or not any(k.busy for k in crew.links)

    def _pass_breakpoints(self) -> None:
        if self.session.monitor.settled:
            ranks = self.session.crew.trace(brief=True).ranks
            if paused := [rank.rank for rank in ranks if rank.state == "paused"]:
                self.session.pace(paused, Pace("resume"))
