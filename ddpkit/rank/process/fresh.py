"""Turning a fork into a fresh interpreter, which has a hash seed of its own."""

import os
import pickle
import sys
from dataclasses import astuple
from pathlib import Path
from typing import NoReturn

from ddpkit.rank.process.start import Descriptors, become_rank, hide_from_compiler
from ddpkit.wire.messages import Fork

_PROGRAM = f"""\
import sys
file, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from {__name__} import main
main(file)
"""


def become_fresh_rank(world: Fork, rank: int, descriptors: Descriptors, scratch: str) -> NoReturn:
    file = Path(scratch, f"rank-{rank}")
    file.write_bytes(pickle.dumps((world, rank, descriptors, scratch)))
    _set_inheritable(descriptors, True)
    # Each rank's seed is fixed, so that a hang which it brings out can be replayed.
    environ = {"PYTHONHASHSEED": str(rank + 1), **world.environ}
    os.execve(sys.executable, [sys.executable, "-c", _PROGRAM, str(file), *sys.path], environ)


def main(file: str) -> NoReturn:
    world, rank, descriptors, scratch = pickle.loads(Path(file).read_bytes())
    _set_inheritable(descriptors, False)
    hide_from_compiler()
    become_rank(world, rank, descriptors, scratch)


def _set_inheritable(descriptors: Descriptors, inheritable: bool) -> None:
    *single, outboxes = astuple(descriptors)
    for descriptor in *single, *outboxes:
        if descriptor is not None:
            os.set_inheritable(descriptor, inheritable)
