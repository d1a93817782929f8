"""Keeping other threads off a second service for part of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gpuactors._native import CallBase

from .._core import _waits
from ._entry import ServiceEntry
from ._locks import LockEntry


@contextlib.contextmanager
def holding(entry: ServiceEntry) -> Iterator[None]:
    """From inside a call on the same device. Only on the mutex kind is that not enough already."""
    if not isinstance(entry, LockEntry) or entry.lock is None:
        yield
        return
    request = CallBase(entry.lock)
    try:
        entry.lock.fair_lock.enter(request, False)
        _waits.wait(request, None)
        if request._failure is not None:
            raise entry.refusal()
        yield
    finally:
        entry.lock.fair_lock.leave(request)
