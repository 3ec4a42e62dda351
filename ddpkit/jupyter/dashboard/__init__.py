"""The dashboard: the verdict, the controls, the grid and the tabs."""

import threading
import time

import ipywidgets as widgets
from IPython.display import display

from ddpkit.errors import StateError
from ddpkit.jupyter import kernel
from ddpkit.jupyter.dashboard import parts
from ddpkit.jupyter.dashboard.board import Board
from ddpkit.jupyter.dashboard.controls import Controls
from ddpkit.jupyter.dashboard.still import Still
from ddpkit.jupyter.dashboard.tabs import Tabs
from ddpkit.jupyter.source import DashboardSource, DashboardState
from ddpkit.views import overview
from ddpkit.views.markup import note, style, tag

_POLL = 0.15  # seconds between looks at the version
_TICK = 1.0  # between refreshes when only the clocks move
# A refresh is followed by a rest this many times its cost, which bounds its share of a core.
_REST_WHEN_BUSY, _REST_WHEN_QUIET = 4, 100


class Dashboard(widgets.Box):  # type: ignore[misc]
    """A widget that follows a live world from a thread of its own, or shows a saved trace."""

    def __init__(self, subject: DashboardSource | DashboardState) -> None:
        self._source = source = subject if isinstance(subject, DashboardSource) else None
        self._state = subject.read() if isinstance(subject, DashboardSource) else subject
        self._revealed_for: float | None = None  # the run whose verdict the learner asked for
        self._woken = threading.Event()
        self._drawing = threading.RLock()
        self._still = Still()

        self._controls = controls = Controls(source, self._wake) if source else None
        self._tabs = Tabs(source, self._wake)
        self._board = Board(controls.step if controls else None, self._tabs.pick)
        self._banner, self._clock = parts.html("verdict"), parts.html("clock")
        self._reveal = parts.button("", "world.diagnose()", self._reveal_verdict)
        sheet = parts.html("blank")
        sheet.value = str(
            style("views.css", "source.css", "dashboard.css") + self._still.hiding_rule
        )
        super().__init__(
            [
                sheet,
                parts.box("bar top", self._banner, self._reveal, self._clock),
                *([controls.widget, controls.feedback] if controls else []),
                self._board.widget,
                self._tabs.widget,
            ]
        )
        parts.with_classes(self, "dashboard stack")
        self._draw()
        if source:
            threading.Thread(
                target=self._follow, args=[source], name="ddpkit-dashboard", daemon=True
            ).start()
        else:
            self._wake()

    def __repr__(self) -> str:
        self._catch_up()
        return overview.still_text(self._state.trace, self._state.report, self._hidden)

    def _ipython_display_(self) -> None:
        self._catch_up()
        if kernel.in_kernel():
            caption = {"text/plain": "The dashboard's buttons need a running kernel."}
            display(self._repr_mimebundle_() | caption, raw=True)
        self._still.display(self._state, self._hidden)

    @property
    def _hidden(self) -> bool:
        hides = self._source is not None and self._source.hide_verdict
        return hides and self._revealed_for != self._state.trace.since

    def _catch_up(self) -> None:
        if self._source and not self._source.closed:
            self._state = self._source.read()

    def _reveal_verdict(self) -> None:
        self._revealed_for = self._state.trace.since
        self._wake()

    def _wake(self) -> None:
        self._woken.set()
        if self._source is None:
            with self._drawing:
                self._draw()
                self._tabs.show(self._state, None)

    def _follow(self, source: DashboardSource) -> None:
        version: object = None
        next_change = next_tick = 0.0
        while not source.closed:
            woken = self._woken.wait(_POLL)
            self._woken.clear()
            try:
                now, began = time.monotonic(), time.thread_time()
                latest = source.version()
                if woken or (now >= next_change and latest != version) or now >= next_tick:
                    version, self._state = latest, source.read()
                    self._draw()
                    self._still.keep_up(self._state, self._hidden)
                    cost = time.thread_time() - began
                    next_change = now + cost * _REST_WHEN_BUSY
                    next_tick = now + max(_TICK, cost * _REST_WHEN_QUIET)
                self._tabs.show(self._state, version)
            except Exception as error:
                if type(error) is StateError:
                    self._say("○ The ranks are gone, until a restart has started new ones.")
                else:
                    parts.show(self._banner, parts.problem(error))
                    next_change = next_tick = time.monotonic() + _TICK
        self._retire()

    def _draw(self) -> None:
        trace, report, faults = self._state
        hidden = self._hidden
        parts.show(self._banner, overview.banner(trace, report, hidden))
        can_reveal = hidden and bool(report.findings)
        self._reveal.description = "Reveal the verdict" if can_reveal else ""
        parts.with_classes(self._reveal, "" if can_reveal else "blank")
        parts.show(
            self._clock, tag("div", overview.countdown(trace)), note(overview.setting(trace))
        )
        self._board.show(trace, () if hidden else report.findings, self._tabs.picked)
        if self._controls:
            self._controls.show(faults)

    def _retire(self) -> None:
        assert self._controls is not None
        self._controls.close()
        self._say("○ This world is closed. Below is how it last stood.")
        parts.show(self._clock)
        parts.with_classes(self, "dashboard stack closed")

    def _say(self, words: str) -> None:
        parts.show(self._banner, tag("div", words, look="banner chip idle"))
