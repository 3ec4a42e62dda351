"""Giving ranks code and orders, and reading the result. Arguments are already checked."""

import itertools
from dataclasses import replace

from ddpkit import notebook
from ddpkit.control import forkserver
from ddpkit.control.cancel import unwind
from ddpkit.control.console import fold_output
from ddpkit.control.crew import Crew
from ddpkit.control.monitor import Monitor
from ddpkit.control.settings import Settings
from ddpkit.diagnosis.live import diagnose_live
from ddpkit.diagnosis.report import Report
from ddpkit.errors import RankError, StateError
from ddpkit.trace import Trace
from ddpkit.trace.faults import Fault
from ddpkit.views.status import stand
from ddpkit.wire import journal
from ddpkit.wire import messages as m
from ddpkit.words import duration, name_ranks

_START_PATIENCE = 300.0
_LOCATE_PATIENCE = 0.25


class Session:
    """One life of a world's ranks, from spawn or restart to close. Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self.crew = Crew(settings)
        self.monitor = Monitor(self.crew)
        self.hide_verdict = settings.hide_verdict
        self.announced: set[str] = set()  # headlines that the user has been shown
        self._cells = itertools.count(1)
        self._plain_cells: set[str] = set()
        self.closed = False
        try:
            self._await_start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.crew.close()
        self.monitor.join()
        with self.crew.lock:
            self.closed = True
            for link in self.crew.links:
                link.history.close()

    def require_open(self) -> None:
        if self.closed:
            raise StateError("This world is closed. Start another with ddpkit.spawn(...).")

    def start_cell(self, ranks: list[int], cell: m.Run) -> None:
        crew = self.crew
        with crew.lock:
            self._refuse_unless_idle(ranks)
            if cell.source is not None:
                crew.sources[cell.file] = cell.source
                crew.send(ranks, m.Notebook(sources={cell.file: cell.source}))
            else:
                self.share_plain_cells()
            live_cells = {link.cell for link in crew.links}
            for link in crew.links:
                link.finished_cells &= live_cells
                if link.ended and link.ended.cell not in live_cells and not link.ended.exited:
                    link.ended = None
            self.monitor.turn_page()
            self.announced.clear()
            cell = replace(cell, cell=next(self._cells))
            for rank in ranks:
                crew.links[rank].begin(cell.cell, cell.file)
            crew.send(ranks, cell)

    def share_plain_cells(self) -> None:
        """Send the source behind functions from plain cells, for tracebacks and verdicts."""
        cells = notebook.plain_cells(self._plain_cells)
        if cells.labels:
            with self.crew.lock:
                self._plain_cells.update(cells.labels)
                self.crew.sources.update(cells.sources)
                self.crew.send(range(len(self.crew.links)), cells)

    def pace(self, ranks: list[int], pace: m.Pace) -> None:
        with self.crew.lock:
            self.monitor.acknowledge()
            if pace.how in ("resume", "run to", "scout"):
                self.monitor.restart_clocks()
            # A pause that is aimed only at idle ranks is for their next cell, until a resume.
            all_idle = not any(self.crew.links[rank].busy for rank in ranks)
            if_idle = pace.how == "resume" or (pace.how == "pause" and all_idle)
            self.crew.send(ranks, replace(pace, if_idle=if_idle))

    def plant(self, fault: Fault) -> None:
        with self.crew.lock:
            self.crew.faults.append(fault)
            self.crew.send([fault.rank], m.Plant(fault))

    def remove(self, fault: Fault) -> None:
        with self.crew.lock:
            self.crew.faults.remove(fault)
            self.monitor.acknowledge()
            self.crew.send([fault.rank], m.Remove(fault))

    def cancel(self) -> None:
        crew = self.crew
        with crew.lock:
            ranks = crew.trace(brief=True).ranks
            if crew.unwinding or any(rank.state != "idle" or rank.queue for rank in ranks):
                unwind(crew)
            for link in crew.links:
                link.finished_cells.clear()
                if link.ended and not link.ended.exited:
                    link.ended = None
            crew.faults = [f for f in crew.faults if f not in crew.hangs]
            self.monitor.turn_page()
            self.announced.clear()

    def ask(self, ranks: list[int], question: m.Question, timeout: float) -> dict[int, m.Answer]:
        """An answer from each of `ranks`, with the error filled in for one that gave none."""
        with self.crew.lock:
            answers = self.crew.ask(ranks, question, timeout)
            for link in (self.crew.links[rank] for rank in ranks if rank not in answers):
                why = f"no answer in {duration(timeout)}"
                if link.death or link.stopped_by:
                    why = link.death.summary if link.death else f"stopped by {link.stopped_by}"
                answers[link.rank] = m.Answer(0, error=why, silent=True)
        return dict(sorted(answers.items()))

    def trace(self, all_stacks: bool = False, brief: bool = False) -> Trace:
        """A `brief` one has only the calls that tell who waits for whom."""
        crew = self.crew
        with crew.lock:
            self.require_open()
            for link in crew.links:
                link.history.catch_up()
            running = [link for link in crew.links if link.activity() == journal.RUNNING]
            if all_stacks:
                crew.locate(crew.links)
            else:
                crew.locate(running, _LOCATE_PATIENCE)
            return replace(crew.trace(brief), timeout_in=self.monitor.timeout_in())

    def report(self, trace: Trace) -> Report:
        with self.crew.lock:
            patient = self.monitor.patient
        return diagnose_live(trace, patient)

    def recent_output(self) -> list[str]:
        with self.crew.lock:
            fold_output(self.crew, everything=self.monitor.settled)
            return [line.text for line in self.crew.output.recent]

    def _await_start(self) -> None:
        crew = self.crew
        links = crew.links
        with crew.lock:
            crew.lock.wait_for(
                lambda: any(link.death for link in links) or not any(link.busy for link in links),
                _START_PATIENCE,
            )
            fold_output(crew, everything=True)
            if not any(link.death or link.busy for link in links):
                crew.output.clear()  # some releases of gloo greet from every rank
                for link in links:
                    link.ended = None
                return
            dead = next((link for link in links if link.death), None)
            why = f"rank {dead.rank} {dead.death.summary}" if dead and dead.death else "timed out"
            said = "\n".join(line.text for line in crew.output.recent) or forkserver.last_words()
        raise RankError(f"The ranks did not start ({why}).\n{said}".strip())

    def _refuse_unless_idle(self, ranks: list[int]) -> None:
        links = [self.crew.links[rank] for rank in ranks]
        if self.crew.unwinding:
            raise StateError(
                "The last cancel did not finish. Try world.cancel() again, or world.restart()."
            )
        if dead := [link for link in links if link.death]:
            assert dead[0].death is not None
            raise StateError(
                f"{name_ranks([link.rank for link in dead], 'is', 'are').capitalize()} dead "
                f"({dead[0].death.summary}). world.restart() starts fresh ranks."
            )
        if busy := [link.rank for link in links if link.busy]:
            lines = "".join(f"\n  {line}" for line in stand(self.trace(), busy))
            raise StateError(
                f"{name_ranks(busy, 'is', 'are').capitalize()} still in an earlier cell:{lines}\n"
                "world.cancel() unwinds that cell and keeps the variables. world.resume() lets "
                "it go on."
            )
