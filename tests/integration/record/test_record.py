import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import ddpkit
from ddpkit.cli import main
from tests import torchrun
from tests.helpers import eventually, sites

JOB = Path(__file__).with_name("job.py")


def line_of(text):
    return next(n for n, line in enumerate(JOB.read_text().splitlines(), 1) if text in line)


@contextlib.contextmanager
def two_nodes(*program):
    """Ranks 0 and 1 under one torchrun agent and rank 2 under another. All end by SIGKILL."""
    shared = [*torchrun.COMMAND, "--nnodes=2", f"--master-port={torchrun.free_port()}"]
    agents = [
        subprocess.Popen(
            [*shared, f"--node-rank={node}", f"--nproc-per-node={2 - node}", *program],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node in (0, 1)
    ]
    try:
        yield agents
    finally:
        alive = [psutil.Process(agent.pid) for agent in agents if agent.poll() is None]
        family = [process for agent in alive for process in (agent, *agent.children(True))]
        for end in psutil.Process.suspend, psutil.Process.kill:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
        for agent in agents:
            agent.communicate()


def recorded(folder, case):
    return two_nodes("-m", "ddpkit.record", "--dir", folder, JOB, case)


def finding_in(folder):
    with contextlib.suppress(ddpkit.ReadError):
        findings = ddpkit.explain(folder).findings
        return findings[0] if findings else None


def both_wait(folder):
    finding = finding_in(folder)
    return finding and finding.waiting == [0, 1] and finding.culprits and finding


def test_a_hang_is_explained_while_it_lasts_and_after_sigkill(tmp_path):
    marked = [([2], line_of("slow line"), None), ([0, 1], line_of("victims"), "all_reduce")]
    with recorded(tmp_path, "stuck"):
        eventually(lambda: (found := both_wait(tmp_path)) and sites(found) == marked, deadline=120)
    finding = finding_in(tmp_path)
    assert (finding.kind, finding.culprits, sites(finding)) == ("absent-rank", [2], marked)
    assert "gradient bucket 0 of iteration 41" in finding.headline

    job = ddpkit.load(tmp_path)
    assert job.diagnose().to_dict() == ddpkit.explain(tmp_path).to_dict()
    assert [len(queue) for queue in job.queues()] == [1, 1, 0]
    assert "threading.Event().wait()" in repr(job.diagnose())
    assert f"{line_of('slow line')}" in repr(job.stacks())
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 100_000


def test_after_a_real_timeout_the_slow_rank_is_named(tmp_path):
    with recorded(tmp_path, "timeout") as agents:
        assert agents[0].wait() != 0
        eventually(lambda: finding_in(tmp_path).kind == "slow-rank")
    assert finding_in(tmp_path).culprits == [2]
    assert "matched" not in " ".join(finding_in(tmp_path).seen)  # the early calls are gone
    assert {timeout.timeout_ms for timeout in ddpkit.explain(tmp_path).timeouts} == {4000}


def test_a_cycle_in_a_script_that_starts_the_recorder_itself(tmp_path):
    with two_nodes(JOB, "cycle", tmp_path):
        eventually(lambda: (f := both_wait(tmp_path)) and f.kind == "wait-cycle", deadline=120)
    assert finding_in(tmp_path).culprits == [2]


@pytest.mark.parametrize(("case", "kind"), [("raises", "rank-failed"), ("killed", "absent-rank")])
def test_the_rank_that_went_first_is_blamed_and_not_its_victims(tmp_path, case, kind):
    with recorded(tmp_path, case) as agents:
        assert all(agent.wait() != 0 for agent in agents)
    assert (finding_in(tmp_path).kind, finding_in(tmp_path).culprits) == (kind, [2])


def test_a_healthy_job_has_no_finding(tmp_path):
    with recorded(tmp_path, "healthy") as agents:
        assert [agent.wait() for agent in agents] == [0, 0]
    assert main(["explain", str(tmp_path)]) == 0
    assert all(rank.exited for rank in ddpkit.load(tmp_path).snapshot().ranks)


def test_a_full_or_unwritable_folder_does_not_harm_the_job(tmp_path):
    (tmp_path / "ddpkit-rank-1.json").mkdir()
    with recorded(tmp_path, "no room") as agents:
        said = agents[0].stdout.read()
        assert [agent.wait() for agent in agents] == [0, 0]
    assert (said.count("done"), said.count("The job goes on.")) == (2, 2)
    assert "File too large" in said
    assert not list(tmp_path.glob(".*"))


def test_a_destroyed_group_ends_before_python_shuts_down(tmp_path):
    """A thread of gloo's that frees a call any later aborts the process."""
    program = f"""
        import atexit, weakref, ddpkit, torch.distributed as dist
        atexit.register(lambda: print("ended" if group() is None else "alive"))  # it runs last
        ddpkit.record.start({str(tmp_path)!r})
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group = weakref.ref(dist.group.WORLD)
        dist.barrier()
        dist.destroy_process_group()
    """
    environ = os.environ | {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": torchrun.LOOPBACK}
    command = [sys.executable, "-c", textwrap.dedent(program)]
    assert subprocess.check_output(command, env=environ, text=True).split()[-1] == "ended"


def test_in_a_world_it_does_nothing(spawn, tmp_path):
    world = spawn(2)
    world.run(f"ddpkit.record.start({str(tmp_path)!r}); dist.barrier()")
    assert world.snapshot().ranks[1].last_seq == {"default": 1}
    assert list(tmp_path.iterdir()) == []
