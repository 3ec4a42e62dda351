"""Worlds on a back end that returns to the host at once, as NCCL does."""

import pytest

from tests.helpers import eventually, only_finding, sites, states

BACK_END = "from tests.gpu_like import exchange, item; x, y = torch.ones(1), torch.zeros(1)"
THREE = "for _ in range(3): dist.all_reduce(x)\ntotal = item(x)"


@pytest.fixture
def gpu_like(spawn):
    def start(ranks=2, **options):
        world = spawn(ranks, mode="observe", **options)
        world.run(BACK_END)
        assert states(world) == ["idle"] * ranks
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
        import threading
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


IN_TWO_ORDERS = """
    groups = [dist.new_group(), dist.new_group()]
    dist.all_reduce(x, group=groups[rank == 2], async_op=later)
    dist.all_reduce(x, group=groups[rank != 2], async_op=later)
"""


@pytest.mark.parametrize("ending", ["item(x)", "pass", "if rank: item(x)"])
def test_calls_that_were_all_queued_but_in_two_orders_are_a_cycle(gpu_like, ending):
    world = gpu_like(3)
    world.run("later = False")
    world.run(f"{IN_TWO_ORDERS}    {ending}")
    finding = only_finding(world)
    assert (finding.kind, finding.certainty, finding.culprits) == ("wait-cycle", "likely", [2])
    assert [len(queue) for queue in world.queues()] == [2, 2, 2]
    assert "wait for each other" in repr(world.diagnose())
    assert "ALLREDUCE" in str(world.watchdog_log())


def test_a_stall_behind_an_async_call_is_not_put_down_to_the_hardware(gpu_like):
    world = gpu_like(3, timeout=5)
    world.run("later = True")
    world.run(f"{IN_TWO_ORDERS}    item(x)", wait=False)
    eventually(lambda: world.diagnose().findings)
    finding = only_finding(world)
    assert (finding.kind, finding.certainty) == ("stalled-collective", "unknown")
    assert "GPU first waits for all_reduce" in finding.likely[0]


def test_a_rank_whose_stream_waits_for_a_slow_one_is_a_victim(gpu_like):
    world = gpu_like(3, fast_forward=True)
    world.run("left, right = dist.new_group([0, 1]), dist.new_group([1, 2])")
    world.run("""
        if rank == 2: ddpkit.sleep(900)
        if rank == 1: ddpkit.sleep(100)
        if rank > 0: dist.all_reduce(x, group=right)
        if rank < 2: dist.all_reduce(x, group=left)
        item(x)
    """)
    finding = only_finding(world)
    assert (finding.kind, finding.culprits, finding.waiting) == ("slow-rank", [2], [0, 1])


def test_two_groups_in_one_order_give_no_finding(gpu_like):
    world = gpu_like(3)
    world.delay(1, 0.02, every=True, seed=0)
    world.run("""
        groups = [dist.new_group(), dist.new_group()]
        for group in groups * 20: dist.all_reduce(y, group=group)
        item(y);
    """)
    assert (states(world), world.diagnose().findings) == (["idle"] * 3, [])


RING = "exchange((dist.isend, x + rank, (rank + 1) % 3), (dist.irecv, y, (rank - 1) % 3)); item(y);"


def test_a_batch_is_one_step_and_finishes_as_a_whole(gpu_like):
    world = gpu_like(3)
    world.run(RING, paused=True)
    world.step(0)
    world.step(1)
    assert states(world) == ["waiting", "waiting", "paused"]
    assert [[call.op for call in queue] for queue in world.queues()] == [["send", "recv"]] * 2 + [
        []
    ]
    assert world.diagnose().findings == []
    world.step(2)
    assert [world.eval("y.item()", rank) for rank in range(3)] == [3, 1, 2]
    assert list(world.queues()) == [[], [], []]


def test_a_cancel_just_before_a_batch_leaves_none_open(gpu_like):
    world = gpu_like(3)
    world.run(RING, paused=True)
    world.cancel()
    world.run("dist.all_reduce(x); total = item(x)")
    assert world.eval("total") == 3


@pytest.mark.parametrize("second", [0, 1])
def test_a_delay_inside_a_batch_holds_all_of_it(gpu_like, second):
    """Rank 0's first call has its match, and rank 1's has none. Either can time out first."""
    world = gpu_like(3, fast_forward=True)
    world.delay(second, 100)
    world.delay(2, 900, op="recv")
    world.run(RING)
    assert (only_finding(world).kind, only_finding(world).culprits) == ("slow-rank", [2])
    assert world.queues()[2] == []


def test_a_rank_that_leaves_out_its_batch_is_named(gpu_like):
    world = gpu_like(3)
    world.run(f"if rank < 2: {RING}")
    finding = only_finding(world)
    assert finding.kind == "missing-collective"
    assert ([2], 1, None) in sites(finding)


def test_tags_are_ignored(gpu_like):
    world = gpu_like(fast_forward=True)
    world.run("dist.recv(y, 0, tag=2) if rank else dist.send(x, 1, tag=1); item(y);")
    world.run("ddpkit.sleep(900) if rank else dist.send(x, 1, tag=1); item(y);")
    assert (only_finding(world).kind, only_finding(world).culprits) == ("slow-rank", [1])
    assert {call.tag for rank in world.snapshot().ranks for call in rank.collectives} == {0}
