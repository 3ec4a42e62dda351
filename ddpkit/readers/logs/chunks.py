"""From the text of a log to chunks that patterns can search, however the log was mangled.

Terminals and web forms add line breaks in mid-word, and turn real ones into spaces. So a chunk
has no white space at all, and patterns are written with re.VERBOSE, which ignores theirs.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise

# Longer than any message, so one that straddles two blocks is whole in the chunk of the first.
_MARGIN = 4096
# Up to here everything is searched. Beyond it, only blocks that hold a clue.
_THOROUGH_LENGTH = 1 << 20

_ESCAPE = re.compile(r"(?:\x1b|\\u001b|\\x1b|\^\[|#033)\[[\d;?]{0,40}[A-Za-z]|\[\d[\d;]{0,12}m|\0")
_PREFIX = re.compile(
    r"""^(?:[ \t]*(?:
        >                                                       # a Markdown quote
      | \d{1,9}(?::[ ]|:(?=\[)|\t|[ ]?\|)                       # Slurm, or a line number
      | \([\w.]+[ ]pid=\d+[^)\n]{0,40}\)                        # Ray
      | \[default\d+\]: | \[\d+,\d+\]<std(?:out|err)>:          # torchrun's tee, mpirun
      | \[pod/[^\]\n]{1,200}\]                                  # kubectl --prefix
      | \d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:?\d\d)(?:[ ]std(?:out|err)[ ][FP])?
      | std(?:out|err):
    )){1,6}""",
    re.VERBOSE | re.MULTILINE,
)
# With the line break gone, its tag would seem to belong to the next line.
_EMPTY_LINE = re.compile(r"rank\d+\]:[ ]*$", re.MULTILINE)
_JSON_LINE = re.compile(r'^[^{\n]{0,80}(\{[ ]*".*\}),?[ ]*$', re.MULTILINE)
_TEXT_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload", "text", "line", "body")


class Chunk:
    """A block of the log with its margins. Messages that start in `own` belong to it."""

    def __init__(self, before: str, own: str, after: str) -> None:
        parts = [_clean(part) for part in (before, own, after)]
        first, second, third = ("".join(part.split()) for part in parts)
        self._spaced = "".join(parts)
        self.text = first + second + third
        self.own = range(len(first), len(first) + len(second))

    def verbatim(self, start: int, end: int) -> str:
        """`text[start:end]` with its white space put back."""
        if start >= (end := min(end, len(self.text))):
            return ""
        return self._spaced[self._spaced_index(start) : self._spaced_index(end - 1) + 1]

    def unwrapped(self, start: int, end: int) -> str:
        """With its spaces put back, but not its line breaks."""
        return re.sub(r" *\n *", "", self.verbatim(start, end))

    def number_at(self, start: int, end: int) -> int:
        """Digits that end a line. Those after a break count only if they are a line's last, too."""
        first, wrapped = re.findall(r"(\d+)(?:\n(\d+)\n)?", self.verbatim(start, end + 1))[0]
        return int((first + wrapped)[:18])

    def rest_of_line(self, start: int, most: int) -> str:
        """Up to the line's end, past any break that wrapping at a fixed width put in it."""
        begin = self._spaced_index(start)
        column = begin - self._spaced.rfind("\n", 0, begin) - 1
        text = ""
        for line in self._spaced[begin : begin + most].split("\n"):
            text += line
            if column + len(line) != self._wrap_width:
                break
            column = 0
        return text

    @cached_property
    def _wrap_width(self) -> int | None:
        """Wrapping leaves many lines exactly as long as the longest."""
        widths = list(map(len, self._spaced.split("\n")))
        return max(widths) if widths.count(max(widths)) > max(2, len(widths) // 5) else None

    def _spaced_index(self, index: int) -> int:
        starts, spaced_starts = self._words
        word = bisect_right(starts, index) - 1
        return spaced_starts[word] + index - starts[word]

    @cached_property
    def _words(self) -> tuple[list[int], list[int]]:
        lengths = list(map(len, re.split(r"(\s+)", self._spaced)))
        return list(accumulate(lengths[::2], initial=0)), [*accumulate(lengths, initial=0)][::2]


def chunks(blocks: Iterable[str], clues: Sequence[bytes]) -> Iterator[Chunk]:
    """The chunks worth searching. Looking for a few literals first is what makes this fast."""
    before, offset = "", 0
    for own, following in pairwise(chain(_at_line_ends(blocks), [""])):
        after = following[: following.find("\n", _MARGIN, 2 * _MARGIN) + 1 or _MARGIN]
        squeezed = (own + after).encode().translate(None, b" \t\r\n\0>")
        if offset < _THOROUGH_LENGTH or any(clue in squeezed for clue in clues):
            yield Chunk(before, own, after)
        before = own[own.rfind("\n", -2 * _MARGIN, -_MARGIN) + 1 or -_MARGIN :]
        offset += len(own)


def _at_line_ends(blocks: Iterable[str]) -> Iterator[str]:
    """The same text, cut after a line where one ends nearby, else at a space, else anywhere."""
    held = ""
    for block in blocks:
        if len(held) > 8 * _MARGIN:
            cut = held.rfind("\n", -4 * _MARGIN) + 1 or held.rfind(" ", -_MARGIN) + 1 or len(held)
            yield held[:cut]
            held = held[cut:]
        held += block
    yield held


def _clean(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if '{"' in text or '{ "' in text:
        text = _JSON_LINE.sub(_collected, text)
    return _EMPTY_LINE.sub("", _PREFIX.sub("", _ESCAPE.sub("", text)))


def _collected(line: re.Match[str]) -> str:
    """The text in one record from a log collector."""
    try:
        record = json.loads(line[1])
        named = [record[key] for key in _TEXT_KEYS if isinstance(record.get(key), str)]
        return "\n".join(named or _strings(record)).replace("\r", "\n").rstrip("\n")
    except (ValueError, RecursionError):
        return line[0]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
