"""Unwinding the ranks so that their groups stay usable.

First every rank stops issuing calls. Then all know the same votes, so they agree on which held
calls to launch and which to take back. Only when all have unwound do they accept calls again.
"""

from ddpkit.control.rank_set import RankSet
from ddpkit.diagnosis.queues.sides import describe, place
from ddpkit.diagnosis.queues.waits import Waits
from ddpkit.errors import StateError
from ddpkit.trace.words import name_ranks
from ddpkit.wire.messages import Cancel, CancelPhase

_PHASE_TIMEOUT = 3.0
_RESTART = "world.restart() starts fresh ranks; their variables are lost."


def freeze(ranks: RankSet) -> None:
    """Stop every rank from issuing calls. If they cannot be unwound, raise and change nothing."""
    for handle in ranks:
        if why := handle.unreachable:
            raise StateError(f"Rank {handle.rank} cannot be unwound ({why}). {_RESTART}")

    if silent := _failing(ranks, "freeze"):
        _failing(ranks, "thaw", timeout=0)
        raise StateError(
            f"{name_ranks(silent, 'does', 'do').capitalize()} not respond, so nothing was "
            f"cancelled. A long call into C may hold the GIL: try again when it is over. {_RESTART}"
        )
    waits = Waits(ranks.trace(brief=True))
    for rank in waits.ranks:
        for call in rank.queue:
            if call.state == "started" and not waits.need(call).met:
                _failing(ranks, "thaw")
                raise StateError(
                    f"In observe mode a call cannot be taken back, and rank {call.rank} has given "
                    f"{describe(call)} ({place(call)}) to the back end. {_RESTART}"
                )


def unwind(ranks: RankSet) -> bool:
    """Unwind frozen ranks, and say whether all of them accept calls again."""
    if stuck := _failing(ranks, "unwind"):
        raise StateError(
            f"{name_ranks(stuck).capitalize()} could not be unwound: the code is inside C, or "
            f"catches BaseException. Try world.cancel() again. {_RESTART}"
        )
    return not _failing(ranks, "realign")


def _failing(ranks: RankSet, phase: CancelPhase, timeout: float = _PHASE_TIMEOUT) -> list[int]:
    """Run one phase, and give the ranks that did not complete it."""
    answers = ranks.ask(ranks.everyone, Cancel(phase), timeout)
    return [rank for rank in ranks.everyone if rank not in answers or not answers[rank].value]
