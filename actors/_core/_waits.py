"""Who waits for whom, and the blocking wait that refuses to close a cycle."""

from __future__ import annotations

import contextvars
import math
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from gpuactors._native import CallBase, thread_serial

from .._errors import DeadlockError
from ._checks import seconds

# A lock can change hands while we wait for it, so a cycle can form without us moving.
_FIRST_RECHECK, LONGEST_RECHECK = 0.001, 0.1
# A search through many calls is slow, so a waiter rests this many times as long as it searched.
_REST_PER_SEARCH = 20


class RunningTask(Protocol):
    """What a thread's record shows of a `Task`, which is defined above this module."""

    call: Any
    context: contextvars.Context
    entry: Any
    outer: RunningTask | None
    role: Any
    sender: ThreadState

    def enclosing(self) -> Iterator[RunningTask]: ...


class ThreadState:
    """One thread. Only that thread writes to it, apart from `failures`."""

    def __init__(self) -> None:
        self.serial, self.ident = thread_serial(), threading.get_ident()
        self.name = threading.current_thread().name
        self.task: RunningTask | None = None  # The innermost call it is running.
        self.waiting: CallBase | None = None
        self.awaiting: list[CallBase] = []  # In an event loop that one of its calls runs.
        self.runner: object = None
        self.is_library_thread = False
        self.failures: list[Any] = []  # An `UnreadError` for each failed call that it sent.

    @property
    def is_outside(self) -> bool:
        """Whether it is a user's thread, in no call. A drain refuses it, and no call awaits it."""
        return self.task is None and not self.is_library_thread

    def __str__(self) -> str:
        task = self.task
        return self.name if task is None else str(task.entry)


class Owner(Protocol):
    """Whatever is to settle a call.

    It may also have `depends_on(call)`, the other calls that must end first, and `describe(call)`,
    what a time-out calls it.
    """

    def blockers(self, call: CallBase) -> Iterable[ThreadState | None]:
        """Its own threads that must move before the call can end."""


thread_local = threading.local()
thread_states: weakref.WeakValueDictionary[int, ThreadState] = weakref.WeakValueDictionary()


def this_thread() -> ThreadState:
    try:
        thread_state: ThreadState = thread_local.thread_state
    except AttributeError:
        thread_state = ThreadState()
        thread_states[thread_state.serial] = thread_state
        thread_local.thread_state = thread_state
    return thread_state


os.register_at_fork(after_in_child=lambda: thread_local.__dict__.clear())


def blockers(call: CallBase) -> list[ThreadState]:
    """The threads that must move before the call can end, through all that it depends on."""
    found: dict[ThreadState | None, None] = {}
    seen, heads = {call}, [call]
    while heads:
        head = heads.pop()
        if (owner := head._owner) is None or head._issued:
            continue
        found.update(dict.fromkeys(owner.blockers(head)))
        if (depends_on := getattr(owner, "depends_on", None)) is not None:
            for other in depends_on(head):
                if other not in seen:
                    seen.add(other)
                    heads.append(other)
    return [thread_state for thread_state in found if thread_state is not None]


def awaited_by(
    threads: Iterable[ThreadState | None],
) -> tuple[set[ThreadState], set[CallBase]]:
    """The threads that these are waiting for, directly or not, and the calls that any block on."""
    heads = [thread for thread in threads if thread is not None]
    found: set[ThreadState] = set()
    calls: set[CallBase] = set()
    while heads:
        head = heads.pop()
        waits = [] if (waiting := head.waiting) is None else [waiting]
        calls.update(waits)
        for call in waits + head.awaiting:
            heads += (new := set(blockers(call)) - found)
            found |= new
    return found, calls


def check_timeout(timeout: float | str | None) -> float | None:
    """The timeout, which may be a text such as "5m", as a float that any wait takes."""
    return None if timeout is None else seconds("timeout", timeout, zero=True)


def deadline_after(timeout: float | None) -> float | None:
    checked = check_timeout(timeout)
    return None if checked is None else time.monotonic() + checked


def time_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0.0)


def wait(call: CallBase, timeout: float | None) -> bool:
    """Block until the call ends, and say whether it did. Ctrl-C interrupts it."""
    me = this_thread()
    if timeout is not None:
        timeout = check_timeout(max(timeout, 0))
    if me.is_outside:
        return call._wait(timeout)  # Nobody can be waiting for this thread.
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    outer, recheck = me.waiting, _FIRST_RECHECK
    try:
        me.waiting = call
        while True:
            began = time.thread_time()
            if deadline > time.monotonic() and (cycle := _find_cycle(me)):
                me.waiting = None  # So that the others in the cycle see it broken.
                raise DeadlockError(_describe(cycle))
            left = deadline - time.monotonic()
            rest = max(recheck, (time.thread_time() - began) * _REST_PER_SEARCH)
            if call._wait(min(left, rest)):
                return True
            if left <= rest:
                return False
            recheck = min(recheck * 4, LONGEST_RECHECK)
    finally:
        me.waiting = outer


def wait_in_line(request: CallBase, timeout: float | None) -> bool:
    """Wait for a fair lock.

    A thread that is in no call still holds up those behind it, so it can be part of a cycle. It is
    never the one at fault, though, and leaves the error to the others.
    """
    me = this_thread()
    if me.task is not None:
        return wait(request, timeout)
    outer = me.waiting
    try:
        me.waiting = request
        return request._wait(timeout)
    finally:
        me.waiting = outer


def refuse_cycle(call: CallBase) -> float:
    """Raise if the call cannot end before this thread moves, for an event loop inside a call.

    The wait shows only during this look. At other times another of the loop's tasks may hold a
    lock that it is about to give back, and whoever waited for that would see a cycle.

    Returns how long to wait before looking again.
    """
    me = this_thread()
    outer, began = me.waiting, time.thread_time()
    try:
        me.waiting = call
        cycle = None if call._done() else _find_cycle(me)
    finally:
        me.waiting = outer
    if cycle:
        raise DeadlockError(_describe(cycle))
    return max(LONGEST_RECHECK, (time.thread_time() - began) * _REST_PER_SEARCH)


def _find_cycle(me: ThreadState) -> list[ThreadState] | None:
    seen = {me}
    paths: list[list[tuple[ThreadState, CallBase]]] = [[]]
    heads = [me]
    while heads:
        thread_state, path = heads.pop(), paths.pop()
        if (call := thread_state.waiting) is None:
            continue
        path = [*path, (thread_state, call)]
        for blocker in blockers(call):
            if blocker is me and _still_holds(path):
                return [member for member, _ in path]
            if blocker not in seen:
                seen.add(blocker)
                heads.append(blocker)
                paths.append(path)
    return None


def _still_holds(path: list[tuple[ThreadState, CallBase]]) -> bool:
    # The other threads may have moved during the search. This thread has not, so check backwards
    # from it: a thread that still waits for a stopped thread is stopped too.
    blocker = path[0][0]
    for thread_state, call in reversed(path):
        if thread_state.waiting is not call or blocker not in blockers(call):
            return False
        blocker = thread_state
    return True


def _describe(cycle: list[ThreadState]) -> str:
    if len(cycle) == 1:
        return (
            f"{cycle[0]} waits for a call that is queued behind it on the same thread. "
            "Return the Call instead, or use submit_blocking, which runs inline."
        )
    chain = " -> ".join(map(str, [*cycle, cycle[0]]))
    return f"these wait for each other: {chain}. Make one of them submit or spawn, and not wait."
