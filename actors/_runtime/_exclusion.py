"""Holding off a device's own runners while an `exclusive` runs on its downstream runner.

Each own runner is sent a task that parks it, behind its earlier calls. The exclusive starts once
all are parked. Until then, an earlier call may be waiting for a runner that has already stopped.
That runner then gives way: it moves its stop to the back of its queue, and serves what is there.

While the exclusive runs, one of these threads moves at a time. A call to a service on another of
them is handed to that thread, so that a service is only ever touched by its own runner.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from gpuactors._native import CallBase, Mailbox, ServiceState

from .._core._task import INTERNAL, Task, TaskPlace
from .._core._waits import ThreadState, awaited_by, this_thread
from .._errors import ClosedError, DeadlockError

# A wait for a stopped runner is found by looking, at intervals that grow between these.
_FIRST_LOOK, _LONGEST_LOOK = 0.0002, 0.02
_ANY_PHASE, _BEFORE_CLOSED = 3, 2  # Of `ServiceState`. A fault fails only the second's messages.


class ExcludedRunner(Protocol):
    mailbox: Mailbox
    thread_state: ThreadState | None


def _looks() -> Iterator[float]:
    interval = _FIRST_LOOK
    while True:
        yield interval
        interval = min(2 * interval, _LONGEST_LOOK)


class Exclusion:
    """Only runners take its lock, so Ctrl-C cannot leave that held."""

    def __init__(
        self, fault_call: CallBase, own_runners: Callable[[], dict[ExcludedRunner, TaskPlace]]
    ) -> None:
        self._fault_call = fault_call
        self._own_runners = own_runners  # Those that have started, each with its service.
        self._changed = threading.Condition()
        self._first: CallBase | None = None  # The exclusive that runners are being parked for.
        self._asked: dict[ExcludedRunner, Task] = {}
        self._parked: set[ExcludedRunner] = set()
        self._senders: dict[ExcludedRunner, CallBase] = {}  # Each waits for its own exclusive.
        self._handed: dict[object, Task] = {}
        self._unfinished: set[Task] = set()  # Of those that were handed over.
        self.running: CallBase | None = None

    # On the downstream runner.

    def run(self, task: Task, me: ThreadState, queue: Mailbox | None = None) -> None:
        """Run an exclusive. If it came from a `queue`, it may go to the back of that instead."""
        try:
            with self._changed:
                if not self._park_all(task, me, queue):
                    return
            task.run(me)
        except (ClosedError, DeadlockError) as error:
            task.fail(error)
        finally:
            if not task.call._inherited:
                self._release(task.call)

    def _park_all(self, task: Task, me: ThreadState, queue: Mailbox | None) -> bool:
        """False if the task has gone back into the queue."""
        if self._first is None or self._first._done():
            self._forget_first()
            self._first = task.call
        for interval in _looks():
            if task.call._done() or self._fault_call._done():
                break  # Its function will not run.
            moving = self._still_moving()
            # Parking was asked for by the first exclusive, so a later one's calls may be behind it.
            must_follow = queue is not None and self._first is not task.call
            if not moving and not must_follow:
                self.running = task.call
                self._changed.notify_all()
                break
            threads, calls = awaited_by(runner.thread_state for runner in moving)
            if task.call in calls or (me in threads and queue is None):
                raise DeadlockError(
                    f"exclusive on {task.entry} must wait for a call on an own runner, which is "
                    "waiting for it. Call exclusive from outside."
                )
            if queue is not None and (must_follow or (me in threads and queue.size())):
                if queue.post(task.call, task, ServiceState(), _BEFORE_CLOSED, False, None):
                    raise ClosedError(f"{task.entry} was closed before its exclusive began")
                return False
            for runner in moving.keys() - self._asked.keys():
                self._ask(runner, moving[runner])
            self._changed.wait(interval)
        return True

    def _still_moving(self) -> dict[ExcludedRunner, TaskPlace]:
        stopped = self._parked | {r for r, call in self._senders.items() if not call._done()}
        return {r: entry for r, entry in self._own_runners().items() if r not in stopped}

    def _ask(self, runner: ExcludedRunner, entry: TaskPlace) -> None:
        stop = self._asked[runner] = Task(self._park, role=INTERNAL)
        stop.entry = entry
        runner.mailbox.post(stop.call, stop, ServiceState(), _ANY_PHASE, False, None)

    def _release(self, call: CallBase) -> None:
        with self._changed:
            if self.running is call:
                self.running = None
            if self._first is call and call._done():
                self._forget_first()
            self._changed.notify_all()

    def _forget_first(self) -> None:
        self._first = None
        self._asked.clear()
        self._parked.clear()

    # On an own runner.

    def _park(self) -> None:
        me = this_thread()
        runner: ExcludedRunner = me.runner  # type: ignore[assignment]

        def is_wanted() -> bool:
            first = self._first
            return self._asked.get(runner) is me.task and first is not None and not first._done()

        def may_stay() -> bool:
            return is_wanted() and not (
                runner.mailbox.size() and me in awaited_by(self._others(runner))[0]
            )

        with self._changed:
            if is_wanted():
                self._parked.add(runner)
                self._stand_by(me, may_stay)
                self._parked.discard(runner)
                if self._asked.get(runner) is me.task:
                    del self._asked[runner]

    def _others(self, runner: ExcludedRunner) -> Iterable[ThreadState | None]:
        """The threads that the first exclusive is waiting for."""
        owner = getattr(self._first, "_owner", None)
        moving = [other for other in self._still_moving() if other is not runner]
        return [getattr(other, "thread_state", None) for other in (owner, *moving)]

    def await_own(self, call: CallBase, me: ThreadState, deadline: float | None) -> None:
        """Count as parked until an exclusive that this runner sent has ended, or the deadline."""
        runner: ExcludedRunner = me.runner  # type: ignore[assignment]
        with self._changed:
            self._senders[runner] = call
            try:
                self._stand_by(
                    me,
                    lambda: not call._done() and (deadline is None or time.monotonic() < deadline),
                    call,
                )
            finally:
                del self._senders[runner]

    def join(self, me: ThreadState) -> None:
        """Hold off a runner that starts while an exclusive is running."""
        with self._changed:
            self._stand_by(me, lambda: False)

    def _stand_by(
        self, me: ThreadState, stays: Callable[[], bool], sent: CallBase | None = None
    ) -> None:
        self._changed.notify_all()
        outer = me.waiting
        try:
            for interval in _looks():
                if self.running is None and not stays():
                    return
                # Before it runs, a parked runner is no part of a deadlock, since it can give way.
                # One that has `sent` an exclusive is in the middle of a call, and cannot.
                me.waiting = sent if self.running is None else self.running
                self._serve_or_sleep(me, interval if self.running is None else None)
        finally:
            me.waiting = outer

    # On whichever of the runners is moving, inside the exclusive.

    def hand_over(self, task: Task, runner: object, me: ThreadState) -> None:
        """Have that runner run the task, and wait until it has."""
        task.call._owner = runner
        outer = me.waiting
        with self._changed:
            self._handed[runner] = task
            self._unfinished.add(task)
            self._changed.notify_all()
            try:
                me.waiting = task.call
                while task in self._unfinished:
                    self._serve_or_sleep(me, None)
            finally:
                me.waiting = outer

    def _serve_or_sleep(self, me: ThreadState, longest: float | None) -> None:
        if (task := self._handed.pop(me.runner, None)) is None:
            self._changed.wait(longest)
            return
        waiting, me.waiting = me.waiting, None
        self._changed.release()
        try:
            task.run(me)
        finally:
            if self._fault_call._inherited:
                os._exit(0)  # The call forked. Its copy has returned, and no thread waits for it.
            self._changed.acquire()
            me.waiting = waiting
            self._unfinished.discard(task)
            self._changed.notify_all()
