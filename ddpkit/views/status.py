"""Where each rank stands, in one line."""

from collections.abc import Iterable

from ddpkit.diagnosis.sides import describe, place
from ddpkit.diagnosis.waits import Waits
from ddpkit.trace import RankSnapshot, Trace
from ddpkit.words import duration, name_ranks


def stand(trace: Trace, ranks: Iterable[int] | None = None) -> list[str]:
    """Ranks that stand alike share a line."""
    waits = Waits(trace)
    alike: dict[str, list[int]] = {}
    for rank in range(len(trace.ranks)) if ranks is None else ranks:
        alike.setdefault(_words(waits, trace.ranks[rank]), []).append(rank)
    return [f"{name_ranks(ranks)}: {words}" for words, ranks in alike.items()]


def _words(waits: Waits, rank: RankSnapshot) -> str:
    words: str = rank.state
    if rank.failure:
        words += f", {rank.failure.summary.splitlines()[0]}"
    elif rank.state == "waiting":
        call = waits.call_of(rank.rank)
        words += f" in {describe(call)} ({place(call)})"
        if absent := waits.need(call).absent:
            words += f", for {name_ranks(absent)},"
    elif rank.upcoming:
        words += f" before {describe(rank.upcoming)} ({place(rank.upcoming)})"
    if rank.site and rank.state != "idle":
        words += f" at {rank.site}"
    if rank.wakes_in is not None:
        forever = rank.wakes_in == float("inf")
        words += ", for ever" if forever else f", {duration(rank.wakes_in)} to go"
    return f"{words}, {rank.unresponsive}" if rank.unresponsive else words
