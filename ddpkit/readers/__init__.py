"""Logs, Flight Recorder dumps and recordings to a Trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

from ddpkit.errors import ReadError
from ddpkit.readers import limits
from ddpkit.readers.flight_recorder.dump import Dump, read_dump
from ddpkit.readers.flight_recorder.trace import trace_of_dumps
from ddpkit.readers.inputs import Pasted, Progress, Source, bounded, files_in, is_rank_file, sniff
from ddpkit.readers.logs.grammar import scan
from ddpkit.readers.logs.messages import MESSAGES
from ddpkit.readers.logs.runs import runs
from ddpkit.readers.logs.segments import LogSegment, segments
from ddpkit.readers.logs.trace import trace_of_logs
from ddpkit.readers.logs.tracebacks import TRACEBACKS
from ddpkit.trace import Trace
from ddpkit.trace.evidence import Evidence

__all__ = ["Pasted", "Source", "expand", "read"]

_FINISHED_CALLS = 40_000  # kept from all dumps together, so that memory is bounded
_NAMED_PROBLEMS = 5


def expand(sources: Sequence[Source]) -> list[Source]:
    """The same sources, with each folder replaced by its files."""
    found: list[Source] = []
    for source in sources:
        if isinstance(source, Pasted):
            found.append(source)
        elif not source.exists():
            raise ReadError(f"{source}: no such file or folder")
        elif not source.is_dir():
            found.append(source)
        elif files := list(islice(files_in(source), limits.FILES + 1)):
            found += files
        else:
            raise ReadError(f"{source}: the folder holds no files")
        if len(found) > limits.FILES:
            raise ReadError(f"{source}: over {limits.FILES:,} files; pass a smaller folder")
    return list(dict.fromkeys(found))


def read(files: Sequence[Source], progress: Progress = lambda _: None) -> Trace:
    """One trace from all of these. A file that cannot be read is named in its notes."""
    if records := [file for file in files if isinstance(file, Path) and is_rank_file(file)]:
        from ddpkit.readers import recordings  # its codec is slow to import, and logs need none

        return recordings.read(records, ignored=len(files) - len(records))
    logs: list[list[LogSegment]] = []
    dumps: list[Dump] = []
    problems: list[str] = []
    for file in files:
        name = file.name if isinstance(file, Pasted) else str(file)
        try:
            content = _read_one(file, name, progress, max(16, _FINISHED_CALLS // len(files)))
        except (OSError, ReadError) as error:
            problems.append(f"{name}: {getattr(error, 'strerror', None) or error}")
            continue
        if isinstance(content, Trace):
            if len(files) == 1:
                return content
            problems.append(f"{name}: it is a saved trace, which is explained alone")
        elif isinstance(content, Dump):
            dumps.append(content)
        else:
            logs.append(content)
    if len(problems) > _NAMED_PROBLEMS + 1:
        problems[_NAMED_PROBLEMS:] = [f"{len(problems) - _NAMED_PROBLEMS:,} more files"]
    if not logs and not dumps:
        raise ReadError("\n".join(problems))

    notes = tuple(f"Skipped {problem.rstrip('.')}." for problem in problems)
    code = {site: text for log in logs for each in log for site, text in each.code.items()}
    trace = trace_of_logs(Evidence(runs=tuple(runs(logs)), notes=notes), code)
    return trace_of_dumps(dict(_by_rank(dumps)), trace) if dumps else trace


def _read_one(
    file: Source, name: str, progress: Progress, keep: int
) -> Trace | Dump | list[LogSegment]:
    with file.open("rb") if isinstance(file, Path) else nullcontext(file.stream) as stream:
        written_at = file.stat().st_mtime if isinstance(file, Path) else None
        if isinstance(content := sniff(stream, progress), bytes):
            return read_dump(name, content, written_at, keep)
        kind, blocks = content
        if kind == "log":
            return segments(name, scan(blocks, MESSAGES, TRACEBACKS))
        text = "".join(bounded(blocks))
        if kind == "json":
            return read_dump(name, text, written_at, keep)
        from ddpkit.trace.file import parse  # as for recordings

        return parse(text)


def _by_rank(dumps: list[Dump]) -> Iterator[tuple[int, Dump]]:
    """Pickles come last, to replace JSON dumps of the same rank: only they have frames."""
    seen: dict[tuple[int, bool], Dump] = {}
    for dump in sorted(dumps, key=lambda dump: dump.pickled):
        if (first := seen.setdefault((dump.rank, dump.pickled), dump)) is not dump:
            raise ReadError(
                f"{first.name} and {dump.name} are both dumps of rank {dump.rank}: "
                "pass the dumps of one run, each named after its rank"
            )
        yield dump.rank, dump
