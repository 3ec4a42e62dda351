import pytest

from tests.integration.causes.mutation import PROGRAMS, judge, mutant


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_the_programs_are_healthy(four, program):
    assert four.report(program.read_text()).findings == []


@pytest.mark.parametrize("seed", range(40))
def test_the_planted_line_is_named_or_the_fault_does_not_hang(two, four, seed):
    world = (two, four)[seed % 2].world
    planted = mutant(seed, world.world_size)
    outcome, report = judge(world, planted)
    assert outcome in ("right", "harmless", "crashed"), (
        f"{planted.kind} at {planted.line}\n{report}"
    )
