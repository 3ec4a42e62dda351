import os
import signal

from tests.helpers import eventually, pids


def test_stacks_share_their_trunk_and_branch_where_the_ranks_part(stuck):
    lines = repr(stuck.stacks()).splitlines()
    assert lines[:5] == [
        "ranks 0-3",
        "  run [1], line 6  train(torch.ones(3 if rank == 2 else 4, 2))",
        "  ├─ ranks 0,1,3",
        "  │    run [1], line 3, in train  dist.all_reduce(x)",
        "  │    … waiting in all_reduce (default group, seq 4)",
    ]
    assert "  └─ rank 2" in lines
    assert lines[-1].lstrip().startswith("torch/distributed/distributed_c10d.py")
    assert stuck.stacks()[2][0].function == "barrier"


def test_running_sleeping_waiting_and_idle_ranks_all_show(world):
    code = "import time\nwhile rank == 0: pass\nif rank == 1: time.sleep(600)\ndist.barrier()"
    world.run(code, ranks=[0, 1, 2], wait=False)
    expected = [
        "rank 0\n  run [1], line 2  while rank == 0: pass\n  » running",
        "rank 1\n  run [1], line 3  if rank == 1: time.sleep(600)\n  » running",
        "rank 2\n  run [1], line 4  dist.barrier()\n  … waiting in barrier",
        "rank 3\n  ○ idle",
    ]
    eventually(lambda: all(part in repr(world.stacks()) for part in expected))


def test_ranks_on_one_line_but_at_different_seqs_are_kept_apart(world):
    world.run("for _ in range(2): dist.all_reduce(torch.ones(1), async_op=True)", paused=True)
    world.step(1)
    text = repr(world.stacks())
    assert "ranks 0,2,3\n  │    ‖ paused before all_reduce (default group, seq 1)" in text
    assert "rank 1\n       ‖ paused before all_reduce (default group, seq 2)" in text


def test_deep_recursion_is_folded(spawn):
    world = spawn(2)
    world.run("def f(n):\n    f(n - 1) if n else breakpoint()\n    pass\nf(300)")
    assert "repeated 300 more times" in repr(world.stacks())


def test_a_stopped_rank_shows_at_its_call_and_not_where_it_last_answered(world):
    world.run("dist.barrier()\nif rank: dist.barrier()", paused=True)
    assert world.stacks()[2][-1].line == 1
    world.resume()
    os.kill(pids(world)[2], signal.SIGSTOP)
    eventually(lambda: "stopped by SIGSTOP, last seen waiting in barrier" in repr(world.stacks()))
    assert world.stacks()[2][-1].line == 2
