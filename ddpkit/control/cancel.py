"""Unwinding the ranks so that their groups stay usable.

First every rank stops issuing calls. Then all know the same votes, so they agree on which held
calls to launch and which to take back. Only when all have unwound do they accept calls again.
"""

from typing import Literal

from ddpkit.control.crew import Crew
from ddpkit.diagnosis.sides import describe, place
from ddpkit.diagnosis.waits import Waits
from ddpkit.errors import StateError
from ddpkit.wire.messages import Cancel
from ddpkit.words import name_ranks

_PATIENCE = 3.0
_RESTART = "world.restart() starts fresh ranks; their variables are lost."


def unwind(crew: Crew) -> None:
    """The caller holds the lock."""
    for link in crew.links:
        if link.death or link.stopped_by:
            how = link.death.summary if link.death else f"stopped by {link.stopped_by}"
            raise StateError(f"Rank {link.rank} cannot be unwound ({how}). {_RESTART}")

    if silent := _failing(crew, "freeze"):
        _failing(crew, "thaw", timeout=0)
        raise StateError(
            f"{name_ranks(silent, 'does', 'do').capitalize()} not respond, so nothing was "
            f"cancelled. A long call into C may hold the GIL: try again when it is over. {_RESTART}"
        )
    waits = Waits(crew.trace(brief=True))
    for rank in waits.ranks:
        for call in rank.queue:
            if call.state == "started" and not waits.need(call).met:
                _failing(crew, "thaw")
                raise StateError(
                    f"In observe mode a call cannot be taken back, and rank {call.rank} has given "
                    f"{describe(call)} ({place(call)}) to the back end. {_RESTART}"
                )
    crew.unwinding = True
    if stuck := _failing(crew, "unwind"):
        raise StateError(
            f"{name_ranks(stuck).capitalize()} could not be unwound: the code is inside C, or "
            f"catches BaseException. Try world.cancel() again. {_RESTART}"
        )
    crew.unwinding = bool(_failing(crew, "realign"))


def _failing(
    crew: Crew, phase: Literal["freeze", "unwind", "realign", "thaw"], timeout: float = _PATIENCE
) -> list[int]:
    ranks = [link.rank for link in crew.links]
    answers = crew.ask(ranks, Cancel(phase), timeout)
    return [rank for rank in ranks if rank not in answers or not answers[rank].value]
