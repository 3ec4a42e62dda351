"""NCCL on real GPUs. Run with: python -m pytest --noconftest tests/gpu"""

import os

import pytest
import torch

import ddpkit

GPUS = min(torch.cuda.device_count(), 4)
pytestmark = pytest.mark.skipif(GPUS < 1, reason="needs a GPU")
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")

TRAIN = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
for _ in range(3):
    loss = model(torch.ones(8, device=device)).sum()
    loss.backward()
    loss.item()
"""


@pytest.fixture
def world():
    with ddpkit.spawn(GPUS, fast_forward=True) as world:
        world.run("x = torch.ones(1, device=device); dist.all_reduce(x); x.item();")
        yield world


def states(world):
    return [rank.state for rank in world.snapshot().ranks]


def test_each_rank_gets_its_device(world):
    assert (world.backend, world.mode) == ("nccl", "observe")
    for rank in range(GPUS):
        assert world.eval("torch.cuda.current_device(), x.item()", rank) == (rank, GPUS)


def test_buckets_are_recorded_with_the_users_line(world):
    world.run(TRAIN)
    last = world.snapshot().ranks[0].collectives[-1]
    assert (last.issuer, last.site.line, last.state) == ("gradient bucket 0", 5, "finished")
    assert world.diagnose().findings == []


@needs_two
def test_a_rank_whose_peer_is_paused_waits(world):
    world.run("dist.all_reduce(x); x.item();", paused=True)
    world.step(0)
    assert states(world)[:2] == ["waiting", "paused"]
    assert [call.state for call in world.queues()[0]] == ["started"]
    world.resume()
    assert states(world) == ["idle"] * GPUS


@needs_two
def test_a_delay_runs_into_the_timeout(world):
    world.delay(1, 900)
    world.run("dist.all_reduce(x); x.item();")
    assert [(f.kind, f.culprits) for f in world.diagnose().findings] == [("slow-rank", [1])]


@needs_two
def test_a_batch_is_one_step_and_finishes_as_a_whole(world):
    ring = """
        y = torch.zeros_like(x)
        send = dist.P2POp(dist.isend, x, (rank + 1) % world_size)
        recv = dist.P2POp(dist.irecv, y, (rank - 1) % world_size)
        for work in dist.batch_isend_irecv([send, recv]): work.wait()
        y.item();
    """
    world.run(ring, paused=True)
    world.step(0)
    assert [call.op for call in world.queues()[0]] == ["send", "recv"]
    world.resume()
    assert (states(world), world.eval("y.item()")) == (["idle"] * GPUS, GPUS)


@needs_two
def test_two_groups_in_two_orders_are_a_cycle(world):
    world.run("""
        groups = [dist.new_group(), dist.new_group()]
        for group in groups: dist.all_reduce(x, group=group)
        x.item();
    """)
    world.run("for group in groups[:: 1 if rank else -1]: dist.all_reduce(x, group=group)")
    assert [finding.kind for finding in world.diagnose().findings] == ["wait-cycle"]


@needs_two
def test_restart_gets_out_of_a_hang(world):
    pids = [rank.pid for rank in world.snapshot().ranks]
    world.run("if rank: dist.all_reduce(x); x.item()")
    assert world.diagnose().findings[0].kind == "missing-collective"
    world.restart()
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    world.run(TRAIN)
    assert states(world) == ["idle"] * GPUS
