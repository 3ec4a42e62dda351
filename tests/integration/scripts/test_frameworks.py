"""Frameworks take their GPU path under the swap: they shard, and get the ranks they ask for."""

import json
from pathlib import Path

import pytest
import torch

from ddpkit.cli import main
from tests.integration.corpus.verdicts import assert_clean, assert_verdict

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="no FSDP2 on the CPU")
def test_trainer_shards_with_fsdp(launch):
    program = PROGRAMS / "sharded_trainer.py"
    options = json.dumps({"fsdp": True, "fsdp_config": {"state_dict_type": "FULL_STATE_DICT"}})
    assert_verdict(launch(program, 2, [options]), program)

    assert_clean(world := launch(program, 2, [options, "--fixed"]))
    assert "2 ranks on gloo, FSDP, " in world.diagnose().notes[0]


@pytest.mark.parametrize(("strategy", "wrapper"), [("fsdp", "FSDP"), ("ddp_spawn", "DDP")])
def test_lightning_gets_a_rank_for_each_device(capsys, strategy, wrapper):
    command = ["run", "--backend=gloo", "--json=-", str(PROGRAMS / "lightning_strategy.py")]
    assert main([*command, strategy]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["kind"], finding["cause"]["line"]) == ("collective-mismatch", 20)

    assert main([*command, strategy, "--fixed"]) == 0
    out, err = capsys.readouterr()
    assert f"2 ranks on gloo, {wrapper}, " in json.loads(out)["notes"][0]
    assert (json.loads(out)["warnings"], "training has finished" in err) == ([], True)
