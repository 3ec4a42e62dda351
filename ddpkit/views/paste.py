"""A box that takes a pasted log or uploaded files, and shows their report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from html import escape
from io import BytesIO

import ipywidgets as widgets

from ddpkit.diagnosis import Report, diagnose
from ddpkit.diagnosis.recorded.phrases import name
from ddpkit.diagnosis.sides import place
from ddpkit.errors import DdpkitError
from ddpkit.readers import Pasted
from ddpkit.trace import RankSnapshot, Trace
from ddpkit.trace.evidence import UNNAMED_GROUP

_MOST_ROWS = 12
_ROLES = {
    "suspect": ("!", "var(--jp-error-color1, #d32f2f)"),
    "waiting": ("…", "var(--jp-warn-color0, #e65100)"),
}
_STYLE = """<style>
.ddpkit-ranks { border-collapse: collapse; margin: 8px 0 }
.ddpkit-ranks td, .ddpkit-ranks th {
  padding: 0 14px; text-align: left; border-bottom: 1px solid var(--jp-border-color2, #ddd)
}
</style>"""


class PasteBox(widgets.VBox):  # type: ignore[misc]
    """`report` is that of the latest paste or upload."""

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
        except DdpkitError as error:
            self._result.value = f'<pre role="alert">Cannot read {escape(str(error))}</pre>'
            return
        self.report = diagnose(trace)
        self._result.value = self.report._repr_html_() + _grid(trace, self.report)


def _grid(trace: Trace, report: Report) -> str:
    """Ranks that stand alike share a row. Unlike a live grid, it has room for "not known"."""
    if trace.evidence is None:
        return trace._repr_html_()
    if not report.findings or not trace.ranks:
        return ""
    finding = report.findings[0]
    culprits, waiting, dumped = set(finding.culprits), set(finding.waiting), trace.evidence.dumped
    rows: dict[tuple[str, ...], list[int]] = {}
    for rank in trace.ranks:
        if rank.rank in culprits:
            role = "suspect"
        elif rank.awaited or rank.rank in waiting:
            role = "waiting"
        else:
            role = "in no call" if rank.collectives else "no dump" if dumped else "silent"
        rows.setdefault((role, *_cells(rank)), []).append(rank.rank)

    lines = ["<th>" + "</th><th>".join(["", "state", "call", "where", "queued behind"]) + "</th>"]
    in_order = sorted(rows.items(), key=lambda row: row[0][0] != "suspect")
    for (role, *cells), ranks in in_order[:_MOST_ROWS]:
        glyph, colour = _ROLES.get(role, ("?", "inherit"))
        state = f'<b style="color:{colour}">{glyph} {role}</b>'
        texts = [escape(name(ranks)), state, *map(escape, cells)]
        lines.append("<td>" + "</td><td>".join(texts) + "</td>")
    if len(rows) > _MOST_ROWS:
        lines.append(f'<td colspan="5">and {len(rows) - _MOST_ROWS:,} more rows</td>')
    return f'{_STYLE}<table class="ddpkit-ranks"><tr>{"</tr><tr>".join(lines)}</tr></table>'


def _cells(rank: RankSnapshot) -> tuple[str, str, str]:
    if not rank.awaited:
        return "", "", ""
    call = rank.awaited[0]
    if call.seq is None:
        return call.op, "", ""
    behind = rank.last_seq.get(call.group)
    where = f"seq {call.seq}" if call.group == UNNAMED_GROUP else place(call)
    return call.op, where, "" if behind is None else str(max(0, behind - call.seq))
