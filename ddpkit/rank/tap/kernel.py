"""The tap: a kernel in torch's dispatcher that every collective passes through.

Patching `dist.all_reduce` would miss DDP, whose reducer is C++.
"""

import inspect
import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist

from ddpkit.errors import UsageError
from ddpkit.journal.ring import FINISHED
from ddpkit.rank import bugs, frames, internals
from ddpkit.rank.calls import backends, completion
from ddpkit.rank.calls.batches import Batches
from ddpkit.rank.calls.groups import NEVER, Groups
from ddpkit.rank.calls.ledger import Call
from ddpkit.rank.calls.operators import Operator
from ddpkit.rank.calls.origin import Origin, acts_for_main, cell_frame
from ddpkit.rank.calls.reader import CallReader
from ddpkit.rank.paths import probes
from ddpkit.rank.paths.gradients import BackwardWatcher
from ddpkit.rank.paths.locations import locate
from ddpkit.rank.stepping.stepper import Stepper
from ddpkit.rank.tap.device import DeviceWatcher
from ddpkit.rank.tap.launcher import CallLauncher
from ddpkit.rank.tap.work import DeferredWork, hand_over_real_work
from ddpkit.trace import STARTUP
from ddpkit.trace.issuers import Issuer

EVAL_THREAD = "eval"
_Caller = tuple[int, bool]  # the thread that issued a call, and whether in inference mode


class Tap:
    """Takes each call from the dispatcher through the stepper to the launcher."""

    def __init__(
        self,
        rank: int,
        world_size: int,
        launcher: CallLauncher,
        stepper: Stepper,
        find_causes: bool,
    ) -> None:
        self._rank = rank
        self._find_causes = find_causes
        self._backwards = BackwardWatcher() if find_causes else None
        self._launcher = launcher
        self._stepper = stepper
        self._groups = Groups(rank, world_size, in_a_world=True)
        self._reader = CallReader(rank, self._groups)
        self._devices = DeviceWatcher(launcher)
        self._batches = Batches(self._devices.pass_on)
        self.models = self._reader.models
        self.wrappers = self._reader.origins.wrappers
        self._reader.intercept(self._kernel)
        internals.wrap_new_group(self._new_group)
        internals.wrap_join_handle(hand_over_real_work)

    def begin_cell(self) -> None:
        self._reader.forget_visits()
        self._batches.end_abandoned()
        probes.begin_cell()
        if self._backwards:
            self._backwards.begin_cell()

    def rendezvous(self, port: int | None, timeout: float) -> None:
        """Wait until every rank has called `init_process_group` for this port."""
        everyone = replace(self._groups.creation, name=STARTUP, timeout=timeout)
        fields = {"op": "init_process_group", "port": port, "blocking": True}
        origin = self._reader.origins.current()
        call = Call(self._reader.describe(everyone, origin, fields), lambda _: None, blocking=False)
        self._attach_path(call, origin)
        self._launcher.submit(call, guarded=True)
        self._launcher.wait(call)

    def _kernel(self, op: Operator, keyset: Any, *args: Any) -> Any:
        try:
            return self._pass_through(op, keyset, args)
        except Exception as error:
            of_call, _ = self._launcher.failed_wait or (None, None)
            if error is not of_call and bugs.is_accidental(error):
                bugs.report(self._launcher.status, error)
            raise

    def _pass_through(self, op: Operator, keyset: Any, args: tuple[Any, ...]) -> Any:
        keyset &= internals.BELOW_TAP
        if keyset.has(internals.META_KEY):
            return op.redispatch(keyset, *args)
        launcher, thread = self._launcher, threading.get_ident()
        if thread != frames.MAIN_THREAD:
            _refuse_in_eval(op.name)
            args = args if acts_for_main() else backends.on_host_twin(args, op.group_at)
        on_device = not launcher.guarded and keyset.has(internals.CUDA_KEY)
        stream = completion.stream_of(op, args) if on_device else None
        origin = self._reader.origins.current()
        if (call := self._reader.read(op, args, origin, stream)) is None:
            return op.redispatch(keyset, *args)
        if not self._stepper.admit(call, mid_batch=on_device and self._batches.has_members):
            call.state = FINISHED
            return op.result(args, DeferredWork(launcher, call).boxed())
        self._attach_path(call, origin)
        if stream is not None:
            launch = partial(op.redispatch, keyset, *args)
            if self._batches.join(call, stream):
                return launch()
            return self._devices.pass_on([call], stream, launch, op.work_in)
        if op.name == "monitored_barrier":
            return self._monitored_barrier(call, op.named(args)["timeout"] / 1000)

        caller = (thread, torch.is_inference_mode_enabled())
        call.launch = partial(self._launch, op, keyset, args, call, caller)
        if call.blocking and internals.is_profiling():
            call.profiled_by = thread
        launcher.submit(call)
        if call.blocking or call.error:
            launcher.wait(call)
        elif origin.issuer is Issuer.GRADIENT_BUCKET:
            # The reducer waits for its buckets in C++, unseen, in a callback queued after this one.
            internals.after_backward(partial(launcher.wait, call))
        # A DeferredWork shows its caller's wait. These callers' waits are over, or seen to above.
        by_reducer = origin.issuer is Issuer.GRADIENT_BUCKET and not origin.in_comm_hook
        waited = call.blocking and not origin.waits_at_once  # gloo lets a send be awaited only once
        if call.work is not None and (by_reducer or waited):
            return op.result(args, call.work.boxed())
        return op.result(args, DeferredWork(launcher, call).boxed())

    def _attach_path(self, call: Call, origin: Origin) -> None:
        """Give a call the path that led to it, and the digest that says whether it is in step."""
        if origin.stands_in or not acts_for_main():
            return
        passes: list[int] = []
        if self._find_causes:
            location = locate(cell_frame())
            call.path = probes.take_path(location)
            passes = [loop[1] or 0 for level in location for loop in level[3]]
        # Where the loop is a framework's, DDP's count of iterations stands in for its passes.
        issuer = crc32(call.description.fields.get("issuer", "").encode())
        call.context = hash((origin.digest, issuer, *(passes or [call.iteration]))) or 1

    def _launch(
        self,
        op: Operator,
        keyset: Any,
        args: tuple[Any, ...],
        call: Call,
        caller: _Caller,
        peer: int,
    ) -> dist.Work | None:
        thread, inference = caller
        if peer >= 0 and op is self._reader.ops["recv_any_source_"]:
            source = call.description.group.members.index(peer)
            op, args = self._reader.ops["recv_"], (*args[:2], source, *args[2:])
        if threading.get_ident() == thread and (call.blocking or not self._launcher.guarded):
            return op.work_in(op.redispatch(keyset, *args))
        # Its caller has moved on, so this thread's modes are not those of the call.
        with torch.inference_mode(inference), torch.no_grad():
            return op.work_in(op.redispatch(keyset, *args))

    def _monitored_barrier(self, call: Call, timeout: float) -> None:
        call.launch = lambda _: None  # the members' votes are the barrier
        self._launcher.submit(call, guarded=True)
        self._launcher.wait(call, timeout)

    def _new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _refuse_in_eval("new_group")
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.arguments["timeout"] = bound.arguments.get("timeout") or NEVER
        everyone = self._groups.creation
        ranks = bound.arguments.get("ranks")
        members = everyone.members if ranks is None else tuple(sorted(map(int, ranks)))
        valid = len(set(members)) == len(members) and set(members) <= set(everyone.members)
        if valid and dist.is_initialized() and not bound.arguments.get("use_local_synchronization"):
            fields = {"op": "new_group", "members": members, "blocking": self._rank in members}
            if isinstance(timeout := bound.arguments["timeout"], timedelta) and timeout != NEVER:
                fields["timeout"] = timeout.total_seconds()
            origin = self._reader.origins.current()
            description = self._reader.describe(everyone, origin, fields)
            call = Call(description, lambda _: None, blocking=False)
            if not self._stepper.admit(call):
                return dist.GroupMember.NON_GROUP_MEMBER  # skipped, so torch must not count it
            self._attach_path(call, origin)
            self._launcher.submit(call, guarded=True)
            if self._rank in members:
                self._launcher.wait(call)
        return original(*bound.args, **bound.kwargs)


def _refuse_in_eval(op: str) -> None:
    if threading.current_thread().name == f"ddpkit-{EVAL_THREAD}":
        raise UsageError(
            f"this expression calls {op}, which would put one rank out of step with its peers. "
            "Run it on all ranks with world.run(...)."
        )
