"""A program that was written against any release keeps working."""

import json
import re

import pytest

from ddpkit.cli import main
from tests import samples
from tests.unit.interface import describe


@pytest.fixture(scope="module")
def current():
    return describe()


@pytest.fixture(params=sorted(samples.FOLDER.glob("interface-*.json")), ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_every_name_is_there_and_takes_the_same_arguments(released, current):
    assert released["names"].keys() - current["names"].keys() == set()
    for name, then in released["names"].items():
        now = current["names"][name]
        positional = [each for each in then if each.startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert set(then) <= set(now), name
        assert all(re.search("=|^VAR", each) for each in set(now) - set(then)), name


def test_every_error_is_caught_as_before(released, current):
    for name, bases in released["errors"].items():
        assert set(bases) <= set(current["errors"][name])


def test_every_flag_is_there(released, current):
    for command, flags in released["flags"].items():
        assert set(flags) <= set(current["flags"][command])


@pytest.mark.parametrize("command", ["run", "check"])
def test_the_flags_that_help_leaves_out_are_still_accepted(command, capsys):
    assert main([command, "--standalone", "--nnodes=1", "--nproc_per_node=2", "absent.py"]) == 2
    assert "Cannot read" in capsys.readouterr().err


def test_every_json_key_is_there(released, current):
    assert set(released["json"]) <= set(current["json"])
