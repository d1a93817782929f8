"""A job whose items go to an iterator, as its worker thread drives it."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable
from typing import Any

from ....actors import Call, CancelledError, ClosedError
from ....actors.lowlevel import (
    Feed,
    Iteration,
    add_note,
    exit_hooks,
    notifier,
    tasks,
    text_of,
    type_name,
)
from .. import _generators
from .._executors import Attempt, AttemptResult, Executor
from .._generators import Kept
from .._job import Job, PoolCall

# While its pool closes, an iterator that has gone unread for this long counts as abandoned.
_UNREAD_AT_CLOSE, _UNREAD_AT_EXIT = 1.0, 0.2
_POLL = 0.05
# Its consumer may be waiting for a job that needs its slot. No search for cycles can see that.
_UNREAD_BEFORE_WARNING = 10.0


class ItemQueue:
    """The job keeps its slot until its generator has ended, read or not."""

    def __init__(self, job: Job, pool: object = None) -> None:
        self.has_yielded = False
        self._has_warned = False
        self._pool = pool  # Kept from being dropped, which would close it.
        self._granted = 0  # Only the consumer writes this and the next.
        self._last_read = time.monotonic()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.feed = Feed(job.call, stop=job.call.cancel, grant=self._grant)

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def end(self) -> None:
        """The job's call has ended."""
        self.feed.end()

    def _grant(self, count: int) -> None:
        self._granted += count
        self._last_read = time.monotonic()
        self.wake()

    def produce(self, job: Job, steps: Steps) -> Attempt:
        """Run the generator until it ends, fails or is stopped, and then its `finally`."""
        while self._wait_for_room(job):
            outcome, error, result = steps.advance()
            if error is not None:
                if result is AttemptResult.FINISHED and (also := steps.close()[1]) is not None:
                    add_note(error, f"Closing it failed too: {type_name(also)}: {text_of(also)}")
                return None, error, result
            if outcome[0]:
                return outcome[1], None, result
            self.has_yielded = True
            self.feed.put(outcome[1])
            del outcome  # The item's memory is the consumer's to release.
        _, error, result = steps.close()
        return None, CancelledError(f"{job} was stopped") if error is None else error, result

    def _wait_for_room(self, job: Job) -> bool:
        """False if no more items are wanted."""
        while not (job.call._cancel_requested or job.call._done()):
            if self._granted > self.feed.count:
                return True
            patience = _UNREAD_AT_EXIT if exit_hooks.is_draining() else _UNREAD_AT_CLOSE
            unread = time.monotonic() - self._last_read
            if unread > _UNREAD_BEFORE_WARNING and not self._has_warned:
                self._warn_if_in_the_way(job)
            if job.dispatcher.refusing and unread > patience:
                why = (
                    f"{job.dispatcher} closed while the items of {job} went unread, and stopped it"
                )
                self.feed.interrupt(ClosedError(why))
                break
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=_POLL)
        return False

    def _warn_if_in_the_way(self, job: Job) -> None:
        running = job.dispatcher.running()
        only_iterators = sum(other.items is not None for other in running) == job.dispatcher.width()
        if only_iterators and len(job.dispatcher.jobs) > len(running):
            self._has_warned = True
            warning = (
                f"iterators hold every slot of {job.dispatcher}, and the items of {job} are going "
                "unread, so no other job can start. Read or close it, or raise jobs_per_device."
            )
            notifier.defer(lambda: notifier.log.warning(warning))


class Steps:
    """One generator at its site. Its steps share the job's run limit; waits for room are free."""

    def __init__(self, job: Job, kept: Kept, executor: Executor, slot: int) -> None:
        self._job = job
        self._key = kept.key
        self._executor = executor
        self._lane = slot
        self._restarts = executor.restarts()
        self._ran = 0.0

    def advance(self) -> Attempt:
        job, start = self._job, time.monotonic()
        limit = job.options.run_limit
        left = None if limit is None else max(limit - self._ran, 1e-3)
        value, error, result = self._attempt(_generators.advance, job.call, left)
        self._ran += time.monotonic() - start
        if result is AttemptResult.TIMED_OUT:
            error = TimeoutError(
                f"{job.name} on {self._executor.name} ran past its limit of {limit:g} s, "
                "so its process was killed"
            )
        return value, error, result

    def close(self) -> Attempt:
        if self._executor.restarts() != self._restarts:
            return None, None, AttemptResult.FINISHED  # It went with its process.
        # With a call of its own, so that the job's cancellation does not stop the `finally`.
        return self._attempt(_generators.close, Call(), self._job.options.run_limit)

    def discard(self) -> None:
        """Close it on this thread, if it is in this process and its site could no longer do so."""
        with contextlib.suppress(BaseException):  # The job has its failure already.
            _generators.close(None, self._key)

    def _attempt(self, step: Callable[..., Any], call: Call[Any], limit: float | None) -> Attempt:
        task = tasks.Task(step, (self._key,))
        task.call, task.name, task.context = call, self._job.name, self._job.task.context
        return self._executor.attempt(task, limit, None, self._lane)


def run_generator(job: Job, kept: Kept, executor: Executor, slot: int) -> Attempt:
    """Go on with a job that has returned a generator."""
    steps = Steps(job, kept, executor, slot)
    try:
        if job.items is None and job.only_result_for is not None:
            _, error, result = steps.close()
            refusal = _generators.refusal(job.name, job.only_result_for)
            return None, refusal if error is None else error, result
        return (job.items or _adopt(job)).produce(job, steps)
    finally:
        steps.discard()


def _adopt(job: Job) -> ItemQueue:
    """Make an iterator the result of the job's call, and give the job a new call to go on with."""
    first, rest = job.call, PoolCall[Any](job)
    rest._start()
    job.call = job.task.call = rest
    items = job.items = ItemQueue(job)
    first._resolve(Iteration(items.feed, None))
    first._owner = None
    if first._cancel_requested:
        rest.cancel()
    return items
