"""A job whose items go to an iterator, as its worker thread drives it."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable
from typing import Any

from ....actors import Call, CancelledError, ClosedError
from ....actors.lowlevel import Iteration, add_note, exit_hooks, notifier, tasks, text_of, type_name
from .. import _generators
from .._executors import FINISHED, TIMED_OUT, Attempt, Executor, error_of
from .._generators import ItemQueue, Kept
from .._job import Job, PoolCall
from .._lifecycle import Dispatcher

# While its pool closes, an iterator that has gone unread for this long counts as abandoned.
_UNREAD_AT_CLOSE, _UNREAD_AT_EXIT = 1.0, 0.2
_POLL = 0.05
# Its consumer may be waiting for a job that needs its slot. No search for cycles can see that.
_UNREAD_BEFORE_WARNING = 10.0


class GeneratorRun:
    """Steps the generator that a job returned. The job keeps its slot until that has ended.

    The steps share the job's run limit. Waiting for the consumer does not count against it.
    """

    def __init__(
        self, pool: Dispatcher, job: Job, kept: Kept, executor: Executor, slot: int
    ) -> None:
        self._pool = pool
        self._job = job
        self._key = kept.key
        self._executor = executor
        self._slot = slot
        self._restarts = executor.restarts()
        self._run_time = 0.0
        self._has_warned = False

    def run(self) -> Attempt:
        job = self._job
        try:
            if job.items is None and job.only_result_for is not None:
                return self._stop(_generators.refusal(job.name, job.only_result_for))
            return self._produce(job.items or _adopt(job))
        finally:
            # If the executor could not close it and it is in this process, close it here.
            error_of(lambda: _generators.close(None, self._key))

    def _produce(self, items: ItemQueue) -> Attempt:
        """Run the generator until it ends, fails or is stopped, and then its `finally`."""
        while self._wait_for_room(items):
            step, error, result = self._advance()
            if error is not None:
                if result is FINISHED and (also := self._close()[1]) is not None:
                    if self._job.was_cancelled_by(error):
                        return None, also, result
                    add_note(error, f"Closing it failed too: {type_name(also)}: {text_of(also)}")
                return None, error, result
            if step[0]:
                return step[1], None, result
            self._job.has_yielded = True
            items.feed.put(step[1])
            del step  # The item's memory is the consumer's to release.
        return self._stop(CancelledError(f"{self._job} was stopped"))

    def _wait_for_room(self, items: ItemQueue) -> bool:
        """False if no more items are wanted."""
        job = self._job
        while not (job.call._cancel_requested or job.call._done()):
            if items.granted > items.feed.count:
                return True
            patience = _UNREAD_AT_EXIT if exit_hooks.is_draining() else _UNREAD_AT_CLOSE
            unread = time.monotonic() - items.last_read
            if unread > _UNREAD_BEFORE_WARNING and not self._has_warned:
                self._warn_if_in_the_way()
            if self._pool.refusing and unread > patience:
                why = f"{self._pool} closed while the items of {job} went unread, and stopped it"
                items.feed.interrupt(ClosedError(why))
                break
            with contextlib.suppress(queue.Empty):
                items.wakeups.get(timeout=_POLL)
        return False

    def _warn_if_in_the_way(self) -> None:
        pool, running = self._pool, self._pool.running()
        only_iterators = sum(other.items is not None for other in running) == pool.width()
        if only_iterators and len(pool.jobs) > len(running):
            self._has_warned = True
            warning = (
                f"iterators hold every slot of {pool}, and the items of {self._job} are going "
                "unread, so no other job can start. Read or close it, or raise jobs_per_device."
            )
            notifier.defer(lambda: notifier.log.warning(warning))

    def _advance(self) -> Attempt:
        job, start = self._job, time.monotonic()
        limit = job.options.run_limit
        left = None if limit is None else max(limit - self._run_time, 1e-3)
        value, error, result = self._attempt(_generators.advance, job.call, left)
        self._run_time += time.monotonic() - start
        if result is TIMED_OUT:
            error = TimeoutError(
                f"{job.name} on {self._executor.name} ran past its limit of {limit:g} s, "
                "so its process was killed"
            )
        return value, error, result

    def _stop(self, reason: BaseException) -> Attempt:
        """Close the generator, and fail the job with `reason` unless closing fails."""
        _, error, result = self._close()
        return None, reason if error is None else error, result

    def _close(self) -> Attempt:
        if self._executor.restarts() != self._restarts:
            return None, None, FINISHED  # It went with its process.
        # With a call of its own, so that the job's cancellation does not stop the `finally`.
        return self._attempt(_generators.close, Call(), self._job.options.run_limit)

    def _attempt(self, step: Callable[..., Any], call: Call[Any], limit: float | None) -> Attempt:
        task = tasks.Task(step, (self._key,))
        task.call, task.name, task.context = call, self._job.name, self._job.task.context
        return self._executor.attempt(task, self._slot, limit, None)


def _adopt(job: Job) -> ItemQueue:
    """Make an iterator the result of the job's call, and give the job a new call to go on with."""
    first, rest = job.call, PoolCall[Any](job)
    rest._start()
    job.call = job.task.call = rest
    items = job.items = ItemQueue(rest)
    first._resolve(Iteration(items.feed, None))
    first._owner = None
    if first._cancel_requested:
        rest.cancel()
    return items
