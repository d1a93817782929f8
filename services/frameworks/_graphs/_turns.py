"""Threads that do little but replay take turns, each of many replays.

Every replay lets go of the GIL, and handing that to another core costs more than the replay does.
A thread that has its turn meets no waiter, and queues enough to keep its stream busy until the next.
"""

from __future__ import annotations

import sys
import threading
import time

from .._random import is_in_pool_job

_TURN_SECONDS = 0.001
# A run is replays with less time between them than in them. A short one would waste its turn.
_LONG_RUN = 32
_FEWEST_IN_A_TURN = 4  # So a thread whose replays are slow books only a small part of the time.
_has_gil = getattr(sys, "_is_gil_enabled", lambda: True)
_booked_until = 0.0


class _Run:
    length, books_at, last_ended, turn_ends = 0, _LONG_RUN, 0.0, 0.0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.run = _Run()


_thread = _Thread()


def note_replay(began: float) -> None:
    """Sleep until this thread's next turn, if it needs one."""
    global _booked_until
    run, now = _thread.run, time.monotonic()
    if began - run.last_ended > now - began:
        run.books_at = _FEWEST_IN_A_TURN if run.length >= _LONG_RUN else _LONG_RUN
        run.length = 0
    run.length, run.last_ended = run.length + 1, now
    # A job's replay may include a wait for the device.
    if run.length >= run.books_at and now > run.turn_ends and _has_gil() and not is_in_pool_job():
        start, run.books_at = max(now, _booked_until), run.length + _FEWEST_IN_A_TURN
        _booked_until = run.turn_ends = start + _TURN_SECONDS
        if start > now:
            time.sleep(start - now)
            run.last_ended = time.monotonic()
