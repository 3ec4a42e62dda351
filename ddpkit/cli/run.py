"""`ddpkit run`."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from ddpkit.cli.explain import deliver
from ddpkit.cli.torchrun import add_script_arguments, refuse_to_overwrite
from ddpkit.errors import UsageError

if TYPE_CHECKING:
    from ddpkit.control.unattended import Unattended
    from ddpkit.diagnosis import Report
    from ddpkit.trace.faults import Fault

# How long a finding waits for the ranks that have yet to take a side.
_GRACE = 5.0
_DELAY = re.compile(r"(\d+):(.+):(\d+):([\d.]+(?:e[-+]?\d+)?)(:every)?")


def add_parser(
    commands: argparse._SubParsersAction[argparse.ArgumentParser],
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "run",
        help="run a torchrun script, and name the rank and line of a hang",
        description="Run a torchrun script, unmodified, and name the rank and line of a hang.",
        epilog="Exit status: 0 no finding, 1 a finding, 2 wrong call or unreadable script.",
    )
    add_script_arguments(parser, nproc=1)
    parser.add_argument(
        "--delay",
        action="append",
        default=[],
        metavar="RANK:FILE:LINE:SECONDS",
        help="make a rank slow before a line, once; add :every for each pass. May be repeated",
    )
    parser.add_argument(
        "--fast-forward", action="store_true", help="skip the time in which the ranks only wait"
    )
    return parser


def run(options: argparse.Namespace) -> int:
    from ddpkit.control.code import as_cell
    from ddpkit.control.scripts import find_script, script_settings
    from ddpkit.control.unattended import Unattended

    script = find_script(options.script, options.args, options.module, options.cpu_swap)
    refuse_to_overwrite(script.file, options.json)
    delays = [_delay(text, options.nproc, script.file, n) for n, text in enumerate(options.delay)]
    settings = script_settings(
        options.nproc, options.backend, options.timeout, options.fast_forward
    )
    cell = as_cell(script, paused=False, taken=())
    with (
        contextlib.redirect_stdout(sys.stderr if options.json == "-" else sys.stdout),
        Unattended(replace(settings, grace=_GRACE), cell, delays) as job,
    ):
        try:
            job.finish(echo=True)
        except KeyboardInterrupt:
            report, interrupted = _interrupted(job), True
        else:
            report, interrupted = _concluded(job), False
    if interrupted and not report.findings and not options.json:
        return 128 + signal.SIGINT
    status = deliver(report, options.json)
    return 128 + signal.SIGINT if interrupted else status


def _delay(text: str, nproc: int, script_file: str, number: int) -> Fault:
    from ddpkit.control import arguments
    from ddpkit.control.scripts import require_code_at
    from ddpkit.trace.faults import Fault

    match = _DELAY.fullmatch(text)
    try:
        seconds = float(match[4]) if match else None
    except ValueError:
        seconds = None
    if match is None or seconds is None:
        raise UsageError(f"--delay is RANK:FILE:LINE:SECONDS, as in 0:train.py:41:900, not {text}")
    file, line = match[2], int(match[3])
    candidates = (os.path.join(folder, file) for folder in (os.path.dirname(script_file), ""))
    if path := next(filter(os.path.isfile, candidates), None):
        require_code_at(path, line)
        file = os.path.abspath(path) if os.pardir in file else file
    return Fault(
        id=number,
        kind="delay",
        rank=arguments.one_rank(int(match[1]), nproc),
        place=arguments.place(None, None, None, f"{file}:{line}"),
        seconds=arguments.seconds(seconds, "A delay"),
        every=bool(match[5]),
    )


def _concluded(job: Unattended) -> Report:
    from ddpkit.control.console import Console

    session = job.session
    console = Console(session.crew)
    console.show(final=True)
    trace = session.trace()
    report = session.report(trace)

    failures = {rank.failure.summary if rank.failure else "" for rank in trace.ranks}
    # For these the report says all that a traceback would.
    plain = ("ImportError", "ModuleNotFoundError", "SystemExit", "RendezvousError", "UsageError")
    if not all(summary.startswith(plain) for summary in failures if summary):
        print(console.take_tracebacks(), end="\n\n", file=sys.stderr, flush=True)

    fired = {rank.rank for rank in trace.ranks if any(s.kind == "fault" for s in rank.spans)}
    notes = [
        f"The {delay!r} never happened: the rank did not reach that line."
        for delay in session.crew.faults
        if not (delay.every and delay.rank in fired)
    ]
    if not report.findings and not any(rank.collectives for rank in trace.ranks):
        notes.append("The script never called init_process_group, so there was nothing to watch.")
    return replace(report, notes=[*report.notes, *notes])


def _interrupted(job: Unattended) -> Report:
    from ddpkit.control.console import Console
    from ddpkit.views.status import stand

    Console(job.session.crew).show(final=True)
    trace = job.session.trace()
    print("\nInterrupted. The ranks stood so:", *stand(trace), sep="\n  ", flush=True)
    return job.session.report(trace)
