"""The one thread that runs done-callbacks, writes logs and drops references for native code.

It exists so that runners never run a caller's callback, nor take a lock that a caller's code can
hold. It lives while anything that can settle a call does.
"""

from __future__ import annotations

import collections
import logging
import os
import threading
from collections.abc import Callable, Iterable

from gpuactors import _native

from ._errors import ClosedError
from ._waits import Party, this_party

log = logging.getLogger("gpuactors")

defer: Callable[[Callable[[], object]], None] = _native.notifier_push
"""Run a function on the notifier. Never blocks, so a finaliser may use it."""

_threads: set[threading.Thread] = set()
_party: Party | None = None
_unwritten: collections.deque[tuple[str, BaseException]] = collections.deque()


def start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"gpuactors {name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise ClosedError(
            f"no thread could be started for {name} ({error}). "
            "Make the first handle before the main thread returns."
        ) from error
    return thread


def retain(user: object) -> None:
    """Keep the notifier running until `release(user)`. Repeating either is harmless."""
    if _native.notifier_add_user(id(user)):
        _threads.add(start_thread(_serve, "notifier"))


def release(user: object, timeout: float | None = None) -> None:
    """If this was the last user, wait for the notifier to finish what it has and stop."""
    if not _native.notifier_remove_user(id(user)) or is_current():
        return
    waited = 0.0
    for thread in _threads.copy():
        while thread.is_alive() and not _native.notifier_has_users():
            if timeout is not None and waited >= timeout:
                return
            thread.join(0.05)
            waited += 0.05
        if not thread.is_alive():
            _threads.discard(thread)


def is_serving() -> bool:
    """If this holds after something was handed to the notifier, the notifier will get to it."""
    return _native.notifier_has_users()


def log_failure(what: str, error: BaseException) -> None:
    """Log on the notifier; or here, once everything has been shut down."""
    _unwritten.append((what, error))
    if is_serving():
        defer(write_logs)
    if not is_serving():
        write_logs()


def write_logs() -> None:
    while True:
        try:
            what, error = _unwritten.popleft()
        except IndexError:
            return
        log.error("%s failed", what, exc_info=error)


def catch_up(timeout: float) -> None:
    """Wait until what has been deferred so far has run, unless that may be waiting for us."""
    if not this_party().insider and _native.notifier_has_users():
        reached = _native.Outcome()
        defer(lambda: reached._settle(None, None))
        reached._wait(timeout)


def is_current() -> bool:
    return this_party() is _party


def idle_mark() -> int:
    return 0 if is_current() else _native.notifier_idle_mark()


class Notifier:
    """The owner of calls that a done-callback settles."""

    def blockers(self, call: _native.Outcome) -> Iterable[Party | None]:
        return (_party,)


def _serve() -> None:
    global _party
    if not _native.notifier_claim():
        return
    _party = this_party()
    _party.name = "a done-callback"
    _party.insider = True
    while (item := _native.notifier_take()) is not None:
        try:
            if item[1]:
                item[0]()
        except BaseException:
            log.exception("a done-callback failed")
        del item


os.register_at_fork(after_in_child=_threads.clear)
os.register_at_fork(after_in_child=_unwritten.clear)
