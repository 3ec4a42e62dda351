"""Running a learner's code, and judging it by its outcome."""

from dataclasses import replace

from ddpkit.api.world import World
from ddpkit.diagnosis import Report
from ddpkit.errors import StateError, UsageError
from ddpkit.lessons import pitfalls, reports
from ddpkit.lessons.exercise import Exercise, NotYet, Tally, Trial
from ddpkit.lessons.feedback import Feedback
from ddpkit.lessons.running import LONGEST_RUN, require_world, run_quietly
from ddpkit.trace import Trace
from ddpkit.trace.words import count, duration, name_ranks
from ddpkit.views.status import stand

EXERCISES = reports.EXERCISES | pitfalls.EXERCISES


def check(world: World, exercise: str) -> Feedback:
    """Run the functions that are defined on the ranks now, and say whether they solve `exercise`.

    It cancels what is running first, and leaves the ranks idle. Code that fails the check is
    reported, never raised.
    """
    require_world(world, "check")
    if exercise not in EXERCISES:
        raise UsageError(f"There is no exercise {exercise!r}. Choose from {', '.join(EXERCISES)}.")
    wanted = EXERCISES[exercise]
    if world.world_size != wanted.world_size:
        raise UsageError(
            f"This exercise needs {wanted.world_size} ranks, and the world has {world.world_size}. "
            "Rerun the lesson from its spawn cell."
        )

    achieved, warnings = [], None
    for trial in wanted.trials:
        trace, report = _attempt(world, wanted, trial)
        try:
            tallies = _collect(world)
            achieved.append(f"{trial.source}: {_judge(wanted, trial, trace, report, tallies)}")
        except NotYet as shortfall:
            reason, *details = shortfall.args
            return Feedback(
                passed=False,
                headline=f"Not yet: {reason}",
                lines=[*details, f"The check ran {trial.source}"],
                report=report if report.findings else None,
            )
        if report.warnings:
            warnings = replace(report, findings=[])
    return Feedback(passed=True, headline="Passed.", lines=achieved, report=warnings)


def _attempt(world: World, exercise: Exercise, trial: Trial) -> tuple[Trace, Report]:
    world.cancel()
    world.run(f"from ddpkit.lessons import probe as _probe; _probe.attach({exercise.watched!r})")
    run_quietly(world, f"{trial.source};")
    return world.snapshot(), world.diagnose()


def _collect(world: World) -> list[Tally]:
    try:
        world.cancel()
    except StateError as error:
        raise NotYet(
            "the ranks cannot go on. Rerun the lesson from its spawn cell.", str(error)
        ) from None
    return [world.eval("_probe.detach()", rank) for rank in range(world.world_size)]


def _judge(
    exercise: Exercise, trial: Trial, trace: Trace, report: Report, tallies: list[Tally]
) -> str:
    errors = {rank.rank: rank.failure.summary for rank in trace.ranks if rank.failure}
    if errors and all(error.startswith(trial.may_raise) for error in errors.values()):
        return f"{name_ranks(errors)} would end the job with {errors[min(errors)]}"
    _require_clean_end(exercise, trace, report)
    trained = _require_training(exercise, trial, tallies)
    return f"{trained} {trial.goal(tallies)}" if trial.goal else trained


def _require_clean_end(exercise: Exercise, trace: Trace, report: Report) -> None:
    if failed := [rank.rank for rank in trace.ranks if rank.failure]:
        raise NotYet("the code raised an error.", *stand(trace, failed))
    if report.findings:
        cause = report.findings[0]
        seen = {(cause.kind, mark.op) for mark in cause.sites}
        remarks = [remark for key, remark in exercise.remarks.items() if key in seen]
        symptom = "the timeout expires." if cause.kind == "slow-rank" else "the ranks get stuck."
        raise NotYet(symptom, *remarks[:1], *stand(trace))
    if any(rank.state != "idle" for rank in trace.ranks):
        raise NotYet(f"the code had not ended after {duration(LONGEST_RUN)}.", *stand(trace))
    if behind := [rank.rank for rank in trace.ranks if rank.queue]:
        raise NotYet(f"{name_ranks(behind)} left an async collective unfinished.")


def _require_training(exercise: Exercise, trial: Trial, tallies: list[Tally]) -> str:
    if broken := [rank for rank, tally in enumerate(tallies) if not tally.finite]:
        raise NotYet(f"nothing hangs, but the weights on {name_ranks(broken)} hold NaN or inf.")
    fewest = min(tally.steps for tally in tallies)
    if fewest < trial.steps:
        idle = [rank for rank, tally in enumerate(tallies) if tally.steps == fewest]
        raise NotYet(
            f"nothing hangs, but training is missing: {name_ranks(idle)} took "
            f"{count(fewest, 'optimizer step')} that changed a weight, and "
            f"{count(trial.steps, 'is', 'are')} needed."
        )
    for replica in exercise.replicas:
        if len({tallies[rank].weights for rank in replica}) > 1:
            raise NotYet(
                f"nothing hangs, but {name_ranks(replica)} end with different weights.",
                "DDP averages gradients, never weights. The copies stay equal only if every rank "
                "steps with the same averaged gradients.",
            )
    return f"{count(fewest, 'optimizer step')}, and the weights agree."
