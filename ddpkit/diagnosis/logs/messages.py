"""Findings from the messages of a run other than its timeouts."""

import re
import signal

from ddpkit.diagnosis import advice, lessons
from ddpkit.diagnosis.logs.phrases import known
from ddpkit.diagnosis.logs.summary import TimeoutSummary
from ddpkit.diagnosis.report import Finding, Mark
from ddpkit.diagnosis.votes import grouped, minority
from ddpkit.trace import ops, user_callers, user_site
from ddpkit.trace.evidence import (
    Disagreement,
    DumpSignal,
    Exit,
    FailedStart,
    Fingerprint,
    MissedBarrier,
    Run,
    Symptom,
    SymptomKind,
    Traceback,
    Wait,
)
from ddpkit.trace.known_ranks import KnownRanks
from ddpkit.trace.stacks import op_of
from ddpkit.trace.words import duration, name_many

# Errors that follow from the end of the job, or of a peer.
_ECHO = re.compile(r"Dist\w+Error|SignalException|Interrupt|NCCL|gloo|signal: ?(Termin|Abort)")


def _marks(run: Run, ranks: list[int], note: str = "") -> list[Mark]:
    """The lines of these ranks' last tracebacks."""
    last = {traceback.rank: traceback.stack for traceback in run.all(Traceback)}
    lines = {rank: site for rank in ranks if (site := user_site(last.get(rank, ())))}
    return [
        Mark(
            ranks=side,
            site=lines[side[0]],
            op=op_of(last[side[0]]),
            note=note,
            callers=user_callers(last[side[0]]),
        )
        for side in reversed(grouped(lines, lambda rank: (lines[rank].file, lines[rank].line)))
    ]


def _symptoms(run: Run, kind: SymptomKind) -> list[Symptom]:
    return [symptom for symptom in run.all(Symptom) if symptom.kind == kind]


def find_disagreement(run: Run) -> Finding | None:
    if not (reports := run.all(Disagreement)):
        return None
    # A peer's call is decoded from a tensor, and at sequence 0 it is often garbage.
    calls = {r.peer.printed_rank: r.peer for r in reports if r.peer and r.peer.seq != 0}
    calls |= {report.own.printed_rank: report.own for report in reports}
    by_op = grouped(calls.values(), lambda call: call.op)
    sides = by_op if len(by_op) > 1 else grouped(by_op[0], lambda call: (call.shape, call.dtype))
    sides = sides if len(sides) > 1 else grouped(sides[0], lambda call: call.seq)
    arguments = len({(c.op, c.shape, c.dtype) for c in calls.values()}) > 1 and len(by_op) == 1

    def deed(side: list[Fingerprint]) -> str:
        call = side[0]
        details = " ".join(filter(None, [call.shape, call.dtype])) if arguments else ""
        ranks = name_many([each.printed_rank for each in side])
        return f"{ranks} called {ops.from_log(call.op).name}" + (
            f" with {details}" if details else ""
        )

    in_default = all(report.rank in (None, report.own.printed_rank) for report in reports)
    unheard = len(set(KnownRanks(run).known).difference(calls))
    decided = in_default and len(sides) > 1 and len(sides[0]) > len(sides[1]) + unheard
    culprits = minority([c.printed_rank for c in side] for side in sides) if decided else []
    reporters = known(report.rank for report in reports)
    numbers = sorted({call.seq for call in calls.values() if call.seq is not None})
    seen = ["TORCH_DISTRIBUTED_DEBUG=DETAIL compared the calls. Ranks count within their group."]
    if len(numbers) > 1:
        seen.append(f"The ranks are at different sequence numbers, {numbers[0]} to {numbers[-1]}.")
    smaller = " and ".join(map(deed, sides[1:3])) or "another rank made a different call"
    return Finding(
        kind="argument-mismatch" if arguments else "collective-mismatch",
        certainty="proven" if len(sides) > 1 else "likely",
        headline=f"{smaller} where {deed(sides[0])}",
        culprits=culprits,
        waiting=sorted(set(calls if in_default else reporters).difference(culprits)),
        sites=_marks(run, reporters),
        seen=seen,
        help=f"make shapes and dtypes agree on every rank. {lessons.SHAPES}"
        if arguments
        else f"make the same calls in the same order on every rank. {lessons.PAIRING}",
    )


def find_failure(run: Run) -> Finding | None:
    """A rank that raised or died by itself, and left others waiting."""
    if unfinished := _symptoms(run, "unfinished reduction"):
        return _unfinished_reduction(run, known(symptom.rank for symptom in unfinished))
    waits, lost = run.all(Wait), _symptoms(run, "peer lost")
    if not waits and not lost:
        return None
    others = (f for f in run.facts if isinstance(f, Wait | Symptom | MissedBarrier | FailedStart))
    victims = known(fact.rank for fact in others)
    excused = {None, *victims}
    last = {traceback.rank: traceback for traceback in run.all(Traceback) if traceback.error}
    raised = [
        traceback
        for rank, traceback in last.items()
        if rank not in excused and not traceback.after_timeout
        if not _ECHO.search(traceback.error or "") and not op_of(traceback.stack)
    ]
    if raised:
        alike = grouped(raised, lambda each: (each.error or "").partition(":")[0])[0]
        culprits = known(traceback.rank for traceback in alike)
        headline = f"{name_many(culprits)} raised {alike[0].error}"
        causes, fix = [], f"fix this error first; the rest follows from it. {lessons.CAUGHT_ERROR}"
    elif death := _own_death(run, excused):
        culprits = known([death.rank])
        cause = signal.Signals(-(death.code or 0)).name
        headline = f"{name_many(culprits)} died: killed by {cause}"
        causes = ["it ran out of memory, or the scheduler ended it."] if cause == "SIGKILL" else []
        fix = (
            "read `dmesg` and the scheduler's log on that node; PYTHONFAULTHANDLER=1 adds a stack."
        )
    else:
        return None
    then = (
        TimeoutSummary(run).who_waited()
        if waits
        else f"{name_many(victims)} lost the connection to a peer"
    )
    return Finding(
        kind="rank-failed",
        certainty="likely",
        headline=headline,
        culprits=culprits,
        waiting=victims,
        sites=[*_marks(run, culprits, "raised"), *_marks(run, victims)],
        seen=[f"{then}."],
        likely=causes,
        help=fix,
    )


def _own_death(run: Run, excused: set[int | None]) -> Exit | None:
    """Abort is the watchdog's doing and SIGTERM is torchrun's, as is SIGKILL after a warning."""
    fatal = (-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE)
    nodes = grouped((e for e in run.all(Exit) if e.rank is not None), lambda e: e.first_rank)
    timed_out = {wait.rank for wait in run.all(Wait)}
    for exits in nodes:
        if timed_out.isdisjoint(each.rank for each in exits):
            for each in exits:
                if each.code in fatal and each.rank not in excused:
                    return each
    return None


def _unfinished_reduction(run: Run, ranks: list[int]) -> Finding:
    everyone = len(ranks) >= len(KnownRanks(run).known)
    return Finding(
        kind="rank-failed",
        certainty="proven",
        headline=f"{name_many(ranks)} began a forward before DDP had reduced the last one's "
        "gradients",
        culprits=[] if everyone else ranks,
        waiting=sorted(set(known(wait.rank for wait in run.all(Wait))).difference(ranks)),
        sites=_marks(run, ranks, "raised"),
        seen=["DDP raises this one iteration late, so the fault is in the iteration before."],
        likely=[
            "some parameters got no gradient: an unused layer, or an output left out of the loss."
        ],
        help="TORCH_DISTRIBUTED_DEBUG=INFO names the parameters. Use them in the loss, freeze "
        f"them, or pass find_unused_parameters=True. {lessons.OUT_OF_STEP}",
    )


def find_missed_barrier(run: Run) -> Finding | None:
    verdicts, reached = run.all(MissedBarrier), _symptoms(run, "reached barrier")
    if not verdicts and not reached:
        return None
    arrived = known(symptom.printed_rank for symptom in reached)
    named = {rank for verdict in verdicts for rank in verdict.absent}
    absent = sorted(named.difference(arrived))
    in_default = all(verdict.rank in (None, 0) for verdict in verdicts) and all(
        symptom.rank in (None, symptom.printed_rank) for symptom in reached
    )
    seen = [f"{name_many(arrived)} reached it."] if arrived else []
    if late := sorted(named.intersection(arrived)):
        seen.append(f"{name_many(late, 'was', 'were')} named as absent, and so arrived late.")
    if verdicts:
        limit = duration(verdicts[0].timeout_ms / 1000)
        headline = f"{name_many(absent or late)} did not reach monitored_barrier within {limit}"
        seen.append("Ranks count within the barrier's group.")
    else:
        headline = f"{name_many(arrived)} reached monitored_barrier, and its rank 0 did not answer"
        seen.append("Only rank 0 names the absent ranks. If it named none, it was absent itself.")
    speakers = known([verdict.rank for verdict in verdicts] + [each.rank for each in reached])
    return Finding(
        kind="absent-rank",
        certainty="likely" if absent and in_default else "unknown",
        headline=headline,
        culprits=absent if in_default else [],
        waiting=sorted({*arrived, *([0] if verdicts else [])}) if in_default else speakers,
        sites=_marks(run, speakers),
        seen=seen,
        help="read what the absent ranks printed last. wait_all_ranks=True names them all, not "
        f"just the first. {advice.STACKS} {lessons.SLOW_EVALUATION}",
    )


def find_startup(run: Run) -> Finding | None:
    if not (starts := run.all(FailedStart)):
        return None
    # The later the stage, the more it says.
    stages = ["connect", "clients", "store barrier", "communicator"]
    start = max(starts, key=lambda start: stages.index(start.stage))
    waiting = known(each.rank for each in starts)
    joined, expected = start.joined or 0, start.expected or 0
    if start.stage == "communicator":
        headline = f"{name_many(waiting)} waited for the group's rank 0 to set up NCCL"
        cause = "that rank never reached its first collective: it was preparing data, or had died."
        fix = (
            "read its output. Do long set-up before the job, or raise init_process_group's timeout."
        )
    elif start.stage == "connect":
        headline = f"{name_many(waiting)} could not reach the rendezvous store"
        cause = "MASTER_ADDR or MASTER_PORT is wrong or blocked, or the first node never started."
        fix = "from that node, try `nc -zv $MASTER_ADDR $MASTER_PORT` while the first node waits."
    elif joined > expected:
        headline = f"{joined} processes joined a group of {expected}"
        cause = "ranks are duplicated: the job was launched twice, or a store is left from before."
        fix = "end stale processes, delete the init file, and give each job its own MASTER_PORT."
    else:
        headline = f"only {joined} of {expected} processes joined before the timeout"
        cause = "the rest never started, died early, were late, or skipped a new_group call."
        fix = "check --nnodes, --nproc-per-node and WORLD_SIZE on every node, and read their logs."
    return Finding(
        kind="startup",
        certainty="proven",
        headline=headline,
        waiting=waiting,
        sites=_marks(run, waiting),
        seen=["Set-up failed, so no collective of this group had run."],
        likely=[cause],
        help=fix,
    )


def find_symptom(run: Run) -> Finding | None:
    """The log holds only the echo of a failure."""
    if signals := run.all(DumpSignal):
        sources, heard = known(s.source for s in signals), known(s.rank for s in signals)
        return Finding(
            kind="absent-rank",
            certainty="unknown",
            headline=f"{name_many(sources)} timed out, but the log lacks the timeout itself",
            waiting=sources,
            seen=[
                f"{name_many(heard)} heard of it. A rank that times out is seldom the one at fault."
            ],
            help="add that rank's output, and the dumps that this signal asks for: "
            "~/.cache/torch/comm_lib_trace_rank_N, unless TORCH_FR_DUMP_TEMP_FILE is set.",
        )
    if stuck := _symptoms(run, "watchdog stuck"):
        return Finding(
            kind="rank-failed",
            certainty="unknown",
            headline=f"NCCL's watchdog thread stalled on {name_many(known(s.rank for s in stuck))}",
            seen=["No collective timed out, and the log does not say what held the thread."],
            likely=["a CUDA or NCCL call hung, or another thread held the GIL."],
            help=f"{advice.STACKS} TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC sets this limit, which is not "
            "the timeout of collectives.",
        )
    if lost := _symptoms(run, "peer lost"):
        ranks = known(symptom.rank for symptom in lost)
        return Finding(
            kind="rank-failed",
            certainty="unknown",
            headline=f"{name_many(ranks)} lost the connection to a peer, and the log does not "
            "say why",
            waiting=ranks,
            sites=_marks(run, ranks),
            seen=["This error is a consequence: another rank exited or timed out first."],
            likely=["the peer crashed, or finished without making this call."],
            help=f"add the output of the other ranks, and torchrun's. {lessons.UNEVEN_DATA}",
        )
    return None
