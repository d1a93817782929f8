"""The end of the process: one drain, with one deadline, before the interpreter is torn down."""

from __future__ import annotations

import atexit
import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

import attrs

from gpuactors._native import Outcome

from . import _failures
from ._drain import devices, drain
from ._errors import ClosedError
from ._waits import deadline_after, this_party, time_left

DEFAULT_TIMEOUT = 30.0
_LONGEST_TIMEOUT = 1e9  # Stands for infinity, which waits and arithmetic do not take.
_WHY = "is closed: the process is exiting."


class Client(Protocol):
    """Something outside the registry that has accepted work: a pool, or a supervised service."""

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
_drains: list[Outcome] = []  # The first is the one that runs.


@attrs.frozen
class Hush:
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
        return min(seconds, _LONGEST_TIMEOUT)
    _say(f"GPUACTORS_EXIT_TIMEOUT={text!r} is not a number of seconds; using {DEFAULT_TIMEOUT:g}")
    return DEFAULT_TIMEOUT


def exit_timeout() -> float:
    return _seconds(os.environ.get("GPUACTORS_EXIT_TIMEOUT", "").strip())


def is_draining() -> bool:
    """True from the first moment of an exit, or of a signal's drain."""
    return _refusing


def check_open(what: object) -> None:
    """Raise if it is too late to start anything. Accepted work may, while the drain can see it."""
    if _refusing:
        me = this_party()
        if _drained or (me.task is None and not me.insider):
            raise ClosedError(f"{what} {_WHY}")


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
    mine = Outcome()
    try:
        _drains.append(mine)
        if _drains[0] is mine:
            # Other daemon threads end without a word at exit; so should one whose send is refused.
            threading.excepthook = Hush(threading.excepthook, _is_refused_daemon)
            _drain_to_deadline()
        else:
            _drains[0]._wait(None)
        _failures.report_unread()
    finally:
        mine._settle(None, None)


def _is_refused_daemon(info: threading.ExceptHookArgs) -> bool:
    return info.thread is not None and info.thread.daemon and info.exc_type is ClosedError


def _drain_to_deadline() -> None:
    global _drained
    timeout = exit_timeout()
    deadline = deadline_after(timeout)
    abandoned: list[str] = []
    try:
        stop_intake()
        for client in reversed(clients.copy()):
            # A stuck client must leave the devices time to close.
            abandoned += client.finish_exit(max((time_left(deadline) or 0) - timeout / 5, 0))
        abandoned += drain(None, time_left(deadline), _WHY)
        _drained = True
        abandoned += drain(None, time_left(deadline), _WHY)  # Whatever slipped in meanwhile.
    except KeyboardInterrupt:
        _drained = True
        for client in reversed(clients.copy()):
            abandoned += client.finish_exit(0)
        _say("interrupted at exit; abandoned:", abandoned + drain(None, 0, _WHY))
    else:
        if abandoned:
            _say(f"gave up at exit after {timeout:g} s; abandoned:", abandoned)


def _say(headline: str, lines: list[str] | None = None) -> None:
    if sys.stderr is not None and not sys.stderr.closed:
        print(f"gpuactors: {headline}", *lines or (), sep="\n  ", file=sys.stderr, flush=True)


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
