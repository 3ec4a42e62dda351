"""Record a job that runs under torchrun, so that `ddpkit explain DIR` can say why it hangs.

    torchrun ... -m ddpkit.record --dir DIR train.py ARGS

or call `ddpkit.record.start(DIR)` in the script, before its first collective.
"""

import argparse
import os
import runpy
import sys
from pathlib import Path

from ddpkit.errors import UsageError

__all__ = ["start"]


def start(directory: str | os.PathLike[str]) -> None:
    """Keep this rank's recent collectives, and its stack, in `directory`.

    It does nothing in a process that ddpkit already watches.
    """
    from ddpkit.rank.recorder import start_recorder  # this imports torch

    start_recorder(Path(directory).expanduser().absolute())


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m ddpkit.record", description="Run a script, recording its collectives."
    )
    parser.add_argument("--dir", required=True, help="where each rank keeps its record")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT names a module")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", metavar="ARG", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.module and not os.path.exists(options.script):
        parser.error(f"there is no file {options.script}")
    try:
        start(options.dir)
    except UsageError as error:
        parser.error(str(error))

    sys.argv = [options.script, *options.arguments]
    if options.module:
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(options.script))
        runpy.run_path(options.script, run_name="__main__")


if __name__ == "__main__":
    _main()
