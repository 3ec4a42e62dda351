"""One set of rank processes: talking to them, and reading them into a Trace."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
import tokenize
from collections.abc import Iterable

from ddpkit.control import forkserver
from ddpkit.control.audit import Audit
from ddpkit.control.clock import Clock
from ddpkit.control.history import History
from ddpkit.control.hub import Hub
from ddpkit.control.link import SILENCE, Link
from ddpkit.control.output import Output
from ddpkit.control.settings import Settings
from ddpkit.trace import DEFAULT_GROUP, Expiry, Timeout, Trace
from ddpkit.trace.faults import Fault
from ddpkit.wire import framing
from ddpkit.wire import messages as m

_LOCATE = m.Ask(0, m.Locate())


class Crew:
    """Use it with `lock` held. The lock is notified of every change."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lock = threading.Condition()
        self.time = Clock()  # delays run on it; it stops when a timeout expires
        self.patience = Clock()  # timeouts run on it; it also stops while the user holds a rank
        self.output = Output(settings.world_size)
        self.sources: dict[str, str] = {}
        self.faults: list[Fault] = []
        self.hangs: set[Fault] = set()  # fired, and listed for as long as they hold their rank
        self.expiries: list[Expiry] = []
        self.timeouts: list[Timeout] = []
        self.since = 0.0
        self.endings: list[tuple[int, m.Ended]] = []  # not yet shown to the user
        self.stirs = 0  # rises whenever a rank may have changed its state
        self.alive = True
        self.unwinding = False  # a cancel has begun and not finished
        self._answers: dict[int, dict[int, m.Answer]] = {}
        self._ask_ids = itertools.count(1)

        world = m.Fork(
            world_size=settings.world_size,
            backend=settings.backend,
            mode=settings.mode,
            join=settings.join,
            port=0,
            environ=forkserver.rank_environ(),
            cwd=os.getcwd(),
            sys_path=list(sys.path),
        )
        self.hub = Hub(world, self.lock, self)
        self.links = [
            Link(rank, History(reader, self.time, self.patience, settings.timeout_of), self.time)
            for rank, reader in enumerate(self.hub.journals)
        ]
        self.audit = Audit()
        for link in self.links if settings.mode == "observe" else ():
            link.history.on_finished = self.audit.add
        self.hub.start()

    def send(self, ranks: Iterable[int], command: m.Command) -> None:
        data = framing.encode(command)
        for rank in ranks:
            self.links[rank].moves_sent += isinstance(command, m.MOVES)
            self.hub.send(rank, data)
        if not isinstance(command, m.Ask):
            self.stir()

    def stir(self) -> None:
        self.stirs += 1
        self.lock.notify_all()

    def ask(self, ranks: list[int], question: m.Question, timeout: float) -> dict[int, m.Answer]:
        """The answers that came in time. A dead or stopped rank is not waited for."""
        ask = m.Ask(next(self._ask_ids), question)
        answers = self._answers[ask.id] = {}

        def all_answered() -> bool:
            links = (self.links[rank] for rank in ranks if rank not in answers)
            return all(link.death or link.stopped_by for link in links)

        try:
            self.send(ranks, ask)
            self.lock.wait_for(all_answered, timeout)
        finally:
            del self._answers[ask.id]
        return answers

    def locate(self, links: Iterable[Link], timeout: float = SILENCE) -> None:
        """Refresh these ranks' stacks. A rank that is already silent is not waited for again."""
        asked = [link for link in links if link.busy and link.located_since is None]
        for link in asked:
            link.located_since = time.monotonic()
        self.send([link.rank for link in asked], _LOCATE)
        self.lock.wait_for(
            lambda: all(not link.located_since or link.death or link.stopped_by for link in asked),
            timeout,
        )

    def trace(self, brief: bool = False) -> Trace:
        """A consistent cut: the ranks that do not show as running all stood so at one moment."""
        histories = [link.history for link in self.links]
        for history in histories:
            history.catch_up()
        steady = [history.is_current() for history in histories]

        live_cells = {link.failed_cell or link.cell for link in self.links}
        ranks = tuple(link.snapshot(brief, steady[link.rank], live_cells) for link in self.links)
        groups = {DEFAULT_GROUP: tuple(range(len(ranks)))}
        for history in histories:
            groups |= history.groups
        if not brief:
            files = {site.file for rank in ranks for site in rank.stack if not site.library}
            files |= {rank.site.file for rank in ranks if rank.site}
            self._read_sources(files.union(*(history.files for history in histories)))
        return Trace(
            world_size=len(ranks),
            ranks=ranks,
            groups=groups,
            backend=self.settings.backend,
            mode=self.settings.mode,
            now=self.time.now(),
            since=self.since,
            timeout=self.settings.timeout,
            clock_running=self.patience.running,
            timeouts=tuple(self.timeouts),
            expiries=tuple(self.expiries),
            sources={} if brief else dict(self.sources),
        )

    def close(self) -> None:
        """Call it without the lock."""
        self.hub.hang_up()
        self.hub.join()

    def _read_sources(self, files: set[str]) -> None:
        for file in files - self.sources.keys():
            try:
                with tokenize.open(file) as source:
                    self.sources[file] = source.read()
            except (OSError, SyntaxError, ValueError):
                self.sources[file] = ""

    def on_message(self, rank: int, message: object) -> None:
        link = self.links[rank]
        match message:
            case m.Answer(id=_LOCATE.id):
                link.stack, link.located_since = message.value or (), None
                self.lock.notify_all()
                return
            case m.Answer():
                self._answers.get(message.id, {})[rank] = message
                self.lock.notify_all()
                return
            case m.Spent(span):
                link.add_span(span)
                return
            case m.Fired(fault, span, stack):
                link.add_span(span)
                link.stack = stack
                if fault.kind == "hang" and not fault.every:
                    self.hangs.add(fault)
                elif not fault.every and fault in self.faults:
                    self.faults.remove(fault)
            case m.Membership(left):
                link.departure = message if left else None
            case m.Survey():
                link.survey = message
            case m.Ended():
                link.end(message)
                self.endings.append((rank, message))
            case m.ProcessEvent():
                clean_exit = (message.event, message.number) == ("ended", 0)
                if clean_exit and link.cell and not self.settings.join:  # a script's os._exit(0)
                    link.end(m.Ended(cell=link.cell, exited=True))
                link.hear(message)
        self.stir()

    def on_output(self, rank: int, stream: str, data: bytes) -> None:
        self.output.feed(rank, stream, data)

    def on_shutdown(self) -> None:
        """The fork server has ended the ranks, or has died. Then they end by themselves."""
        for link in self.links:
            if link.stopped_by and link.pid:
                with contextlib.suppress(OSError):
                    os.killpg(link.pid, signal.SIGKILL)
            link.die("ended with the process that started it")
        self.alive = False
        self.stir()
