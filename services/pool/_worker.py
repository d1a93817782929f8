"""The thread of one job slot. It makes attempts, and holds the pool's lock only between them."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from gpuactors._native import CallBase

from ...actors import CancelledError, ClosedError, Error, Iteration, OutOfMemoryError
from ...actors.lowlevel import as_call_failure, detach, is_instance, notifier, text_of, this_thread
from ...actors.processes import shortage_behind
from ._copies import copy_job
from ._devices import Slot
from ._events import JobEnded, JobStarted, Outcome
from ._executors._base import (
    CRASHED,
    FINISHED,
    INTERRUPTED,
    NOT_BEGUN,
    TIMED_OUT,
    YIELDS,
    Attempt,
    error_of,
)
from ._generators import JobFeed, refusal
from ._job import Batch, Job, PoolCall
from ._state import PoolState

# How long the other GPUs of a thread pool get to show whether a fault has taken them too.
_PROBE_PATIENCE = 1.0
# An iterator's reader may be waiting for a job that needs its slot. No search for cycles sees that.
_UNREAD_BEFORE_WARNING = 10.0
# How the frameworks and their libraries say it, where they have no class for it.
_OUT_OF_MEMORY_WORDS = "out of memory", "resource_exhausted", "_alloc_failed"
# How a broken device shows. A service that raises anything else has rejected its request.
_DEVICE_ERRORS = RuntimeError, OSError, MemoryError, Error


class Worker:
    def __init__(self, pool: PoolState, slot: Slot) -> None:
        self._pool, self._slot = pool, slot
        self._devices, self._executor = pool.devices, slot.device.executor
        self._earlier: CallBase | None = None  # Ends with the last batch that it left unfinished.

    def serve(self) -> None:
        pool, slot, close_error = self._pool, self._slot, None
        me = slot.thread_state = this_thread()
        me.is_library_thread = True
        try:
            if slot.index == 0:
                pool.post(self._devices.opened, slot.device, error_of(self._executor.open))
            while (job := slot.mail.get()) is not None:
                self._run_batch(job) if type(job) is Batch else self._run(job)
                del job
        except BaseException as error:
            pool.fail(error)
        finally:
            if slot.index == 0:
                close_error = error_of(self._executor.close)
            pool.post(self._devices.worker_ended, slot, close_error)

    def _run(self, job: Job) -> None:
        attempt = self._attempt(job) if job.spec is None else self._announced(job)
        attempt = self._examined(job, attempt)
        ended = functools.partial(self._pool.attempt_ended, self._slot, job, attempt)
        self._leave(job, ended, attempt[2] is not FINISHED)

    def _run_batch(self, batch: Batch) -> None:
        """The slot is free once the method has returned, so the next batch can be prepared."""
        pool, slot, executor = self._pool, self._slot, self._executor
        others: dict[Job, Attempt] = {}  # Of those that are not sent, or fail.
        for job in batch.jobs:
            if job.is_partly_copied:
                copy_job(job, job.service)
                if job.refusal is not None:
                    others[job] = None, job.refusal, FINISHED
        if (fault := executor.fault()) is not None:
            others = dict.fromkeys(batch.jobs, (None, fault, NOT_BEGUN))
        sent = [job for job in batch.jobs if job not in others] if others else batch.jobs
        calls = executor.start_batch(batch, sent, slot.index) if sent else []
        batch.jobs = [*sent, *others]
        if (earlier := self._earlier) is not None:
            earlier._wait(None)  # One batch on the device, and one behind it, keep it busy.
        unfinished = [call for call in calls if not call._done()]

        def failures() -> dict[Job, Attempt]:
            for job, call in zip(sent, calls, strict=True):
                if call._succeeded or (attempt := executor.outcome(job, call))[1] is None:
                    job.note_result(call._value)
                    job.task.forget()
                    job.payload = job.recall = None
                else:
                    others[job] = attempt
            return {job: self._examined(job, attempt) for job, attempt in others.items()}

        def end_later() -> None:
            while unfinished and unfinished[-1]._done():
                unfinished.pop()
            if unfinished:
                unfinished[-1]._notify(end_later)
            else:
                pool.post(pool.batch_ended, slot, batch, failures())

        if unfinished and not batch.memory and not batch.alone:
            self._earlier = CallBase()
            self._earlier._follow(unfinished[-1])
            self._leave(batch, lambda: unfinished[-1]._notify(end_later), False)
        else:
            ended = failures()
            is_lost = any(attempt[2] is not FINISHED for attempt in ended.values())
            self._leave(batch, functools.partial(pool.batch_ended, slot, batch, ended), is_lost)

    def _examined(self, job: Job, attempt: Attempt) -> Attempt:
        """All that is to be done about an attempt's end before the lock is taken."""
        value, error, result = attempt
        job.recall = None
        if error is not None:
            error = detach(as_call_failure(error))
            self._examine(job, error)
            job.blames_device &= result is not INTERRUPTED
        elif job.feed is None:
            job.note_result(value)
        if error is None or (result is FINISHED and job.attempts >= self._pool.retries_of(job)):
            job.forget_work()  # So that its waiter finds the arguments' memory released.
        return value, error, result

    def _leave(self, job: Job, note_end: Callable[[], None], was_cut_short: bool) -> None:
        """Give up the slot."""
        pool, slot = self._pool, self._slot
        restarts = was_cut_short and self._executor.kills and not self._executor.is_fresh

        def record() -> None:
            pool.vacate(slot, job)
            note_end()
            if restarts:
                slot.device.add_recovering(1)
            else:
                slot.device.idle.append(slot)

        pool.run_locked(record)
        if restarts:
            # No job is given to the device meanwhile: another may be free sooner.
            error_of(self._executor.recover)
            pool.post(self._devices.recovered, slot)

    def _attempt(self, job: Job) -> Attempt:
        executor = self._executor
        try:
            if job.is_partly_copied:
                copy_job(job, job.service)  # With the results that it has waited for.
            if job.refusal is not None:
                return None, job.refusal, FINISHED
            attempt = executor.attempt(job, self._slot.index)
        except BaseException as error:
            return None, error, FINISHED
        return self._iterate(job, attempt[0]) if attempt[2] is YIELDS else attempt

    def _iterate(self, job: Job, items: Any) -> Attempt:
        """The job keeps its slot until its generator has ended."""
        restarts = self._executor.restarts()
        try:
            if job.only_result_for is not None:
                items.close()
                return None, refusal(job.name, job.only_result_for), FINISHED
            feed = job.feed or self._adopt(job)
            return feed.run(items, lambda: self._check_unread(job, feed)), None, FINISHED
        except BaseException as error:
            if self._executor.restarts() == restarts:
                return None, error, FINISHED
            return None, error, TIMED_OUT if is_instance(error, TimeoutError) else CRASHED

    def _check_unread(self, job: Job, feed: JobFeed) -> None:
        pool = self._pool
        if pool.refusing and not feed.is_being_read():
            why = f"{pool} closed while the items of {job} went unread, and stopped it"
            feed.interrupt(ClosedError(why))
        elif time.monotonic() - feed.last_read > _UNREAD_BEFORE_WARNING and not feed.has_warned:
            iterators = sum(other.feed is not None for other in self._devices.running())
            if iterators == pool.width < len(pool.jobs):
                feed.has_warned = True
                notifier.warn(
                    f"iterators hold every slot of {pool}, and the items of {job} are going "
                    "unread, so no other job can start. Read or close it, or raise jobs_per_device."
                )

    def _adopt(self, job: Job) -> JobFeed:
        """Make an iterator the result of the job's call, and give the job a new call."""
        first, rest = job.call, PoolCall[Any](job)
        rest._start()
        job.call = job.task.call = rest
        feed = job.feed = JobFeed(rest, self._executor.copies)
        first._resolve(Iteration(feed, job.options.timeout))
        first._owner = None
        if first._cancel_requested:
            rest.cancel()
        return feed

    def _announced(self, job: Job) -> Attempt:
        """An attempt, between the events that tell of it."""
        assert job.spec is not None
        pool, listener, number = self._pool, job.listener, job.spec.number
        attempt, devices = job.attempts + 1, tuple(device.name for device in job.devices)
        if not pool.starts_jobs:
            job.call._cancel()
            return None, CancelledError(f"{job} was cancelled before it started"), FINISHED
        if not self._executor.take_turn(job, self._devices.turns.waits):
            return None, Error(f"{job} had to leave {devices[0]} to others"), NOT_BEGUN
        if listener is not None:
            started = JobStarted(job=number, attempt=attempt, devices=devices)
            if (error := error_of(lambda: listener(started))) is not None:
                return None, error, FINISHED
        since, schedule = time.monotonic(), pool.schedule
        if job is schedule.starting:  # Only now, since the listener may have been slow.
            schedule.begun(since)
            pool.wake()
        value, error, result = self._attempt(job)
        if listener is not None:
            outcome: Outcome = "succeeded" if error is None else "failed"
            if result is not FINISHED:
                outcome = "timed_out" if result is TIMED_OUT else "interrupted"
            status = None if result is TIMED_OUT else job.status
            is_unexplained = error is not None and status is None and result is not INTERRUPTED
            ended = JobEnded(
                job=number,
                attempt=attempt,
                devices=devices,
                outcome=outcome,
                status=status,
                error=text_of(error) if is_unexplained else None,
                seconds=time.monotonic() - since,
                will_retry=error is not None and pool.may_retry(job, attempt, result),
            )
            error = error_of(lambda: listener(ended)) or error
        return value, error, result

    def _examine(self, job: Job, error: BaseException) -> None:
        """Note what a failure means for later attempts. This may run the user's code, or wait."""
        executor = self._executor
        is_rejection = executor.config.service and not issubclass(type(error), _DEVICE_ERRORS)
        job.blames_device = job.count == 1 and not is_rejection  # Of several, any may be at fault.
        with contextlib.suppress(BaseException):  # The user's exception may refuse to be read.
            job.blames_device &= shortage_behind(error) in (None, "memory")
            if _is_out_of_memory(error):
                job.ran_out_of_memory = executor.ran_out_of_memory = True
        if executor.copies or self._slot.device.reason is not None or executor.fault() is None:
            return
        # A sticky error ends the whole process's CUDA. No job should be spent on finding that.
        deadline = time.monotonic() + _PROBE_PATIENCE
        for probe in [other.probe() for other in self._devices.executors()]:
            if probe is not None and probe._wait(max(deadline - time.monotonic(), 0)):
                probe.exception()


def _is_out_of_memory(error: BaseException) -> bool:
    """Whether it, or an error behind it, says that memory ran out, in any library's words."""
    seen: dict[int, BaseException] = {}
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen[id(cause)] = cause
        if isinstance(cause, OutOfMemoryError | MemoryError):
            return True
        if any(words in str(cause).lower() for words in _OUT_OF_MEMORY_WORDS):
            return True
        cause = cause.__cause__ or cause.__context__
    return False
