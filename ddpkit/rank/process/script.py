"""Running a training script as `python SCRIPT` would under torchrun."""

import atexit
import contextlib
import gc
import importlib.machinery
import importlib.util
import io
import logging
import multiprocessing.util
import os
import sys
import threading
import weakref
from functools import partial
from typing import Any

import torch

from ddpkit.rank import frames, internals
from ddpkit.rank.paths.loading import Loader
from ddpkit.rank.process import spawning, variables
from ddpkit.trace import Site
from ddpkit.wire.messages import Script


def run_script(script: Script, rank: int, namespace: dict[str, Any], compiler: Loader) -> Site:
    """Run it in `namespace`, which is that of `__main__`. Gives its last line."""
    _keep_only_standard_exit_handlers()
    if frames.is_library(script.file):
        frames.count_as_user_code(script.package_folder or script.file)
    folder = os.getcwd() if script.module else os.path.dirname(os.path.realpath(script.file))
    sys.path[:] = [folder, *filter(None, sys.path)]
    sys.modules["__mp_main__"] = sys.modules["__main__"]  # its name in a spawned process
    if script.spawned:
        spawning.become_child(script.spawned)

    loader = importlib.machinery.SourceFileLoader("__main__", script.file)
    code = compiler.compile_file(script.file, loader.get_data(script.file))
    spec: Any = script.module and frames.enter_user_code(
        partial(importlib.util.find_spec, script.module)  # this imports its packages
    )
    for_cells = dict(namespace)  # rank, torch and so on, which a script must define for itself
    namespace.clear()
    name = "__mp_main__" if script.spawned else "__main__"
    namespace.update(__name__=name, __file__=script.file, __loader__=loader, __cached__=None)
    namespace.update(__spec__=spec, __package__=spec and spec.parent, __doc__=None)
    namespace["__builtins__"] = sys.modules["builtins"]
    variables.apply_at_torch_import()
    try:
        frames.enter_user_code(partial(exec, code, namespace))
        if script.spawned:
            call = spawning.call_of_child(script.spawned, rank, namespace)
            frames.enter_user_code(call)
    except SystemExit as exit_:
        if not exit_.code:
            _finish()
        raise
    else:
        _finish()
    finally:
        _flush_files()
        namespace.update(for_cells | namespace)
    if script.spawned and (end := frames.last_line(call.func)):
        return end
    return Site(script.file, max(line or 1 for *_, line in code.co_lines()), "<module>")


def count_backward_passes() -> int:
    """Autograd numbers them, so one more pass reads the count at no cost to the script."""
    numbers: list[int] = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: numbers.append(internals.graph_task_id()))
        leaf.backward()
    return numbers[0]


def _keep_only_standard_exit_handlers() -> None:
    """The fork server's handlers are not the script's, but two of them act for it."""
    atexit._clear()
    atexit.register(logging.shutdown)
    finalize: Any = weakref.finalize
    for inherited in list(finalize._registry):
        inherited.atexit = False
    finalize._registered_with_atexit = False  # so that the script's first finalizer registers it


def _finish() -> None:
    """What Python does at exit. The process stays, so that its variables can be read."""
    frames.enter_user_code(_join_threads)
    frames.enter_user_code(atexit._run_exitfuncs)
    frames.enter_user_code(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def _join_threads() -> None:
    for stop_pool in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        stop_pool()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()


def _flush_files() -> None:
    """Ranks are killed in the end, which would lose what the script wrote and never closed."""
    frames.enter_user_code(logging.shutdown)
    for value in gc.get_objects():
        if type(value) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                value.flush()
