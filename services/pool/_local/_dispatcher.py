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
from .._generators import Kept
from .._job import Job, Options
from .._lifecycle import GRACE, Engine, no_device_left, start_thread
from .._quarantine import Blame
from .._schedule import Place, Schedule
from .._stats import Account, DeviceHealth, DeviceReport
from . import _deadlock
from ._executors import Attempt, Fate, Site, name_of
from ._stream import run_generator

# How many jobs may wait in the inbox for a worker, whose device is idle while it takes them in.
_MOST_UNREAD = 64
# How long the other GPUs of a thread pool get to show whether a fault has taken them too.
_PROBE_PATIENCE = 1.0


class Worker:
    def __init__(self, station: Station, lane: int) -> None:
        self.station = station
        self.lane = lane
        self.mail: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.thread_state: ThreadState | None = None
        self.job: Job | None = None
        self.batching: Any = None  # How its job gathers into batches, if it does.
        self.crashes_seen = 0  # The station's, as its job started.


class Station(Place):
    """A device, with its site and its workers."""

    def __init__(self, site: Site) -> None:
        super().__init__(site.name, site.slots, 0)
        self.site = site
        self.account = Account()
        self.workers = [Worker(self, lane) for lane in range(site.slots)]
        self.idle = list(self.workers)
        self.crashes = 0  # Attempts that were in its process when that died.
        self.recovering = 0  # Workers that wait for its next process.
        self.last_error: BaseException | None = None
        self.ran_out = False  # Whether a job ran out of memory since any was last released.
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


class LocalEngine(Engine):
    def __init__(self, sites: Sequence[Site], retries: int) -> None:
        super().__init__(retries)
        self.stations = {site.name: Station(site) for site in sites}
        self.workers = [worker for s in self.stations.values() for worker in s.workers]
        self.accounts = {name: station.account for name, station in self.stations.items()}
        self.schedule: Schedule[Job] = Schedule(list(self.stations.values()))
        self.summary = f"{', '.join(self.stations)}, {sites[0].summary}"
        self._kills = sites[0].kills
        self._blame = Blame(self.schedule.places)
        self._threads: dict[Worker, threading.Thread] = {}
        self._gone: set[Worker] = set()
        self._unopened = len(sites)
        self._setback: BaseException | None = None  # The first failure to open or close.
        self._dismissed = False

    def __str__(self) -> str:
        return f"the pool of {', '.join(self.stations)}"

    # On any thread.

    def device_name(self, device: Any) -> str:
        if (name := name_of(device)) not in self.stations:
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
        if not self.schedule.places:
            raise no_device_left("another job", self.accounts)

    def report(self) -> dict[str, DeviceReport]:
        closed = self.closed._done()
        return {
            name: station.account.report(
                station.site.restarts(), closed, None if self.stopped else station.site.broken()
            )
            for name, station in self.stations.items()
        }

    def running(self) -> list[Job]:
        return [job for worker in self.workers if (job := worker.job) is not None]

    def width(self) -> int:
        return len(self.workers)

    def is_inside_service(self) -> bool:
        task = this_thread().task
        sites = [station.site for station in self.stations.values()]
        return task is not None and any(s.serves(t) for t in task.enclosing() for s in sites)

    def blockers(self, call: Job | CallBase) -> Iterable[ThreadState | None]:
        if self.is_held_up_here():
            return [this_thread()]
        if self._inbox:
            self.ring()  # The search needs every job taken in, and its caller looks again.
        if isinstance(call, Job):
            return _deadlock.holders(self, call)
        return [worker.thread_state for worker in self.workers if worker.job is not None]

    def _expect_close(self) -> None:
        for station in self.stations.values():
            station.site.expect_close()

    def _can_lie_unread(self, job: Job) -> bool:
        # Beside jobs on threads, which keep the GIL, the dispatcher wakes rarely as it is.
        if not self._kills or len(self._inbox) > _MOST_UNREAD:
            return False
        if any(station.idle for station in self.stations.values()):
            return False  # A worker becomes idle first, and then reads the inbox.
        may_fail_unrun = job.options.device or job.options.memory or job.needs()
        return not may_fail_unrun

    def _too_big(self, options: Options) -> BaseException | None:
        stations = [s for s in self.stations.values() if options.device in (None, s.name)]
        largest = max(stations, key=lambda station: station.memory)
        if largest.memory >= options.memory:
            return None
        return OutOfMemoryError(
            f"a job that needs {options.memory:,} bytes could never start: the largest device it "
            f"may use, {largest}, has {largest.memory:,}. Ask for less, or split the job."
        )

    # With the lock.

    def _enqueue(self, job: Job) -> None:
        if job.options.device is not None:
            job.pin = self.stations[job.options.device]
        if not self.schedule.add(job):
            self.end(job, None, no_device_left(job, self.accounts))

    def _recall(self, job: Job) -> None:
        if self.schedule.withdraw(job):
            self.end_cancelled(job)
        elif isinstance(job.place, Station):
            job.place.site.recall(job.task)
            if job.stream is not None:
                job.stream.wake()

    def _advance(self) -> float | None:
        now = time.monotonic()
        for place in self.schedule.places:
            if place.rests_until <= now:
                place.rests_until = 0.0
        self._dispatch(now)
        rests = [place.rests_until for place in self.schedule.places if place.rests_until]
        return min(rests) - now if rests else None

    def _dispatch(self, now: float) -> None:
        again = True
        while again:
            again = False
            for job in self.schedule.take(now):
                station = job.place
                assert isinstance(station, Station)
                if not job.call._start() or job.call._cancel_requested:
                    self.schedule.finish(job)
                    self.end_cancelled(job)
                    again = True
                    continue
                self.wait_time += now - job.since
                job.since = now
                station.account.occupy(1, now)
                worker = station.idle.pop()
                worker.job, worker.crashes_seen = job, station.crashes
                worker.mail.put(job)

    def _attempted(
        self, worker: Worker, job: Job, value: object, error: BaseException | None, fate: Fate
    ) -> None:
        station, now = worker.station, time.monotonic()
        self.schedule.finish(job)
        self.run_time += now - job.since
        station.account.occupy(-1, now)
        worker.job = None
        if worker.batching is not None:
            worker.batching = None
            station.awaits_batch = self.schedule.waiting > 0 and station.has_short_batch_due(now)
            station.update_readiness()
        job.since = now
        if error is None:
            station.account.jobs += 1
            job.attempts, job.device = job.attempts + 1, station.name
            if condemned := self._blame.succeeded(job, station):
                self._quarantine(condemned)
            self.end(job, value, None)
            return
        if fate in (Fate.CRASHED, Fate.OVERRAN):
            # If it had company, any of them may be the cause. Each runs again, alone, to find out.
            others = any(other.job is not None for other in station.workers)
            shared = others or station.crashes > worker.crashes_seen
            station.crashes += 1
            if fate is Fate.CRASHED and shared and not job.alone:
                job.alone, fate = True, Fate.WRONGED
        for other in self.stations.values():
            if (reason := other.site.broken()) is not None:
                self._retire(other, "faulted", reason)
        if fate is Fate.WRONGED and job.call._cancel_requested:
            self.end_cancelled(job)
        elif fate is Fate.WRONGED and not job.can_run_again():
            self.end(job, None, error)
        elif fate is Fate.WRONGED:
            self._enqueue(job)
        else:
            self._failed(station, job, error)

    def _failed(self, station: Station, job: Job, error: BaseException) -> None:
        station.account.jobs += 1
        job.attempts, job.device = job.attempts + 1, station.name
        if is_instance(error, CancelledError) and job.call._cancel_requested:
            self.end(job, None, error)
            return
        station.account.failures += 1
        job.tried += (station,)
        if not job.met_shortage:
            self.discards.append(station.last_error)
            station.last_error = error
            self._quarantine(self._blame.failed(job, station, job.since))
        if station.rests_until > job.since:
            self.ring()  # The dispatcher keeps the time.
        job.devices_lost += station.account.health == "faulted"
        if not (self.may_retry(job) and self.schedule.add(job)):
            self.end(job, None, error)

    def _quarantine(self, places: list[Place]) -> None:
        for place in places:
            station = self.stations[place.name]
            assert station.last_error is not None
            self._retire(station, "quarantined", station.last_error)

    def _retire(self, station: Station, health: DeviceHealth, reason: BaseException) -> None:
        if station.account.reason is not None:
            return
        station.account.health, station.account.reason = health, reason
        self._blame.forget(station)
        if not self.aborted:
            words = "%s is %s, and gets no more jobs: %s: %s", station.name, health
            notifier.defer(lambda: notifier.log.warning(*words, type_name(reason), text_of(reason)))
        for job in self.schedule.retire(station):
            self.end(job, None, no_device_left(job, self.accounts))

    def _recovering(self, station: Station, change: int) -> None:
        station.recovering += change
        station.update_readiness()
        if station.account.reason is None:
            station.account.health = "restarting" if station.recovering else "healthy"

    def _opened(self, station: Station, error: BaseException | None) -> None:
        station.memory = station.free_memory = station.site.memory
        self._unopened -= 1
        if error is not None:
            self.ready._fail(as_call_failure(error))
        elif not self._unopened:
            self.ready._resolve(None)

    def _kill(self) -> None:
        for station in self.stations.values():
            station.site.kill()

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
        if self._setback is not None and not self.aborted:
            self.closed._fail(self._setback, f"closing {self}")
        return True

    # The workers.

    def _open(self) -> None:
        for worker in self.workers:
            work, name = functools.partial(self._work, worker), f"pool {worker.station.name}"
            self._threads[worker] = start_thread(work, name)

    def _work(self, worker: Worker) -> None:
        me = worker.thread_state = this_thread()
        me.is_library_thread = True
        station = worker.station
        monitor = worker is station.workers[0]
        try:
            if monitor:
                self.post(self._opened, station, _attempt(station.site.open))
            while (job := worker.mail.get()) is not None:
                self._run(worker, job)
                del job
            if monitor and (error := _attempt(station.site.close)) is not None:
                self.post(self._close_failed, as_call_failure(error))
        except BaseException as error:
            self.fail(error)
            if monitor:
                _attempt(station.site.close)
        finally:
            self.post(self._gone.add, worker)

    def _close_failed(self, error: BaseException) -> None:
        if self._setback is None:
            self._setback = error

    def _run(self, worker: Worker, job: Job) -> None:
        station = worker.station
        value, error, fate = self._perform(worker, job)
        if error is not None:
            error = detach(as_call_failure(error))
            self._examine(station, job, error)
        if error is None or (fate is Fate.OWN and job.attempts >= self.retries):
            job.task.forget()  # So that its waiter finds the arguments' memory released.
        restarts = error is not None and fate is not Fate.OWN and station.site.kills

        def record() -> None:
            self._attempted(worker, job, value, error, fate)
            if restarts:
                self._recovering(station, 1)
            else:
                station.idle.append(worker)

        self._locked(record)
        if restarts:
            # No job is given to the device meanwhile: another may be free sooner.
            _attempt(station.site.recover)
            self.post(self._recovered, worker)

    def _perform(self, worker: Worker, job: Job) -> Attempt:
        station, limit = worker.station, job.options.run_limit
        if job.memory or job.ran_out or station.ran_out:
            station.ran_out = False
            released = station.site.release_memory(job.name, limit, worker.lane)
            if released[1] is not None:
                return released
        if station.site.has_service:
            worker.batching = batching_of(job.task.fn)
        attempt = station.site.attempt(job.task, limit, job.memo, worker.lane)
        if type(attempt[0]) is Kept:
            return run_generator(job, attempt[0], station.site, worker.lane)
        return attempt

    def _examine(self, station: Station, job: Job, error: BaseException) -> None:
        """What a failure means for later attempts. Finding out may run the user's code, or wait."""
        job.met_shortage = False
        with contextlib.suppress(BaseException):
            job.met_shortage = shortage_behind(error) not in (None, "memory")
            if is_out_of_memory(error):
                job.ran_out = station.ran_out = True
        if not self._kills and station.account.reason is None and station.site.broken() is not None:
            # A sticky error ends the whole process's CUDA. No job should be spent on finding that.
            deadline = time.monotonic() + _PROBE_PATIENCE
            for probe in [other.site.probe() for other in self.stations.values()]:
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
        station = worker.station
        if not self.stopped and (reason := station.site.broken()) is not None:
            self._retire(station, "faulted", reason)
        self._recovering(station, -1)
        station.idle.append(worker)


def _attempt(action: Callable[[], object]) -> BaseException | None:
    try:
        action()
    except BaseException as error:
        return error
    return None
