"""The `%%ranks` cell magic."""

import argparse
import shlex
from typing import Any, NoReturn

from ddpkit.errors import StateError, UsageError
from ddpkit.jupyter import kernel

_USAGE = "%%ranks [--paused] [--world NAME] [--no-wait] [--allow-errors] [0,2-3]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Usage: {_USAGE}")


_parser = _Parser(add_help=False)
_parser.add_argument("ranks", nargs="*")
_parser.add_argument("--paused", action="store_true")
_parser.add_argument("--world")
_parser.add_argument("--no-wait", action="store_true")
_parser.add_argument("--allow-errors", action="store_true")


def ranks(line: str, cell: str) -> None:
    """Run this cell on the ranks of the newest open world.

    %%ranks 0,2-3           only on these ranks
    %%ranks --paused        stop each rank before its first collective
    %%ranks --world NAME    on the world in the variable NAME
    %%ranks --no-wait       return at once
    %%ranks --allow-errors  show an exception without failing the cell
    """
    from ddpkit.api.world import OPEN_WORLDS, World
    from ddpkit.control.code import Magic
    from ddpkit.views.status import stand

    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        _parser.error(str(error))
    options = _parser.parse_args(words)
    world = kernel.shell().user_ns.get(options.world) if options.world else OPEN_WORLDS.newest
    if options.world and not isinstance(world, World):
        raise UsageError(
            f"There is no world in the variable {options.world!r}. "
            f"Start one with {options.world} = ddpkit.spawn(4)."
        )
    if world is None:
        raise StateError(
            "There is no open world to run this on. Run world = ddpkit.spawn(4) first."
        )

    chosen = ",".join(part.strip(",") for part in options.ranks) or None
    wait, raise_errors = not options.no_wait, not options.allow_errors
    trace = world._run(
        cell, chosen, options.paused, wait, Magic(kernel.cell_number()), raise_errors
    )
    if paused := [rank.rank for rank in trace.ranks if rank.state == "paused"]:
        print(*stand(trace, paused), sep="\n")


def register(shell: Any) -> None:
    shell.register_magic_function(ranks, "cell")
