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
from .._generators import Kept
from .._job import Job, PoolCall
from ._executors import Attempt, Fate, Site

# While its pool closes, an iterator that has gone unread for this long counts as abandoned.
_UNREAD_AT_CLOSE, _UNREAD_AT_EXIT = 1.0, 0.2
_POLL = 0.05
# Its consumer may be waiting for a job that needs its slot. No search for cycles can see that.
_UNREAD_BEFORE_WARNING = 10.0


class Stream:
    """The job keeps its slot until its generator has ended, read or not."""

    def __init__(self, job: Job, pool: object = None) -> None:
        self.has_yielded = False
        self._has_warned = False
        self._pool = pool  # Kept from being dropped, which would close it.
        self._granted = 0  # Only the consumer writes this and the next.
        self._last_read = time.monotonic()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.feed = Feed(job.call, stop=job.call.cancel, grant=self._grant)

    def wake(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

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
            outcome, error, fate = steps.advance()
            if error is not None:
                if fate is Fate.OWN and (also := steps.close()[1]) is not None:
                    add_note(error, f"Closing it failed too: {type_name(also)}: {text_of(also)}")
                return None, error, fate
            if outcome[0]:
                return outcome[1], None, fate
            self.has_yielded = True
            self.feed.put(outcome[1])
            del outcome  # The item's memory is the consumer's to release.
        _, error, fate = steps.close()
        return None, CancelledError(f"{job} was stopped") if error is None else error, fate

    def _wait_for_room(self, job: Job) -> bool:
        """False if no more items are wanted."""
        while not (job.call._cancel_requested or job.call._done()):
            if self._granted > self.feed.count:
                return True
            patience = _UNREAD_AT_EXIT if exit_hooks.is_draining() else _UNREAD_AT_CLOSE
            unread = time.monotonic() - self._last_read
            if unread > _UNREAD_BEFORE_WARNING and not self._has_warned:
                self._warn_if_in_the_way(job)
            if job.engine.refusing and unread > patience:
                why = f"{job.engine} closed while the items of {job} went unread, and stopped it"
                self.feed.interrupt(ClosedError(why))
                break
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=_POLL)
        return False

    def _warn_if_in_the_way(self, job: Job) -> None:
        running = job.engine.running()
        only_iterators = sum(other.stream is not None for other in running) == job.engine.width()
        if only_iterators and len(job.engine.jobs) > len(running):
            self._has_warned = True
            warning = (
                f"iterators hold every slot of {job.engine}, and the items of {job} are going "
                "unread, so no other job can start. Read or close it, or raise jobs_per_device."
            )
            notifier.defer(lambda: notifier.log.warning(warning))


class Steps:
    """One generator at its site. Its steps share the job's run limit; waits for room are free."""

    def __init__(self, job: Job, kept: Kept, site: Site, lane: int) -> None:
        self._job = job
        self._key = kept.key
        self._site = site
        self._lane = lane
        self._restarts = site.restarts()
        self._ran = 0.0

    def advance(self) -> Attempt:
        job, start = self._job, time.monotonic()
        limit = job.options.run_limit
        left = None if limit is None else max(limit - self._ran, 1e-3)
        value, error, fate = self._attempt(_generators.advance, job.call, left)
        self._ran += time.monotonic() - start
        if fate is Fate.OVERRAN:
            error = TimeoutError(
                f"{job.name} on {self._site.name} ran past its limit of {limit:g} s, "
                "so its process was killed"
            )
        return value, error, fate

    def close(self) -> Attempt:
        if self._site.restarts() != self._restarts:
            return None, None, Fate.OWN  # It went with its process.
        # With a call of its own, so that the job's cancellation does not stop the `finally`.
        return self._attempt(_generators.close, Call(), self._job.options.run_limit)

    def discard(self) -> None:
        """Close it on this thread, if it is in this process and its site could no longer do so."""
        with contextlib.suppress(BaseException):  # The job has its failure already.
            _generators.close(None, self._key)

    def _attempt(self, step: Callable[..., Any], call: Call[Any], limit: float | None) -> Attempt:
        task = tasks.Task(step, (self._key,))
        task.call, task.name, task.context = call, self._job.name, self._job.task.context
        return self._site.attempt(task, limit, None, self._lane)


def run_generator(job: Job, kept: Kept, site: Site, lane: int) -> Attempt:
    """Go on with a job that has returned a generator."""
    steps = Steps(job, kept, site, lane)
    try:
        if job.stream is None and job.only_result_for is not None:
            _, error, fate = steps.close()
            refusal = _generators.refusal(job.name, job.only_result_for)
            return None, refusal if error is None else error, fate
        return (job.stream or _adopt(job)).produce(job, steps)
    finally:
        steps.discard()


def _adopt(job: Job) -> Stream:
    """Make an iterator the result of the job's call, and give the job a new call to go on with."""
    first, rest = job.call, PoolCall[Any](job)
    rest._start()
    job.call = job.task.call = rest
    stream = job.stream = Stream(job)
    first._resolve(Iteration(stream.feed, None))
    first._owner = None
    if first._cancel_requested:
        rest.cancel()
    return stream
