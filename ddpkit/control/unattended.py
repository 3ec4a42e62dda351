"""One run of a program on fresh ranks with no one steering, until it ends or has a finding."""

import math
import sys
import time
from collections.abc import Iterable
from dataclasses import replace

from ddpkit.control.console import Console
from ddpkit.control.session import Session
from ddpkit.control.settings import Settings
from ddpkit.diagnosis import Report
from ddpkit.trace.faults import Fault
from ddpkit.views.status import stand
from ddpkit.wire.messages import Pace, Run

_SLICE = 0.05
# Of these, the report says all that a traceback would.
_PLAIN_ERRORS = (
    "ImportError",
    "ModuleNotFoundError",
    "SystemExit",
    "UsageError",
    "RendezvousError",
)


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
                self._keep_going()
            if echo:
                Console(crew).show()  # a new one each time, as one would cap a long run's output
        return False

    def conclude(self) -> Report:
        """Show the last output and the tracebacks, and give the verdict."""
        console = Console(self.session.crew)
        console.show(final=True)
        trace = self.session.trace()
        errors = [
            rank.failure.summary for rank in trace.ranks if rank.state == "failed" and rank.failure
        ]
        if not all(error.startswith(_PLAIN_ERRORS) for error in errors):
            print(console.take_tracebacks(), end="\n\n", file=sys.stderr, flush=True)

        report = self.session.report(trace)
        delayed = {rank.rank for rank in trace.ranks if any(s.kind == "fault" for s in rank.spans)}
        notes = [
            f"The {fault!r} never happened: the rank did not reach that line."
            for fault in self.session.crew.faults
            if not (fault.every and fault.rank in delayed)
        ]
        if not report.findings and not any(rank.collectives for rank in trace.ranks):
            notes.append("The script never called init_process_group: there was nothing to watch.")
        return replace(report, notes=[*report.notes, *notes])

    def interrupt(self) -> Report:
        """Show the last output and where the ranks stand, and give the verdict so far."""
        Console(self.session.crew).show(final=True)
        trace = self.session.trace()
        print("\nInterrupted. The ranks stood so:", *stand(trace), sep="\n  ", flush=True)
        report = self.session.report(trace)
        return replace(report, notes=[*report.notes, "The run was interrupted."])

    def _is_over(self) -> bool:
        crew, monitor = self.session.crew, self.session.monitor
        if not monitor.settled:
            return False
        return monitor.has_findings or not any(link.busy for link in crew.links)

    def _keep_going(self) -> None:
        """No one is there to resume after a breakpoint, or a timeout that came to nothing."""
        session = self.session
        if session.monitor.settled:
            ranks = session.crew.trace(brief=True).ranks
            paused = [rank.rank for rank in ranks if rank.state == "paused"]
            if paused or session.monitor.expired:
                session.pace(paused, Pace("resume"))
