"""The tabs. Only the open one is worked out, on a thread, since a rank may be slow to answer."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from ddpkit.diagnosis.queues.pairing import Position
from ddpkit.jupyter.dashboard import parts
from ddpkit.jupyter.source import DashboardSource, DashboardState
from ddpkit.trace import Trace
from ddpkit.views import collective, comparison, page, stacks, timeline
from ddpkit.views.markup import lines_html, note
from ddpkit.views.source import marked

_ANSWER_TIMEOUT = 5.0
_MOST_LINES, _LONGEST_LINE = 200, 500
_MOST_VARIABLES = 80
_REST = 4  # a tab that follows a busy world rests this many times as long as it took


@dataclass
class _Tab:
    """One page, which is drawn again when what it `follows` changes."""

    draw: Callable[[DashboardState], Markup]
    follows: Callable[[DashboardState, object], object] = lambda state, version: version
    widget: Any = field(default_factory=lambda: parts.html("page"))
    drawn_for: object = None
    rests_until: float = 0
    busy: bool = False

    def forget(self) -> None:
        self.drawn_for, self.rests_until = None, 0


class Tabs:
    """The pages under the grid. Without a `source`, the state holds a whole saved trace."""

    def __init__(self, source: DashboardSource | None, wake: Callable[[], None]) -> None:
        self.picked: Position | None = None
        self._source = source
        self._wake = wake
        self._expression = widgets.Text(
            placeholder="An expression to compare across ranks, such as model. Press Enter.",
            continuous_update=False,
        )
        tabs = {
            "Source": _Tab(lambda state: marked(state.trace), _lines),
            "Stacks": _Tab(self._stacks, _lines),
            "Variables": source and _Tab(lambda _: self._variables(source), _stops),
            "Timeline": _Tab(lambda state: timeline.image(self._whole(state)), _ages),
            "Output": source
            and _Tab(lambda g: _output(source, g), lambda _, s: (s, source.output())),
            "Collective": _Tab(self._collective),
        }
        self._tabs = {title: tab for title, tab in tabs.items() if tab}
        pages = {title: tab.widget for title, tab in self._tabs.items()}
        if source:
            parts.with_classes(pages["Output"], "page tail")
            entry = parts.with_classes(self._expression, "entry")
            pages["Variables"] = parts.box("stack", entry, pages["Variables"])
        self.widget = parts.with_classes(
            widgets.Tab(list(pages.values()), titles=list(pages)), "tabs"
        )
        self.widget.observe(self._ask_again, "selected_index")
        self._expression.observe(self._ask_again, "value")

    def pick(self, position: Position) -> None:
        self.picked = position
        self.widget.selected_index = list(self._tabs).index("Collective")
        self._ask_again()

    def show(self, state: DashboardState, version: object) -> None:
        tab = self._open
        if tab.busy or time.monotonic() < tab.rests_until:
            return
        wanted = (tab.follows(state, version), self.picked, self._expression.value)
        if wanted != tab.drawn_for:
            tab.busy, tab.drawn_for = True, wanted
            threading.Thread(
                target=self._draw, args=(tab, state), name="ddpkit-dashboard-tab", daemon=True
            ).start()

    @property
    def _open(self) -> _Tab:
        return list(self._tabs.values())[self.widget.selected_index or 0]

    def _ask_again(self, _change: object = None) -> None:
        self._open.forget()
        self._wake()

    def _draw(self, tab: _Tab, state: DashboardState) -> None:
        began = time.monotonic()
        try:
            parts.show(tab.widget, tab.draw(state))
        except Exception as error:
            parts.show(tab.widget, parts.problem(error))
        if tab.drawn_for is not None:  # or else the user has asked again meanwhile
            tab.rests_until = time.monotonic() + _REST * min(time.monotonic() - began, 1)
        tab.busy = False
        self._wake()

    def _whole(self, state: DashboardState) -> Trace:
        return self._source.whole_trace() if self._source else state.trace

    def _stacks(self, state: DashboardState) -> Markup:
        trace = self._source.whole_trace(all_stacks=True) if self._source else state.trace
        return lines_html(stacks.merged(trace))

    def _variables(self, source: DashboardSource) -> Markup:
        if expression := self._expression.value.strip():
            return comparison.body(source.compare(expression, _ANSWER_TIMEOUT))
        return comparison.table(source.variables(_ANSWER_TIMEOUT), _MOST_VARIABLES).html()

    def _collective(self, state: DashboardState) -> Markup:
        if self.picked is None:
            return note("Click a cell of the grid to see that collective on every rank.")
        return collective.across_ranks(self._whole(state), self.picked)


def _lines(state: DashboardState, version: object) -> object:
    """A running rank changes its line, or falls silent, without changing the version."""
    return version, [(rank.stack, rank.unresponsive) for rank in state.trace.ranks]


def _stops(state: DashboardState, version: object) -> object:
    """Reading variables takes a rank's time, so it is not repeated while any is at work."""
    at_work = any(rank.state == "running" and rank.wakes_in is None for rank in state.trace.ranks)
    return at_work or version


def _ages(state: DashboardState, version: object) -> object:
    """While the ranks stay as they are, it changes each time that this has lasted twice as long."""
    trace = state.trace
    changes = [rank.since or 0 for rank in trace.ranks if rank.cell is not None]
    now = trace.now or 0
    return version, int(now - max(changes, default=now)).bit_length()


def _output(source: DashboardSource, state: DashboardState) -> Markup:
    lines = source.output()
    shown = [
        line[:_LONGEST_LINE] + "…" * (len(line) > _LONGEST_LINE) for line in lines[-_MOST_LINES:]
    ]
    cut = note(f"Only the last {_MOST_LINES} lines are shown.") if len(lines) > _MOST_LINES else ""
    return cut + page.said(state.trace, shown)
