"""Threads that do little but replay take turns, each of many replays.

Every replay lets go of the GIL, and handing that to another core costs more than the replay does.
A thread that has its turn meets no waiter, and queues enough to keep its stream busy meanwhile.
"""

from __future__ import annotations

import sys
import threading
import time

from .._random import is_in_pool_job

_TURN_SECONDS = 0.005  # As long as Python lets a thread keep the GIL.
_LONG_RUN = 64  # A shorter one would waste its turn.
_FEWEST_IN_A_TURN = 4  # So a thread whose replays are slow books only a part of the time.
_has_gil = getattr(sys, "_is_gil_enabled", lambda: True)
_booked_until = 0.0


class _Run:
    """One thread's latest calls, for as long as more time is spent in them than between them."""

    length, books_at = 0, _LONG_RUN
    surplus = last_ended = turn_ends = 0.0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.run = _Run()


_thread = _Thread()


def end_call(began: float) -> None:
    """Sleep until this thread's next turn, if it needs one."""
    global _booked_until
    run, now = _thread.run, time.monotonic()
    took = now - began
    run.surplus = min(run.surplus + took - (began - run.last_ended), _TURN_SECONDS)
    if run.surplus < 0:
        run.books_at = 2 if run.length >= _LONG_RUN else _LONG_RUN  # The next is likely as long.
        run.length, run.surplus = 0, took
    run.length, run.last_ended = run.length + 1, now
    if run.length < run.books_at or now + took < run.turn_ends:
        return
    run.books_at = run.length + _FEWEST_IN_A_TURN
    if _has_gil() and not is_in_pool_job():  # A job's replay may include a wait for the device.
        start = now if _booked_until == run.turn_ends else max(now, _booked_until)
        _booked_until = run.turn_ends = start + _TURN_SECONDS
        if start > now:
            time.sleep(start - now)
            run.last_ended = time.monotonic()
