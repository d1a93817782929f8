"""The one thread that runs done-callbacks, writes logs and drops references for native code.

It exists so that runners never run a caller's callback, nor take a lock that a caller's code can
hold. It lives while anything that can settle a call does.
"""

from __future__ import annotations

import collections
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from gpuactors import _native

from .._errors import ClosedError, Error
from . import _logs
from ._functions import nothing
from ._inspection import as_call_failure, name_of, text_of
from ._waits import ThreadState, deadline_after, this_thread, time_left

log = _logs

defer: Callable[[Callable[[], object]], None] = _native.notifier_push
"""Run a function on the notifier. Never blocks, so a finaliser may use it."""

is_serving = _native.notifier_has_users
"""If this holds after something was handed to the notifier, the notifier will get to it."""

# Calls can fail much faster than their logs are written. Past this many, logs are only counted.
MOST_UNWRITTEN = 1000
_LOGS_PER_TURN = 16  # After this many, waiting callbacks get a turn.
_POLL_NANOS = 200_000_000

_threads: set[threading.Thread] = set()
_thread_state: ThreadState | None = None
_running: object = None  # What the notifier is calling now.
_polled: set[Callable[[], bool]] = set()
_alarms: dict[Callable[[], None], int] = {}


class Callback:
    """A done-callback with its call. It runs once, on whichever thread gets to it first."""

    __slots__ = ("_due", "name")

    def __init__(self, fn: Callable[[Any], object], call: object) -> None:
        self._due = {0: (fn, call)}  # pop() is atomic.
        self.name = name_of(fn)

    def __call__(self) -> None:
        if (due := self._due.pop(0, None)) is not None:
            due[0](due[1])


def _patcher_of(module: str) -> str | None:
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent is not None and gevent.is_module_patched(module):
        return "gevent"
    name = "thread" if module == "threading" else module
    return "eventlet" if eventlet is not None and eventlet.is_monkey_patched(name) else None


def refuse_green_threads() -> None:
    """The library's threads wait in native code. As greenlets they would stop all the others."""
    if library := _patcher_of("threading"):
        raise Error(
            f"{library} has replaced this process's threads with greenlets, and gpuactors needs "
            "real ones. Drive the GPU from a process that is not patched, or patch with "
            "thread=False and use no pool or supervised service."
        )


def refuse_green_modules(what: object, *modules: str) -> None:
    """The greenlet versions of these modules cannot be shared between real threads."""
    for module in modules:
        if library := _patcher_of(module):
            raise Error(
                f"{library} has replaced the module {module}, and {what} needs Python's own. "
                "Use a DeviceHandle, or a process that is not patched."
            )


def start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    refuse_green_threads()
    thread = threading.Thread(target=target, name=f"gpuactors {name}", daemon=True)
    try:
        thread.start()
    except (RuntimeError, MemoryError) as error:
        what = f"no thread could be started for {name} ({text_of(error) or 'out of host memory'})."
        if "shutdown" in text_of(error):
            raise ClosedError(
                f"{what} Make the first handle before the main thread returns."
            ) from error
        raise ClosedError(
            f"{what} The process is at its limit of threads or of address space: see `ulimit -u`, "
            "`ulimit -v` and its cgroup's pids.max."
        ) from error
    return thread


def retain(user: object) -> None:
    """Keep the notifier running until `release(user)`. Repeating either is harmless."""
    if _native.notifier_add_user(id(user)):
        try:
            _threads.add(start_thread(_serve, "notifier"))
        except Error:
            _native.notifier_remove_user(id(user))  # Or `is_serving` would say that it is.
            raise


def release(user: object, timeout: float | None = None) -> None:
    """If this was the last user, wait for the notifier to finish what it has and stop."""
    if not _native.notifier_remove_user(id(user)) or is_current():
        return
    deadline = deadline_after(timeout)
    for thread in _threads.copy():
        while thread.is_alive() and not is_serving() and time_left(deadline) != 0:
            thread.join(0.05)
        if not thread.is_alive():
            _threads.discard(thread)


def poll(check: Callable[[], bool]) -> None:
    """Run `check` on the notifier a few times a second, until it returns False."""
    _polled.add(check)
    defer(nothing)


def set_alarm(at_ns: int, action: Callable[[], None]) -> None:
    """On the notifier: run the action at that time, and not at the one last set for it."""
    _alarms[action] = at_ns


class _LogQueue:
    """Failures waiting for their logs. Any thread adds to it, finalisers included."""

    def __init__(self) -> None:
        self.failures: collections.deque[tuple[str, BaseException]] = collections.deque()
        self.is_scheduled = False
        self._drops = itertools.count()  # next() is atomic.
        self._drops_logged = 0

    def add(self, what: str, error: BaseException) -> None:
        if len(self.failures) < MOST_UNWRITTEN:
            self.failures.append((what, error))
        else:
            next(self._drops)

    def take_dropped(self) -> int:
        reading = next(self._drops)
        dropped, self._drops_logged = reading - self._drops_logged, reading + 1
        return dropped

    def write(self, most: int) -> None:
        for _ in range(most):
            try:
                what, error = self.failures.popleft()
            except IndexError:
                break
            log.error("%s failed", what, exc_info=error)
        if not self.failures and (dropped := self.take_dropped()) > 0:
            log.error("%d more failures came too fast to log, and were dropped", dropped)


_unwritten = _LogQueue()


def log_failure(what: str, error: BaseException) -> None:
    """Log on the notifier; or here, once everything has been shut down."""
    _unwritten.add(what, error)
    if is_serving():
        _schedule_logs()
    if not is_serving():
        _unwritten.write(MOST_UNWRITTEN)


def warn(text: str) -> None:
    """Log it on the notifier, so that no handler holds this thread up."""
    defer(lambda: log.warning(text))


def _schedule_logs() -> None:
    if not _unwritten.is_scheduled:
        _unwritten.is_scheduled = True
        try:
            defer(_write_logs)
        except BaseException:
            _unwritten.is_scheduled = False
            raise


def _write_logs() -> None:
    _unwritten.is_scheduled = False
    _unwritten.write(_LOGS_PER_TURN)
    if _unwritten.failures:
        _schedule_logs()


def catch_up(timeout: float) -> None:
    """Wait until what has been deferred so far has run, unless that may be waiting for us."""
    if not this_thread().is_library_thread and is_serving():
        reached, logs = _native.CallBase(), len(_unwritten.failures)

        def arrive() -> None:
            _unwritten.write(logs)
            reached._settle(None, None)

        defer(arrive)
        reached._wait(timeout)


def give_up() -> list[str]:
    """At the exit's deadline: write no more logs, and say what has not run."""
    running, lines = _running, []
    waiting = [item for item in _native.notifier_backlog() if item is not _write_logs]
    unwritten = len(_unwritten.failures) + _unwritten.take_dropped()
    first = next(iter(_unwritten.failures.copy()), None)
    _unwritten.failures.clear()
    _logs.unlock_handlers()
    if running is _write_logs:
        lines.append("a log handler: still running")
    elif running is not None and not is_current():
        lines.append(f"the done-callback {_callback_name(running)}: still running")
    for name, count in collections.Counter(map(_callback_name, waiting)).most_common():
        lines.append(f"the done-callback {name}: {count} not run")
    if unwritten:
        lines.append(f"the logs of {unwritten} failures" + (f", from {first[0]}" if first else ""))
    return lines


def _callback_name(item: object) -> str:
    return item.name if type(item) is Callback else name_of(item)


def is_current() -> bool:
    return this_thread() is _thread_state


def is_thread(thread: ThreadState) -> bool:
    return thread is _thread_state


def idle_mark() -> int:
    return 0 if is_current() else _native.notifier_idle_mark()


class Notifier:
    """The owner of calls that a done-callback settles."""

    def blockers(self, call: _native.CallBase) -> Iterable[ThreadState | None]:
        return (_thread_state,)


def _serve() -> None:
    global _thread_state
    if not _native.notifier_claim():
        return
    _thread_state = this_thread()
    _thread_state.name = "a done-callback"
    _thread_state.is_library_thread = True
    while True:
        try:
            return _run_items()
        except BaseException as error:
            log.error("a done-callback failed", exc_info=as_call_failure(error))


def _run_items() -> None:
    global _running
    next_poll = time.monotonic_ns() + _POLL_NANOS
    while True:
        wake_at = next_poll if _polled else None
        if _alarms:
            action, at = min(_alarms.items(), key=lambda alarm: alarm[1])
            if at <= time.monotonic_ns():
                del _alarms[action]
                defer(action)
            wake_at = min(at, wake_at or at)
        if (item := _native.notifier_take(wake_at)) is None:
            return
        try:
            if item[1]:
                _running = item[0]
                item[0]()
        finally:
            _running = None
            del item
        if _polled and time.monotonic_ns() >= next_poll:
            next_poll = time.monotonic_ns() + _POLL_NANOS
            for check in _polled.copy():
                _polled.discard(check)  # First, so that a `poll` during the check stands.
                if check():
                    _polled.add(check)


def _forget_parent() -> None:
    global _unwritten, _running
    _unwritten, _running = _LogQueue(), None
    _threads.clear()
    _polled.clear()
    _alarms.clear()


os.register_at_fork(after_in_child=_forget_parent)
