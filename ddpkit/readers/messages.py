"""The messages of PyTorch and torchrun, from 1.9 on, each with the record that it becomes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ddpkit.readers.passages import Passage, passages
from ddpkit.readers.tags import Tags, rank_number, tags_before
from ddpkit.trace import Site
from ddpkit.trace.evidence import (
    Disagreement,
    DumpSignal,
    Exit,
    Fact,
    FailedStart,
    Fingerprint,
    MissedBarrier,
    Symptom,
    Wait,
)
from ddpkit.trace.stacks import frame_at, known_function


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
    """A match, in its passage."""

    match: re.Match[str]
    passage: Passage

    def __getitem__(self, name: str) -> str:
        return self.match[name]

    def number(self, name: str) -> int | None:
        return None if self[name] is None else int(self[name])

    @cached_property
    def tags(self) -> Tags:
        return tags_before(self.passage.text, self.match.start())

    def text_from(self, start: int) -> str:
        return self.passage.verbatim(start, start + 400)


Parser = Callable[[Hit], Message | None]
PARSERS: list[tuple[re.Pattern[str], Parser]] = []
CLUES: dict[bytes, None] = {}


def scan(blocks: Iterable[bytes]) -> Iterator[Message]:
    """Every message of a log, in order."""
    for passage in passages(blocks, list(CLUES)):
        found = [
            (match, parse)
            for pattern, parse in PARSERS
            for match in pattern.finditer(passage.text)
            if match.start() in passage.own
        ]
        for match, parse in sorted(found, key=lambda pair: pair[0].start()):
            if message := parse(Hit(match, passage)):
                yield message


def _message(clue: str, pattern: str) -> Callable[[Parser], Parser]:
    """`clue` is a literal part of the message. Long ones, and few, keep the search fast."""

    def register(parse: Parser) -> Parser:
        CLUES[clue.replace(" ", "").encode()] = None
        PARSERS.append((re.compile(pattern.replace("INT", r"-?\d{1,20}"), re.VERBOSE), parse))
        return parse

    return register


# NCCL's watchdog

_WORK = r"WorkNCCL\( (?P<fields> (?:(?!WorkNCCL).){0,600}? ) Timeout\(ms\)=(?P<ms>INT) \)"
_UNSET = 2**64 - 1


@_message(
    "imed out",
    rf"Work {_WORK} timed out in blocking wait (?P<ran>(?!))?",
)
@_message(
    "collective operation timeout",
    rf"""(?: Watchdog c | C )aught collective operation timeout: {_WORK}
    (?: ran for (?P<ran>INT) milliseconds )?""",
)
def _watchdog(hit: Hit) -> Wait:
    def count(name: str) -> int | None:
        found = re.search(rf"{name}=(\d{{1,20}})", hit["fields"])
        return int(found[1]) if found and int(found[1]) != _UNSET else None

    op = re.search(r"OpType=(\w+)", hit["fields"])
    return Wait(
        rank=hit.tags.rank,
        printed_rank=hit.tags.printed_rank,
        group=hit.tags.group,
        group_ambiguous=hit.tags.group_ambiguous,
        seq=count("SeqNum"),
        op=op[1] if op else None,
        numel_in=count("NumelIn"),
        numel_out=count("NumelOut"),
        timeout_ms=hit.number("ms"),
        ran_ms=hit.number("ran"),
        at=hit.tags.at,
    )


_COUNTERS = r"""(?P<seq>INT) (?: , | PG status: ) last enqueued (?:NCCL)? work: (?P<enqueued>INT),
    last completed (?:NCCL)? work: (?P<completed>INT)"""


@_message("ast enqueued", rf"Timeout at NCCL work: {_COUNTERS}")
@_message(
    "ast enqueued",
    rf"Exception \(either an error or timeout\) detected by watchdog at work: {_COUNTERS}",
)
@_message("ast enqueued", rf"failure detected by watchdog at work sequence id: {_COUNTERS}")
def _counters(hit: Hit) -> Counters:
    seq, enqueued = int(hit["seq"]), int(hit["enqueued"])
    return Counters(hit.tags, seq, enqueued, _last_number(hit, "completed", below=seq))


def _last_number(hit: Hit, name: str, below: int) -> int:
    """A number that ends its line, so that digits from the next line may be stuck to it."""
    first_line = hit.passage.verbatim(*hit.match.span(name)) if int(hit[name]) >= below else ""
    return int(re.findall(r"-?\d+", first_line or hit[name])[0])


@_message("flight recorder dump signal", r"Observed flight recorder dump signal from another rank")
def _signal_observed(hit: Hit) -> DumpSignal:
    return DumpSignal(rank=hit.tags.rank)


@_message(
    "ast enqueued",
    r"""Received a (?: dump signal | global (?:dump signal|timeout) )
    (?: due to a collective timeout )? from
    (?: (?P<local>this local rank) | rank (?P<source>\d{1,9}) | another rank ) \D{0,200}?
    Last enqueued NCCL work: (?P<enqueued>INT), last completed NCCL work: (?P<completed>INT)""",
)
def _signal_received(hit: Hit) -> DumpSignal:
    return DumpSignal(
        rank=hit.tags.rank,
        source=hit.tags.rank if hit["local"] else rank_number(hit["source"]),
        last_enqueued=hit.number("enqueued"),
        last_completed=hit.number("completed"),
    )


@_message("watchdog got stuck for", r"ProcessGroupNCCL.{1,6}s watchdog got stuck for")
@_message("imed out", r"Heartbeat monitor timed out")
def _watchdog_stuck(hit: Hit) -> Symptom:
    return Symptom(rank=hit.tags.rank, kind="watchdog stuck")


# Gloo, DDP and debug mode


@_message("imed out", r"Timed out waiting (?P<ms>INT) ms for (?:recv|send) operation to complete")
def _gloo_timeout(hit: Hit) -> Wait:
    return Wait(
        backend="gloo",
        rank=hit.tags.rank,
        printed_rank=None,
        group=None,
        seq=None,
        op=None,
        timeout_ms=hit.number("ms"),
    )


@_message(
    "gloo/transport",
    r"Connection (?:closed|reset) by peer | Application timeout caused pair closure",
)
def _peer_lost(hit: Hit) -> Symptom | None:
    start = hit.match.start()
    if "reset" in hit.match[0] and "gloo/" not in hit.passage.text[max(0, start - 120) : start]:
        return None  # any socket can be reset
    return Symptom(rank=hit.tags.rank, kind="peer lost")


@_message(
    "monitoredBarrier",
    r"""Ranks? (?P<absent>\d{1,9} (?:,\d{1,9})*) failed to pass monitoredBarrier
    in (?P<ms>INT) ms""",
)
def _missed_barrier(hit: Hit) -> MissedBarrier:
    absent = tuple(rank_number(digits) or 0 for digits in hit["absent"].split(","))
    return MissedBarrier(rank=hit.tags.rank, absent=absent, timeout_ms=int(hit["ms"]))


@_message("monitoredBarrier", r"Rank (?P<rank>\d{1,9}) successfully reached monitoredBarrier")
def _reached_barrier(hit: Hit) -> Symptom:
    printed = rank_number(hit["rank"])
    return Symptom(rank=hit.tags.rank, kind="reached barrier", printed_rank=printed)


@_message("have finished reduction", r"Expected to have finished reduction in the prior iteration")
def _unfinished_reduction(hit: Hit) -> Symptom:
    return Symptom(rank=hit.tags.rank, kind="unfinished reduction")


_RUNNING = r"""Rank \d{1,9} is running (?:inconsistent)? collective: CollectiveFingerPrint\(
    (?: SequenceNumber=\d{1,20} ,? )? OpType=[A-Z_]{1,40} (?: ,TensorShape=\[[\d,]{0,200}\] )?
    (?: ,TensorDtypes=\w{1,200} )?"""


@_message(
    "mismatch between collectives",
    rf"""Detected mismatch between collectives on ranks\. (?P<own>{_RUNNING})
    (?: (?:(?!Detected).){{0,1500}}? but (?P<peer>{_RUNNING}) )?""",
)
def _disagreement(hit: Hit) -> Disagreement:
    peer = _fingerprint(hit["peer"]) if hit["peer"] else None
    return Disagreement(rank=hit.tags.rank, own=_fingerprint(hit["own"]), peer=peer)


def _fingerprint(text: str) -> Fingerprint:
    fields = dict(re.findall(r"([A-Z][A-Za-z]+)=(\d+|\[.*?\]|\w+)", text))
    return Fingerprint(
        printed_rank=rank_number(re.findall(r"\d+", text)[0]) or 0,
        seq=int(fields["SequenceNumber"]) if "SequenceNumber" in fields else None,
        op=fields["OpType"],
        shape=fields.get("TensorShape"),
        dtype=fields.get("TensorDtypes"),
    )


# Start-up


@_message(
    "imed out",
    r"""Timed out initializing process group in store based barrier on rank:? (?P<rank>\d{1,9}),
    for key: store_based_barrier_key: (?P<key>\w{1,64}) \(world_size=(?P<size>\d{1,9}),
    (?: worker_count | num_workers_joined )=(?P<joined>INT)""",
)
def _store_barrier(hit: Hit) -> FailedStart:
    return FailedStart(
        rank=rank_number(hit["rank"]),
        stage="store barrier",
        joined=hit.number("joined"),
        expected=hit.number("size"),
        # Up to torch 2.0 keys count from 1; later they are group names, and the first is 0.
        first_group=hit["key"] == ("1" if "worker_count" in hit.match[0] else "0"),
    )


@_message(
    "imed out",
    r"""Timed out after \d+ seconds waiting for clients\.
    (?P<joined>INT)/(?P<size>INT) clients joined""",
)
def _clients(hit: Hit) -> FailedStart:
    joined, expected = hit.number("joined"), hit.number("size")
    return FailedStart(rank=hit.tags.rank, stage="clients", joined=joined, expected=expected)


@_message("imed out", r"The client socket has timed out after")
def _connect(hit: Hit) -> FailedStart:
    return FailedStart(rank=hit.tags.rank, stage="connect")


@_message(
    "setting up NCCL communicator",
    r"\[\d{1,9}\] is setting up NCCL communicator and retr(?:ie|ei)ving ncclUniqueId from",
)
def _communicator(hit: Hit) -> FailedStart:
    return FailedStart(rank=hit.tags.rank, stage="communicator")


# torchrun


@_message("Setting OMP_NUM_THREADS", r"Setting OMP_NUM_THREADS environment variable for each")
def _launch(hit: Hit) -> Launch:
    return Launch()


@_message("closing signal SIG", r"Sending process (?P<pid>INT) closing signal SIG")
def _closed(hit: Hit) -> Exit:
    return Exit(pid=int(hit["pid"]))


@_message(
    "exitcode:",
    r"failed \(exitcode: (?P<code>INT)\) local_rank: (?P<local>\d{1,9}) \(pid: (?P<pid>INT)\)",
)
def _first_failure(hit: Hit) -> Exit:
    return Exit(pid=int(hit["pid"]), code=hit.number("code"), local_rank=rank_number(hit["local"]))


@_message("(local_rank:", r"rank: (?P<rank>\d{1,9}) \(local_rank: (?P<local>\d{1,9})\)")
def _summary_ranks(hit: Hit) -> SummaryEntry:
    return SummaryEntry(rank_number(hit["rank"]), rank_number(hit["local"]))


@_message("exitcode:", r"exitcode: (?P<code>INT) \(pid: (?P<pid>INT)\)")
def _summary_exit(hit: Hit) -> Exit:
    return Exit(pid=int(hit["pid"]), code=hit.number("code"))


# Stacks

_RANK_TAG = re.compile(r"rank(\d{1,9})\]:(?:Original)?[FT]?\Z")
# The source line is trusted only when the next frame follows it, with nothing else between.
_FUNCTION_AND_CODE = re.compile(
    r"""\s*(?P<function>[\w<>]+)?[ ]*\n(?P<tag>\[rank\d+\]:|)[ ]*(?P<code>\S.*)\n
    (?:(?P=tag)[ ~^]+\n)?(?P=tag)[ ]*File[ ]""",
    re.VERBOSE,
)


def _rank_before(hit: Hit) -> int | None:
    start = hit.match.start()
    tag = _RANK_TAG.search(hit.passage.text, max(0, start - 24), start)
    return rank_number(tag[1]) if tag else None


@_message('.py", line', r"raceback \(most recent call last\)")
def _traceback(hit: Hit) -> TracebackEdge:
    return TracebackEdge(_rank_before(hit))


@_message('.py\\", line', r'ile \\?"+ (?P<file>[^"]{1,500}?) \\?"+, line (?P<line>\d{1,9}), in')
def _frame(hit: Hit) -> Frame:
    site = frame_at(
        hit["file"], int(hit["line"]), known_function(hit.passage.text, hit.match.end())
    )
    if site.library:
        return Frame(_rank_before(hit), site)
    file = re.sub(r"\s*\n\s*", "", hit.passage.verbatim(*hit.match.span("file")))
    rest = _FUNCTION_AND_CODE.match(hit.text_from(hit.match.end() - 1), 1)
    function, code = (rest["function"] or "", rest["code"]) if rest else ("", "")
    return Frame(_rank_before(hit), Site(file, site.line, function), code)


@_message(
    "Error:",
    r"""rank(?P<rank>\d{1,9})\]: (?!raise|except|Exception raised)
    (?P<name> [\w.]{0,80}? (?:Error|Exception|Interrupt|StopIteration) ) (?![(),.=])""",
)
def _error_on_rank(hit: Hit) -> TracebackEdge:
    message = ""
    if hit.passage.text.startswith(":", hit.match.end()):
        message = re.split(r"\n|\[rank\d+\]:", hit.text_from(hit.match.end()))[0]
    return TracebackEdge(rank_number(hit["rank"]), (hit["name"] + message)[:160].strip())


@_message("Error:", r"Error:")
def _error(hit: Hit) -> TracebackEdge:
    return TracebackEdge(None, "an error")


@_message(
    "of the failed collective",
    r"""Stack trace of the failed collective: (?P<frames>
    (?: (?:\[rank\d+\]:)? \#\d+ [^\#]{1,600}? :\d{1,9} ){1,200} )""",
)
def _call_stack(hit: Hit) -> CallStack:
    text = hit.passage.verbatim(*hit.match.span("frames"))
    frames = re.findall(r"#\d+ (\S+) from (.+?):(\d{1,9})", text)
    if len(frames) != text.count("#") or len(frames) <= text.count("\n") - 1:  # it is wrapped
        frames = re.findall(r"#\d+(.+?)from(.+?):(\d{1,9})", hit["frames"])
    return CallStack(hit.tags, tuple(frame_at(file, int(n), name) for name, file, n in frames))
