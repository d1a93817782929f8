"""Collecting what each device's engine has timed."""

from __future__ import annotations

import contextlib
import time

from gpuactors._native import CallBase

from ...actors import ClosedError, Error
from ...actors.lowlevel import wait
from ..gpu import _server
from ..gpu._context._context import DeviceContext
from ._spans import Span, Spans, StreamId

_HANDOVER_SECONDS = 5  # For a closing device to store what it has already taken.
_GLANCE_SECONDS = 0.1  # What each device gets once another has used up the time.


class _Tap:
    """One device's recording. Its close and the trace's end may race to take it, and one wins."""

    def __init__(self, context: DeviceContext) -> None:
        self._unclaimed = [context]
        self.stored = CallBase()

    def take(self) -> tuple[list[Span], int] | None:
        try:
            context = self._unclaimed.pop()
        except IndexError:
            return None
        context.client.trace(0)
        rows, dropped = context.client.take_trace()
        streams = {row[2]: StreamId(context.device_id, row[2]) for row in rows}
        return [
            Span(name, sender, streams[stream], sent, start, end)
            for name, sender, stream, sent, _, start, end in rows
        ], dropped


class Commands:
    """The `Watcher` of devices. Their owners call it, so it takes no lock."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._taps: dict[DeviceContext, _Tap] = {}
        self._of_closed = Spans(limit)
        self._dropped: list[int] = []
        self._over = False

    def start(self) -> None:
        _server.watcher = self  # First, so that a device that opens just now is not missed.
        for context in _open_contexts():
            if not context.entry.closed._inherited:
                self.opened(context)

    def opened(self, context: DeviceContext) -> None:
        tap = _Tap(context)
        if self._taps.setdefault(context, tap) is tap:
            context.client.trace(self._limit)
            if self._over:
                context.client.trace(0)

    def closed(self, context: DeviceContext) -> None:
        if (tap := self._taps.get(context)) is None or (taken := tap.take()) is None:
            return
        spans, dropped = taken
        for span in spans:
            self._of_closed.add(span)
        if dropped:
            self._dropped.append(dropped)
        tap.stored._settle(None, None)
        del self._taps[context]

    def catch_up(self, seconds: float) -> list[str]:
        """Wait for the work sent so far, observing no failure. Names the devices still at it."""
        deadline = time.monotonic() + seconds
        return [
            str(context.device_id)
            for context in self._taps.copy()
            if not _finish(context, deadline)
        ]

    def stop(self) -> tuple[list[Span], int]:
        """The commands that have ended, and how many were dropped."""
        self._over = True
        _server.watcher = None
        taps = list(self._taps.copy().values())
        taken = [tap.take() for tap in taps]
        for tap, own in zip(taps, taken, strict=True):
            if own is None:
                tap.stored._wait(_HANDOVER_SECONDS)
        parts = [self._of_closed.take(), *filter(None, taken)]
        dropped = sum(self._dropped) + sum(count for _, count in parts)
        return [span for spans, _ in parts for span in spans], dropped


def _open_contexts() -> list[DeviceContext]:
    while True:
        with contextlib.suppress(RuntimeError):  # A device opened or closed during the walk.
            return list(_server.open_contexts)


def _finish(context: DeviceContext, deadline: float) -> bool:
    def left() -> float:
        return max(deadline - time.monotonic(), _GLANCE_SECONDS)

    try:
        try:
            # An internal task passes a full mailbox, and waits for a lock only until its time-out.
            end = context.entry.run_internal(context.fence, left())
        except ClosedError:
            end = context.entry.closed
        return wait(end, left())
    except TimeoutError:
        return False
    except Error:
        return context.entry.device.fault is not None  # Then nothing more will end there.
