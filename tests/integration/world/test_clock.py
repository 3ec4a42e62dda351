import pytest

from tests.helpers import eventually, only_finding, sites, states

VALIDATE = """\
dist.barrier()
if rank == 0:
    for image in range(100):
        ddpkit.sleep(12.5)
dist.all_reduce(torch.ones(5))
"""


def test_a_timeout_plays_in_a_moment_with_its_real_numbers(spawn, mode):
    world = spawn(4, timeout=1000, fast_forward=True, mode=mode)
    world.run(VALIDATE)
    finding = only_finding(world)
    assert (finding.kind, finding.culprits, finding.waiting) == ("slow-rank", [0], [1, 2, 3])
    assert sites(finding) == [([0], 4, None), ([1, 2, 3], 5, "all_reduce")]
    assert "deadlock" not in repr(world.diagnose())
    assert 70 <= world.eval("image") < 80
    assert world.diagnose().to_dict()["timeouts"] == [
        {"rank": rank, "printed_rank": rank, "group": "default", "seq": 2, "op": "ALLREDUCE"}
        | {"timeout_ms": 1_000_000, "numel_in": 5, "numel_out": 5}
        | {"last_enqueued": 2, "last_completed": 1}
        for rank in (1, 2, 3)
    ]


def test_at_expiry_all_is_frozen_until_resume_and_the_finding_stays(spawn):
    world = spawn(2, fast_forward=True)
    world.delay(0, 2000)
    expired = world.run("dist.barrier()")
    assert states(world) == ["delayed", "waiting"]
    assert expired.ranks[0].wakes_in == pytest.approx(1400, abs=20)
    assert (world.step().now, world.wait().now, expired.timeout_in) == (expired.now, expired.now, 0)

    world.resume()
    assert (states(world), only_finding(world).kind) == (["idle"] * 2, "slow-rank")
    world.run("dist.barrier()")
    assert world.diagnose().findings == world.diagnose().timeouts == []


@pytest.mark.parametrize("hide_verdict", [False, True])
@pytest.mark.parametrize("second", ["work()", "ddpkit.sleep(700 * rank); dist.barrier()"])
def test_a_second_timeout_is_announced_and_leads_the_verdict(spawn, capsys, hide_verdict, second):
    world = spawn(2, fast_forward=True, hide_verdict=hide_verdict)
    world.run(f"def work():\n    ddpkit.sleep(700 * rank)\n    dist.barrier()\nwork()\n{second}")
    capsys.readouterr()

    world.resume()
    assert ("expired again" if hide_verdict else "seq 2") in capsys.readouterr().out
    latest = world.diagnose().findings[0]
    assert (latest.kind, latest.culprits, latest.seq) == ("slow-rank", [1], 2)
    assert "the 2nd timeout of this run" in " ".join(latest.seen)


def test_a_timeout_expires_in_real_time_on_a_rank_that_really_works(spawn):
    world = spawn(2, timeout=0.3)
    world.run("def work():\n    while True: pass\nif rank: work()\ndist.barrier()")
    assert sites(only_finding(world)) == [([1], 2, None), ([0], 4, "barrier")]
    assert states(world) == ["waiting", "running"]


def test_a_delay_below_the_timeout_is_only_a_warning(spawn):
    world = spawn(2, fast_forward=True)
    world.delay(1, 500)
    world.run("dist.barrier()")
    report = world.diagnose()
    assert (report.findings, [warning.kind for warning in report.warnings]) == ([], ["long-wait"])


def test_ranks_that_are_all_slow_keep_no_one_waiting(spawn, mode):
    world = spawn(3, fast_forward=True, mode=mode)
    world.run("""
        for _ in range(20):
            work = dist.all_reduce(torch.ones(100_000), async_op=True)
            ddpkit.sleep(5000)
            work.wait()
    """)
    assert (states(world), world.diagnose().findings) == (["idle"] * 3, [])
    assert world.snapshot().now > 100_000


def test_the_clock_stands_still_while_the_user_holds_a_rank(spawn):
    world = spawn(3, fast_forward=True)
    world.run("dist.barrier()", paused=True)
    world.step(0)
    world.delay(1, 900)
    trace = world.step(1)
    assert states(world) == ["waiting", "waiting", "paused"]
    assert (trace.clock_running, trace.timeout_in) == (False, pytest.approx(600, abs=20))
    world.resume()
    assert (states(world), world.diagnose().findings) == (["idle"] * 3, [])


def test_the_slow_rank_is_blamed_and_not_those_that_it_holds_up(spawn):
    world = spawn(3, fast_forward=True)
    world.run("""
        x = torch.ones(1)
        if rank == 2: ddpkit.sleep(900); dist.send(x, 1)
        if rank == 1: ddpkit.sleep(100); dist.recv(x, 2); dist.send(x, 0)
        if rank == 0: dist.recv(x, 1)
    """)
    assert (only_finding(world).culprits, only_finding(world).waiting) == ([2], [0, 1])


def test_a_group_keeps_the_timeout_that_it_was_given(spawn):
    world = spawn(2, fast_forward=True)
    world.run("import datetime; short = dist.new_group(timeout=datetime.timedelta(seconds=30))")
    world.delay(0, 60)
    world.run("dist.barrier(short)")
    assert [timeout.timeout_ms for timeout in world.diagnose().timeouts] == [30_000]


@pytest.mark.parametrize(
    "wait",
    ["dist.monitored_barrier(timeout=soon)", "dist.barrier(async_op=True).wait(soon)"],
)
def test_a_call_with_its_own_deadline_raises_and_the_late_rank_is_blamed(spawn, mode, wait):
    world = spawn(2, mode=mode)
    world.inject("hang", 1)
    world.run(f"import datetime; soon = datetime.timedelta(seconds=0.5)\n{wait}")
    eventually(lambda: states(world) == ["failed", "delayed"])
    assert world.wait().ranks[0].failure.summary.startswith("RuntimeError")
    assert (only_finding(world).kind, only_finding(world).culprits) == ("slow-rank", [1])
