"""A call that blocks until the world has settled, and what it tells the user then."""

import asyncio
import math
import re
import sys
import time
from dataclasses import replace

from ddpkit import notebook
from ddpkit.control.console import Console
from ddpkit.control.session import Session
from ddpkit.diagnosis.live import who_waits
from ddpkit.diagnosis.waits import Waits
from ddpkit.errors import Interrupted, RankError
from ddpkit.trace import Trace
from ddpkit.views.status import stand
from ddpkit.words import name_ranks

_SLICE = 0.03  # how often a wait shows output and turns the kernel's loop


class Foreground:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._console = Console(session.crew)

    def settle(self, timeout: float | None = None) -> bool:
        lock, monitor = self._session.crew.lock, self._session.monitor
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            while True:
                with lock:
                    patience = min(_SLICE, deadline - time.monotonic())
                    if lock.wait_for(lambda: monitor.settled, patience):
                        return True
                if time.monotonic() >= deadline:
                    return False
                self._console.show()
                notebook.turn_loop()
        except KeyboardInterrupt:
            self._console.show(final=True)
            raise Interrupted(
                "The ranks go on: world.wait() waits again, world.snapshot() shows them, and "
                "world.cancel() unwinds them."
            ) from None

    async def settle_async(self) -> None:
        while True:
            with self._session.crew.lock:
                if self._session.monitor.settled:
                    return
            self._console.show()
            await asyncio.sleep(_SLICE)

    def finish_output(self) -> str:
        """Show the last output, and give the tracebacks that have yet to be shown."""
        self._console.show(final=True)
        return self._console.take_tracebacks()

    def conclude(self, raise_errors: bool = False) -> Trace:
        """Show the last output, the errors, and any verdict that the user has not seen."""
        tracebacks = self.finish_output()
        tracebacks += _hint_at_push(self._session) if tracebacks else ""
        if tracebacks and not raise_errors:
            print(tracebacks, file=sys.stderr, flush=True)
        trace = self._session.trace()
        died = self._announce(trace)
        if raise_errors and (tracebacks or died):
            raise RankError(f"the cell failed.\n{tracebacks or died}")
        return trace

    def _announce(self, trace: Trace) -> str:
        """Gives the headline of a new death, if there is one."""
        session = self._session
        with session.crew.lock:
            any_finding = session.monitor.has_findings
        if not any_finding:
            _say_who_is_awaited(session.trace(brief=True))
            return ""
        report = session.report(trace)
        dead = {rank.rank for rank in trace.ranks if rank.state == "dead"}
        # An error that leaves no one waiting needs no more than its traceback.
        new = [
            finding
            for finding in report.findings
            if finding.headline not in session.announced
            and (finding.kind != "rank-failed" or finding.waiting or dead & set(finding.culprits))
        ]
        session.announced.update(finding.headline for finding in new)
        if new and session.hide_verdict:
            stopped = "The timeout has expired." if trace.timeouts else "The ranks are stuck."
            print(f"{stopped} Read world.queues(), or ask world.diagnose() for the verdict.")
        elif new:
            notebook.show(replace(report, findings=new, warnings=[]))
        return next((f.headline for f in new if f.kind == "rank-failed" and dead), "")


def _hint_at_push(session: Session) -> str:
    """The first mistake that everyone makes: plain cells run in the kernel, not on the ranks."""
    shell = notebook.shell()
    for link in session.crew.links if shell else ():
        failure = link.ended and link.ended.failure
        name = failure and re.match(r"NameError: name '(\w+)'", failure.summary)
        if name and name[1] in shell.user_ns:
            return (
                f"\n{name[1]} exists only in the kernel. Define it in a %%ranks cell, or send it "
                f"with world.push({name[1]}={name[1]})."
            )
    return ""


def _say_who_is_awaited(trace: Trace) -> None:
    if stopped := [rank.rank for rank in trace.ranks if rank.unresponsive]:
        print(*stand(trace, stopped), sep="\n")
    if any(rank.state == "waiting" for rank in trace.ranks):
        waits = Waits(trace)
        if idle := waits.awaited_idle():
            print(*who_waits(waits), sep="\n")
            print(f"Give {name_ranks(idle)} a cell that makes the call, or world.cancel().")
