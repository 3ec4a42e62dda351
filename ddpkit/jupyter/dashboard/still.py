"""A plain output under the dashboard, which is what a saved notebook and GitHub show.

A style rule inside the widget hides it, so it appears exactly where the widget does not.
"""

import contextvars
import time
from typing import Any

from IPython.display import DisplayHandle, display

from ddpkit.jupyter.source import DashboardState
from ddpkit.views import overview
from ddpkit.views.markup import note, output, style, tag

_REST = 1.0  # seconds between updates
_CAPTION = "A still of the dashboard. The live one needs a running kernel and ipywidgets."


class Still:
    def __init__(self) -> None:
        self._look = f"still-{id(self):x}"
        self._handle: DisplayHandle | None = None
        self._context = contextvars.copy_context()
        self._shown: dict[str, Any] = {}
        self._rests_until = 0.0

    @property
    def hiding_rule(self) -> str:
        return tag("style", f".dk-{self._look} {{ display: none }}")

    def display(self, state: DashboardState, hidden: bool) -> None:
        """Only the latest copy keeps up, so an earlier cell keeps the picture of its time."""
        self._shown = self._bundle(state, hidden)
        self._handle = display(self._shown, raw=True, display_id=True)
        self._context = contextvars.copy_context()  # it tells the kernel whose output this is

    def keep_up(self, state: DashboardState, hidden: bool) -> None:
        if self._handle is None or time.monotonic() < self._rests_until:
            return
        if (bundle := self._bundle(state, hidden)) != self._shown:
            self._shown, self._rests_until = bundle, time.monotonic() + _REST
            self._context.run(self._handle.update, bundle, raw=True)

    def _bundle(self, state: DashboardState, hidden: bool) -> dict[str, Any]:
        trace, report, _ = state
        picture = tag(
            "div",
            overview.still_html(trace, report, hidden),
            note(_CAPTION),
            look=f"still {self._look}",
        )
        return {
            "text/plain": overview.still_text(trace, report, hidden),
            "text/html": output(style("still.css"), picture),
        }
