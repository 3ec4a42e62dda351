"""Errors that ddpkit raises. Each message names the cause and the right call."""


class _Plain:
    def _render_traceback_(self) -> list[str]:
        # IPython's hook: ddpkit's own frames would only bury the message.
        return [f"{type(self).__name__}: {self}"]


class Interrupted(_Plain, KeyboardInterrupt):
    """The user stopped waiting for the ranks."""


class DdpkitError(_Plain, Exception):
    """The base of every error that ddpkit raises."""


class UsageError(DdpkitError, ValueError):
    """An argument is wrong. Nothing was changed."""


class StateError(DdpkitError, RuntimeError):
    """The call does not fit the state that the world is in."""


class RankError(DdpkitError, RuntimeError):
    """Code raised on a rank."""


class ReadError(DdpkitError, ValueError):
    """A log, dump or saved trace cannot be read."""
