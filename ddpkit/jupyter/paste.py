"""A box that takes a pasted log or uploaded files, and shows their report."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from html import escape
from io import BytesIO

import ipywidgets as widgets

from ddpkit.diagnosis import Report, diagnose
from ddpkit.errors import DdpkitError, describe_bug
from ddpkit.readers import Pasted
from ddpkit.trace import Trace
from ddpkit.views.grid import lay_out
from ddpkit.views.markup import output


class PasteBox(widgets.VBox):  # type: ignore[misc]
    """A widget whose `report` is that of the latest paste or upload."""

    def __init__(self, read: Callable[[Sequence[Pasted]], Trace]) -> None:
        self.report: Report | None = None
        self._read = read
        self._text = widgets.Textarea(
            placeholder="Paste a log here: every rank's output, and torchrun's",
            rows=8,
            layout={"width": "99%"},
        )
        self._upload = widgets.FileUpload(
            description="Upload logs or dumps", multiple=True, layout={"width": "auto"}
        )
        hint = widgets.HTML("Over 10 MB, pass a path: <code>ddpkit.explain('train.log')</code>")
        self._result = widgets.HTML()
        self._text.observe(self._pasted, "value")
        self._upload.observe(self._uploaded, "value")
        super().__init__([self._text, widgets.HBox([self._upload, hint]), self._result])

    def _pasted(self, _change: object) -> None:
        text = self._text.value.encode(errors="replace")
        self._show([Pasted("the paste", BytesIO(text))] if text.strip() else [])

    def _uploaded(self, _change: object) -> None:
        self._text.value = ""  # it would look like the source of the new report
        self._show([Pasted(file["name"], BytesIO(file["content"])) for file in self._upload.value])

    def _show(self, sources: list[Pasted]) -> None:
        self.report, self._result.value = None, ""
        if not sources:
            return
        try:
            trace = self._read(sources)
            report = diagnose(trace)
            ranks = output(lay_out(trace, report.findings[:1]).html())
            self.report, self._result.value = report, report._repr_html_() + str(ranks)
        except DdpkitError as error:
            self._alert(f"Cannot read {error}")
        except Exception:  # a widget's callback has no cell to raise in
            self._alert(describe_bug("while reading this input", traceback.format_exc()))

    def _alert(self, words: str) -> None:
        self._result.value = f'<pre role="alert">{escape(words)}</pre>'
