"""Recording Python calls, and the names of the threads that send and run them."""

from __future__ import annotations

import sys
import threading
import time
from typing import Any

from ...actors.lowlevel import ThreadState, tasks, this_thread, thread_states
from ._spans import Span, Spans, Thread

_SPARE_NAMES = 1024  # For threads that turn out to send nothing.


class Calls:
    """`begin` and `end` run on whichever thread runs the call, so they take no lock."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ended = Spans(limit)
        self._running: dict[tasks.Task, Span] = {}
        self._threads: dict[int, Thread] = {}
        self._profiler: Any = threading.getprofile()

    def start(self) -> None:
        self._note_living()
        threading.setprofile(self._note_new_thread)

    def begin(self, task: tasks.Task) -> None:
        me = this_thread()
        self._note(me)
        self._note(task.sender)
        times = task.sent_at, task.started_at, 0
        self._running[task] = Span(
            task.name, task.sender.serial, me.serial, *times, str(task.entry)
        )

    def end(self, task: tasks.Task, error: type[BaseException] | None) -> None:
        span = self._running[task]
        outcome = None if error is None else f"raised {error.__name__}"
        self._ended.add(span._replace(end=time.monotonic_ns(), outcome=outcome))
        del self._running[task]

    def stop(self) -> tuple[list[Span], int, dict[int, Thread]]:
        """The calls, how many were dropped, and the threads. Calls still running end now."""
        self.stop_noting_threads()
        self._note_living()
        # In this order, a call that ends meanwhile is found twice rather than never.
        running = {(span.place, span.start): span for span in self._running.copy().values()}
        spans, dropped = self._ended.take()
        for span in spans:
            running.pop((span.place, span.start), None)
        now = time.monotonic_ns()
        spans += [span._replace(end=now, outcome="still running") for span in running.values()]
        return spans, dropped, self._threads.copy()

    def stop_noting_threads(self) -> None:
        if threading.getprofile() == self._note_new_thread:
            threading.setprofile(self._profiler)

    def _note_new_thread(self, *event: Any) -> None:
        # A launch runs no Python, so this is the only chance to learn the name of a thread that
        # only launches. It runs once as the thread starts, and then makes way for any profiler.
        sys.setprofile(self._profiler)
        self._note(this_thread())
        if self._profiler is not None:
            self._profiler(*event)

    def _note_living(self) -> None:
        self._note(this_thread())
        for reference in thread_states.valuerefs():
            if (thread := reference()) is not None:
                self._note(thread)

    def _note(self, thread: ThreadState) -> None:
        # A span names at most two threads.
        if thread.serial in self._threads or len(self._threads) < 2 * self._limit + _SPARE_NAMES:
            device = getattr(thread.runner, "device", None)
            self._threads[thread.serial] = Thread(thread.name, device and device.id)
