"""Logs to a Trace: text to chunks, chunks to messages, messages to segments, segments to runs."""

from collections.abc import Iterable

from ddpkit.readers.logs.grammar import scan
from ddpkit.readers.logs.messages import MESSAGES
from ddpkit.readers.logs.segments import LogSegment, segments
from ddpkit.readers.logs.tracebacks import TRACEBACKS


def read_log(name: str, blocks: Iterable[str]) -> list[LogSegment]:
    """What one file says, from its text in blocks of any size."""
    return segments(name, scan(blocks, MESSAGES, TRACEBACKS))
