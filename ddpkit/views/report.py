"""A report, laid out like a compiler's error: the headline, the user's source, then the facts."""

import textwrap
from collections.abc import Iterator, Mapping
from html import escape
from itertools import takewhile

from ddpkit.diagnosis.report import Finding, Mark, Report
from ddpkit.trace import Site
from ddpkit.trace.words import listed, name_file, name_installed, name_ranks

_WIDTH = 100
_MOST_MARKS = 8
_MOST_CALLERS = 3
_ACCENTS = {
    "finding": "var(--jp-error-color1, #d32f2f)",
    "warning": "var(--jp-warn-color1, #f57c00)",
    "clear": "var(--jp-success-color1, #388e3c)",
}

# A headline, its accent, and the lines under it.
_Block = tuple[str, str, list[str]]


def text(report: Report) -> str:
    return "\n\n".join("\n".join([headline, *body]) for headline, _, body in _blocks(report))


def html(report: Report) -> str:
    return "".join(
        f'<div style="border-left:4px solid {_ACCENTS[accent]};padding:2px 10px;margin:6px 0">'
        f'<div style="font-weight:600;line-height:1.4">{escape(headline)}</div>'
        '<pre style="margin:4px 0 0;line-height:1.35;white-space:pre-wrap;'
        f'overflow-wrap:anywhere;background:none">{escape(chr(10).join(body))}</pre></div>'
        for headline, accent, body in _blocks(report)
    )


def headline(finding: Finding) -> str:
    sureness = "" if finding.certainty == "proven" else f" ({finding.certainty})"
    return f"{finding.kind}{sureness}: {finding.headline}"


def _blocks(report: Report) -> Iterator[_Block]:
    notes = [line for note in report.notes for line in _wrap("", note)]
    if not report.findings:
        yield "No finding.", "clear", notes
    for index, finding in enumerate(report.findings):
        body = _body(finding, report.sources)
        if notes and index == len(report.findings) - 1:
            body += ["", *notes]
        yield headline(finding), "finding", body
    for warning in report.warnings:
        yield (
            f"warning, {warning.kind}: {warning.headline}",
            "warning",
            _body(warning, report.sources),
        )


def _body(finding: Finding, sources: Mapping[str, str]) -> list[str]:
    marks, cause = finding.sites[:_MOST_MARKS], finding.cause
    by_file: dict[str | None, list[Mark]] = {}
    for mark in [*(cause.marks if cause else []), *marks, *_caller_marks(marks)]:
        by_file.setdefault(mark.site.file if mark.site else None, []).append(mark)

    lines = _wrap("cause:  ", f"{cause.summary}.") if cause else []
    for file, marks in by_file.items():
        if file is None:
            lines += [f"  {_label(mark)} (line unknown)" for mark in marks]
        elif source := sources.get(file):
            lines += _excerpt(name_file(file), source.split("\n"), marks)
        else:
            lines += [f"  {_where(mark.site)}  <- {_label(mark)}" for mark in marks if mark.site]
    if len(finding.sites) > _MOST_MARKS:
        lines.append(f"  and {len(finding.sites) - _MOST_MARKS} more lines")
    for label, sentences in ("seen:", finding.seen), ("likely:", finding.likely):
        for index, sentence in enumerate(sentences):
            lines += _wrap(f"{'' if index else label:8}", sentence)
    return lines + _wrap("help:   ", finding.help)


def _caller_marks(marks: list[Mark]) -> list[Mark]:
    """The lines through which the ranks came to their sites, less those that all came through."""
    chains = [mark.callers for mark in marks if mark.site and mark.ranks]
    differ = len(set(chains)) > 1
    agreed = takewhile(lambda sites: len(set(sites)) == 1, zip(*chains, strict=False))
    shared = len(list(agreed)) if differ else 0
    ranks: dict[Site, list[int]] = {}
    for mark in marks:
        for site in mark.callers[shared:][-_MOST_CALLERS:] if mark.ranks else ():
            ranks.setdefault(site, []).extend(mark.ranks)
    return [Mark(ranks=each, site=site, note="inside this call") for site, each in ranks.items()]


def _excerpt(file: str, source: list[str], marks: list[Mark]) -> list[str]:
    """The marked lines of one file, each with the line before it."""
    labels: dict[int, list[str]] = {}
    functions: dict[str, None] = {}
    for mark in sorted(marks, key=lambda mark: mark.site.line if mark.site else 0):
        assert mark.site is not None
        if _label(mark) not in labels.setdefault(mark.site.line, []):
            labels[mark.site.line].append(_label(mark))
        if mark.site.function[:1] not in ("", "<"):
            functions[mark.site.function] = None

    def code(number: int) -> str:
        return source[number - 1].expandtabs(4).rstrip() if 0 < number <= len(source) else ""

    numbers = sorted(set(labels) | {number - 1 for number in labels if code(number - 1)})
    shown = textwrap.dedent("\n".join(map(code, numbers))).split("\n")
    shown = [line if len(line) <= 80 else line[:79] + "…" for line in shown]
    column = max(len(line) for line, number in zip(shown, numbers, strict=True) if number in labels)
    gutter = len(str(numbers[-1]))

    lines = [f"  {file}" + (f", in {listed(functions)}" if functions else "")]
    for index, (number, line) in enumerate(zip(numbers, shown, strict=True)):
        if index and number > numbers[index - 1] + 1:
            lines.append(f"  {'':{gutter}} :")
        first, *more = [f"  <- {label}" for label in labels.get(number, [])] or [""]
        lines.append(f"  {number:{gutter}} |  {line:{column}}{first}".rstrip())
        lines += [f"  {'':{gutter}} |  {'':{column}}{label}" for label in more]
    return lines


def _where(site: Site) -> str:
    return f"{name_installed(site.file)}, line {site.line}" if site.library else str(site)


def _label(mark: Mark) -> str:
    return ", ".join(filter(None, [name_ranks(mark.ranks) if mark.ranks else "", mark.note]))


def _wrap(label: str, text: str) -> list[str]:
    """A line that starts with two spaces is a command, and stays whole so that it can be pasted."""
    indent = " " * (2 + len(label))
    lines: list[str] = []
    for line in text.split("\n"):
        if line.startswith("  "):
            lines.append(indent + line)
        else:
            lines += textwrap.wrap(
                line,
                _WIDTH,
                initial_indent=indent if lines else f"  {label}",
                subsequent_indent=indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
    return lines
