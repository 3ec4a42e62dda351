"""What a learner is told, with the verdict folded away until it is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from markupsafe import Markup

from ddpkit.views.markup import panel, tag

if TYPE_CHECKING:
    from ddpkit.lessons.feedback import Feedback

_LOOKS = {
    True: ("✓ ", "var(--jp-success-color1, #388e3c)"),
    False: ("✗ ", "var(--jp-warn-color1, #f57c00)"),
    None: ("", "var(--jp-border-color1, #9e9e9e)"),
}


def text(feedback: Feedback) -> str:
    glyph, _ = _LOOKS[feedback.passed]
    lines = [glyph + feedback.headline, *(f"  {line}" for line in feedback.lines)]
    if feedback.report is not None and not feedback.folded:
        lines += ["", repr(feedback.report)]
    return "\n".join(lines)


def html(feedback: Feedback) -> str:
    glyph, accent = _LOOKS[feedback.passed]
    box = tag(
        "div",
        tag("b", glyph, feedback.headline),
        *(tag("div", line) for line in feedback.lines),
        style=f"border-left:4px solid {accent};padding:2px 10px;margin:6px 0",
    )
    if feedback.report is None:
        return str(panel(box))
    report = Markup(feedback.report._repr_html_())
    if feedback.folded:
        what = "verdict" if feedback.report.findings else "warnings"
        report = tag("details", tag("summary", f"Show the {what}", style="cursor:pointer"), report)
    return str(panel(box) + report)
