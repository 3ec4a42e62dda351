"""The tags in front of a message, which say who printed it, in which group, and when."""

from __future__ import annotations

import re
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from ddpkit.readers.names import rank_number
from ddpkit.trace import DEFAULT_GROUP

# Each tag must touch the next: a `[rank1]:` further back may belong to another rank's line.
_TAGS = re.compile(
    r"""(?= rank | \[ | PG | Rank | [NH]CCL )
    (?: rank(?P<rank>\d{1,9})\]:
        (?: (?: torch\.(?: cuda\. | distributed\. )? )? [A-Z][A-Za-z]{0,20}Error:
          | Original exception: )? )?
    (?: \[[EWIF] (?: (?P<date>\d{3,4}) (?P<time>\d\d:\d\d:\d\d) [\d.]{0,20} )?
        \w{1,40}\.(?:[ch]pp|ts)(?::\d+)?\] (?: \[c10d\] )? )?
    (?: \[? PG (?: ID\d+ PG GUID (?P<guid>\w{1,64}?) | (?P<number>\w{1,64}?) )
        (?: \( (?P<description>[^()]{0,80}) \) )? Rank (?P<group_rank>\d{1,9}) \]
      | \[TC\] (?: \[rank=(?P<comm_rank>\d{1,9})\] )? (?: \[name=(?P<comm>[^\]]{1,64})\] )? )?
    (?: (?: \[Rank(?P<watchdog>\d{1,9})\] )?
        (?: Process group | [NH]CCL ) watchdog thread terminated with exception:
      | [NH]CCL communicator was aborted on rank \d+\. Original reason for failure was: )?
    (?: \[? Rank (?P<printed>\d{1,9}) \]:? )?
    (?: \[ [^\[\]]{1,200}\.cc:\d+ \] (?: Read error \[[^\]]{1,60}\]:\d+: )? )?
    \Z""",
    re.VERBOSE,
)
_REACH = 360


class Tags(NamedTuple):
    rank: int | None = None
    printed_rank: int | None = None
    group: str | None = None
    description: str | None = None
    group_ambiguous: bool = False
    at: float | None = None

    @property
    def speaker(self) -> int | None:
        """The global rank, or the printed one of a release that prints nothing more."""
        return self.printed_rank if self.rank is None and self.group is None else self.rank


def tags_before(text: str, end: int) -> Tags:
    start = max(0, end - _REACH)
    # Most lines start at a global rank, and trying that first spares the search.
    nearest = text.rfind("rank", start, end)
    tags = (nearest >= 0 and _TAGS.match(text, nearest, end)) or _TAGS.search(text, start, end)
    if not tags:
        return Tags()
    rank, date, time, guid, number, description, group_rank, comm_rank, comm, watchdog, printed = (
        tags.groups()
    )
    group, group_rank = guid or number or comm, group_rank or comm_rank
    # Elsewhere a printed rank counts within its group, and a bare `[Rank R]` within any group.
    in_default_group = group_rank if group == "0" else None
    return Tags(
        rank_number(rank or in_default_group),
        rank_number(printed or group_rank or watchdog),
        DEFAULT_GROUP if group == "0" else group,
        description,
        number not in (None, "0") and not description,
        _seconds(date, time),
    )


@lru_cache(maxsize=64)  # a job's ranks time out within the same few seconds
def _seconds(date: str | None, time: str) -> float | None:
    if date is None:
        return None
    try:
        moment = datetime.fromisoformat(f"2000-{date[:-2]:0>2}-{date[-2:]}T{time}")
    except ValueError:
        return None
    return (moment - datetime(2000, 1, 1)).total_seconds()
