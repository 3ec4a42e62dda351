"""The files of `ddpkit.record` to a Trace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ddpkit.errors import ReadError
from ddpkit.readers.excerpts import merge_sources
from ddpkit.trace import DEFAULT_GROUP, Collective, RankSnapshot, Trace, rank_file
from ddpkit.trace.rank_file import RankFile
from ddpkit.trace.words import count, name_ranks

_MOST_RANKS = 1 << 20
_FINISHED_CALLS = 16_384  # read from all files together, so that a large job opens in seconds
_TIMES = ("issued_at", "started_at", "blocked_at", "finished_at")


def read(paths: Sequence[Path], ignored: int = 0, folder: Path | None = None) -> Trace:
    """One trace from the ranks' files. `ignored` counts the other files that came with them."""
    files, problems = [], []
    keep = max(4, _FINISHED_CALLS // max(len(paths), 1))
    for path in sorted(paths):
        try:
            files.append(_checked(path, rank_file.read(path, keep)))
        except ReadError as error:
            problems.append(str(error))
    if not files:
        raise ReadError("\n".join(problems[:5]) or f"{folder}: ddpkit.record wrote nothing here")

    # Of several attempts, the first is the one that went wrong by itself.
    runs = Counter((file.attempt, file.job, file.world_size) for file in files)
    run = min(runs, key=lambda run: (run[0], -runs[run]))
    chosen = {f.rank.rank: f for f in files if (f.attempt, f.job, f.world_size) == run}
    notes = [f"Skipped {problem}." for problem in problems[:5]]
    if missing := set(range(run[2])) - chosen.keys():
        notes.append(f"There is no record of {name_ranks(missing)}.")
    if others := len(files) - len(chosen):
        notes.append(
            f"Left out {count(others, 'record')} of other runs. A restart's records are in a "
            "folder restart-N, which can be explained by itself."
        )
    if any(file.rank.dropped for file in chosen.values()):
        notes.append(f"Read only the last {keep} finished collectives of each rank.")
    if ignored:
        notes.append(f"Left out {count(ignored, 'other file')}; explain logs by themselves.")
    return _trace(chosen, run[2], tuple(notes))


def _checked(path: Path, file: RankFile) -> RankFile:
    """Diagnosis indexes by rank, group and call, and trusts what it finds."""
    rank, everyone = file.rank, range(file.world_size)
    calls_fit = all(
        call.rank == rank.rank and call.group in file.groups and (call.peer or 0) in everyone
        for call in rank.collectives
    )
    waits_in_a_call = rank.state != "waiting" or rank.awaited
    if not (
        rank.rank in everyone and len(everyone) <= _MOST_RANKS and calls_fit and waits_in_a_call
    ):
        raise ReadError(f"{path}: it is damaged")
    return file


def _trace(files: dict[int, RankFile], world_size: int, notes: tuple[str, ...]) -> Trace:
    packed = {name: members for file in files.values() for name, members in file.groups.items()}
    groups = {name: rank_file.unpack_members(text, world_size) for name, text in packed.items()}
    now = max(file.now for file in files.values())
    return Trace(
        origin="recording",
        world_size=world_size,
        ranks=tuple(
            _ending_at(now, files[rank]) if rank in files else RankSnapshot.unrecorded(rank)
            for rank in range(world_size)
        ),
        groups={DEFAULT_GROUP: tuple(range(world_size))} | groups,
        backend=next((file.backend for file in files.values() if file.backend), None),
        mode="observe",
        now=now,
        notes=notes,
        sources=merge_sources(file.sources for file in files.values()),
    )


def _ending_at(now: float, file: RankFile) -> RankSnapshot:
    """Clocks of different nodes have nothing in common, so only durations mean anything."""
    shift, rank = now - file.now, file.rank

    def shifted(call: Collective) -> Collective:
        times = {name: t + shift for name in _TIMES if (t := getattr(call, name)) is not None}
        return replace(call, **times)

    since = None if rank.since is None else rank.since + shift
    return replace(rank, since=since, collectives=tuple(map(shifted, rank.collectives)))
