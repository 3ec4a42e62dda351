"""A back end that returns to the host at once, as NCCL does, built on gloo."""

import pytest

from tests.helpers import eventually, only_finding, states

BACK_END = """
import queue, threading
from ddpkit.rank import internals

internals.CUDA_KEY = torch._C.DispatchKey.CPU  # the tap takes these calls for a GPU's
stream, queued = queue.Queue(), []

class Queued(dist.Work):
    def __init__(self):
        super().__init__()
        self.result_future = torch.futures.Future()
    def wait(self, timeout=None): return True  # as on NCCL, it only orders streams
    def get_future_result(self): return self.result_future

def all_reduce(tensors, group, *rest):
    queued.append(Queued())
    stream.put((tensors, dist.ProcessGroup.unbox(group), queued[-1]))
    return tensors, queued[-1].boxed()

def device():
    while True:
        tensors, group, work = stream.get()
        group._get_backend(torch.device("cpu")).allreduce(tensors).wait()
        work.result_future.set_result(0)
        stream.task_done()

def item(x):
    stream.join()
    return x.item()

library = torch.library.Library("c10d", "IMPL")
library.impl("allreduce_", all_reduce, "CPU")
threading.Thread(target=device, daemon=True).start()
x = torch.ones(1)
"""

THREE = "for _ in range(3): dist.all_reduce(x)\ntotal = item(x)"


@pytest.fixture
def gpu_like(spawn):
    def start(**options):
        world = spawn(2, mode="observe", **options)
        world.run(BACK_END)
        assert states(world) == ["idle"] * 2
        return world

    return start


def test_a_call_is_finished_only_when_the_device_has_finished_it(gpu_like):
    world = gpu_like()
    world.run("dist.all_reduce(x)", ranks=0)
    assert states(world) == ["idle"] * 2
    assert [(call.seq, call.state) for call in world.queues()[0]] == [(1, "started")]
    world.run("dist.all_reduce(x)", ranks=1)
    assert (list(world.queues()), world.eval("item(x)")) == ([[], []], 2)


def test_a_stepped_rank_runs_ahead_and_then_waits_outside_the_tap(gpu_like):
    world = gpu_like()
    world.run(THREE, paused=True)
    for _ in range(3):
        world.step(0)
    assert (states(world), len(world.queues()[0])) == (["waiting", "paused"], 3)
    assert world.diagnose().findings == []
    world.resume()
    assert (states(world), world.eval("total")) == (["idle"] * 2, 8)


def test_a_delay_runs_into_the_timeout(gpu_like):
    world = gpu_like(fast_forward=True)
    world.delay(1, 900, before=2)
    world.run(THREE)
    finding = only_finding(world)
    assert (finding.kind, finding.culprits, finding.seq) == ("slow-rank", [1], 2)
    assert world.diagnose().timeouts[0].last_enqueued == 3


def test_a_missing_call_is_found_and_restart_gets_out(gpu_like):
    world = gpu_like()
    world.run("if rank: dist.all_reduce(x); item(x)")
    assert only_finding(world).kind == "missing-collective"
    world.restart()
    assert states(world) == ["idle"] * 2


def test_a_host_that_only_sleeps_is_not_called_deadlocked(gpu_like):
    world = gpu_like()
    code = """
        groups, go = [dist.new_group(), dist.new_group()], threading.Event()
        dist.all_reduce(x, group=groups[rank], async_op=True)
        go.wait()
    """
    world.run(code, wait=False)
    eventually(lambda: states(world) == ["waiting"] * 2)
    assert world.diagnose().findings == []


def test_a_cycle_of_inferred_waits_is_only_likely(gpu_like):
    world = gpu_like(fast_forward=True)
    world.run("groups = [dist.new_group(), dist.new_group()]")
    world.run("dist.all_reduce(x, group=groups[rank]); item(x)")
    assert (only_finding(world).kind, only_finding(world).certainty) == ("wait-cycle", "likely")
