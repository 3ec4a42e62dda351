"""The tap: a kernel in torch's dispatcher that every collective passes through.

Patching `dist.all_reduce` would miss DDP, whose reducer is C++.
"""

import inspect
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ddpkit.errors import UsageError
from ddpkit.rank import internals
from ddpkit.rank.calls import Call, Description
from ddpkit.rank.ddp import Models
from ddpkit.rank.device import DeviceWatcher
from ddpkit.rank.flow import NEAR_DEADLINE, Flow
from ddpkit.rank.gate import Gate
from ddpkit.rank.groups import NEVER, Group, Groups
from ddpkit.rank.ops import Op, all_ops
from ddpkit.rank.origin import BUFFERS, GRADIENTS, Origin, Origins
from ddpkit.rank.work import StandIn
from ddpkit.trace import STARTUP
from ddpkit.wire.journal import FINISHED

_MOST_CACHED = 10_000
EVAL_THREAD = "ddpkit-eval"


class Tap:
    def __init__(self, rank: int, world_size: int, flow: Flow, gate: Gate) -> None:
        self.models = Models()
        self._rank = rank
        self._flow = flow
        self._gate = gate
        self._groups = Groups(rank, world_size)
        self._origins = Origins()
        self._devices = DeviceWatcher(flow)
        self._descriptions: dict[object, Description] = {}
        self._ops = all_ops()
        self._library = torch.library.Library("c10d", "IMPL")
        for name, op in self._ops.items():
            self._library.impl(name, partial(self._kernel, op), "BackendSelect", with_keyset=True)
        internals.wrap_new_group(self._new_group)

    def begin_cell(self) -> None:
        self._origins.clear()
        self._descriptions.clear()

    def rendezvous(self, port: int | None, timeout: float) -> None:
        """Wait until every rank has called `init_process_group` for this port."""
        everyone = replace(self._groups.creation, name=STARTUP, timeout=timeout)
        fields = {"op": "init_process_group", "port": port, "blocking": True}
        description = self._describe(everyone, self._origins.current(), fields)
        call = Call(description, lambda _: None, blocking=False)
        self._flow.submit(call, guarded=True)
        self._flow.wait(call)

    def _kernel(self, op: Op, keyset: Any, *args: Any) -> Any:
        keyset &= internals.BELOW_TAP
        if keyset.has(internals.META_KEY):
            return op.overload.redispatch(keyset, *args)
        _refuse_in_eval(op.name)
        named = op.named(args)
        origin = self._origins.current()
        call = self._call(op, args, named, origin)
        if not self._gate.admit(call):
            call.state = FINISHED
            return op.result(args, StandIn(self._flow, call).boxed())
        if not self._flow.guarded and keyset.has(internals.CUDA_KEY):
            return self._devices.pass_on(call, op, partial(op.overload.redispatch, keyset, *args))
        if op.name == "monitored_barrier":
            return self._monitored_barrier(call, named["timeout"] / 1000)

        call.launch = partial(
            self._launch, op, keyset, args, call, torch.is_inference_mode_enabled()
        )
        self._flow.submit(call)
        if call.blocking or call.error:
            self._flow.wait(call)
        elif origin.issuer == GRADIENTS:
            # The reducer waits for its buckets in C++, unseen, in a callback queued after this one.
            internals.after_backward(partial(self._flow.wait, call))
        if call.work is not None and not named.get("async_op", True):
            return op.result(args, call.work.boxed())
        return op.result(args, StandIn(self._flow, call).boxed())

    def _call(self, op: Op, args: tuple[Any, ...], named: dict[str, Any], origin: Origin) -> Call:
        group = self._groups.of(dist.ProcessGroup.unbox(named["process_group"]))
        arguments = op.read(args, named)
        blocking = origin.waits_at_once or not op.returns or not named.get("async_op", True)
        issuer, iteration, visit = origin.issuer, 0, 0
        if issuer == GRADIENTS:
            issuer, iteration = self.models.bucket(origin, arguments.dtype)
            visit = origin.visit(issuer, iteration)
            # Outside a parameter's hook, the reducer waits before any callback can run.
            blocking |= internals.autograd_node() is None and not origin.in_comm_hook
        elif issuer == BUFFERS:
            visit = origin.visit(issuer, self.models.forwards)
        elif issuer == "user" and (origin.via is None or "object" in origin.via):
            visit = origin.visit(issuer)

        deadline = named["timeout"] / 1000 if op.name == "monitored_barrier" else 0
        key = (op, group, arguments, origin, issuer, blocking, deadline)
        if (description := self._descriptions.get(key)) is None:
            if len(self._descriptions) >= _MOST_CACHED:
                self._descriptions.clear()
            fields = op.fields(arguments, group) | {"issuer": issuer, "blocking": blocking}
            if deadline > NEAR_DEADLINE:
                fields["timeout"] = deadline
            description = self._descriptions[key] = self._describe(group, origin, fields)
        peer = named.get("dst", named.get("src"))
        peer = -1 if peer is None else group.global_rank(peer)
        return Call(description, None, blocking, peer, visit, iteration)

    def _describe(self, group: Group, origin: Origin, fields: dict[str, Any]) -> Description:
        where = {"site": origin.site, "callers": origin.callers, "via": origin.via}
        whose = {"rank": self._rank, "group": group.name, "timeout": group.timeout}
        return Description(group, where | whose | fields)

    def _launch(
        self, op: Op, keyset: Any, args: tuple[Any, ...], call: Call, inference: bool, peer: int
    ) -> dist.Work | None:
        if op is self._ops["recv_any_source_"] and peer >= 0:
            source = call.description.group.members.index(peer)
            op, args = self._ops["recv_"], (*args[:2], source, *args[2:])
        # This may be another thread than the one that issued the call.
        with torch.inference_mode() if inference else torch.no_grad():
            return op.work_in(op.overload.redispatch(keyset, *args))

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
            description = self._describe(everyone, self._origins.current(), fields)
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
