"""Following dependencies, between values or between symbols."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def reachable(starts: Iterable[T], edges: Mapping[T, Iterable[T]]) -> set[T]:
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(edges.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found
