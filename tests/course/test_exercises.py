"""Each check, on real ranks, against the very code that its notebook shows."""

import pytest

import ddpkit
from ddpkit import lessons
from ddpkit.lessons.checking import EXERCISES
from tests.course.notebooks import fenced, lesson_of, rank_code
from tests.helpers import pids, states

# The kind that the starter gives, and words from the reason why the tempting fix fails.
EXPECTED = {
    "synced-logging": ("collective-mismatch", "A barrier cannot stand in"),
    "slow-evaluation": ("slow-rank", "wait just as long in their next collective"),
    "rank0-validation": ("slow-rank", "It only moves the wait"),
    "rank0-save": ("wait-cycle", "no timeout is long enough"),
    "skipped-syncbn": ("collective-mismatch", "never for a layer's own collective"),
    "caught-error": ("slow-rank", "left the iteration alone"),
    "uneven-data": ("missing-collective", "The barrier meets another rank's gradient bucket"),
    "early-stop": ("missing-collective", "every rank must hear the decision"),
    "skipped-batch": ("missing-collective", "hold NaN or inf"),
    "accumulation": ("missing-collective", "end with different weights"),
    "buffer-broadcast": ("collective-mismatch", "The broadcast is still there"),
    "ragged-gather": ("argument-mismatch", "got 12 values, and the ranks hold 11"),
    "group-creation": ("group-mismatch", "the order must be the same on every rank"),
    "send-order": ("wait-cycle", "The cycle only changed direction"),
}


class Learner:
    """One world for all attempts at an exercise, as in a notebook."""

    def __init__(self, exercise, world):
        self.exercise, self.world = exercise, world
        self.cells = lesson_of(exercise)
        self.program = "\n".join(
            rank_code(source) for id, source in self.cells.items() if id.startswith("program")
        )
        self.solutions = list(map(rank_code, fenced(self.cells[f"{exercise}-solutions"], "python")))

    def cell(self, role):
        return rank_code(self.cells[f"{self.exercise}-{role}"])

    def attempt(self, code, edit=lambda source: source):
        for source in self.program, code:
            self.world.run(edit(source))
            assert set(states(self.world)) == {"idle"}
        return lessons.check(self.world, self.exercise)


def start(exercise):
    spawned = {}
    exec(lesson_of(exercise)["spawn"], spawned)
    return Learner(exercise, spawned["world"])


@pytest.fixture(scope="module", params=EXERCISES)
def learner(request):
    learner = start(request.param)
    yield learner
    learner.world.close()


def test_the_starter_fails_and_keeps_the_verdict_folded(learner, capsys):
    feedback = learner.attempt(learner.cell("starter"))

    cause = feedback.report.findings[0]
    assert feedback.passed is False
    assert cause.kind == EXPECTED[learner.exercise][0]
    assert cause.kind not in repr(feedback) + capsys.readouterr().out
    assert cause.kind not in feedback._repr_html_().partition("<details")[0]


def test_the_tempting_fix_fails_with_its_reason(learner):
    feedback = learner.attempt(learner.cell("tempting"))

    assert feedback.passed is False
    assert EXPECTED[learner.exercise][1] in repr(feedback)


def test_every_solution_passes_without_a_restart(learner):
    before = pids(learner.world)
    assert len(set(learner.solutions)) >= 2

    for solution in learner.solutions:
        feedback = learner.attempt(solution)
        assert feedback.passed, feedback
    assert pids(learner.world) == before


def test_deleting_the_training_fails(learner):
    entry = EXERCISES[learner.exercise].trials[0].source.partition("(")[0]
    feedback = learner.attempt(f"def {entry}(*args, **kwargs): pass")

    assert feedback.passed is False
    assert "training is missing" in feedback.headline


def test_a_solution_that_learns_nothing_fails(learner):
    def without_steps(source):
        return source.replace("optimizer.step()", "pass")

    feedback = learner.attempt(learner.solutions[0], without_steps)

    assert feedback.passed is False
    assert "training is missing" in feedback.headline


@pytest.mark.parametrize(
    ("exercise", "code", "reason"),
    [
        ("synced-logging", "def mean_loss(loss): return loss", "the ranks' mean is"),
        ("slow-evaluation", "def after_epoch(epoch): evaluate(epoch, 0)", "epoch 0, split 1-8"),
        ("rank0-validation", "def validate(): score(0)", "1 image got a score"),
        ("rank0-validation", "def validate(): 1 / 0", "ZeroDivisionError"),
        ("rank0-validation", "del train", "name 'train' is not defined"),
        ("rank0-save", "def checkpoint(i): save(i)", "written 8 times over"),
        ("rank0-save", "def checkpoint(i): rank or write(i, shard)", "lacks 28 of"),
        (
            "skipped-syncbn",
            "def total_loss(model, x, _): return sum(y.pow(3).mean() for y in model(x, True))",
            "box_loss ran on 0 of the 15",
        ),
        (
            "uneven-data",
            "whole = train\ndef train(batches): whole(batches[:3])",
            "took 3 optimizer steps",
        ),
        (
            "early-stop",
            "until = train_until\ndef train_until(_): until(lambda i: False)",
            "took 20 steps",
        ),
        (
            "skipped-batch",
            "whole = train\ndef train(batches): whole(batches[:1] + batches[2:])",
            "get stuck",
        ),
        (
            "accumulation",
            "whole = accumulate\ndef accumulate(texts): whole([t.repeat(4, 1) for t in texts])",
            "nothing is accumulated",
        ),
        ("buffer-broadcast", "def validate(model): pass", "called accuracy 0 times"),
        ("ragged-gather", "def gather_all(values): return values", "rank 0 got 3 values"),
        ("group-creation", "def my_group(): return None", "all four ranks train one model"),
        ("send-order", "def pass_on(batch): return batch", "did not give rank 0 the tensor"),
        (
            "uneven-data",
            "DDP = lambda model: model",
            "end with different weights",
        ),
    ],
)
def test_dodging_the_task_fails(exercise, code, reason):
    learner = start(exercise)
    with learner.world:
        feedback = learner.attempt(code)

        assert feedback.passed is False
        assert reason in repr(feedback)
        assert set(states(learner.world)) == {"idle"}


@pytest.mark.parametrize(
    ("exercise", "code"),
    [
        ("rank0-save", "def checkpoint(i): write(i, weights={'part': shard.reshape(2, 2)})"),
        ("synced-logging", "def mean_loss(x): dist.all_reduce(x); return x.reshape(1) / 4"),
        (
            "skipped-syncbn",
            "def wrap(): return DDP(Detector(), find_unused_parameters=True)\n"
            "def total_loss(model, images, boxes):\n"
            "    classes, predicted = model(images, True)\n"
            "    return classes.pow(3).mean() + (len(boxes) and box_loss(predicted, boxes))",
        ),
    ],
)
def test_a_valid_fix_that_no_notebook_shows_passes(exercise, code):
    learner = start(exercise)
    with learner.world:
        feedback = learner.attempt(code)
        assert feedback.passed, feedback


@pytest.mark.parametrize(
    ("handler", "passes", "words"),
    [
        ("raise SystemExit(1)", True, "SystemExit"),
        ("raise RuntimeError('too crowded')", True, "too crowded"),
        ("pass", False, "UnboundLocalError"),
        ("import os; os._exit(1)", False, "Rank 3 cannot be unwound"),
    ],
)
def test_ways_to_end_the_job(handler, passes, words):
    learner = start("caught-error")
    with learner.world:
        feedback = learner.attempt(learner.cell("starter").replace("ddpkit.sleep(86_400)", handler))

        assert feedback.passed is passes
        assert words in repr(feedback)


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr("ddpkit.lessons.running.LONGEST_RUN", 0.5)
    learner = start("synced-logging")
    with learner.world:
        feedback = learner.attempt("def train():\n    while True: pass")

        assert "had not ended" in feedback.headline
        assert set(states(learner.world)) == {"idle"}


def test_bad_arguments_are_named(spawn):
    with pytest.raises(ddpkit.UsageError, match=r"no exercise 'b'.*rank0-validation"):
        lessons.check(spawn(1), "b")
    with pytest.raises(ddpkit.UsageError, match="needs 8 ranks, and the world has 1"):
        lessons.check(spawn(1), "rank0-save")
    with pytest.raises(ddpkit.UsageError, match="takes the world"):
        lessons.check("rank0-save", None)
