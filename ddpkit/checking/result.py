"""What a check returns, and the words for it."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from html import escape
from textwrap import fill
from typing import Any

from ddpkit.checking.trials import Trial
from ddpkit.control.schedule import Schedule
from ddpkit.control.settings import Settings
from ddpkit.diagnosis import Report
from ddpkit.diagnosis.queues.sides import describe, place
from ddpkit.trace import Collective
from ddpkit.trace.words import count, duration, name_ranks
from ddpkit.wire.messages import Script

_KINDS = {
    "undisturbed": "undisturbed",
    "fresh": "with a different hash seed on each rank",
    "site": "with one rank slow around its collectives",
    "clock": "with one rank slow where it reads a clock",
    "random": "with random delays",
}

UNPROVEN = (
    "A pass does not prove the program free of hangs. It says nothing of other data, other world "
    "sizes, branches that these runs did not take, longer delays, or a race on a file that an "
    "earlier run left in place."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class CheckResult(Report):
    """A report that is true if the check passed."""

    passed: bool
    verdict: str
    runs: int
    schedule: Schedule | None = None  # of the run that failed
    replay: str = ""  # how to see that run again
    longest_wait: Collective | None = None  # by its share of the timeout, in the undisturbed run

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [fill(self.verdict, 100), super().__repr__(), self.replay]))

    def _repr_html_(self) -> str:
        replay = f"<pre>{escape(self.replay)}</pre>" if self.replay else ""
        return f"<p><b>{escape(self.verdict)}</b></p>{super()._repr_html_()}{replay}"

    def to_dict(self) -> dict[str, Any]:
        wait = self.longest_wait
        summary = {
            "passed": self.passed,
            "verdict": self.verdict,
            "runs": self.runs,
            "schedule": self.schedule and asdict(self.schedule)["moves"],
            "longest_wait": wait and {"seconds": wait.waited, "timeout": wait.timeout},
        }
        return super().to_dict() | {"check": summary}


def tell_pass(done: Sequence[Trial], left: Sequence[Trial], cut_short: int) -> str:
    kinds = Counter(trial.kind for trial in done)
    tried = ", ".join(f"{number} {_KINDS[kind]}" for kind, number in kinds.items())
    notes = [f"Passed {count(len(done), 'run')}: {tried}."]
    if left:
        notes.append(f"The budget ran out with {count(len(left), 'run')} still to try.")
    slow = {trial.delays[0].rank for trial in done if trial.kind == "site"}
    if never := {trial.delays[0].rank for trial in left if trial.kind == "site"} - slow:
        notes.append(f"{name_ranks(never, 'was', 'were').capitalize()} never made slow.")
    elif slow and not cut_short:
        notes.append("Each rank was slow at every site.")
    if cut_short:
        runs = count(cut_short, "more run")
        notes.append(f"In {runs}, a delay of the check's own ran a timeout out.")
    return " ".join(notes)


def tell_wait(call: Collective) -> str:
    assert call.waited is not None
    assert call.timeout is not None
    share = call.waited / call.timeout
    return (
        f"Undisturbed, the longest wait used {'under 1%' if share < 0.01 else f'{share:.0%}'} of "
        f"its {duration(call.timeout)} timeout: rank {call.rank} waited {duration(call.waited)} in "
        f"{describe(call)} ({place(call)})."
    )


def tell_failure(trial: Trial, run: int, stopped_after: float | None) -> str:
    how = f"with a {trial.delays[0]!r}" if len(trial.delays) == 1 else _KINDS[trial.kind]
    if stopped_after is None:
        return f"Failed on run {run}, {how}."
    return (
        f"Did not pass: run {run}, {how}, was stopped after {duration(stopped_after)}. "
        "It may only need a larger budget."
    )


def tell_replay(trial: Trial, settings: Settings, script: Script | None) -> str:
    nproc = settings.world_size
    if script is None:
        world = f"ddpkit.spawn({nproc}{', fast_forward=True' * trial.fast_forward})"
        return f"To replay it:\n  {world}.replay(result.schedule, code)" if trial.delays else ""
    command = ["ddpkit", "run", "--nproc-per-node", str(nproc)]
    for delay in trial.delays:
        where = f"{delay.place.file}:{delay.place.line}"
        command += ["--delay", f"{delay.rank}:{where}:{delay.seconds:g}:every"]
    command += ["--timeout", f"{settings.timeout:g}"] * settings.overrides_timeouts
    command += ["--fast-forward"] * trial.fast_forward + ["--no-cpu-swap"] * (not script.cpu_swap)
    command += ["--pass-local-rank"] * script.pass_local_rank
    command += ["--fresh-interpreters"] * (trial.kind == "fresh")
    command += ["-m", script.module, *script.argv[1:]] if script.module else script.argv
    return f"To replay it:\n  {shlex.join(command)}"
