"""`ddpkit explain`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ddpkit.errors import UsageError

if TYPE_CHECKING:
    from ddpkit.diagnosis import Report


def add_parser(
    commands: argparse._SubParsersAction[argparse.ArgumentParser],
) -> argparse.ArgumentParser:
    summary = "say what a timeout log, Flight Recorder dumps or a saved trace show"
    parser = commands.add_parser(
        "explain",
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="Exit status: 0 no finding, 1 a finding, 2 wrong call or unreadable input.",
    )
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a file or a folder, or - for standard input"
    )
    parser.add_argument(
        "--json", metavar="FILE", help="also write the report as JSON; - prints only the JSON"
    )
    return parser


def run(options: argparse.Namespace) -> int:
    from ddpkit.diagnosis import diagnose
    from ddpkit.explaining import read
    from ddpkit.readers import Pasted

    inputs = {os.path.realpath(path) for path in options.paths if path != "-"}
    if options.json and os.path.realpath(options.json) in inputs:
        raise UsageError(f"--json would overwrite the input {options.json}")
    sources = [
        Pasted("standard input", sys.stdin.buffer) if path == "-" else Path(path)
        for path in dict.fromkeys(options.paths)
    ]
    return deliver(diagnose(read(sources)), options.json)


def deliver(report: Report, json_path: str | None) -> int:
    """Print the report, write its JSON where `--json` says, and return the exit status."""
    as_json = json.dumps(report.to_dict(), indent=2) if json_path else ""
    print(as_json if json_path == "-" else report)
    if json_path and json_path != "-":
        try:
            Path(json_path).write_text(as_json + "\n")
        except OSError as error:
            raise UsageError(f"cannot write {json_path}: {error.strerror}") from None
    return 1 if report.findings else 0
