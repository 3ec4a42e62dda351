"""Lets a record show itself without importing the views until someone looks at it."""

from importlib import import_module
from typing import ClassVar


class Displayed:
    """Shown by the functions `text` and `html` of the module `ddpkit.views.<view>`."""

    _view: ClassVar[str]

    def __init_subclass__(cls, view: str | None = None) -> None:
        if view:
            cls._view = f"ddpkit.views.{view}"

    def __repr__(self) -> str:
        return str(import_module(self._view).text(self))

    def _repr_html_(self) -> str:
        return str(import_module(self._view).html(self))
