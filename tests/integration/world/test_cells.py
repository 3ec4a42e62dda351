import asyncio

import pytest

from tests.helpers import eventually, only_finding, states


@pytest.fixture
def printed(world, capsys):
    """Runs a cell, and gives what it printed."""

    def printed(code, **options):
        capsys.readouterr()
        world.run(code, **options)
        return capsys.readouterr()

    return printed


def test_the_namespace_lasts_between_cells(world):
    world.run("total = torch.tensor([rank])")
    world.run("dist.all_reduce(total)")
    assert [world.eval("total.item()", rank) for rank in range(4)] == [6] * 4


def test_equal_lines_are_folded(printed):
    assert printed("print('same')").out == "[0-3] same\n"
    assert printed("print('bye', end='')", ranks=[0, 2, 3]).out == "[0,2,3] bye\n"


def test_the_last_expression_is_shown(printed):
    assert printed("1\nrank // 2").out == "[0,1] 0\n[2,3] 1\n"
    assert printed("rank;").out == printed("None").out == printed("").out == ""
    assert printed(lambda world_size: world_size).out == "[0-3] 4\n"


def test_stderr_and_output_from_c_are_heard(printed):
    said = printed("import os, sys; _ = os.write(1, b'raw \\xff\\n'); print('oh', file=sys.stderr)")
    assert (said.out, said.err) == ("[0-3] raw �\n", "[0-3] oh\n")


def test_output_streams_while_the_cell_runs(world, monkeypatch, tmp_path):
    go = tmp_path / "go"

    class Screen:
        def write(self, text):
            if "ready" in text:
                go.touch()

        def flush(self):
            pass

    monkeypatch.setattr("sys.stdout", Screen())
    world.run(f"import os, time\nprint('ready')\nwhile not os.path.exists('{go}'): time.sleep(.01)")
    assert states(world) == ["idle"] * 4


def test_a_flood_of_output_is_cut_and_says_so(printed):
    said = printed("for i in range(200_000): print(i, 'x' * 100)\nprint('y' * 10**7)", ranks=0)
    assert len(said.out) < 1_300_000
    assert "199999" in said.out
    assert "(cut at 10,000 bytes)" in said.out
    dropped = int(said.err.split()[1].replace(",", ""))
    assert dropped + said.out.count("\n") == 200_001


def test_a_traceback_is_shown_once_for_each_distinct_error(printed, world):
    said = printed("def load():\n    return [][0] if rank else 1 / 0\nload()").err
    assert said.count("Traceback") == 2
    assert "[0] Traceback" in said
    assert "[1-3] Traceback" in said
    assert 'File "run [1]", line 2, in load\n    return [][0] if rank else 1 / 0' in said
    assert "ddpkit" not in said
    assert states(world) == ["failed"] * 4
    world.run("dist.barrier()")
    assert (states(world), world.diagnose().findings) == (["idle"] * 4, [])


def test_an_error_from_the_back_end_has_none_of_ddpkits_frames(printed, world):
    said = printed("dist.all_reduce(torch.ones(1), op=dist.ReduceOp.BAND)").err
    assert "RuntimeError" in said
    assert "ddpkit/rank" not in said
    assert only_finding(world).culprits == [0, 1, 2, 3]


def test_functions_and_classes_can_be_sent(world):
    scale = 10

    class Counter:
        def mine(self):
            return rank * scale + later  # noqa: F821 - both live on the ranks

    world.push(Counter=Counter, offset=1)
    world.run("later = offset + 1")
    assert world.eval("Counter().mine()", 3) == 32


def test_a_function_that_is_sent_keeps_its_file(world):
    def train(rank):
        if rank == 0:
            raise ValueError("no data")

    world.run(train)
    assert only_finding(world).sites[0].site.file == __file__


def test_a_class_from_a_cell_can_travel_between_ranks(world):
    world.run("""
        class Box:
            def __init__(self, n): self.n = n
        boxes = [None] * 4
        dist.all_gather_object(boxes, Box('x' * rank))
    """)
    assert world.eval("[len(box.n) for box in boxes]") == [0, 1, 2, 3]


def test_ranks_can_start_dataloader_workers(world):
    world.run("total = sum(torch.utils.data.DataLoader(range(10), num_workers=2))", ranks=0)
    assert world.eval("total.item()") == 45


def test_run_without_waiting_and_await(world):
    world.run("ddpkit.sleep(0.1); dist.barrier(); done = True", wait=False)
    assert [rank.state for rank in asyncio.run(world.settled()).ranks] == ["idle"] * 4
    assert world.eval("done")


def test_wait_gives_up_at_its_timeout(world):
    world.run("while True: pass", ranks=0, wait=False)
    assert world.wait(timeout=0.05).ranks[0].state == "running"
    assert eventually(lambda: world.snapshot().ranks[0].site).line == 1


def test_one_cell_can_send_and_the_next_receive(spawn, mode, capsys):
    world = spawn(2, timeout=60, fast_forward=True, mode=mode)
    world.run("dist.send(torch.tensor([7.0]), 1)", ranks=0)
    assert "rank 0 waits in send to rank 1" in capsys.readouterr().out
    assert (states(world), world.diagnose().findings) == (["waiting", "idle"], [])
    assert not world.snapshot().clock_running
    world.run("print('not yet')", ranks=1)
    assert world.diagnose().findings == []
    world.run("x = torch.zeros(1); dist.recv(x, 0)", ranks=1)
    assert (states(world), world.eval("x.item()", 1)) == (["idle", "idle"], 7)
