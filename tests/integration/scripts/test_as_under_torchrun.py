"""Where a forked and watched rank could differ from one of torchrun's, and must not."""

import json
import re
import shlex
import subprocess
import sys

import pytest

import ddpkit
from ddpkit.cli import main
from tests.integration.corpus.verdicts import assert_clean

PROBE = """
    import time; from datetime import timedelta
    dist.init_process_group("gloo")
    group, store = dist.new_group(timeout=timedelta(seconds=1)), dist.FileStore("store")
    for attempt in range(1):
        if rank == 0:
            try:
                dist.barrier(group)
            except RuntimeError:
                print("peer is busy")
                {handler}
            finally:
                store.set("over", "")
        elif {busy}:
            store.wait(["over"])
    dist.barrier()
    {end}
"""


@pytest.fixture
def run(script, capsys):
    def run(source):
        status = main(["run", "--nproc-per-node=2", "--backend=gloo", "--json=-", script(source)])
        out, err = capsys.readouterr()
        report = json.loads(out)
        kinds = [[each["kind"] for each in report[part]] for part in ("findings", "warnings")]
        return status, *kinds, err

    return run


@pytest.mark.parametrize(("busy", "kind"), [(True, "slow-rank"), (False, "wait-cycle")])
def test_a_caught_timeout_is_a_warning_if_the_script_ends_well(run, busy, kind):
    *verdict, err = run(PROBE.format(handler="", busy=busy, end="print('done')"))
    assert verdict == [0, [], [kind]]
    assert "[0] peer is busy\n[0,1] done" in err


def test_a_long_timeout_that_is_sure_to_expire_is_not_waited_out(run):
    probe = PROBE.format(handler="", busy=False, end="print('done')")
    *verdict, err = run(probe.replace("seconds=1", "minutes=5"))
    assert verdict == [0, [], ["wait-cycle"]]
    assert "[0] peer is busy\n[0,1] done" in err


def test_one_as_long_as_the_default_is_a_hang(run):
    probe = PROBE.format(handler="", busy=False, end="")
    *verdict, _ = run(probe.replace("seconds=1", "minutes=10"))
    assert verdict == [1, ["wait-cycle"], []]


def test_a_script_that_retries_for_ever_has_hung(run):
    status, findings, _, _ = run("""
        import contextlib, datetime
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(minutes=5))
        while rank == 0:
            with contextlib.suppress(RuntimeError):
                dist.barrier(group)
        dist.barrier()
    """)
    assert (status, findings[0]) == (1, "wait-cycle")


def test_it_is_the_first_finding_if_the_script_does_not(run):
    *verdict, _ = run(PROBE.format(handler="", busy=True, end="assert rank == 0"))
    assert verdict == [1, ["slow-rank", "rank-failed"], []]


def test_a_handler_that_raises_again_does_not_count(run):
    *verdict, err = run(PROBE.format(handler="raise", busy=True, end=""))
    assert verdict == [1, ["slow-rank"], []]
    assert "peer is busy" not in err


CAUGHT = """
    from datetime import timedelta
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    store = dist.FileStore("store")
    side, one, soon = dist.new_group(timeout=timedelta(seconds=1)), torch.ones(1), timedelta(0, 0.2)
    try:
        {}
    except {}:
        store.set("caught", "")
    {}
"""
UNEVEN = "for _ in range(4 - rank): dist.all_reduce(one, group={})"
REJOIN = "dist.destroy_process_group(); dist.init_process_group('gloo'); dist.all_reduce(one)"
BARRIER = "dist.barrier()"
LATE = "rank and store.wait(['caught']); "


@pytest.mark.parametrize(
    ("body", "caught", "then", "kind"),
    [
        (UNEVEN.format(None), "Exception", "dist.destroy_process_group()", "missing-collective"),
        (UNEVEN.format(None), "RuntimeError", "", "missing-collective"),
        (UNEVEN.format("side"), "Exception", "dist.all_reduce(one)", "wait-cycle"),
        ("rank or dist.all_reduce(one)", "RuntimeError", "", "missing-collective"),
        ("rank or dist.all_reduce(one, group=side)", "RuntimeError", BARRIER, "wait-cycle"),
        ("rank or dist.monitored_barrier(timeout=soon)", "Exception", "", "missing-collective"),
        ("rank or dist.barrier(async_op=True).wait(soon)", "Exception", "", "missing-collective"),
        ("rank or dist.all_reduce(one, async_op=True)", "Exception", "", "missing-collective"),
        ("dist.recv(one, 1 - rank)", "RuntimeError", "", "wait-cycle"),
        ("dist.all_reduce(one[:rank], group=side)", "RuntimeError", "", "argument-mismatch"),
        (LATE + "dist.all_reduce(one, group=side)", "Exception", "", "slow-rank"),
    ],
)
def test_a_handler_that_only_logs_a_timeout_clears_nothing(run, body, caught, then, kind):
    status, findings, warnings, _ = run(CAUGHT.format(body, caught, then))
    assert (status, findings[:1], warnings) == (1, [kind], [])


@pytest.mark.parametrize(
    ("body", "caught", "then", "warnings"),
    [
        ("rank or dist.all_reduce(one, group=side)", "RuntimeError", "dist.all_reduce(one)", 1),
        ("rank or dist.barrier(side)", "Exception", "dist.barrier()", 1),
        ("rank or dist.barrier(side, async_op=True).wait(soon)", "Exception", "dist.barrier()", 1),
        ("rank or dist.all_reduce(one)", "RuntimeError", REJOIN, 1),
        ("dist.broadcast(one, 7)", "Exception", "dist.all_reduce(one)", 0),
    ],
)
def test_ranks_that_work_together_again_have_recovered(run, body, caught, then, warnings):
    status, findings, warned, _ = run(CAUGHT.format(body, caught, then))
    assert (status, findings, len(warned)) == (0, [], warnings)


def test_a_cell_or_a_check_that_logs_a_missed_deadline_has_the_finding(spawn):
    code = """
        import contextlib, datetime
        with contextlib.suppress(Exception):
            rank or dist.monitored_barrier(timeout=datetime.timedelta(seconds=0.2))
    """
    (world := spawn(2)).run(code)
    for report in world.diagnose(), ddpkit.check(code, 2, backend="gloo"):
        assert [finding.kind for finding in report.findings] == ["missing-collective"]


def test_a_world_stops_the_clock_instead(script, launch):
    world = launch(script(PROBE.format(handler="", busy=True, end="")), wait=False)
    world.wait()
    assert [finding.kind for finding in world.diagnose().findings] == ["slow-rank"]
    assert world.snapshot().ranks[0].state == "waiting"


def test_each_back_end_of_a_group_counts_its_own_calls(run):
    *verdict, err = run("""
        import threading
        dist.init_process_group("cpu:gloo,cuda:nccl")
        saving = threading.Thread(target=dist.broadcast_object_list, args=[names := [rank]])
        if rank == 0:
            saving.start()
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        if rank == 1:
            saving.start()
        saving.join()
        print(names, total.item())
    """)
    assert verdict == [0, [], []]
    assert "[0,1] [0] 2.0" in err


def test_variables_set_before_torch_is_imported_are_honoured_or_named(tmp_path, capsys):
    (script := tmp_path / "train.py").write_text(
        "import os\n"
        "os.environ.update(OMP_NUM_THREADS='2', TORCH_LOGS='dynamo', MY_OWN='1')\n"
        "import torch\n"
        "os.environ['TORCH_TRACE'] = 'just as late under torchrun'\n"
        "import torch.nn\n"
        "print(torch.get_num_threads())\n"
    )
    assert main(["run", str(script)]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("[0] 2\n")
    assert len(err.splitlines()) == 1
    assert "before the script set TORCH_LOGS" in err


def test_a_hang_that_depends_on_the_hash_seed_is_found(script, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    name = script("""
        dist.init_process_group("gloo")
        for metric in {"a" * length for length in range(1, 9)}:
            dist.all_reduce(torch.ones(len(metric)))
    """)
    assert main(["run", "--nproc-per-node=2", "--backend=gloo", name]) == 1
    result = ddpkit.check(name, nproc=2, backend="gloo")

    assert result.verdict == "Failed on run 2, with a different hash seed on each rank."
    assert main(shlex.split(result.replay.splitlines()[-1])[1:]) == 1


def test_the_store_outlives_rank_0(run):
    *verdict, _ = run("""
        import psutil, time
        dist.init_process_group("gloo")
        dist.broadcast_object_list(first := [os.getpid()])
        if rank == 0:
            os._exit(0)
        while psutil.pid_exists(first[0]):
            time.sleep(0.01)
        dist.barrier(dist.new_group([1], use_local_synchronization=True))
    """)
    assert verdict == [0, [], []]


def test_a_forked_child_ends_as_under_python_and_not_for_its_rank(run):
    *verdict, err = run("""
        dist.init_process_group("gloo")
        for end in sys.exit, lambda: sys.exit(3), lambda: 1 / 0, lambda: None:
            if (child := os.fork()) == 0:
                end()
                break
            print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        else:
            dist.barrier() if rank else dist.all_reduce(torch.ones(1))
    """)
    assert verdict == [1, ["collective-mismatch"], []]
    assert re.findall(r"\[0(?:,1)?\] status (\d)", err) == ["0", "3", "1", "0"]


def test_the_users_module_comes_before_a_standard_one(run, tmp_path):
    (tmp_path / "later").mkdir()
    for file in "statistics.py", "sched.py", "cloudpickle.py", "later/secrets.py":
        (tmp_path / file).write_text("OWN = True")
    *verdict, _ = run("""
        import statistics, sched, cloudpickle
        sys.path.insert(0, "later")
        import secrets, fractions, sympy
        assert statistics.OWN and sched.OWN and cloudpickle.OWN and secrets.OWN
        assert sympy.sympify(fractions.Fraction(1, 2)) == sympy.Rational(1, 2)
    """)
    assert verdict == [0, [], []]


def test_all_output_arrives(run):
    *verdict, err = run("""
        import ctypes
        for number in range(40_000):
            print("row", number, rank * (number % 2))
        print("x" * 100_000)
        ctypes.CDLL(None).printf(b"from C")
        os._exit(0)
    """)
    assert verdict == [0, [], []]
    for rank in 0, 1:
        lines = [
            line for label, line in re.findall(r"\[([01,]+)\] (.*)", err) if f"{rank}" in label
        ]
        rows = [f"row {number} {rank * (number % 2)}" for number in range(40_000)]
        assert lines == [*rows, "x" * 100_000, "from C"]


def test_standard_input_reaches_the_ranks_after_the_prompt_is_shown(script):
    command = [sys.executable, "-m", "ddpkit", "run", script("print('hello', input('name? '))")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "[0] name? \n"
        assert job.communicate("you\n")[0].startswith("[0] hello you\n")
    assert job.returncode == 0


def test_a_rank_has_the_variables_that_were_set_since_the_last_world(script, launch, monkeypatch):
    name = script("seen = sys.flags.optimize, hash('a')")
    assert launch(name, 1).eval("seen[0]") == 0
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    plain = subprocess.check_output([sys.executable, "-c", "print(hash('a'))"])
    assert launch(name, 1).eval("seen") == (1, int(plain))


def test_a_timeout_of_years_is_as_good_as_any(script, launch):
    name = script("""
        import time
        from datetime import timedelta
        dist.init_process_group("gloo", timeout=(ages := timedelta(days=365_000)))
        group = dist.new_group(timeout=ages)
        for wait in (
            group.monitored_barrier,
            lambda: dist.monitored_barrier(group, ages),
            lambda: dist.barrier(async_op=True).wait(ages),
        ):
            time.sleep(rank / 10)
            wait()
    """)
    assert_clean(launch(name))
