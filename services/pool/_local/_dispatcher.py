"""A pool on this machine: a worker thread for each job that can run at once.

A worker that ends a job schedules the next ones itself, and is first in line for its own device,
so a backlog runs with no thread switch between jobs.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpuactors._native import CallBase

from ....actors import CancelledError, DeviceNotFoundError, OutOfMemoryError
from ....actors.lowlevel import (
    ThreadState,
    as_call_failure,
    batching_of,
    detach,
    is_instance,
    notifier,
    shortage_behind,
    text_of,
    this_thread,
    type_name,
)
from ...backend._protocol import visible_devices
from ...gpu._job_scope import is_out_of_memory
from .._executors import Attempt, AttemptResult, Executor, name_of
from .._generators import Kept
from .._job import Job, Options
from .._lifecycle import GRACE, Dispatcher, no_device_left, start_thread
from .._quarantine import Quarantine
from .._schedule import DeviceCapacity, Schedule
from .._stats import DeviceCounters, DeviceHealth, DeviceReport
from . import _deadlock
from ._iteration import run_generator

# How many jobs may wait in the inbox for a worker, whose device is idle while it takes them in.
_MOST_UNREAD = 64
# How long the other GPUs of a thread pool get to show whether a fault has taken them too.
_PROBE_PATIENCE = 1.0


class Worker:
    def __init__(self, device: LocalDevice, slot: int) -> None:
        self.device = device
        self.slot = slot
        self.mail: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.thread_state: ThreadState | None = None
        self.job: Job | None = None
        self.batching: Any = None  # How its job gathers into batches, if it does.
        self.crashes_seen = 0  # The station's, as its job started.


class LocalDevice(DeviceCapacity):
    """A device, with its site and its workers."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor.name, executor.slots, 0)
        self.executor = executor
        self.counters = DeviceCounters()
        self.workers = [Worker(self, slot) for slot in range(executor.slots)]
        self.idle = list(self.workers)
        self.crashes = 0  # Attempts that were in its process when that died.
        self.recovering = 0  # Workers that wait for its next process.
        self.last_error: BaseException | None = None
        self.ran_out_of_memory = (
            False  # Whether a job ran out of memory since any was last released.
        )
        self.awaits_batch = False

    def update_readiness(self) -> None:
        self.ready = not (self.recovering or self.awaits_batch)

    def has_short_batch_due(self, now: float) -> bool:
        """Whether batched jobs are running, or about to, that have slots which a full batch needs.

        If the other slots were refilled meanwhile, their jobs would be overdue by the time these
        ended, and run as a short batch too. The two halves would then take turns for ever.
        """
        return any(
            (job := worker.job) is not None
            and (batching := worker.batching) is not None
            and self.slots <= batching.max_size
            and now - job.since >= batching.max_wait_nanos / 1e9
            for worker in self.workers
        )


class LocalDispatcher(Dispatcher):
    def __init__(self, executors: Sequence[Executor], retries: int) -> None:
        super().__init__(retries)
        self.devices = {executor.name: LocalDevice(executor) for executor in executors}
        self.workers = [worker for s in self.devices.values() for worker in s.workers]
        self.counters = {name: device.counters for name, device in self.devices.items()}
        self.schedule: Schedule[Job] = Schedule(list(self.devices.values()))
        self.summary = f"{', '.join(self.devices)}, {executors[0].summary}"
        self._kills = executors[0].kills
        self._quarantine = Quarantine(self.schedule.devices)
        self._threads: dict[Worker, threading.Thread] = {}
        self._gone: set[Worker] = set()
        self._unopened = len(executors)
        self._close_error: BaseException | None = None  # The first failure to open or close.
        self._dismissed = False

    def __str__(self) -> str:
        return f"the pool of {', '.join(self.devices)}"

    # On any thread.

    def device_name(self, device: Any) -> str:
        if (name := name_of(device)) not in self.devices:
            visible = f" {visible_devices()}." if name.startswith("cuda") else ""
            raise DeviceNotFoundError(f"{name} is not in {self}. Name one of those.{visible}")
        return name

    def check(self, options: Options) -> None:
        if options.run_limit is not None and not self._kills:
            raise ValueError(
                'run_limit needs isolation="process", because a thread cannot be killed. '
                "To only stop waiting, use result(timeout) and cancel()."
            )
        if options.memory and (error := self._too_big(options)) is not None:
            raise error

    def admit(self) -> None:
        super().admit()
        if not self.schedule.devices:
            raise no_device_left("another job", self.counters)

    def report(self) -> dict[str, DeviceReport]:
        closed = self.closed._done()
        return {
            name: device.counters.report(
                device.executor.restarts(),
                closed,
                None if self.stopped else device.executor.fault(),
            )
            for name, device in self.devices.items()
        }

    def running(self) -> list[Job]:
        return [job for worker in self.workers if (job := worker.job) is not None]

    def width(self) -> int:
        return len(self.workers)

    def is_inside_service(self) -> bool:
        task = this_thread().task
        executors = [device.executor for device in self.devices.values()]
        return task is not None and any(s.serves(t) for t in task.enclosing() for s in executors)

    def blockers(self, call: Job | CallBase) -> Iterable[ThreadState | None]:
        if self.is_held_up_here():
            return [this_thread()]
        if self._inbox:
            self.wake()  # The search needs every job taken in, and its caller looks again.
        if isinstance(call, Job):
            return _deadlock.holders(self, call)
        return [worker.thread_state for worker in self.workers if worker.job is not None]

    def _expect_close(self) -> None:
        for device in self.devices.values():
            device.executor.expect_close()

    def _can_lie_unread(self, job: Job) -> bool:
        # Beside jobs on threads, which keep the GIL, the dispatcher wakes rarely as it is.
        if not self._kills or len(self._inbox) > _MOST_UNREAD:
            return False
        if any(device.idle for device in self.devices.values()):
            return False  # A worker becomes idle first, and then reads the inbox.
        may_fail_unrun = job.options.device or job.options.memory or job.needs()
        return not may_fail_unrun

    def _too_big(self, options: Options) -> BaseException | None:
        devices = [s for s in self.devices.values() if options.device in (None, s.name)]
        largest = max(devices, key=lambda device: device.memory)
        if largest.memory >= options.memory:
            return None
        return OutOfMemoryError(
            f"a job that needs {options.memory:,} bytes could never start: the largest device it "
            f"may use, {largest}, has {largest.memory:,}. Ask for less, or split the job."
        )

    # With the lock.

    def _enqueue(self, job: Job) -> None:
        if job.options.device is not None:
            job.pin = self.devices[job.options.device]
        if not self.schedule.add(job):
            self.end(job, None, no_device_left(job, self.counters))

    def _recall(self, job: Job) -> None:
        if self.schedule.withdraw(job):
            self.end_cancelled(job)
        elif isinstance(job.device, LocalDevice):
            job.device.executor.recall(job.task)
            if job.items is not None:
                job.items.wake()

    def _advance(self) -> float | None:
        now = time.monotonic()
        for device in self.schedule.devices:
            if device.rests_until <= now:
                device.rests_until = 0.0
        self._dispatch(now)
        rests = [device.rests_until for device in self.schedule.devices if device.rests_until]
        return min(rests) - now if rests else None

    def _dispatch(self, now: float) -> None:
        again = True
        while again:
            again = False
            for job in self.schedule.take(now):
                device = job.device
                assert isinstance(device, LocalDevice)
                if not job.call._start() or job.call._cancel_requested:
                    self.schedule.finish(job)
                    self.end_cancelled(job)
                    again = True
                    continue
                self.wait_time += now - job.since
                job.since = now
                device.counters.occupy(1, now)
                worker = device.idle.pop()
                worker.job, worker.crashes_seen = job, device.crashes
                worker.mail.put(job)

    def _attempted(
        self,
        worker: Worker,
        job: Job,
        value: object,
        error: BaseException | None,
        result: AttemptResult,
    ) -> None:
        device, now = worker.device, time.monotonic()
        self.schedule.finish(job)
        self.run_time += now - job.since
        device.counters.occupy(-1, now)
        worker.job = None
        if worker.batching is not None:
            worker.batching = None
            device.awaits_batch = self.schedule.waiting > 0 and device.has_short_batch_due(now)
            device.update_readiness()
        job.since = now
        if error is None:
            device.counters.jobs += 1
            job.attempts, job.last_device = job.attempts + 1, device.name
            if condemned := self._quarantine.succeeded(job, device):
                self._retire_quarantined(condemned)
            self.end(job, value, None)
            return
        if result in (AttemptResult.CRASHED, AttemptResult.TIMED_OUT):
            # If it had company, any of them may be the cause. Each runs again, alone, to find out.
            others = any(other.job is not None for other in device.workers)
            shared = others or device.crashes > worker.crashes_seen
            device.crashes += 1
            if result is AttemptResult.CRASHED and shared and not job.alone:
                job.alone, result = True, AttemptResult.RETRY_FREE
        for other in self.devices.values():
            if (reason := other.executor.fault()) is not None:
                self._retire(other, "faulted", reason)
        if result is AttemptResult.RETRY_FREE and job.call._cancel_requested:
            self.end_cancelled(job)
        elif result is AttemptResult.RETRY_FREE and not job.can_run_again():
            self.end(job, None, error)
        elif result is AttemptResult.RETRY_FREE:
            self._enqueue(job)
        else:
            self._failed(device, job, error)

    def _failed(self, device: LocalDevice, job: Job, error: BaseException) -> None:
        device.counters.jobs += 1
        job.attempts, job.last_device = job.attempts + 1, device.name
        if is_instance(error, CancelledError) and job.call._cancel_requested:
            self.end(job, None, error)
            return
        device.counters.failures += 1
        job.tried += (device,)
        if not job.met_shortage:
            self.discards.append(device.last_error)
            device.last_error = error
            self._retire_quarantined(self._quarantine.failed(job, device, job.since))
        if device.rests_until > job.since:
            self.wake()  # The dispatcher keeps the time.
        job.devices_lost += device.counters.health == "faulted"
        if not (self.may_retry(job) and self.schedule.add(job)):
            self.end(job, None, error)

    def _retire_quarantined(self, devices: list[DeviceCapacity]) -> None:
        for device in devices:
            device = self.devices[device.name]
            assert device.last_error is not None
            self._retire(device, "quarantined", device.last_error)

    def _retire(self, device: LocalDevice, health: DeviceHealth, reason: BaseException) -> None:
        if device.counters.reason is not None:
            return
        device.counters.health, device.counters.reason = health, reason
        self._quarantine.forget(device)
        if not self.aborted:
            words = "%s is %s, and gets no more jobs: %s: %s", device.name, health
            notifier.defer(lambda: notifier.log.warning(*words, type_name(reason), text_of(reason)))
        for job in self.schedule.retire(device):
            self.end(job, None, no_device_left(job, self.counters))

    def _recovering(self, device: LocalDevice, change: int) -> None:
        device.recovering += change
        device.update_readiness()
        if device.counters.reason is None:
            device.counters.health = "restarting" if device.recovering else "healthy"

    def _opened(self, device: LocalDevice, error: BaseException | None) -> None:
        device.memory = device.free_memory = device.executor.memory
        self._unopened -= 1
        if error is not None:
            self.ready._fail(as_call_failure(error))
        elif not self._unopened:
            self.ready._resolve(None)

    def _kill(self) -> None:
        for device in self.devices.values():
            device.executor.kill()

    def _dismiss(self) -> None:
        if not self._dismissed:
            self._dismissed = True
            for worker in self.workers:
                worker.mail.put(None)

    def _stop(self) -> bool:
        self._dismiss()
        if len(self._gone) < len(self._threads):
            return False
        for thread in self._threads.values():
            thread.join()
        if self._close_error is not None and not self.aborted:
            self.closed._fail(self._close_error, f"closing {self}")
        return True

    # The workers.

    def _open(self) -> None:
        for worker in self.workers:
            work, name = functools.partial(self._work, worker), f"pool {worker.device.name}"
            self._threads[worker] = start_thread(work, name)

    def _work(self, worker: Worker) -> None:
        me = worker.thread_state = this_thread()
        me.is_library_thread = True
        device = worker.device
        opens_device = worker is device.workers[0]
        try:
            if opens_device:
                self.post(self._opened, device, error_of(device.executor.open))
            while (job := worker.mail.get()) is not None:
                self._run(worker, job)
                del job
            if opens_device and (error := error_of(device.executor.close)) is not None:
                self.post(self._close_failed, as_call_failure(error))
        except BaseException as error:
            self.fail(error)
            if opens_device:
                error_of(device.executor.close)
        finally:
            self.post(self._gone.add, worker)

    def _close_failed(self, error: BaseException) -> None:
        if self._close_error is None:
            self._close_error = error

    def _run(self, worker: Worker, job: Job) -> None:
        device = worker.device
        value, error, result = self._perform(worker, job)
        if error is not None:
            error = detach(as_call_failure(error))
            self._examine(device, job, error)
        if error is None or (result is AttemptResult.FINISHED and job.attempts >= self.retries):
            job.task.forget()  # So that its waiter finds the arguments' memory released.
        restarts = (
            error is not None and result is not AttemptResult.FINISHED and device.executor.kills
        )

        def record() -> None:
            self._attempted(worker, job, value, error, result)
            if restarts:
                self._recovering(device, 1)
            else:
                device.idle.append(worker)

        self._locked(record)
        if restarts:
            # No job is given to the device meanwhile: another may be free sooner.
            error_of(device.executor.recover)
            self.post(self._recovered, worker)

    def _perform(self, worker: Worker, job: Job) -> Attempt:
        device, limit = worker.device, job.options.run_limit
        if job.memory or job.ran_out_of_memory or device.ran_out_of_memory:
            device.ran_out_of_memory = False
            released = device.executor.release_memory(job.name, limit, worker.slot)
            if released[1] is not None:
                return released
        if device.executor.has_service:
            worker.batching = batching_of(job.task.fn)
        attempt = device.executor.attempt(job.task, limit, job.memo, worker.slot)
        if type(attempt[0]) is Kept:
            return run_generator(job, attempt[0], device.executor, worker.slot)
        return attempt

    def _examine(self, device: LocalDevice, job: Job, error: BaseException) -> None:
        """What a failure means for later attempts. Finding out may run the user's code, or wait."""
        job.met_shortage = False
        with contextlib.suppress(BaseException):
            job.met_shortage = shortage_behind(error) not in (None, "memory")
            if is_out_of_memory(error):
                job.ran_out_of_memory = device.ran_out_of_memory = True
        if (
            not self._kills
            and device.counters.reason is None
            and device.executor.fault() is not None
        ):
            # A sticky error ends the whole process's CUDA. No job should be spent on finding that.
            deadline = time.monotonic() + _PROBE_PATIENCE
            for probe in [other.executor.probe() for other in self.devices.values()]:
                if probe is not None and probe._wait(max(deadline - time.monotonic(), 0)):
                    probe.exception()

    def _locked(self, action: Callable[[], None]) -> None:
        """Have it done under the lock, without ever queueing for that.

        A worker that queued would get the lock before the GIL, and so make the next one queue,
        for as long as there were jobs.
        """
        if self.lock.acquire(blocking=False):
            try:
                self.holder = this_thread()
                action()
                self.read_inbox()
                self._dispatch(time.monotonic())
                discards = self.take_discards()
            finally:
                self.holder = None
                self.lock.release()
            discards.clear()
            return
        done = CallBase()
        self.post(action)
        self.post(done._settle, None, None)
        # So that this thread is the last to hold the job, and runs finalisers.
        while not done._wait(GRACE) and self.failure is None:
            pass

    def _recovered(self, worker: Worker) -> None:
        device = worker.device
        if not self.stopped and (reason := device.executor.fault()) is not None:
            self._retire(device, "faulted", reason)
        self._recovering(device, -1)
        device.idle.append(worker)


def error_of(action: Callable[[], object]) -> BaseException | None:
    try:
        action()
    except BaseException as error:
        return error
    return None
