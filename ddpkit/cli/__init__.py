"""The `ddpkit` command."""

import argparse
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from ddpkit import __version__
from ddpkit.cli import attach, check, explain, lab, run, watch
from ddpkit.errors import DdpkitError, describe_bug

# Each has `add_parser(commands)`, which returns its parser, and `run(options)`, which returns the
# exit status. They import what is heavy inside `run`, so that no command pays for another.
COMMANDS = [attach, watch, explain, run, check, lab]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ddpkit", description="Debug PyTorch distributed hangs.")
    parser.add_argument("--version", action="version", version=f"ddpkit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(commands).set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # reports quote the user's paths
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except DdpkitError as error:
        print(f"ddpkit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes again on exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception:  # Python would exit with 1, which means a finding
        print(f"ddpkit: {describe_bug('in this command', traceback.format_exc())}", file=sys.stderr)
        return 2
    return status
