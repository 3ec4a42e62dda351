"""Errors that ddpkit raises. Each message names the cause and the right call."""

from ddpkit.escapes import escaped


class _Plain:
    def _render_traceback_(self) -> list[str]:
        # IPython's hook: ddpkit's own frames would only bury the message.
        return [f"{type(self).__name__}: {self}"]


class Interrupted(_Plain, KeyboardInterrupt):
    """The user stopped waiting for the ranks."""


class DdpkitError(_Plain, Exception):
    """The base of every error that ddpkit raises."""

    def __str__(self) -> str:
        return escaped(super().__str__())


class UsageError(DdpkitError, ValueError):
    """An argument is wrong. Nothing was changed."""


class StateError(DdpkitError, RuntimeError):
    """The call does not fit the state that the world is in."""


class InternalError(StateError):
    """ddpkit itself has failed. Nothing that it says of these ranks can be trusted any more."""


class RankError(DdpkitError, RuntimeError):
    """Code raised on a rank."""


class ReadError(DdpkitError, ValueError):
    """A log, dump or saved trace cannot be read."""


def describe_bug(where: str, traceback_text: str) -> str:
    """The words for an error in ddpkit's own code, so that no one looks for it in theirs."""
    return (
        f"This is a bug in ddpkit, not in your program. It happened {where}. "
        f"Please report it with this traceback:\n{escaped(traceback_text.rstrip())}"
    )
