"""Keeping other threads off a second service for part of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gpuactors._native import Outcome

from .._core import _waits
from ._entry import Slot
from ._locks import LockSlot


@contextlib.contextmanager
def holding(slot: Slot) -> Iterator[None]:
    """From inside a call on the same device. Only on the mutex kind is that not enough already."""
    if not isinstance(slot, LockSlot) or slot.lock is None:
        yield
        return
    request = Outcome(slot.lock)
    try:
        slot.lock.gate.enter(request, False)
        _waits.wait(request, None)
        if request._failure is not None:
            raise slot.refusal()
        yield
    finally:
        slot.lock.gate.leave(request)
