import ddpkit
from tests.integration.views.programs import LATE


def test_the_log_reads_back_as_the_timeouts_that_expired(spawn):
    world = spawn(4, fast_forward=True)
    world.run(LATE)
    log = world.watchdog_log()
    assert log.startswith("# Simulated by ddpkit: what NCCL's watchdog would print at this timeout")
    assert "SeqNum=2, OpType=ALLREDUCE, NumelIn=5, NumelOut=5, Timeout(ms)=600000" in log
    assert "last enqueued work: 9, last completed work: 1" in log
    assert "[rank0]" not in log
    assert ddpkit.explain(log).timeouts == world.diagnose().timeouts


def test_before_the_timeout_it_says_what_it_assumes(stuck):
    log = stuck.watchdog_log()
    assert "if the ranks stayed like this" in log
    assert "NCCL may instead crash or return wrong data" in log
    assert [timeout.numel_in for timeout in ddpkit.explain(log).timeouts] == [2, 2, 1, 2]


def test_a_subgroup_prints_its_own_rank_numbers(world):
    world.run("pair = dist.new_group([2, 3])\nif rank == 3: dist.barrier(pair)")
    (timeout,) = ddpkit.explain(world.watchdog_log()).timeouts
    assert (timeout.rank, timeout.printed_rank, timeout.group) == (3, 1, "1")


def test_a_healthy_world_has_nothing_to_report(world):
    world.run("dist.barrier()")
    assert world.watchdog_log().splitlines() == [
        "# Simulated by ddpkit: NCCL's watchdog has no stuck collective to report."
    ]
