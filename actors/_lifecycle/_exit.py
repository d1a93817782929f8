"""The end of the process: one drain, with one deadline, before the interpreter is torn down."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import attrs

from gpuactors._native import CallBase

from .._core import _failures, _notifier
from .._core._checks import LONGEST_SECONDS
from .._core._logs import say
from .._core._waits import this_thread
from .._errors import ClosedError, Error
from ._drain import devices, drain, supervised

DEFAULT_TIMEOUT = 30.0
# Shares of the deadline. Clients stay open for what done-callbacks send until the first. A stuck
# client is given up at the second, which leaves the devices time to close.
_PATIENCE_FOR_CALLBACKS, _PATIENCE_FOR_CLIENTS = 0.5, 0.8
_GRACE = 0.2  # Seconds past the deadline, for the callbacks of the calls that it fails.
_WHY = "is closed: the process is exiting."


class Client(Protocol):
    """Something outside the registry that has accepted work: a pool, or a supervised service.

    With an `is_idle()` method, it is kept open while done-callbacks send it more.
    """

    def begin_exit(self) -> None:
        """Refuse new work from outside, without blocking."""

    def finish_exit(self, timeout: float) -> list[str]:
        """Wait that long for accepted work, then fail the rest and say what that was."""


clients: dict[Client, None] = {}
"""Drained before the devices, which their work may need; the newest first."""

# Imported by an atexit handler, this module is too late to register its own.
_refusing = _drained = not threading.main_thread().is_alive() and (
    threading.current_thread() is threading.main_thread()
)
_armed = False
_drains: list[CallBase] = []  # One for each caller of `drain_everything`; the first does the work.


@attrs.frozen
class FilteredHook:
    """An exception hook that keeps quiet about what an exit is expected to cause."""

    hook: Callable[..., object]
    expected: Callable[..., bool]

    def __call__(self, *args: Any) -> None:
        if not self.expected(*args):
            self.hook(*args)


@functools.cache
def _seconds(text: str) -> float:
    try:
        seconds = float(text) if text else DEFAULT_TIMEOUT
    except ValueError:
        seconds = math.nan
    if seconds >= 0:
        return min(seconds, LONGEST_SECONDS)
    say(f"GPUACTORS_EXIT_TIMEOUT={text!r} is not a number of seconds; using {DEFAULT_TIMEOUT:g}")
    return DEFAULT_TIMEOUT


def exit_timeout() -> float:
    return _seconds(os.environ.get("GPUACTORS_EXIT_TIMEOUT", "").strip())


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


def stop_intake() -> None:
    """Refuse sends from outside, without blocking."""
    global _refusing
    _refusing = True
    for client in clients.copy():
        client.begin_exit()
    for device in devices.copy().values():
        device.begin_drain(_WHY)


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
    global _drained
    timeout = exit_timeout()
    start = time.monotonic()

    def left(share: float = 1.0) -> float:
        return max(start + timeout * share - time.monotonic(), 0.0)

    abandoned: list[str] = []
    try:
        stop_intake()
        if _notifier.is_serving() or _notifier.idle_mark() < 0 or _failures.any_unread():
            # Logs go through the notifier to the end, so that no handler can hold this thread.
            with contextlib.suppress(Error):
                _notifier.retain(_drains)
        if clients:
            comes_true(_clients_are_quiet, left(_PATIENCE_FOR_CALLBACKS))
        for client in reversed(clients.copy()):
            abandoned += client.finish_exit(left(_PATIENCE_FOR_CLIENTS))
        abandoned += drain(None, left(), _WHY)
        _drained = True
        abandoned += drain(None, left(), _WHY)  # Whatever slipped in meanwhile.
        abandoned += _finish_callbacks(max(left(), _GRACE))
    except KeyboardInterrupt:
        _drained = True
        for client in reversed(clients.copy()):
            abandoned += client.finish_exit(0)
        abandoned += drain(None, 0, _WHY)
        say("interrupted at exit; abandoned:", abandoned + _finish_callbacks(_GRACE))
    else:
        if abandoned:
            say(f"gave up at exit after {timeout:g} s; abandoned:", abandoned)
    finally:
        _notifier.release(_drains, 0 if abandoned else max(left(), _GRACE))


def _clients_are_quiet() -> bool:
    """Whether no client has work, and no done-callback is left that could send it more."""
    mark = _notifier.idle_mark()
    idle = all(getattr(client, "is_idle", lambda: True)() for client in clients.copy())
    return idle and mark >= 0 and mark == _notifier.idle_mark()


def _finish_callbacks(timeout: float) -> list[str]:
    """Wait for done-callbacks, then for the logs of unread failures. Says what was cut off."""
    deadline = time.monotonic() + timeout

    def is_idle() -> bool:
        return not _notifier.is_serving() or _notifier.idle_mark() >= 0

    comes_true(is_idle, timeout)  # First, since a callback may read a failure.
    _failures.report_unread()
    return [] if comes_true(is_idle, deadline - time.monotonic()) else _notifier.give_up()


def comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.0001
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.01)
    return True


def arm() -> None:
    """Cover a multiprocessing child, which may skip atexit. Call before accepting any work."""
    global _armed
    if not _armed and (util := sys.modules.get("multiprocessing.util")) is not None:
        _armed = True
        register: Callable[..., object] = lambda _=None: util.Finalize(  # noqa: E731
            None, _drain_child, exitpriority=100
        )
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


def _forget_parent() -> None:
    global _refusing, _drained, _armed
    _refusing = _drained = _armed = False
    clients.clear()
    _drains.clear()


atexit.register(drain_everything)
os.register_at_fork(after_in_child=_forget_parent)
