"""Scripts under `launch` and `ddpkit run`, which share the GPU."""

import json
from pathlib import Path

import pytest

import ddpkit
from ddpkit.cli import main
from tests.helpers import eventually, only_finding, states
from tests.integration.jobs.running import line_of

JOB = Path(__file__).with_name("job.py")


@pytest.fixture
def run(need_gpus, capfd):
    def run(script, *args, gpus=1, nproc=3):
        need_gpus(gpus)
        options = ["--backend=nccl", f"--nproc-per-node={nproc}", "--json=-"]
        main(["run", *options, str(script), *args])
        said = capfd.readouterr()
        return json.loads(said.out), said.err

    return run


@pytest.mark.parametrize("case", ["healthy", "TORCH_NCCL_BLOCKING_WAIT"])
def test_a_script_runs_on_one_gpu_and_the_report_says_so(run, case):
    report, output = run(JOB, case)
    assert report["findings"] == []
    assert output.count("total 3") == output.count("total") > 0
    assert "The ranks shared 1 GPU" in str(report["notes"])


def test_a_scripts_own_visible_devices_count(run, tmp_path):
    (script := tmp_path / "own.py").write_text(
        "import os, torch\n"
        "visible = os.environ['CUDA_VISIBLE_DEVICES'].split(',')\n"
        "os.environ['CUDA_VISIBLE_DEVICES'] = visible[int(os.environ['RANK'])]\n"
        "assert (torch.cuda.current_device(), torch.cuda.device_count()) == (0, 1)\n"
    )
    assert run(script, gpus=2, nproc=2)[0]["findings"] == []


def test_a_forgotten_set_device_fails_as_under_torchrun(run, tmp_path):
    (script := tmp_path / "forgets.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('nccl')\n"
        "dist.all_reduce(torch.ones(1).cuda())\n"
    )
    report, _ = run(script, gpus=2, nproc=2)
    assert report["findings"][0]["kind"] == "rank-failed"


def test_a_rank_that_leaves_out_a_split_is_named(run):
    (finding,) = run(JOB, "no split")[0]["findings"]
    assert (finding["kind"], finding["culprits"]) == ("group-mismatch", [2])
    assert "split_group" in finding["headline"]


@pytest.mark.parametrize("line", ["in the split group", "the victims"])
def test_a_pause_outlasts_the_timeouts_that_bypass_the_group_factory(need_gpus, line):
    need_gpus(1)
    with ddpkit.launch(JOB, 3, ["split"], paused=True, backend="nccl") as world:
        world.run_to(line=f"job.py:{line_of(line, JOB)}")
        world.resume([0, 1])
        assert states(world) == ["waiting", "waiting", "paused"]
        call = world.queues()[0][0]
        assert call.timeout == (1 if "split" in line else 2)
        eventually(lambda: world.snapshot().now > call.issued_at + 4)
        world.resume()
        assert (world.diagnose().findings, list(world.queues())) == ([], [[], [], []])
        assert "Watchdog" not in str(world._state.recent_output())


def test_a_scripts_last_call_is_found_although_its_host_has_ended(need_gpus, tmp_path):
    need_gpus(1)
    (script := tmp_path / "last.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('nccl')\n"
        "x = torch.ones(1, device='cuda')\n"
        "for _ in range(1 + (dist.get_rank() == 2)): dist.all_reduce(x)\n"
    )
    with ddpkit.launch(script, 3, backend="nccl") as world:
        finding = only_finding(world)
    assert (finding.kind, finding.culprits, finding.seq) == ("missing-collective", [2], 2)
