"""What the swap needs from the world that it runs in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn


@dataclass(frozen=True)
class Host:
    gpu_count: int  # how many GPUs the script is told that there are
    # Puts a sentence into the report, as a warning that the swap changed the program's path.
    warn: Callable[[str], None]
    # Runs the script again on that many ranks. None if the user chose the number of ranks.
    relaunch: Callable[[int], NoReturn] | None
