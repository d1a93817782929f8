"""Finding and copying the rows of a batch whose array the service has kept, and so may reuse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_DLPACK_HOST = 1, 3  # Plain and pinned memory.
# Each picks, from arrays of one type, those whose memory another array has too.
kept_view_finders: list[Callable[[list[Any]], list[Any]]] = []


def is_on_host(array: Any) -> bool:
    try:
        return array.__dlpack_device__()[0] in _DLPACK_HOST
    except Exception:  # It is spread over several devices.
        return False


def views_of_kept(rows: list[Any]) -> list[Any]:
    """Those of the rows, or of their members, that are views of an array that is kept."""
    parts = rows
    if not (kinds := set(map(type, rows))).isdisjoint((tuple, list, dict)):
        parts = [part for row in rows for part in _members(row)]
        kinds = set(map(type, parts))
    views = []
    for kind in kinds:
        if hasattr(kind, "__dlpack__"):
            for find in kept_view_finders:
                views += find([part for part in parts if type(part) is kind])
    return views


def _members(row: Any) -> Any:
    """A list is taken to hold one kind, since a long one of numbers is the usual row."""
    if type(row) is list:
        return row if row and hasattr(type(row[0]), "__dlpack__") else ()
    return row.values() if type(row) is dict else row if type(row) is tuple else (row,)


def with_copies(ids: set[int], rows: list[Any]) -> list[Any]:
    copies: dict[int, Any] = {}

    def copied(part: Any) -> Any:
        if id(part) in ids and id(part) not in copies:
            copies[id(part)] = copy_of(part)
        return copies.get(id(part), part)

    def rebuilt(row: Any) -> Any:
        if type(row) is dict:
            return {key: copied(part) for key, part in row.items()}
        return type(row)(map(copied, row)) if type(row) in (tuple, list) else copied(row)

    return list(map(rebuilt, rows))


def copy_of(array: Any) -> Any:
    copy = getattr(array, "clone", None) or getattr(array, "copy", None)
    return array if copy is None else copy()
