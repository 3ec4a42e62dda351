"""Sorting ranks into sides, and which side is outvoted."""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group items by `key`, the largest group first."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return sorted(groups.values(), key=len, reverse=True)


def minority(sides: Iterable[Collection[int]]) -> list[int]:
    """All but the largest side. With an even split there is no one to blame."""
    *rest, largest = sorted(sides, key=len)
    if not rest or len(rest[-1]) == len(largest):
        return []
    return sorted(rank for side in rest for rank in side)
