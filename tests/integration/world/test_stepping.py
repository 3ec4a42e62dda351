import pytest

import ddpkit
from tests import samples
from tests.helpers import eventually, only_finding, sites, states

LOOP = """\
x = torch.ones(1)
for i in range(3):
    dist.all_reduce(x)
"""

FUNCTION = """\
def train():
    total = 1
    breakpoint()
    total += 1
    dist.barrier()
    return total
result = train()
"""


def upcoming(world):
    return [rank.upcoming and rank.upcoming.seq for rank in world.snapshot().ranks]


def lines(world):
    return [rank.site.line for rank in world.snapshot().ranks]


def test_stepping_one_rank_at_a_time(spawn, mode, capsys):
    world = spawn(2, mode=mode)
    world.run(LOOP, paused=True)
    assert (states(world), upcoming(world), lines(world)) == (["paused"] * 2, [1, 1], [3, 3])
    assert list(world.queues()) == [[], []]

    world.step(0)
    assert states(world) == ["waiting", "paused"]
    assert [(call.seq, call.op, call.group) for call in world.queues()[0]] == [
        (1, "all_reduce", "default")
    ]
    assert (world.eval("i", 0), world.diagnose().findings) == (0, [])

    world.step(0)
    assert (
        "rank 0: waiting in all_reduce (default group, seq 1), for rank 1"
        in capsys.readouterr().out
    )

    world.step(1)
    assert (states(world), upcoming(world)) == (["paused"] * 2, [2, 2])
    world.step()
    world.step([0, 1])
    assert (states(world), world.eval("x.item()")) == (["idle"] * 2, 8)


def test_resume_and_pause_some_ranks(spawn, mode):
    world = spawn(2, mode=mode)
    world.run("while True: dist.barrier()", paused=True)
    world.resume(0)
    assert states(world) == ["waiting", "paused"]
    world.resume(1, wait=False)
    eventually(lambda: world.snapshot().ranks[0].last_seq["default"] > 10)
    world.pause(0)
    assert states(world) == ["paused", "waiting"]


def test_a_rank_with_no_collective_ahead_pauses_where_it_is(spawn):
    world = spawn(1)
    world.run("n = 0\nwhile n >= 0: n += 1", wait=False)
    world.pause()
    assert (states(world), lines(world)) == (["paused"], [2])
    world.set("n", -5)
    world.resume()
    assert states(world) == ["idle"]


def test_a_delayed_rank_can_be_paused(spawn):
    world = spawn(2)
    fault = world.inject("hang", 0)
    world.run("dist.barrier()")
    world.pause(0)
    assert states(world) == ["paused", "waiting"]
    world.resume()
    assert states(world) == ["delayed", "waiting"]
    world.remove(fault)
    world.wait()
    assert (states(world), world.faults) == (["idle"] * 2, [])


def test_running_to_a_seq_an_op_and_a_line(spawn):
    world = spawn(2)
    world.run(LOOP + "dist.barrier()\ny = 1\nz = 2", paused=True)
    world.run_to(seq=3)
    assert upcoming(world) == [3, 3]
    world.run_to(op="barrier")
    assert upcoming(world) == [4, 4]
    world.run_to(line=6)
    assert (lines(world), world.eval("y, 'z' in globals()")) == ([6, 6], (1, False))


def test_breakpoint_lines_and_variables(spawn):
    world = spawn(2)
    world.run(FUNCTION)
    assert (states(world), lines(world)) == (["paused"] * 2, [3, 3])
    world.step_line(0)
    world.step_line(0)
    assert (lines(world), world.eval("[total + i for i in (0, 1)]")) == ([5, 3], [2, 3])
    world.set("total", 10, rank=0)
    world.set("total", 20, rank=1)
    world.resume()
    assert (world.eval("result", 0), world.eval("result", 1)) == (10, 21)


@pytest.mark.parametrize(
    ("ending", "ops"),
    [
        ("dist.barrier() if rank == 2 else dist.all_reduce(x)", ["all_reduce"] * 2 + ["barrier"]),
        ("dist.all_reduce(torch.ones(1 + rank))", ["all_reduce"] * 3),
        ("if rank: dist.barrier()", [None, "barrier", "barrier"]),
        ("dist.send(x, (rank + 1) % 3)", ["send"] * 3),
    ],
)
def test_run_to_divergence_stops_before_the_bad_call(spawn, mode, ending, ops):
    world = spawn(3, mode=mode)
    world.delay(1, 0.2, before=100)
    world.run(f"x = torch.zeros(1)\nfor _ in range(200): dist.all_reduce(x)\n{ending}", paused=True)
    for _ in range(2):
        ranks = world.run_to_divergence().ranks
        assert [rank.upcoming and rank.upcoming.op for rank in ranks] == ops
        assert [rank.last_seq["default"] for rank in ranks] == [200] * 3
        assert world.diagnose().findings == []
    world.step()
    assert world.diagnose().findings


def test_run_to_divergence_runs_a_correct_program_to_its_end(spawn):
    world = spawn(2)
    code = """
        groups = [dist.new_group(), dist.new_group()]
        works = [dist.barrier(groups[(rank + i) % 2], async_op=True) for i in range(2)]
        for work in works: work.wait()
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
    """
    world.run(code, paused=True)
    world.run_to_divergence()
    assert (states(world), world.diagnose().findings) == (["idle"] * 2, [])


def test_a_skipped_collective(world):
    world.inject("skip", 2, before=3)
    world.run(LOOP + "dist.barrier()")
    assert (only_finding(world).kind, only_finding(world).culprits) == ("collective-mismatch", [2])
    assert [span.label for span in world.snapshot().ranks[2].spans if span.kind == "fault"] == [
        "skip"
    ]


def test_an_exception_at_a_line(world):
    world.inject("exception", 1, line=3)
    world.run(LOOP)
    assert sites(only_finding(world)) == [([1], 3, None), ([0, 2, 3], 3, "all_reduce")]
    assert world.faults == []


def test_a_line_fault_reaches_a_rank_that_is_already_running(spawn):
    world = spawn(1)
    world.run("while True:\n    x = 1", wait=False)
    eventually(lambda: world.eval("'x' in globals()"))
    world.inject("exception", 0, line=2)
    assert world.wait().ranks[0].failure.summary.startswith("InjectedError")


def test_jitter_is_the_same_for_the_same_seed(spawn):
    def delays(seed):
        world = spawn(1, fast_forward=True)
        fault = world.delay(0, 10_000, op="all_reduce", every=True, seed=seed)
        world.run(LOOP + "dist.barrier()")
        assert world.faults == [fault]
        return [s.end - s.start for s in world.snapshot().ranks[0].spans if s.kind == "delayed"]

    first = delays(1)
    assert len(set(map(round, first))) == 3
    assert delays(1) == pytest.approx(first, abs=10)
    assert delays(2) != pytest.approx(first, abs=10)


def test_a_saved_schedule_replays_to_the_same_verdict(spawn, tmp_path):
    world = spawn(3, fast_forward=True)
    unwanted = world.inject("kill", 0, before=3)
    world.run(LOOP, paused=True)
    world.step(0)
    world.remove(unwanted)
    world.delay(2, 900, before=2)
    world.resume()
    verdict = only_finding(world)
    world.schedule().save(tmp_path / "moves.json")

    world.restart()
    released = ddpkit.Schedule.load(samples.FOLDER / "schedule-format-1.json")
    assert ddpkit.Schedule.load(tmp_path / "moves.json") == released
    world.replay(released, LOOP)
    assert (verdict.kind, verdict.culprits, verdict.seq) == ("slow-rank", [2], 2)
    assert (only_finding(world).headline, sites(only_finding(world))) == (
        verdict.headline,
        sites(verdict),
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "Expecting"),
        ("[]", "cannot be read"),
        ('{"ddpkit": "schedule", "format": 2}', "newer"),
        (
            '{"ddpkit": "schedule", "format": 1, "moves": [{"method": "close", "arguments": {}}]}',
            "close",
        ),
    ],
)
def test_a_bad_schedule_file_is_named(tmp_path, text, cause):
    (tmp_path / "moves.json").write_text(text)
    with pytest.raises(ddpkit.ReadError, match=cause):
        ddpkit.Schedule.load(tmp_path / "moves.json")


def test_a_pause_outlasts_a_cell_only_if_it_was_aimed_at_idle_ranks(spawn):
    world = spawn(2)
    world.run("if rank: dist.barrier()")
    world.pause()
    world.cancel()
    world.run("dist.barrier()")
    assert states(world) == ["idle"] * 2
    world.pause(0)
    world.run("dist.barrier()")
    assert states(world) == ["paused", "waiting"]


def test_a_move_that_arrives_after_the_cell_has_ended_is_dropped(spawn):
    world = spawn(1)
    world.run_to(op="barrier")
    world.run("dist.barrier()")
    assert states(world) == ["idle"]
