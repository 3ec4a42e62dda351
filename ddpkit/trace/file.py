"""The trace file: versioned JSON that needs no torch to read."""

import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from ddpkit.errors import ReadError, UsageError
from ddpkit.trace.codec import Malformed, codec
from ddpkit.trace.records import Collective, RankSnapshot, Trace

FORMAT = 1
# Every trace file starts with these bytes, which tells a truncated one from a foreign one.
MAGIC = b'{"ddpkit": "trace"'

FilePath = str | os.PathLike[str]


def write(trace: Trace, path: FilePath) -> None:
    document = {"ddpkit": "trace", "format": FORMAT, "trace": codec(Trace).encode(trace)}
    write_atomically(path, json.dumps(document, allow_nan=False) + "\n")


def read(path: FilePath) -> Trace:
    try:
        return parse(as_path(path).read_bytes())
    except (OSError, ReadError) as error:
        raise ReadError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def parse(data: bytes) -> Trace:
    """The trace in a file's content. An error's message is meant to follow the file's name."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        if not MAGIC.startswith(data[: len(MAGIC)]):
            raise _foreign() from None
        how = "cut short or damaged" if data else "empty"
        raise ReadError(f"the trace file is {how}. Copy or save it again.") from None
    if not isinstance(document, dict) or document.get("ddpkit") != "trace":
        raise _foreign()

    version = document.get("format")
    if type(version) is int and version > FORMAT:
        raise ReadError(
            f"a newer ddpkit wrote it, in format {version}, and this one reads up to format "
            f"{FORMAT}. Upgrade ddpkit."
        )
    try:
        if version != FORMAT:
            raise Malformed("has no valid format number")
        trace: Trace = codec(Trace).decode(document.get("trace"))
        _check_references(trace)
    except Malformed as error:
        raise ReadError(f"the trace file is damaged: {error}.") from None
    return trace


def write_atomically(path: FilePath, text: str) -> None:
    """A reader sees the old file or the whole new one, whenever this is interrupted."""
    target = as_path(path).resolve()
    if target.exists() and not target.is_file():
        raise UsageError(f'{path} is not a regular file. Name one, such as "hang.json".')
    draft = target.with_name(f".ddpkit-{secrets.token_hex(8)}")
    try:
        file = draft.open("x", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        with file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def as_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f'A path is text, such as "hang.json", not {type(path).__name__}.')
    return Path(os.path.expanduser(path))


def _foreign() -> ReadError:
    return ReadError(
        'it is not a trace file, which world.save("hang.json") writes. For a log or a Flight '
        "Recorder dump, use ddpkit.explain(path)."
    )


def _check_references(trace: Trace) -> None:
    """Diagnosis and the views index by rank, group and call, and trust what they find."""
    everyone = range(len(trace.ranks))
    if trace.origin != "live" and trace.evidence is None:
        raise Malformed(f"comes from a {trace.origin} and has no evidence")
    for name, members in trace.groups.items():
        if not all(member in everyone for member in members):
            raise Malformed(f"has a member of group {name} that is not among its ranks")
    for ranks in trace.ranks, *(expiry.ranks for expiry in trace.expiries):
        if [rank.rank for rank in ranks] != list(everyone):
            raise Malformed("does not list every rank in order")
        for rank in ranks:
            _check_rank(trace, rank)
    for expiry in trace.expiries:
        if not expiry.overdue:
            raise Malformed("has a timeout with no call")
        _check_calls(trace, expiry.overdue)


def _check_rank(trace: Trace, rank: RankSnapshot) -> None:
    if rank.state == "waiting" and not rank.awaited:
        raise Malformed(f"lacks the call that rank {rank.rank} waits in")
    _check_calls(trace, [*rank.collectives, *filter(None, [rank.upcoming])])


def _check_calls(trace: Trace, calls: Sequence[Collective]) -> None:
    everyone = range(len(trace.ranks))
    for call in calls:
        known_group = call.group in trace.groups or call.state == "upcoming"
        if not known_group or call.rank not in everyone or (call.peer or 0) not in everyone:
            raise Malformed(f"has a call of rank {call.rank} with an unknown rank or group")
