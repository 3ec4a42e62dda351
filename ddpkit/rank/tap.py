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

import torch
import torch.distributed as dist

from ddpkit.errors import UsageError
from ddpkit.rank import completion, frames, internals
from ddpkit.rank.batches import Batches
from ddpkit.rank.calls import Call
from ddpkit.rank.device import DeviceWatcher
from ddpkit.rank.flow import Flow
from ddpkit.rank.gate import Gate
from ddpkit.rank.groups import NEVER, Groups
from ddpkit.rank.ops import Op
from ddpkit.rank.origin import GRADIENTS
from ddpkit.rank.reader import CallReader
from ddpkit.rank.work import StandIn
from ddpkit.trace import STARTUP
from ddpkit.wire.journal import FINISHED

EVAL_THREAD = "ddpkit-eval"
_Issuer = tuple[int, bool]  # the thread that issued a call, and whether in inference mode


class Tap:
    def __init__(self, rank: int, world_size: int, flow: Flow, gate: Gate) -> None:
        self._rank = rank
        self._flow = flow
        self._gate = gate
        self._groups = Groups(rank, world_size, in_a_world=True)
        self._reader = CallReader(rank, self._groups)
        self._devices = DeviceWatcher(flow)
        self._batches = Batches(self._devices.pass_on)
        self.models = self._reader.models
        self._reader.intercept(self._kernel)
        internals.wrap_new_group(self._new_group)

    def begin_cell(self) -> None:
        self._reader.forget_visits()
        self._batches.end_abandoned()

    def rendezvous(self, port: int | None, timeout: float) -> None:
        """Wait until every rank has called `init_process_group` for this port."""
        everyone = replace(self._groups.creation, name=STARTUP, timeout=timeout)
        fields = {"op": "init_process_group", "port": port, "blocking": True}
        description = self._reader.describe(everyone, self._reader.origins.current(), fields)
        call = Call(description, lambda _: None, blocking=False)
        self._flow.submit(call, guarded=True)
        self._flow.wait(call)

    def _kernel(self, op: Op, keyset: Any, *args: Any) -> Any:
        keyset &= internals.BELOW_TAP
        if keyset.has(internals.META_KEY):
            return op.redispatch(keyset, *args)
        flow, thread = self._flow, threading.get_ident()
        if thread != frames.MAIN_THREAD:
            _refuse_in_eval(op.name)
        on_device = not flow.guarded and keyset.has(internals.CUDA_KEY)
        stream = completion.stream_of(op, args) if on_device else None
        origin = self._reader.origins.current()
        call = self._reader.read(op, args, origin, stream)
        if not self._gate.admit(call, mid_batch=on_device and self._batches.has_members):
            call.state = FINISHED
            return op.result(args, StandIn(flow, call).boxed())
        if stream is not None:
            launch = partial(op.redispatch, keyset, *args)
            if self._batches.join(call, stream):
                return launch()
            return self._devices.pass_on([call], stream, launch, op.work_in)
        if op.name == "monitored_barrier":
            return self._monitored_barrier(call, op.named(args)["timeout"] / 1000)

        issuer = (thread, torch.is_inference_mode_enabled())
        call.launch = partial(self._launch, op, keyset, args, call, issuer)
        flow.submit(call)
        if call.blocking or call.error:
            flow.wait(call)
        elif origin.issuer == GRADIENTS:
            # The reducer waits for its buckets in C++, unseen, in a callback queued after this one.
            internals.after_backward(partial(flow.wait, call))
        # A stand-in shows its caller's wait. These callers' waits are over, or seen to above.
        by_reducer = origin.issuer == GRADIENTS and not origin.in_comm_hook
        waited = call.blocking and not origin.waits_at_once  # gloo lets a send be awaited only once
        if call.work is not None and (by_reducer or waited):
            return op.result(args, call.work.boxed())
        return op.result(args, StandIn(flow, call).boxed())

    def _launch(
        self, op: Op, keyset: Any, args: tuple[Any, ...], call: Call, issuer: _Issuer, peer: int
    ) -> dist.Work | None:
        thread, inference = issuer
        if peer >= 0 and op is self._reader.ops["recv_any_source_"]:
            source = call.description.group.members.index(peer)
            op, args = self._reader.ops["recv_"], (*args[:2], source, *args[2:])
        if threading.get_ident() == thread and (call.blocking or not self._flow.guarded):
            return op.work_in(op.redispatch(keyset, *args))
        # Its caller has moved on, so this thread's modes are not those of the call.
        with torch.inference_mode(inference), torch.no_grad():
            return op.work_in(op.redispatch(keyset, *args))

    def _monitored_barrier(self, call: Call, timeout: float) -> None:
        call.launch = lambda _: None  # the members' votes are the barrier
        self._flow.submit(call, guarded=True)
        self._flow.wait(call, timeout)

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
            description = self._reader.describe(everyone, self._reader.origins.current(), fields)
            call = Call(description, lambda _: None, blocking=False)
            if self._gate.admit(call):
                self._flow.submit(call, guarded=True)
                if self._rank in members:
                    self._flow.wait(call)
        return original(*bound.args, **bound.kwargs)


def _refuse_in_eval(op: str) -> None:
    if threading.current_thread().name == EVAL_THREAD:
        raise UsageError(
            f"this expression calls {op}, which would put one rank out of step with its peers. "
            "Run it on all ranks with world.run(...)."
        )
