import pytest

import ddpkit
from ddpkit import lessons
from tests.course.notebooks import lesson_of, rank_code
from tools.refresh_notebooks import NOTEBOOKS

LOG = NOTEBOOKS / "logs" / "rank0-validation.log"


def test_the_verdict_opens_only_for_a_prediction(world):
    world.run("dist.barrier() if rank == 2 else dist.all_reduce(torch.ones(1))")

    hidden = lessons.verdict(world)
    assert "rank 2" not in repr(hidden)
    assert "rank 2" not in hidden._repr_html_().partition("<details")[0]
    assert "rank 2 called barrier" in hidden._repr_html_()

    assert lessons.verdict(world, 2).passed
    assert lessons.verdict(world, "nobody").passed is False
    wrong = lessons.verdict(world, 0)
    assert wrong.passed is False
    assert "You predicted rank 0, and the verdict names rank 2" in repr(wrong)
    assert "rank 2 called barrier" in repr(wrong)
    for unasked in repr(wrong), wrong._repr_html_().partition("<details")[0]:
        assert [word for word in ("cause:", "likely:", "help:") if word in unasked] == []
    assert "help:" in wrong._repr_html_()
    with pytest.raises(ddpkit.UsageError, match="no rank 4"):
        lessons.verdict(world, 4)


def test_an_even_split_names_nobody(world):
    world.run("dist.barrier() if rank < 2 else dist.all_reduce(torch.ones(1))")
    assert lessons.verdict(world, "nobody").passed
    assert lessons.verdict(world, 0).passed is False


def test_without_a_hang_there_is_nothing_to_compare(world):
    assert "Nothing is stuck" in lessons.verdict(world, 0).headline
    with pytest.raises(ddpkit.StateError, match="no live rank 1 is waiting"):
        lessons.beside(world, LOG)


def test_the_lessons_count_of_ddps_calls_gives_the_logs_seq(spawn):
    def completed_after(iterations):
        return 6 + 8 * (iterations - 1)

    world = spawn(4, fast_forward=True)
    world.run(rank_code(lesson_of("rank0-validation")["program"]) + "\ntrain()")

    live, logged = world.diagnose().timeouts[0], ddpkit.explain(LOG).timeouts[0]
    assert live.last_completed == completed_after(3)
    assert logged.last_completed == completed_after(10_000)
