import json
import subprocess
from pathlib import Path

import pytest

from tests import torchrun
from tests.helpers import only_finding, sites, states
from tests.integration.corpus.verdicts import assert_clean

TELLS_ALL = """
    import json, sibling
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK ROLE_RANK OMP_NUM_THREADS"
    seen = {
        "module": [__name__, __file__, __package__, sys.modules["__main__"].__file__],
        "argv": sys.argv,
        "path": sys.path[0],
        "environ": {name: os.environ[name] for name in names.split()},
        "torchrun": [dist.is_torchelastic_launched(), dist.is_initialized()],
        "names": sorted(name for name in globals() if not name.startswith("__")),
    }
    out = open(f"seen{rank}.json", "w")
    json.dump(seen, out)  # and never closed
"""


def test_a_script_sees_what_torchrun_gives_it(script, launch):
    def seen():
        return [json.loads(Path(f"seen{rank}.json").read_text()) for rank in range(2)]

    script("", "job/sibling.py")
    name = script(TELLS_ALL, "job/train.py")
    assert_clean(launch(name, 2, ["--lr", 0.1]))
    ours = seen()

    subprocess.run([*torchrun.COMMAND, "--nproc-per-node=2", name, "--lr", "0.1"], check=True)
    assert ours == seen()


def test_a_module_runs_in_its_package(script, launch):
    script("", "job/__init__.py")
    script("answer = 42", "job/parts.py")
    script("from .parts import answer", "job/__main__.py")

    world = launch("job", module=True)

    assert_clean(world)
    assert world.eval("answer, sys.path[0]") == (42, str(Path.cwd()))


def test_the_whole_debugger_works_on_a_script(script, launch):
    name = script("""
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        dist.barrier()
    """)
    world = launch(name, paused=True)
    assert [rank.site.line for rank in world.snapshot().ranks] == [4, 4]

    world.step(0)
    assert states(world) == ["waiting", "paused"]
    world.step(1)
    assert world.eval("total.item()") == 2
    world.resume()
    assert_clean(world)


def test_restart_tries_the_edited_script(script, launch):
    world = launch(script('dist.init_process_group("gloo")\nif rank: dist.barrier()'))
    assert only_finding(world).kind == "missing-collective"

    script('dist.init_process_group("gloo")\ndist.barrier()')
    world.restart()
    assert_clean(world)


@pytest.mark.parametrize(
    ("setup", "options", "seconds"),
    [
        ('dist.init_process_group("nccl")', {}, 600),
        ('dist.init_process_group("gloo")', {}, 1800),
        ("dist.init_process_group(timeout=timedelta(seconds=70))", {}, 70),
        ("dist.init_process_group(timeout=timedelta(seconds=70))", {"timeout": 900}, 900),
        (
            'dist.init_process_group("gloo", timeout=timedelta(days=1)); g = dist.new_group()',
            {},
            1800,
        ),
        ("dist.init_process_group(); g = dist.new_group(timeout=timedelta(seconds=80))", {}, 80),
    ],
)
def test_the_timeouts_of_the_script_are_the_clock(script, launch, setup, options, seconds):
    name = script(f"""
        from datetime import timedelta; g = None
        {setup}
        ddpkit.sleep(5000 * rank)
        dist.barrier(g)
    """)
    report = launch(name, fast_forward=True, **options).diagnose()

    assert [finding.kind for finding in report.findings] == ["slow-rank"]
    assert [timeout.timeout_ms for timeout in report.timeouts] == [seconds * 1000]


def test_creating_a_group_may_take_as_long_as_its_timeout(script, launch):
    name = script("""
        dist.init_process_group("gloo")
        ddpkit.sleep(1000 * rank)
        dist.new_group()
    """)
    assert_clean(launch(name, fast_forward=True))


def test_destroying_the_group_proves_a_call_missing_while_the_script_goes_on(script, launch):
    name = script("""
        dist.init_process_group("gloo")
        if rank == 0:
            dist.barrier()
        dist.destroy_process_group()
        ddpkit.sleep(5000)
    """)
    finding = only_finding(launch(name, 3))

    assert (finding.kind, finding.certainty) == ("missing-collective", "proven")
    assert sites(finding) == [([0], 4, "barrier"), ([1, 2], 5, None)]


def test_the_address_of_a_cluster_is_not_used(script, launch):
    name = script("""
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="1")
        dist.init_process_group("nccl", "tcp://localhost:1", rank=rank, world_size=2)
        dist.barrier()
    """)
    assert_clean(launch(name))


def test_a_child_process_gets_to_finish_as_at_any_exit(script, launch):
    name = script("""
        import multiprocessing, time
        def save():
            time.sleep(0.3)
            torch.save(1, "model")
        multiprocessing.get_context("fork").Process(target=save).start()
    """)
    assert_clean(launch(name, 1))
    assert Path("model").exists()
