"""Tells how a rank's process would end, and keeps it alive for the next trial."""

import dis
import os
import signal
import sys
from contextlib import ExitStack
from typing import Any, NoReturn
from unittest.mock import patch

import torch.distributed as dist

from ddpkit.lessons.tally import Exit


def keep_the_rank(undo: ExitStack) -> None:
    """Turn the ways to end this process into SystemExit, and keep its default group."""
    pid, end, kill, destroy = os.getpid(), os._exit, os.kill, dist.destroy_process_group

    def exit_now(status: int) -> NoReturn:
        if os.getpid() != pid:  # a forked worker
            end(status)
        sys.exit(status)

    def kill_another(target: int, number: int) -> None:
        if target == os.getpid() and number in (signal.SIGKILL, signal.SIGTERM, signal.SIGABRT):
            exit_now(128 + number)
        kill(target, number)

    def destroy_another(group: Any = None) -> None:
        if group not in (None, dist.group.WORLD):
            destroy(group)

    undo.enter_context(patch.object(dist, "destroy_process_group", destroy_another))
    undo.enter_context(
        patch.multiple(
            os, _exit=exit_now, kill=kill_another, abort=lambda: exit_now(128 + signal.SIGABRT)
        )
    )


def exit_of(error: BaseException, namespace: dict[str, Any]) -> Exit:
    if isinstance(error, SystemExit):
        code = error.code
        return Exit(code % 256 if isinstance(code, int) else int(code is not None), True)
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    if origin is None or origin.tb_frame.f_globals is not namespace:
        return Exit(1, on_purpose=False)
    instruction = dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]]
    return Exit(1, on_purpose=instruction == "RAISE_VARARGS")
