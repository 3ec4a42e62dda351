"""One rank's Flight Recorder dump, from gloo or NCCL, as that rank's calls."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

from ddpkit.errors import ReadError
from ddpkit.readers import limits
from ddpkit.readers.flight_recorder.pickles import load_plain
from ddpkit.readers.names import group_label, rank_number
from ddpkit.trace import Collective, Site, ops
from ddpkit.trace.stacks import frame_at, in_backward, issuer_of, op_of

T = TypeVar("T")
Record = dict[str, Any]
Frames = tuple[tuple[str, int, str], ...]

_NAME = re.compile(r"(?:(?P<backend>\w+):)?(?P<op>\w+)(?: \d+(?:->|<-)(?P<peer>\d{1,9}))?")
_LARGEST = 2**64


@dataclass(frozen=True, kw_only=True)
class Dump:
    name: str
    rank: int
    backend: str | None
    pickled: bool
    written_at: float | None
    calls: list[Collective]  # a send's or recv's `peer` still counts within its group
    dropped: int
    last_seq: dict[str, int]
    members: dict[str, tuple[int, ...]]  # gloo files its latest group under ""
    sizes: dict[str, int]  # of groups, as far as an all_gather shows them


def _unfenced(text: str) -> str:
    """A dump that was copied from an issue may bring its Markdown fence along."""
    return text[text.find("{") :].rstrip().removesuffix("```")


def read_dump(name: str, data: bytes | str, written_at: float | None, keep: int) -> Dump:
    """Read a pickle or JSON text, keeping its unfinished calls and `keep` finished ones."""
    try:
        content = load_plain(data) if isinstance(data, bytes) else json.loads(_unfenced(data))
    except RecursionError:
        raise ReadError("its JSON is nested too deeply for a Flight Recorder dump") from None
    except json.JSONDecodeError as error:
        raise ReadError(f"its JSON is damaged or cut short ({error})") from None
    except ValueError as error:
        raise ReadError(str(error)) from None
    if not isinstance(content, dict) or not {"entries", "pg_config"} & content.keys():
        raise ReadError("it is not a Flight Recorder dump: it has no `entries` and no `pg_config`")
    numbers = re.findall(r"\d{1,9}", PurePath(name).name)
    if not numbers:
        raise ReadError("a dump's name must end in its rank, as in trace_0: it is not inside")
    rank = rank_number(numbers[-1]) or 0

    entries = _items(content, "entries", dict, limits.DUMP_ENTRIES)
    calls = _batched([_call(rank, index, entry) for index, entry in enumerate(entries)])
    overwritten = _get(entries[0], "record_id", 0) if entries else 0
    kept = [c for i, c in enumerate(calls) if c.unfinished or i >= len(calls) - keep]
    backend = _NAME.match(_get(entries[0], "profiling_name", "")) if entries else None
    return Dump(
        name=name,
        rank=rank,
        backend=backend["backend"] if backend else None,
        pickled=isinstance(data, bytes),
        written_at=written_at,
        calls=kept if overwritten or len(kept) < len(calls) else _with_visits(kept),
        dropped=overwritten + len(calls) - len(kept),
        last_seq={call.group: call.seq for call in calls if call.seq is not None},
        members=_members(_get(content, "pg_config", {})),
        sizes={
            call.group: call.numel_out // call.numel_in
            for call in calls
            if call.op.startswith("all_gather") and call.sizes and call.numel_in and call.numel_out
        },
    )


def _get(record: Record, key: str, default: T) -> T:
    value = record.get(key)
    if value is None:
        return default
    if not isinstance(value, type(default)) or (isinstance(value, int) and abs(value) > _LARGEST):
        raise ReadError(f"`{key}` is not the {type(default).__name__} that a dump has there")
    return value


def _items(record: Record, key: str, kind: Any, most: int = limits.DUMP_LIST) -> list[Any]:
    items = record.get(key) or []
    if isinstance(items, list | tuple) and len(items) > most:
        raise ReadError(f"`{key}` has {len(items):,} items, and the limit is {most:,}")
    if not isinstance(items, list | tuple) or not all(isinstance(item, kind) for item in items):
        raise ReadError(f"`{key}` is not the list that a dump has there")
    return list(items)


def _members(config: Record) -> dict[str, tuple[int, ...]]:
    members = {}
    for name, group in config.items():
        if not isinstance(group, dict):
            raise ReadError("`pg_config` is not the table of groups that a dump has there")
        listed = group.get("ranks")
        if isinstance(listed, list):
            listed = str(_items(group, "ranks", int, limits.RANKS))
        if isinstance(listed, str) and (ranks := _listed_ranks(listed)):
            label = group_label(str(name), _get(group, "desc", "")) if name != "" else ""
            members[label] = ranks
    return members


@lru_cache(maxsize=1024)  # every member's dump repeats the list
def _listed_ranks(text: str) -> tuple[int, ...]:
    return tuple(rank_number(digits) or 0 for digits in re.findall(r"\d{1,9}", text))


def _shapes(entry: Record, side: str) -> tuple[tuple[int, ...], ...]:
    key = f"{side}_sizes"
    shapes = _items(entry, key, list | tuple)
    return tuple(tuple(_items({key: shape}, key, int, limits.DIMENSIONS)) for shape in shapes)


def _call(rank: int, index: int, entry: Record) -> Collective:
    name = _NAME.match(_get(entry, "profiling_name", ""))
    if not name:
        raise ReadError(f"entry {index} has no `profiling_name`")
    spec = ops.from_dump(name["op"])
    op = spec.name
    group, description, *_ = [*_items(entry, "process_group", str), "", ""]
    shapes = {side: _shapes(entry, side) for side in ("input", "output")}
    numel = {side: min(sum(map(prod, shapes[side])), _LARGEST) for side in shapes}
    agreed = spec.agreed_in_dumps and spec.agreed_in_dumps.removesuffix("s")
    origin = _origin(_frames(entry))
    done = _get(entry, "retired", False) or entry.get("state") == "completed"
    seq = _get(entry, "collective_seq_id", _get(entry, "seq_id", 0))
    return Collective(
        rank=rank,
        id=index,
        group=group_label(group or str(_get(entry, "pg_id", 0)), description),
        seq=None if op in ("send", "recv") or _get(entry, "is_p2p", False) else seq,
        op=op,
        state="finished" if done else "started",
        shapes=shapes[agreed or "input"],
        dtype=_dtype(entry, agreed) if agreed else None,
        sizes=(numel[agreed],) if agreed else (),
        numel_in=numel["input"],
        numel_out=numel["output"],
        peer=rank_number(name["peer"]),
        site=origin.site,
        callers=origin.callers,
        via=origin.called if origin.called != op else None,
        issuer=origin.issuer,
        issued_at=_get(entry, "time_created_ns", 0) / 1e9,
        timeout=_get(entry, "timeout_ms", 0) / 1e3 or None,
    )


def _dtype(entry: Record, side: str) -> str | None:
    name = next(iter(_items(entry, f"{side}_dtypes", str)), "").lower()
    spelt = {"float": "float32", "double": "float64", "half": "float16", "long": "int64"}
    return (spelt | {"int": "int32", "byte": "uint8"}).get(name, name) or None


def _frames(entry: Record) -> Frames:
    frames = _items(entry, "frames", dict)[: limits.STACK_FRAMES]
    found = [(frame.get("filename"), frame.get("line"), frame.get("name")) for frame in frames]
    if not all(type(file) is type(name) is str and type(line) is int for file, line, name in found):
        raise ReadError("a frame lacks the `filename`, `line` or `name` that a dump has there")
    return tuple(found)


class _Origin(NamedTuple):
    site: Site | None
    callers: tuple[Site, ...]
    called: str | None
    issuer: str


@lru_cache(maxsize=1024)  # a training loop issues all its calls from a few stacks
def _origin(frames: Frames) -> _Origin:
    stack = tuple(frame_at(*frame) for frame in frames)
    own = tuple(site for site in stack if not site.library)
    called = "backward" if in_backward(stack) else op_of(stack)
    return _Origin(own[0] if own else None, own[1:], called, issuer_of(stack).value)


def _batched(calls: list[Collective]) -> list[Collective]:
    """A batch's members never retire: the `coalesced` entry after them carries their state."""
    kept: list[Collective] = []
    closer: Collective | None = None
    for call in reversed(calls):
        if call.op == "coalesced":
            closer = call
            kept.append(call)
        elif not closer or closer.group != call.group or not call.unfinished:
            closer = None
            kept.append(call)
        elif call.point_to_point:
            if kept[-1] is closer:
                kept.pop()  # sends and recvs stand for themselves, outside seq
            kept.append(replace(call, state=closer.state))
        elif call.seq != closer.seq:
            closer = None
            kept.append(call)
    return [call for call in reversed(kept) if call.seq is not None or call.peer is not None]


def _with_visits(calls: list[Collective]) -> list[Collective]:
    visits: Counter[object] = Counter()

    def visit(call: Collective) -> int:
        visits[line := (call.site, call.callers, call.issuer)] += 1
        return visits[line]

    return [replace(call, visit=visit(call)) if call.site else call for call in calls]
