"""The open worlds of this process."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from ddpkit import notebook

if TYPE_CHECKING:
    from ddpkit.control.world import World

# Each with the cell that spawned it, and that run's number. A world that nothing else refers to is
# closed, except the newest: `%%ranks` can reach that one without a name.
_worlds: weakref.WeakKeyDictionary[World, tuple[str | None, int | None]] = (
    weakref.WeakKeyDictionary()
)
_newest: list[World] = []


def add(world: World) -> None:
    _worlds[world] = (notebook.cell_identity(), notebook.cell_number())
    _newest[:] = [world]


def remove(world: World) -> None:
    _worlds.pop(world, None)
    _newest[:] = list(_worlds)[-1:]


def newest() -> World | None:
    return _newest[0] if _newest else None


def left_by_this_cell() -> list[World]:
    """Worlds from earlier runs of the running cell. Its output can keep them from the collector."""
    cell, number = notebook.cell_identity(), notebook.cell_number()
    return [world for world, (by, at) in _worlds.items() if cell and by == cell and at != number]
