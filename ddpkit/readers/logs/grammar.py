"""How messages are described and found, and the ones that are only parts of a fact."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ddpkit.readers.logs.chunks import Chunk, chunks
from ddpkit.readers.logs.tags import Tags, tags_before
from ddpkit.trace import Site
from ddpkit.trace.evidence import (
    Fact,
)


@dataclass(frozen=True, slots=True)
class Counters:
    """The line after a watchdog's timeout, which alone names the group."""

    tags: Tags
    seq: int
    last_enqueued: int
    last_completed: int


@dataclass(frozen=True, slots=True)
class Frame:
    rank: int | None
    site: Site
    code: str = ""


@dataclass(frozen=True, slots=True)
class TracebackEdge:
    """The first line of a traceback or, with an error, its last."""

    rank: int | None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class CallStack:
    tags: Tags
    stack: tuple[Site, ...]


@dataclass(frozen=True, slots=True)
class SummaryEntry:
    """In torchrun's summary: the ranks of the process whose exit code comes next."""

    rank: int | None
    local_rank: int | None


@dataclass(frozen=True, slots=True)
class Launch:
    """torchrun is starting its processes."""


Message = Fact | Counters | Frame | TracebackEdge | CallStack | SummaryEntry | Launch


@dataclass
class Hit:
    """A match, in its chunk."""

    match: re.Match[str]
    chunk: Chunk

    def __getitem__(self, name: str) -> str:
        return self.match[name]

    def number(self, name: str) -> int | None:
        digits = self.match.groupdict().get(name)
        return None if digits is None else int(digits)

    @cached_property
    def tags(self) -> Tags:
        return tags_before(self.chunk.text, self.match.start())


Parser = Callable[[Hit], Message | None]


class Grammar:
    """Patterns, each with the function that turns a match into a message."""

    def __init__(self) -> None:
        self.rules: list[tuple[re.Pattern[str], Parser]] = []
        self.clues: set[bytes] = set()

    def message(self, clue: str, pattern: str) -> Callable[[Parser], Parser]:
        """`clue` is a literal part of the message: long ones, and few, keep the search fast.

        White space in `pattern` is ignored, and INT stands for a whole number.
        """

        def register(parse: Parser) -> Parser:
            self.clues.add(clue.replace(" ", "").encode())
            self.rules.append((re.compile(pattern.replace("INT", r"-?\d{1,20}"), re.X), parse))
            return parse

        return register


def scan(blocks: Iterable[str], *grammars: Grammar) -> Iterator[Message]:
    """Every message of a log, in order."""
    clues = sorted({clue for grammar in grammars for clue in grammar.clues})
    for chunk in chunks(blocks, clues):
        found = [
            (match, parse)
            for grammar in grammars
            for pattern, parse in grammar.rules
            for match in pattern.finditer(chunk.text)
            if match.start() in chunk.own
        ]
        for match, parse in sorted(found, key=lambda pair: pair[0].start()):
            if message := parse(Hit(match, chunk)):
                yield message
