"""A cycle is proven beside threads that cannot end it, and only then."""

import pytest

from tests.helpers import eventually, only_finding, states

SETUP = """
import logging.handlers, queue, threading, time, tqdm
other, go, tasks = dist.new_group(), threading.Event(), queue.Queue()
def start(target, *args): threading.Thread(target=target, args=args, daemon=True).start()
"""
CYCLE = "dist.barrier(other if rank else None); dist.barrier(None if rank else other)"

IDLE = {
    "tqdm": "bar = tqdm.tqdm(total=1, disable=False)",
    "log listener": "logging.handlers.QueueListener(tasks).start()",
    "data loader": "batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))",
    "heartbeat": "def beat():\n while not go.wait(0.05): logging.debug(time.time())\nstart(beat)",
    "idle worker": "start(lambda: tasks.get()())",
    "one that ends": "threading.Timer(0.3, print).start()",
}
ABLE = {
    "direct": "start(lambda: (go.wait(), dist.barrier(other)))",
    "through a helper": "def sync(): dist.barrier(other)\nstart(lambda: (go.wait(), sync()))",
    "by argument": "start(lambda call, group: (go.wait(), call(group)), dist.barrier, other)",
    "queued": "tasks.put(lambda: dist.barrier(other))\nstart(lambda: (go.wait(), tasks.get()()))",
    "method": "class Saver:\n def run(self): go.wait(); self.save()\n"
    " def save(self): dist.barrier(other)\nstart(Saver().run)",
}


@pytest.mark.parametrize("thread", IDLE)
def test_a_cycle_is_proven_at_once_beside(spawn, thread):
    world = spawn(2)
    world.run(f"{SETUP}\n{IDLE[thread]}\n{CYCLE}", wait=False)
    world.wait(30)
    finding = only_finding(world)
    assert (finding.kind, finding.certainty) == ("wait-cycle", "proven")


@pytest.mark.parametrize("thread", ABLE)
def test_there_is_no_finding_while_a_daemon_thread_can_make_the_call(spawn, thread):
    world = spawn(2)
    world.run(SETUP)
    world.run(ABLE[thread], ranks=[0])
    world.run("if rank: dist.barrier(other)\ndist.barrier()", wait=False)
    eventually(lambda: states(world) == ["waiting"] * 2)
    can_call = (
        "(threads := __import__('ddpkit.rank.tap.threads', fromlist=['_'])).can_make_a_call("
        "t := next(t for t in threading.enumerate() if t.name.startswith('Thread')), "
        "__import__('sys')._current_frames()[t.ident])"
    )
    assert world.eval(can_call)
    assert world.diagnose().findings == []
    world.eval("go.set()")
    assert [rank.state for rank in world.wait().ranks] == ["idle"] * 2


def test_a_wait_for_another_future_is_no_wait_for_a_call(spawn):
    world = spawn(2)
    world.run("x, own = torch.zeros(1), torch.futures.Future()")
    world.run(
        "work = dist.irecv(x, 1); waiting = True; own.wait(); dist.send(x, 1)", [0], wait=False
    )
    world.run("dist.recv(x, 0); dist.send(x, 0)", [1], wait=False)
    eventually(lambda: world.eval("'waiting' in globals()") and states(world)[1] == "waiting")
    assert (states(world)[0], world.diagnose().findings) == ("running", [])
    world.eval("own.set_result(1)")
    assert [rank.state for rank in world.wait().ranks] == ["idle"] * 2
