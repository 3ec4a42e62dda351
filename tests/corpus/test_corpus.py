"""Every kind of hang that people report, its fixed twin, and correct programs that look wrong.

A buggy program's docstring starts with the expected kind and culprits, and `# ranks 1,2` marks a
line that the finding must show for just those ranks. `--fixed` makes it the twin. The programs
named `using_*` each plant a hang in one feature of torch, or in one framework.
"""

from pathlib import Path

import pytest

import ddpkit
from tests.corpus.verdicts import assert_clean, assert_verdict

PROGRAMS = sorted((Path(__file__).parent / "programs").glob("*.py"))
CORRECT = [path for path in PROGRAMS if path.stem.startswith("correct_")]
BUGGY = [path for path in PROGRAMS if path not in CORRECT and path.stem != "job"]


def each(paths):
    return pytest.mark.parametrize("program", paths, ids=lambda path: path.stem)


def launch(program, *args):
    nproc = 3 if program.stem.startswith("using_") else 4  # each rank imports the framework
    return ddpkit.launch(program, nproc, args, backend="gloo", fast_forward=True)


@each(BUGGY)
def test_the_bug_is_named_with_its_rank_and_line(program):
    with launch(program) as world:
        assert_verdict(world, program)


@each(BUGGY)
def test_its_fixed_twin_has_no_finding(program):
    with launch(program, "--fixed") as world:
        assert_clean(world)


@each(CORRECT)
def test_a_correct_program_has_no_finding(program):
    with launch(program) as world:
        assert_clean(world)
