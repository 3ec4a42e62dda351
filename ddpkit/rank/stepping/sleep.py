"""`ddpkit.sleep`."""

import time
from collections.abc import Callable

from ddpkit.errors import UsageError

# A rank replaces this with a sleep on its world's clock.
on_world_clock: Callable[[float], None] = time.sleep


def sleep(seconds: float) -> None:
    """Stand in for long work on a rank. A world with `fast_forward` may skip the wait.

    Outside a rank it is `time.sleep`.
    """
    if not seconds >= 0:
        raise UsageError(f"ddpkit.sleep needs zero or more seconds, not {seconds!r}.")
    on_world_clock(float(seconds))
