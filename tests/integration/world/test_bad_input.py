import asyncio
import threading

import pytest

import ddpkit
from tests.helpers import states

LOCK = threading.Lock()


def locked():
    lock = LOCK
    return lambda: lock


WRONG_CALLS = {
    "There is no rank 4: this world has ranks 0-3": lambda w: w.run("1", ranks=[0, 4]),
    "There is no rank -1": lambda w: w.step(-1),
    "There is no rank 9": lambda w: w.pause("0-9"),
    "There is no rank '0'": lambda w: w.eval("1", rank="0"),
    "There is no rank 7": lambda w: w.delay(7, 1),
    "does not name ranks": lambda w: w.resume("3-1"),
    "No rank was named": lambda w: w.run("1", ranks=[]),
    "zero or more seconds, such as 30, not -1": lambda w: w.delay(0, -1),
    "not nan": lambda w: w.delay(0, float("nan")),
    "counts from 1, not 0": lambda w: w.delay(0, 1, before=0),
    "already issued seq 1.*before=2": lambda w: w.delay(0, 1, before=1),
    "no op 'allreduce'": lambda w: w.run_to(op="allreduce"),
    "FILE:LINE": lambda w: w.delay(0, 1, line="train.py"),
    "not both": lambda w: w.delay(0, 1, before=5, line=3),
    "not 'explode'": lambda w: w.inject("explode", 0),
    r"SyntaxError in run \[2\], line 2.*Nothing was run": lambda w: w.run("x = 2\nif x"),
    "'return' outside function": lambda w: w.run("return 1"),
    "source text or a function, not a NoneType": lambda w: w.run(None),
    "missing a required argument: 'data'": lambda w: w.run(lambda rank, data: 0),
    "global that it uses, cannot be pickled": lambda w: w.run(locked()),
    "lock cannot be pickled.*on the ranks instead": lambda w: w.push(x=2, lock=LOCK),
    "not the name of a variable": lambda w: w.set("a.b", 1),
}


@pytest.fixture(scope="module")
def shared():
    with ddpkit.spawn(4, backend="gloo") as world:
        world.run("x = 1; dist.barrier()")
        yield world


@pytest.mark.parametrize("message", WRONG_CALLS)
def test_a_wrong_call_names_its_cause_and_changes_nothing(shared, message):
    with pytest.raises(ddpkit.UsageError, match=message):
        WRONG_CALLS[message](shared)
    assert states(shared) == ["idle"] * 4
    assert (shared.eval("x"), shared.faults) == (1, [])


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("nothing", "NameError: name 'nothing' is not defined"),
        ("x +", "SyntaxError"),
        ("(i for i in [])", r"a generator cannot be pickled.*repr\("),
        ("dist.barrier()", "calls barrier, which would put one rank out of step"),
        ("dist.new_group()", "calls new_group"),
    ],
)
def test_an_expression_that_fails_says_why(shared, expression, cause):
    with pytest.raises(ddpkit.RankError, match=cause):
        shared.eval(expression, 2)
    assert shared.snapshot().ranks[2].last_seq == {"default": 1}


def test_an_expression_has_a_deadline(shared):
    with pytest.raises(ddpkit.StateError, match=r"no answer in 0\.1 s"):
        shared.eval("__import__('threading').Event().wait()", timeout=0.1)
    assert shared.eval("x") == 1


def test_a_cell_for_stuck_ranks_says_what_they_are_stuck_on(world):
    world.run("if rank: dist.barrier()")
    with pytest.raises(ddpkit.StateError) as error:
        world.run("ran = True")
    assert "ranks 1-3: waiting in barrier (default group, seq 1), for rank 0" in str(error.value)
    assert "world.cancel()" in str(error.value)
    assert world.eval("'ran' in globals()", 0) is False


def test_every_call_after_close_says_so(world):
    fault = world.delay(0, 1)
    schedule = world.schedule()
    world.close()
    world.close()
    calls = [
        *(world.step, world.step_line, world.pause, world.resume, world.run_to, world.wait),
        *(world.run_to_divergence, world.snapshot, world.queues, world.diagnose, world.cancel),
        *(world.restart, world.schedule, world.push),
        lambda: world.faults,
        lambda: world.run("1"),
        lambda: world.eval("1"),
        lambda: world.set("x", 1),
        lambda: world.delay(0, 1),
        lambda: world.remove(fault),
        lambda: world.replay(schedule, "1"),
        lambda: asyncio.run(world.settled()),
    ]
    for call in calls:
        with pytest.raises(ddpkit.StateError, match=r"closed.*ddpkit\.spawn"):
            call()
