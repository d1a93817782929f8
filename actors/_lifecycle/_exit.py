"""The end of the process: one drain before the interpreter is torn down.

One deadline covers the drain. A program that simply ends, with no GPUACTORS_EXIT_TIMEOUT, first
waits for its pools' jobs, and for its services while they get through their calls.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import attrs

from gpuactors._native import CallBase, fail_at_exit

from .._core import _failures, _feed, _notifier
from .._core._checks import seconds
from .._core._clock import running_time
from .._core._logs import say
from .._core._waits import this_thread
from .._errors import ClosedError, Error
from .._runtime._service_feed import ServiceFeed
from ._drain import Supervised, are_quiet, devices, drain, live_services, supervised

DEFAULT_TIMEOUT = 30.0
# Shares of the deadline. Clients stay open for what done-callbacks send until the first, and for
# their streams until the second. A stuck one is given up at the third, so the devices can close.
_PATIENCE_FOR_CALLBACKS, _PATIENCE_FOR_STREAMS, _PATIENCE_FOR_CLIENTS = 0.5, 0.7, 0.8
_SECONDS_BEFORE_NOTICE = 1.0
_UNREAD_SECONDS_AT_END = 0.2
_GRACE = 0.2  # Seconds past the deadline, for the callbacks of the calls that it fails.
_WHY = "is closed: the process is exiting."


class Client(Protocol):
    """Something outside the registry that has accepted work: a pool, or a supervised service.

    If it has a `grace()`, the default deadline leaves it that many seconds to stop its jobs.
    """

    def is_idle(self) -> bool:
        """Whether it has no work. It is kept open while done-callbacks may send it more."""

    def begin_exit(self) -> None:
        """Refuse outside work, and pass on any `stop_signal`. It may repeat, and must not block."""

    def finish_exit(self, timeout: float) -> list[str]:
        """Wait that long for accepted work, then fail the rest and say what that was."""


clients: dict[Client, None] = {}
"""Drained before the devices, which their work may need; the newest first."""

# Imported by an atexit handler, this module is too late to register its own.
_refusing = _drained = not threading.main_thread().is_alive() and (
    threading.current_thread() is threading.main_thread()
)
stop_signal: int | None = None
"""The signal that has asked the process to end, if one has."""
has_cut_off = False
"""Whether the exit has abandoned any work."""
_is_hurried = _armed = False
_drains: list[CallBase] = []  # One for each caller of `drain_everything`; the first does the work.


@attrs.frozen
class FilteredHook:
    """An exception hook that keeps quiet about what an exit is expected to cause."""

    hook: Callable[..., object]
    expected: Callable[..., bool]

    def __call__(self, *args: Any) -> None:
        if not self.expected(*args):
            self.hook(*args)


@functools.cache  # So that it complains once.
def _seconds(text: str) -> float | None:
    try:
        return seconds("it", text if text[-1] in "smhd" else float(text), zero=True)
    except ValueError:
        say(f"GPUACTORS_EXIT_TIMEOUT={text!r} is not a time such as 30 or 5m, and is ignored")
        return None


def _set_timeout() -> float | None:
    text = os.environ.get("GPUACTORS_EXIT_TIMEOUT", "").strip()
    return _seconds(text) if text else None


def exit_timeout() -> float:
    """The deadline, for when one applies."""
    if (timeout := _set_timeout()) is not None:
        return timeout
    graces = [getattr(client, "grace", float)() for client in clients.copy() if stop_signal]
    return max(DEFAULT_TIMEOUT, (max(graces, default=0) + 1) / _PATIENCE_FOR_CLIENTS)


def _has_failed() -> bool:
    """Whether an uncaught exception ended the program. At a prompt, none does."""
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]  # The latter in multiprocessing.
    return not (error is None or isinstance(error, SystemExit) or hasattr(sys, "ps1"))


def is_draining() -> bool:
    """True from the first moment of an exit, or of a signal's drain."""
    return _refusing


def check_open(what: object) -> None:
    """Raise if it is too late to start anything. Accepted work may, while the drain can see it."""
    _notifier.refuse_green_threads()
    if _refusing and (_drained or this_thread().is_outside):
        raise ClosedError(f"{what} {_WHY}")


def register(client: Any, what: object, *, is_supervised: bool = False) -> None:
    """Have the exit drain a `Client`, and keep the notifier running for it, until `unregister`.

    If it is too late, this raises ClosedError about `what` and registers nothing. With
    `is_supervised`, the client is a `Supervised` too, and `shutdown` closes it with its device.
    """
    check_open(what)
    arm()
    try:
        clients[client] = None
        if is_supervised:
            supervised[client] = None
        check_open(what)  # Again: the exit either sees the client or is seen here.
        _notifier.retain(client)
    except BaseException:
        unregister(client)
        raise


def unregister(client: Any, timeout: float = 0) -> None:
    """Undo `register`, or any part of it. The last user waits that long for the notifier."""
    clients.pop(client, None)
    supervised.pop(client, None)
    _notifier.release(client, timeout)


def come_first() -> None:
    """Drain before the exit handlers that have been registered so far."""
    atexit.unregister(drain_everything)
    atexit.register(drain_everything)


def hurry(number: int | None) -> None:
    """Begin an exit that has a deadline, without blocking."""
    global _is_hurried, stop_signal
    _is_hurried, stop_signal = True, stop_signal or number
    _stop_intake()


def _stop_intake() -> None:
    """Refuse sends from outside, without blocking."""
    global _refusing
    _refusing = True
    for client in clients.copy():
        client.begin_exit()
    for device in devices.copy().values():
        device.begin_drain(_WHY)


@_feed.closing()
def drain_everything() -> None:
    """Drain, once. Whoever comes second waits for the first, so that there is one deadline."""
    mine = CallBase()
    try:
        _drains.append(mine)
        if _drains[0] is mine:
            # Other daemon threads end without a word at exit; so should one whose send is refused.
            threading.excepthook = FilteredHook(threading.excepthook, _is_refused_daemon)
            _drain_to_deadline()
        else:
            _drains[0]._wait(None)
            _failures.report_unread()  # Those that the program has made since.
    finally:
        mine._settle(None, None)


def _is_refused_daemon(info: threading.ExceptHookArgs) -> bool:
    return info.thread is not None and info.thread.daemon and info.exc_type is ClosedError


def _drain_to_deadline() -> None:
    global _drained, has_cut_off, stop_signal
    if _has_failed() and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        stop_signal = stop_signal or signal.SIGTERM  # Jobs in other sessions got no Ctrl-C.
    is_patient = not (_is_hurried or _has_failed()) and _set_timeout() is None
    timeout, start = exit_timeout(), running_time()
    headline = f"gave up at exit after {timeout:g} s"
    if not _is_hurried:  # Only daemon threads are left to read, and Python waits for none.
        _feed.unread_seconds = _UNREAD_SECONDS_AT_END
        ServiceFeed.is_cut_off = True

    def left(share: float = 1.0) -> float:
        return max(start + timeout * share - running_time(), 0.0)

    abandoned: list[str] = []
    try:
        _stop_intake()
        if _notifier.is_serving() or _notifier.idle_mark() < 0 or _failures.any_unread():
            # Logs go through the notifier to the end, so that no handler can hold this thread.
            with contextlib.suppress(Error):
                _notifier.retain(_drains)
            # The clock must be read while this thread sleeps.
            _notifier.poll(lambda: running_time() >= 0 and not _drained)
        if is_patient:
            comes_true((wait := _PatientWait()).is_over, math.inf)
            timeout, start = exit_timeout() - wait.stalled_for, running_time()
            if not _is_hurried:
                headline += " (wait for long calls, or set GPUACTORS_EXIT_TIMEOUT)"
            streams = [feed for feed in _feed.refused.copy() if not isinstance(feed, ServiceFeed)]
            abandoned += [f"{feed}: still being read" for feed in streams]
        if clients:
            comes_true(_clients_are_quiet, left(_PATIENCE_FOR_CALLBACKS))
        children = supervised.copy()
        comes_true(lambda: not any(s.has_readers() for s in children), left(_PATIENCE_FOR_STREAMS))
        abandoned += [line for service in children for line in service.give_up_readers()]
        for client in reversed(clients.copy()):
            comes_true(client.is_idle, left(_PATIENCE_FOR_CLIENTS))  # On the clock that can stop.
            abandoned += client.finish_exit(left(_PATIENCE_FOR_CLIENTS))
        abandoned += drain(None, left(), _WHY)
        _drained = True
        abandoned += drain(None, left(), _WHY)  # Whatever slipped in meanwhile.
        abandoned += _finish_callbacks(max(left(), _GRACE))
    except KeyboardInterrupt:
        _drained, headline = True, "interrupted at exit"
        abandoned += [line for client in reversed(clients.copy()) for line in client.finish_exit(0)]
        abandoned += drain(None, 0, _WHY) + _finish_callbacks(_GRACE)
    finally:
        if abandoned:
            has_cut_off = True
            fail_at_exit()
            say(f"{headline}; abandoned:", abandoned)
        _notifier.release(_drains, 0 if has_cut_off else max(left(), _GRACE))


class _PatientWait:
    """Lasts while a pool has jobs, or while the services' backlog shrinks.

    Calls that send others without end, like a stuck call, do not shrink it.
    """

    def __init__(self) -> None:
        self.stalled_for = 0.0  # If that ended it. It counts against the deadline.
        self._start = self._last_progress = running_time()
        self._lowest = {service: service.pending() for service in live_services()}
        self._lowest_total = sum(self._lowest.values())
        self._has_told = False

    def is_over(self) -> bool:
        if _is_hurried or (_clients_are_quiet() and are_quiet() and _clients_are_quiet()):
            return True
        now, patience = running_time(), DEFAULT_TIMEOUT * _PATIENCE_FOR_CLIENTS
        pools = [c for c in clients.copy() if not isinstance(c, Supervised) and not c.is_idle()]
        if self._has_shrunk(afresh=bool(pools)):
            self._last_progress = now
        if now - self._start > patience:
            _feed.Feed.is_cut_off = True  # A daemon thread could keep a pool's job for ever.
        if now - self._last_progress > patience:
            self.stalled_for = patience
            return True
        notice_after = _SECONDS_BEFORE_NOTICE if pools else DEFAULT_TIMEOUT
        if now - self._start > notice_after and not self._has_told:
            self._has_told = True
            busy = [f"the jobs of {pool}" for pool in pools]
            busy = busy or [service.describe_work() for service in live_services()]
            say("the program has ended, and waits for these (Ctrl-C abandons them):", busy)
        return False

    def _has_shrunk(self, afresh: bool) -> bool:
        """A service that gets through its own calls may add to another's, and so to the total."""
        backlog = {service: service.pending() for service in live_services()}
        lower = {s: n for s, n in backlog.items() if afresh or n < self._lowest.get(s, 0)}
        if not (afresh or lower or sum(backlog.values()) < self._lowest_total):
            return False
        self._lowest |= lower
        self._lowest_total = sum(backlog.values())
        return True


def _clients_are_quiet() -> bool:
    """Whether no client has work, and no done-callback is left that could send it more."""
    mark = _notifier.idle_mark()
    idle = all(client.is_idle() for client in clients.copy())
    return idle and mark >= 0 and mark == _notifier.idle_mark()


def _finish_callbacks(timeout: float) -> list[str]:
    """Wait for done-callbacks, then for the logs of unread failures. Says what was cut off."""
    deadline = running_time() + timeout

    def is_idle() -> bool:
        return not _notifier.is_serving() or _notifier.idle_mark() >= 0

    comes_true(is_idle, timeout)  # First, since a callback may read a failure.
    _failures.report_unread()
    return [] if comes_true(is_idle, deadline - running_time()) else _notifier.give_up()


def comes_true(condition: Callable[[], bool], timeout: float) -> bool:
    deadline, pause = running_time() + timeout, 0.0001
    while not condition():
        if running_time() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.01)
    return True


def arm() -> None:
    """Cover a multiprocessing child, which may skip atexit. Call before accepting any work."""
    global _armed
    if not _armed and (util := sys.modules.get("multiprocessing.util")) is not None:
        _armed = True

        def register(_: object = None) -> None:
            util.Finalize(None, _drain_child, exitpriority=100)
            util.Finalize(None, _end_child, exitpriority=-sys.maxsize)

        register()
        # A child clears the finalisers after it has imported the main module.
        util.register_after_fork(_drain_child, register)


def in_multiprocessing_child() -> bool:
    process = sys.modules.get("multiprocessing.process")
    return process is not None and process.parent_process() is not None


def _drain_child() -> None:
    if in_multiprocessing_child():
        # A child runs its finalisers before it joins its threads, which may still be sending.
        try:
            threading._shutdown()  # type: ignore[attr-defined]
        finally:
            drain_everything()


def _end_child() -> None:
    """A multiprocessing child may leave by os._exit, with a status that nothing else can change."""
    if in_multiprocessing_child() and has_cut_off and not _is_hurried and not sys.exc_info()[1]:
        end_process(1)


def end_process(status: int) -> NoReturn:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status or has_cut_off)


def _forget_parent() -> None:
    global _refusing, _drained, _armed, _is_hurried, has_cut_off, stop_signal
    _refusing = _drained = _armed = _is_hurried = has_cut_off = False
    stop_signal = None
    clients.clear()
    _drains.clear()
    _feed.Feed.is_cut_off = ServiceFeed.is_cut_off = False
    _feed.refused.clear()


atexit.register(drain_everything)
os.register_at_fork(after_in_child=_forget_parent)
