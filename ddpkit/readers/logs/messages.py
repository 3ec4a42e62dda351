"""The messages of PyTorch and torchrun, from 1.9 on, each with the record that it becomes."""

from __future__ import annotations

import re

from ddpkit.readers.logs.grammar import (
    Counters,
    Grammar,
    Hit,
    Launch,
    SummaryEntry,
)
from ddpkit.readers.names import rank_number
from ddpkit.trace.evidence import (
    Disagreement,
    DumpSignal,
    Exit,
    FailedStart,
    Fingerprint,
    MissedBarrier,
    Symptom,
    Wait,
)

MESSAGES = Grammar()

# NCCL's watchdog

_WORK = r"WorkNCCL\( (?P<fields> (?:(?!WorkNCCL).){0,600}? ) Timeout\(ms\)=(?P<ms>INT) \)"
_UNSET = 2**64 - 1


@MESSAGES.message(
    "imed out",
    rf"Work {_WORK} timed out in blocking wait",
)
@MESSAGES.message(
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
        description=hit.tags.description,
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


@MESSAGES.message("ast enqueued", rf"Timeout at NCCL work: {_COUNTERS}")
@MESSAGES.message(
    "ast enqueued",
    rf"Exception \(either an error or timeout\) detected by watchdog at work: {_COUNTERS}",
)
@MESSAGES.message("ast enqueued", rf"failure detected by watchdog at work sequence id: {_COUNTERS}")
def _counters(hit: Hit) -> Counters:
    seq, enqueued, completed = int(hit["seq"]), int(hit["enqueued"]), int(hit["completed"])
    if completed >= seq or completed < -1:  # the next line's digits may be stuck to it
        before_break = hit.chunk.verbatim(*hit.match.span("completed")).split()[0]
        completed = -1 if completed < 0 else int(before_break)
    return Counters(hit.tags, seq, enqueued, completed)


@MESSAGES.message(
    "flight recorder dump signal", r"Observed flight recorder dump signal from another rank"
)
def _signal_observed(hit: Hit) -> DumpSignal:
    return DumpSignal(rank=hit.tags.rank)


@MESSAGES.message(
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


@MESSAGES.message("watchdog got stuck for", r"ProcessGroupNCCL.{1,6}s watchdog got stuck for")
@MESSAGES.message("imed out", r"Heartbeat monitor timed out")
def _watchdog_stuck(hit: Hit) -> Symptom:
    return Symptom(rank=hit.tags.rank, kind="watchdog stuck")


# Gloo, DDP and debug mode


@MESSAGES.message(
    "imed out", r"Timed out waiting (?P<ms>INT) ms for (?:recv|send) operation to complete"
)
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


@MESSAGES.message(
    "gloo/transport",
    r"Connection (?:closed|reset) by peer | Application timeout caused pair closure",
)
def _peer_lost(hit: Hit) -> Symptom | None:
    start = hit.match.start()
    if "reset" in hit.match[0] and "gloo/" not in hit.chunk.text[max(0, start - 120) : start]:
        return None  # any socket can be reset
    return Symptom(rank=hit.tags.rank, kind="peer lost")


@MESSAGES.message(
    "monitoredBarrier",
    r"""Ranks? (?P<absent>\d{1,9} (?:,\d{1,9})*) failed to pass monitoredBarrier
    in (?P<ms>INT) ms""",
)
def _missed_barrier(hit: Hit) -> MissedBarrier:
    absent = tuple(rank_number(digits) or 0 for digits in hit["absent"].split(","))
    return MissedBarrier(rank=hit.tags.rank, absent=absent, timeout_ms=int(hit["ms"]))


@MESSAGES.message(
    "monitoredBarrier", r"Rank (?P<rank>\d{1,9}) successfully reached monitoredBarrier"
)
def _reached_barrier(hit: Hit) -> Symptom:
    printed = rank_number(hit["rank"])
    return Symptom(rank=hit.tags.rank, kind="reached barrier", printed_rank=printed)


@MESSAGES.message(
    "have finished reduction", r"Expected to have finished reduction in the prior iteration"
)
def _unfinished_reduction(hit: Hit) -> Symptom:
    return Symptom(rank=hit.tags.rank, kind="unfinished reduction")


_RUNNING = r"""Rank \d{1,9} is running (?:inconsistent)? collective: CollectiveFingerPrint\(
    (?: SequenceNumber=\d{1,20} ,? )? OpType=[A-Z_]{1,40} (?: ,TensorShape=\[[\d,]{0,200}\] )?
    (?: ,TensorDtypes=\w{1,200} )?"""


@MESSAGES.message(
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


@MESSAGES.message(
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


@MESSAGES.message(
    "imed out",
    r"""Timed out after \d+ seconds waiting for clients\.
    (?P<joined>INT)/(?P<size>INT) clients joined""",
)
def _clients(hit: Hit) -> FailedStart:
    joined, expected = hit.number("joined"), hit.number("size")
    return FailedStart(rank=hit.tags.rank, stage="clients", joined=joined, expected=expected)


@MESSAGES.message("imed out", r"The client socket has timed out after")
def _connect(hit: Hit) -> FailedStart:
    return FailedStart(rank=hit.tags.rank, stage="connect")


@MESSAGES.message(
    "setting up NCCL communicator",
    r"\[\d{1,9}\] is setting up NCCL communicator and retr(?:ie|ei)ving ncclUniqueId from",
)
def _communicator(hit: Hit) -> FailedStart:
    return FailedStart(rank=hit.tags.rank, stage="communicator")


# torchrun


@MESSAGES.message(
    "Setting OMP_NUM_THREADS", r"Setting OMP_NUM_THREADS environment variable for each"
)
def _launch(hit: Hit) -> Launch:
    return Launch()


@MESSAGES.message("closing signal SIG", r"Sending process (?P<pid>INT) closing signal SIG")
def _closed(hit: Hit) -> Exit:
    return Exit(pid=int(hit["pid"]))


@MESSAGES.message(
    "exitcode:",
    r"failed \(exitcode: (?P<code>INT)\) local_rank: (?P<local>\d{1,9}) \(pid: (?P<pid>INT)\)",
)
def _first_failure(hit: Hit) -> Exit:
    return Exit(pid=int(hit["pid"]), code=hit.number("code"), local_rank=rank_number(hit["local"]))


@MESSAGES.message("(local_rank:", r"rank: (?P<rank>\d{1,9}) \(local_rank: (?P<local>\d{1,9})\)")
def _summary_ranks(hit: Hit) -> SummaryEntry:
    return SummaryEntry(rank_number(hit["rank"]), rank_number(hit["local"]))


@MESSAGES.message("exitcode:", r"exitcode: (?P<code>INT) \(pid: (?P<pid>INT)\)")
def _summary_exit(hit: Hit) -> Exit:
    return Exit(pid=int(hit["pid"]), code=hit.number("code"))
