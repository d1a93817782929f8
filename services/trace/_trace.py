"""The block during which calls and commands are recorded."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from ...actors.lowlevel import notifier, tasks, whole_number
from ..gpu import _server
from ._calls import Calls
from ._chrome import Timeline, write
from ._commands import Commands
from ._nvtx import Ranges, find_ranges

_CATCH_UP_SECONDS = 5.0

_active: dict[None, object] = {}  # A dict, whose `setdefault` picks one of several racing threads.


@contextlib.contextmanager
def trace(
    path: str | os.PathLike[str] | None = None, *, nvtx: bool = False, max_events: int = 200_000
) -> Iterator[None]:
    """Record this process's calls and device work, from all threads, for Perfetto.

    Leaving the block waits up to five seconds for the work already sent to open devices, and then
    writes the file, even if the block raised. One trace runs at a time.

    Args:
        path: The file to write, in Chrome's JSON format. It is opened on entry.
        nvtx: Also show each Python call as an NVTX range. With no `path`, do only that.
        max_events: The most calls and commands to keep. Later ones are counted and dropped.
    """
    max_events = whole_number("max_events", max_events, 1)
    if path is None and not nvtx:
        raise ValueError('a trace needs somewhere to go: trace("run.json") or trace(nvtx=True)')
    name = None if path is None else os.fspath(path)
    ranges = find_ranges() if nvtx else None
    mine, recording, failure = object(), None, None
    try:
        if _active.setdefault(None, mine) is not mine:
            raise RuntimeError(
                "a trace is already running, and it covers every thread and device. "
                "End it before starting another."
            )
        if name is not None:
            recording = _Recording(_create(name), min(max_events, sys.maxsize))
            recording.start()
        calls = None if recording is None else recording.calls
        tasks.observer = functools.partial(_Observation, calls, ranges)
        yield
    except BaseException as error:
        failure = type(error)
        raise
    finally:
        if _active.get(None) is mine:
            try:
                if recording is not None:
                    recording.finish(failure)
            finally:
                tasks.observer = None
                _active.clear()
        elif recording is not None:  # A forked child unwinds its parent's blocks too.
            recording.file.close()


def _create(name: str) -> TextIO:
    try:
        return open(name, "w", encoding="ascii")
    except OSError as error:
        reason = f"cannot write a trace there ({error.strerror}); choose another path"
        raise OSError(error.errno, reason, name) from None


class _Observation:
    """The context in which one call runs."""

    def __init__(self, calls: Calls | None, ranges: Ranges | None, task: tasks.Task) -> None:
        self._calls, self._ranges, self._task = calls, ranges, task

    def __enter__(self) -> None:
        if self._calls is not None:
            self._calls.begin(self._task)
        if self._ranges is not None:
            self._ranges.push(self._task.name)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._ranges is not None:
            self._ranges.pop()
        if self._calls is not None:
            self._calls.end(self._task, error)


class _Recording:
    def __init__(self, file: TextIO, limit: int) -> None:
        self.file = file
        self.calls = Calls(limit)
        self._commands = Commands(limit)
        self._limit = limit
        self._began = time.monotonic_ns()

    def start(self) -> None:
        self.calls.start()
        self._commands.start()

    def finish(self, failure: type[BaseException] | None) -> None:
        unfinished: list[str] = []
        try:
            # Ctrl-C and cancellation want out now.
            if failure is None or issubclass(failure, Exception | SystemExit):
                unfinished = self._commands.catch_up(_CATCH_UP_SECONDS)
        finally:
            timeline = self._stop(unfinished)
            try:
                with self.file:
                    write(self.file, timeline)
            except OSError as error:
                error.filename = self.file.name
                if failure is None:
                    raise
                # Only logged, so that it does not hide the block's own exception.
                notifier.log.error("the trace was not written: %s", error)
        if timeline.dropped:
            words = "%s holds the first %d events, and %d were dropped. Raise max_events for more."
            notifier.log.warning(words, self.file.name, self._limit, timeline.dropped)
        if unfinished:
            words = "%s lacks work that had not ended on %s. Wait for it inside the block."
            notifier.log.warning(words, self.file.name, ", ".join(unfinished))

    def _stop(self, unfinished: list[str]) -> Timeline:
        tasks.observer = None
        commands, commands_dropped = self._commands.stop()
        calls, calls_dropped, threads = self.calls.stop()
        # Each source kept those that ended first, so this leaves no gap in any one row.
        spans = [span for span in calls + commands if span.end >= self._began]
        spans.sort(key=lambda span: span.end)
        return Timeline(
            began=self._began,
            spans=spans[: self._limit],
            threads=threads,
            dropped=calls_dropped + commands_dropped + max(len(spans) - self._limit, 0),
            unfinished=unfinished,
        )


def _forget_parent() -> None:
    _active.clear()
    tasks.observer = _server.watcher = None
    if isinstance(calls := getattr(threading.getprofile(), "__self__", None), Calls):
        calls.stop_noting_threads()


os.register_at_fork(after_in_child=_forget_parent)
