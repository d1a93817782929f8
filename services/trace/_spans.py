"""What a trace is made of. Times are those of `time.monotonic_ns`."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ...actors import DeviceId


class StreamId(NamedTuple):
    device: DeviceId
    number: int


class Span(NamedTuple):
    """A Python call or a device command. Threads go by their `ThreadState.serial`."""

    name: str
    sender: int
    place: int | StreamId  # The thread or the stream that ran it.
    sent: int
    start: int
    end: int
    service: str | None = None
    outcome: str | None = None  # Only of a call that did not return.


class Thread(NamedTuple):
    name: str
    device: DeviceId | None = None  # Whose runner it is.


class Spans:
    """Keeps the first so many. Any thread may add one, and none waits for another."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._offered = itertools.count()
        self._kept: list[Span] = []

    def add(self, span: Span) -> None:
        if next(self._offered) < self._limit:
            self._kept.append(span)

    def take(self) -> tuple[list[Span], int]:
        """Those kept, and how many were not. Call it once."""
        kept, self._kept = self._kept, []
        return kept, max(next(self._offered) - self._limit, 0)
