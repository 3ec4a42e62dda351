"""DeepSpeed and its launcher. `make test-deepspeed` installs it, and runs these."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

import ddpkit
from tests.integration.corpus.verdicts import assert_clean, assert_verdict
from tests.integration.jobs.running import JOB, attach_once_hung, line_of, running, wait_for_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")

ZERO = Path(__file__).parent / "zero.py"
TRAINER = Path(__file__).parents[1] / "integration/scripts/programs/sharded_trainer.py"
ZERO_3 = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
}


@pytest.mark.parametrize(
    ("program", "nproc", "argument"),
    [(ZERO, 3, 2), (ZERO, 3, 3), (TRAINER, 2, json.dumps({"deepspeed": ZERO_3}))],
    ids=["zero-2", "zero-3", "trainer"],
)
def test_only_saving_on_one_rank_hangs(tmp_path, monkeypatch, program, nproc, argument):
    monkeypatch.chdir(tmp_path)
    with ddpkit.launch(program, nproc, [argument], backend="gloo") as world:
        assert_verdict(world, program)
    with ddpkit.launch(program, nproc, [argument, "--fixed"], backend="gloo") as world:
        assert_clean(world)
        assert "DeepSpeed, " in world.diagnose().notes[0]


def test_attach_finds_the_ranks_under_its_launcher(tmp_path):
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--no_local_rank"]
    options = ["--num_gpus=3", f"--hostfile={tmp_path / 'none'}"]
    expected = [([2], line_of("# the sleep"), None), ([0, 1], line_of("victims' line"), None)]
    with running([*launcher, *options, JOB, "sleeps", tmp_path]) as job:
        wait_for_ranks(tmp_path)
        report = attach_once_hung(job.pid, expected).diagnose()
    assert (report.world_size, report.findings[0].culprits) == (3, [2])
