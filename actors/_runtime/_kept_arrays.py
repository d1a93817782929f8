"""Finding and copying the rows of a batch whose array the service has kept, and so may reuse."""

from __future__ import annotations

import collections
import sys
from typing import Any

_DLPACK_HOST = 1, 3  # Plain and pinned memory.


def is_on_host(array: Any) -> bool:
    try:
        return array.__dlpack_device__()[0] in _DLPACK_HOST
    except Exception:  # It is spread over several devices.
        return False


def _base_of(array: object) -> object:
    return getattr(array, "base", getattr(array, "_base", None))


def shares_base(array: object, views: int = 1) -> bool:
    """Whether it is a view of an array that something refers to, besides that many views."""
    base, only_here = _base_of(array), object()
    own = views if hasattr(array, "base") else 1  # PyTorch's views share one reference.
    return base is not None and sys.getrefcount(base) > sys.getrefcount(only_here) + own


def views_of_kept(rows: list[Any]) -> list[Any]:
    """Those of the rows, or of their members, that are views of an array that is kept."""
    parts = rows
    if not (kinds := set(map(type, rows))).isdisjoint((tuple, list, dict)):
        parts = [part for row in rows for part in _members(row)]
        kinds = set(map(type, parts))
    if not (arrays := {kind for kind in kinds if hasattr(kind, "__dlpack__")}):
        return []
    by_base = collections.defaultdict[int, dict[int, Any]](dict)
    for part in parts:
        if type(part) in arrays and type(_base_of(part)) is not int:  # As a Buffer's address is.
            by_base[id(_base_of(part))][id(part)] = part  # A name for it would count as a keeper.
    kept = [one for one in by_base.values() if shares_base(next(iter(one.values())), len(one))]
    return [view for views in kept for view in views.values()]


def _members(row: Any) -> Any:
    """A list is taken to hold one kind, since a long one of numbers is the usual row."""
    if type(row) is list:
        return row if row and hasattr(type(row[0]), "__dlpack__") else ()
    return row.values() if type(row) is dict else row if type(row) is tuple else (row,)


def with_copies(ids: set[int], rows: list[Any]) -> list[Any]:
    def copied(part: Any) -> Any:
        return copy_of(part) if id(part) in ids else part

    def rebuilt(row: Any) -> Any:
        if type(row) is dict:
            return {key: copied(part) for key, part in row.items()}
        return type(row)(map(copied, row)) if type(row) in (tuple, list) else copied(row)

    return list(map(rebuilt, rows))


def copy_of(array: Any) -> Any:
    copy = getattr(array, "clone", None) or getattr(array, "copy", None)
    return array if copy is None else copy()
