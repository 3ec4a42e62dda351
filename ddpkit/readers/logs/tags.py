"""The tags in front of a message, which say who printed it, in which group, and when."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime

from ddpkit.readers.names import rank_number
from ddpkit.trace import DEFAULT_GROUP

# Each tag must touch the next: a `[rank1]:` further back may belong to another rank's line.
_TAGS = re.compile(
    r"""(?= rank | \[ | PG | Rank | NCCL )
    (?: rank(?P<rank>\d{1,9})\]: (?: (?: Runtime | torch\.distributed\.Dist[A-Za-z]{0,7} )Error:
        | Original exception: )? )?
    (?: \[[EWIF] (?: (?P<date>\d{3,4}) (?P<time>\d\d:\d\d:\d\d) [\d.]{0,20} )?
        \w{1,40}\.[ch]pp(?::\d+)?\] (?: \[c10d\] )? )?
    (?: \[? PG (?: ID\d+ PG GUID (?P<guid>\w{1,64}?) | (?P<number>\w{1,64}?) )
        (?: \( (?P<description>[^()]{0,80}) \) )? Rank (?P<group_rank>\d{1,9}) \] )?
    (?: (?: \[Rank\d+\] )? (?: Process group | NCCL ) watchdog thread terminated with exception:
      | NCCL communicator was aborted on rank \d+\. Original reason for failure was: )?
    (?: \[? Rank (?P<printed>\d{1,9}) \]:? )?
    (?: \[ [^\[\]]{1,200}\.cc:\d+ \] (?: Read error \[[^\]]{1,60}\]:\d+: )? )?
    \Z""",
    re.VERBOSE,
)
_REACH = 360


@dataclass(frozen=True, slots=True)
class Tags:
    rank: int | None = None
    printed_rank: int | None = None
    group: str | None = None
    description: str | None = None
    group_ambiguous: bool = False
    at: float | None = None


def tags_before(text: str, end: int) -> Tags:
    tags = _TAGS.search(text, max(0, end - _REACH), end)
    if not tags:
        return Tags()
    group = tags["guid"] or tags["number"]
    # Elsewhere a printed rank counts within its group, and a bare `[Rank R]` within any group.
    in_default_group = tags["group_rank"] if group == "0" else None
    return Tags(
        rank=rank_number(tags["rank"] or in_default_group),
        printed_rank=rank_number(tags["printed"] or tags["group_rank"]),
        group=DEFAULT_GROUP if group == "0" else group,
        description=tags["description"],
        group_ambiguous=tags["number"] not in (None, "0") and not tags["description"],
        at=_seconds(tags["date"], tags["time"]),
    )


def _seconds(date: str | None, time: str) -> float | None:
    if date is None:
        return None
    try:
        moment = datetime.fromisoformat(f"2000-{date[:-2]:0>2}-{date[-2:]}T{time}")
    except ValueError:
        return None
    return (moment - datetime(2000, 1, 1)).total_seconds()
