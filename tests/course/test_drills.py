import pytest

import ddpkit
from ddpkit.lessons import Drill

KINDS = {
    "slow-rank",
    "missing-collective",
    "collective-mismatch",
    "argument-mismatch",
    "wait-cycle",
    "rank-failed",
}


def cause_of(drill):
    finding = drill.world.diagnose().findings[0]
    [culprit] = finding.culprits
    return culprit, finding.kind


def test_what_is_planted_is_what_the_queues_show_and_nothing_is_given_away(capsys):
    causes = set()
    for seed in 1, 2, 3, 5, 6, 9, 15, 25, 51:
        drill = Drill(seed)
        with drill.world:
            causes.add(cause := cause_of(drill))
            assert drill.answer(*cause).passed, seed
        out, err = capsys.readouterr()
        assert out.startswith("Started")
        assert (out.count("\n"), err) == (1, "")
    assert {kind for _, kind in causes} == KINDS
    assert len({rank for rank, _ in causes}) >= 4


def test_a_seed_gives_everyone_the_same_drill():
    drill = Drill(1)
    with drill.world:
        assert (drill.world.world_size, *cause_of(drill)) == (4, 0, "collective-mismatch")


def test_answers_are_marked_in_parts_even_after_a_cancel():
    drill = Drill(1)
    with drill.world:
        rank, kind = cause_of(drill)
        drill.world.cancel()

        wrong_kind = drill.answer(rank, "slow-rank")
        assert wrong_kind.passed is False
        assert "rank is right, and the kind is wrong" in wrong_kind.headline
        assert f"{kind}: " in repr(wrong_kind)
        assert "rank is wrong, and the kind is right" in drill.answer(rank + 1, kind).headline

        half = drill.answer(rank, None)
        assert (half.passed, half.report) == (None, None)
        with pytest.raises(ddpkit.UsageError, match="kind is one of slow-rank"):
            drill.answer(rank, "deadlock")
        with pytest.raises(ddpkit.UsageError, match="no rank 9"):
            drill.answer(9, kind)


def test_a_seed_is_a_whole_number():
    with pytest.raises(ddpkit.UsageError, match="whole number"):
        Drill("seven")
