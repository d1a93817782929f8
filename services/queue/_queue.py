"""The queue's scheduler: its jobs outlive its process, and can be cancelled and suspended.

Invariants:
- A wish for a running job is stored before it is acted on, and acting on it again is harmless. So
  a new process only has to adopt the jobs that the store says are under way.
- Before a job starts, the disk itself says that it is running or *imminent*. In a burst of short
  jobs the next few are declared imminent together, so that they share one wait for the disk.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import tempfile
import threading
import time
from collections.abc import Set
from pathlib import Path

import attrs

from ...actors.processes import boot_id, new_tag
from ..pool._events import JobEnded, JobStarted
from ..pool._fresh._kept import is_running, remove_records
from ..pool._job import Job
from ..pool._spec import Keeping
from . import _preemption
from ._input import BadInput, Failure
from ._job import UNFINISHED, QueuedJob
from ._limits import current_limits
from ._pools import Pools, close_pool, open_pool
from ._scheduler import Scheduler, Sent, Shape
from ._store import Store

_LEAST_ROOM = 1 << 16  # Bytes that a disk which was full must take, before jobs start again.
_SHORT_JOB, _BURST_PAUSE = 0.1, 0.5  # Seconds. A burst lasts that long after each such job.
_MOST_IMMINENT = 100
MOMENT = 1.0  # How long an answer waits for what usually happens at once.


class Queue(Scheduler):
    """Hold `lock` to use it.

    Attributes:
        changed: Notified when a job in `watched` changes, when any fails, and when all is done.
        no_devices: Why it has none, if it has none.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(Store(folder), Pools(), folder / "logs")
        self.changed = threading.Condition(self.lock)
        self.watched: set[int] = set()
        self.no_devices: BadInput | None = None
        self.limits = current_limits()
        self.is_paused = bool(self.store.setting("paused"))
        self._collecting: list[Sent] = []
        self._imminent: set[int] = set()
        self._devices: Set[object] = set()
        self._burst_end = 0.0
        self._records = str(folder / "running")
        self._boot = boot_id()
        self._surroundings = functools.lru_cache(64)(self.store.surroundings)
        for path in self.logs, Path(self._records):
            path.mkdir(0o700, exist_ok=True)
        self.pools.pause(True)
        self.scheduler: str | None = self.store.setting("scheduler")
        self._wanted = self.store.setting("devices"), self.store.setting("jobs_per_device", 1)
        self.open_devices()

    def open_devices(self) -> None:
        """Without the lock, since it may take long. Repeat it while the queue `is_cut_off`."""
        try:
            pool, earlier = open_pool(*self._wanted, self.scheduler), self.pools.main
        except BadInput as error:
            self.no_devices = error
            return
        with self.lock:
            # A removed queue's jobs may still run.
            owner = f"{self.store.path.parent} {self.store.identity}"
            self.pools.use(pool).watch_gpus(self.store.setting("wait", True), owner)
            self.no_devices = None
            self._offer_refused()
        if earlier is not None:
            close_pool(earlier)

    @property
    def is_cut_off(self) -> bool:
        """Whether it has a scheduler, and no connection to it."""
        return bool(self.scheduler) and (not self.pools.cluster or self.pools.cluster.is_closed)

    def recover(self) -> None:
        """Go on from where the last process was."""
        boot, numbers = self.store.setting("imminent", (self._boot, ()))
        for job in map(self.store.numbered, numbers if boot != self._boot else ()):
            if job is not None and job.outcome == "waiting":
                job.outcome, job.ended = "interrupted", time.time()
                job.error = "the machine went down, and it may have just begun"
                self.save_later(job)
        if numbers:
            with contextlib.suppress(Failure):
                self._declare_imminent([])
        for job in self.store.with_outcome("running"):
            if is_on_cluster(job):
                job.outcome, job.ended = "cancelled" if job.wish else "interrupted", time.time()
                job.error, job.wish = "the queue's process ended, so its worker stopped it", None
                self.save_later(job)
            # In this order: a request that is on its way to the template has no record yet.
            elif is_running(keeping := self._keeping(job)):
                self._adopt(job)
            elif job.boot != self._boot or Path(keeping.record).exists():
                self._collect(job)
            else:
                _undo_start(job)
                self.save_later(job)
        self.offer(self.store.with_outcome("waiting"))
        self.attend()
        self.pause(self.is_paused)

    @property
    def is_busy(self) -> bool:
        """Whether anything can happen with no command."""
        has_jobs = self.sent or (self.scheduler and any(self.store.with_outcome("waiting", 1)))
        if self.trouble or self._imminent or (has_jobs and not self.is_paused):
            return True
        return any(one.job.outcome == "running" for one in self.sent.values())

    @property
    def has_jobs_on_cluster(self) -> bool:
        """Which would not outlive this process."""
        jobs = (one.job for one in self.sent.values() if one.job.outcome == "running")
        return any(map(is_on_cluster, jobs))

    def attend(self) -> None:
        """Do what no event prompts. Call it now and then."""
        if self.trouble is not None:
            with contextlib.suppress(Failure, OSError):
                # The store may have room left in its own file, so try a new one too.
                with tempfile.TemporaryFile(dir=self.logs) as trial:
                    trial.write(bytes(_LEAST_ROOM))
                with self.store.transaction(sync=True):
                    self.store.set("written", time.time())
                self.save()
                self.trouble = None
                self.pause(self.is_paused)
                self.offer(self.store.with_outcome("waiting"))
        if self.pools.main and self._devices != (devices := set(self.pools.main.devices.values())):
            self._devices = devices
            self._offer_refused()  # A worker may have brought what was lacking.
        if self._imminent and time.monotonic() > self._burst_end:
            with contextlib.suppress(Failure):
                self._declare_imminent([])
        for sent in self.sent.values():  # Or the next process would not know it.
            if sent.job.peak_memory != (peak := sent.peak_memory) and sent.job.outcome == "running":
                sent.job.peak_memory, self.unsaved[sent.job.number] = peak, sent.job
        if self.unsaved:
            self.save_later()
        for job in map(self.current, self.store.with_outcome("suspended")):
            if job.outcome == "suspended" and job.number not in self.sent:
                self._attend_suspended(job)
        self._preempt()
        # So that no answer calls a job running that has long ended.
        collecting, self._collecting = self._collecting, []
        self.changed.wait_for(
            lambda: all(self.sent.get(one.job.number) is not one for one in collecting), MOMENT
        )

    def _offer_refused(self) -> None:
        if self.refusals:
            self.refusals.clear()
            self.offer(self.store.with_outcome("waiting"))

    def pause(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        self.pools.pause(is_paused or self.trouble is not None)

    # What the user asks of a job.

    def cancel(self, jobs: list[QueuedJob]) -> None:
        """Running ones are stopped even on a full disk, which they may be filling."""
        stopped = [job for job in jobs if job.outcome in ("running", "suspended")]
        waiting = [job for job in jobs if job.outcome == "waiting"]
        for job in stopped:
            job.wish = "cancel"
        self.save_later(*stopped, sync=True)
        for job in stopped:
            if job.outcome == "suspended" and not self._is_adopted(job):
                self._withdraw(job)
                self._adopt(job)
            elif keeping := self.sent[job.number].keeping:
                keeping.wish = "cancel"
        if waiting:
            self.save(*(attrs.evolve(j, outcome="cancelled", ended=time.time()) for j in waiting))
            for job in waiting:
                self._withdraw(job)
            self.changed.notify_all()

    def suspend(self, job: QueuedJob, resumes: bool) -> None:
        if job.outcome == "suspended" and not self._is_adopted(job):
            self.save(attrs.evolve(job, resumes=False))
            self._withdraw(job)
        elif job.outcome == "running" and is_on_cluster(job):
            raise Failure(f"{job} cannot be suspended: it runs on a cluster")
        elif job.outcome == "running" and job.wish != "cancel":
            sent = self.sent[job.number]
            self.save(job := attrs.evolve(job, wish="suspend", resumes=resumes, refusal=None))
            assert sent.keeping is not None
            sent.job, sent.keeping.wish = job, "suspend"
        else:
            state = "being cancelled" if job.outcome == "running" else job.outcome.replace("_", " ")
            raise BadInput(f"{job} is not running: it is {state}.")

    def resume(self, job: QueuedJob) -> None:
        if job.outcome == "suspended" or job.wish == "suspend":
            self.save(attrs.evolve(job, resumes=True))
            job.resumes = True
            self.attend()
        elif job.outcome != "running":
            raise BadInput(f"{job} is not suspended: it is {job.outcome.replace('_', ' ')}.")

    def missing_devices(self, job: QueuedJob) -> list[str]:
        """Those of an attempt that the queue no longer uses."""
        present = self.pools.main.devices if self.pools.main else {}
        return [name for name in job.devices if name not in present or present[name].reason]

    # Jobs that are under way.

    def _adopt(self, job: QueuedJob) -> None:
        """Attend to it at once. Unless it is running, that is only to see it end."""
        names = set(job.devices).difference(self.missing_devices(job))
        if not (names and job.outcome == "running" and (control := self.pools.main)):
            control = self.pools.without_gpu()
            names = set(control.devices)
        sent = self._prepare(job, control)
        sent.in_pool.returns_to = tuple(control.devices[name] for name in names)
        sent.is_adopted = True
        control.adopt(sent.in_pool)

    def _collect(self, job: QueuedJob) -> None:
        """Adopt one whose program has ended."""
        self._adopt(job)
        self._collecting.append(self.sent[job.number])
        self.watched.add(job.number)

    def _is_adopted(self, job: QueuedJob) -> bool:
        return job.number in self.sent and self.sent[job.number].is_adopted

    def _attend_suspended(self, job: QueuedJob) -> None:
        if job.wish == "cancel":
            self._adopt(job)
        elif not is_running(self._keeping(job)):
            self._collect(job)
        elif job.resumes and not self.trouble and not self.missing_devices(job):
            control = self.pools.main if job.gpus else self.pools.without_gpu()
            assert control is not None
            sent = self._prepare(job, control)
            devices = [control.devices[name] for name in job.devices or control.devices]
            needed = max(job.memory, job.suspended_bytes or 0)
            sent.in_pool.returns_to = tuple(devices)
            sent.in_pool.memory = min(needed, *(device.memory for device in devices))
            self._send(sent)

    def _withdraw(self, job: QueuedJob) -> None:
        if (sent := self.sent.get(job.number)) is not None:
            sent.in_pool.call.cancel()
            self.forget(sent)

    def _preempt(self) -> None:
        if not self.urgent or (main := self.pools.main) is None or self.is_paused or self.trouble:
            return
        running = [one for one in self.sent.values() if one.job.outcome == "running"]
        if any(one.job.wish == "suspend" for one in running):
            return
        rooms = []
        for name, device in main.devices.items():
            own = [
                attrs.evolve(one.job, memory=one.in_pool.memory)
                for one in running
                if name in one.job.devices and one.job.wish is None
            ]
            if device.reason is None and not device.is_taken and (own or not device.is_claimed):
                rooms.append(
                    _preemption.Occupancy(device.slots, device.memory - device.others_memory, own)
                )
        waiting = [one for one in self.urgent.values() if one.job.outcome == "waiting"]
        for one in sorted(waiting, key=lambda one: (-one.job.priority, one.job.number)):
            if victims := _preemption.victims(one.job, rooms):
                main.keep_turn(one.in_pool, True)
                with contextlib.suppress(Failure):
                    for victim in victims:
                        self.suspend(self.current(victim), resumes=True)
            if victims is not None:
                return

    def _refused(self, number: int, reason: str) -> None:
        """On the thread of a job that cannot be suspended."""
        with self.lock:
            sent = self.sent[number]
            assert sent.keeping is not None
            if sent.job.wish == "suspend":
                sent.job.wish = sent.keeping.wish = None
            sent.job.refusal = reason
            self.save_later(sent.job)
            for one in self.urgent.values():
                one.control.keep_turn(one.in_pool, False)
            self._preempt()

    # As a scheduler.

    def _keeping(self, job: QueuedJob) -> Keeping:
        surroundings = self._surroundings(job.surroundings)
        keeping = Keeping(folder=self._records, umask=surroundings["umask"])
        if (limits := surroundings.get("limits")) != self.limits:  # Setting them takes a fork.
            keeping.limits = limits
        keeping.tag, keeping.on_refusal = job.tag, functools.partial(self._refused, job.number)
        if job.outcome in ("running", "suspended"):
            keeping.is_under_way, keeping.is_suspended = True, job.outcome == "suspended"
            keeping.cards, keeping.wish = job.cards, job.wish
            keeping.suspended_bytes = job.suspended_bytes
            since = job.since if job.outcome == "running" else None
            keeping.seconds, keeping.since = job.seconds or 0.0, since or time.time()
        return keeping

    def _started(self, sent: Sent, event: JobStarted) -> None:
        if not sent.is_adopted:
            super()._started(sent, event)
            self._preempt()

    def _start(self, sent: Sent, event: JobStarted) -> QueuedJob:
        keeping = sent.keeping
        assert keeping is not None
        keeping.since = time.time()
        if keeping.is_under_way:
            keeping.is_suspended = False
            return attrs.evolve(sent.job, outcome="running", since=keeping.since, resumes=False)
        job = super()._start(sent, event)
        job.tag = keeping.tag = new_tag()
        job.cards = keeping.cards = [one.card for one in sent.in_pool.devices if one.card]
        job.boot, job.suspended_bytes, job.refusal, keeping.wish = self._boot, None, None, None
        return job

    def _save_start(self, job: QueuedJob) -> None:
        if job.number not in self._imminent and time.monotonic() < self._burst_end:
            line = heapq.nsmallest(_MOST_IMMINENT, self._ready.get(Shape.of(job), ()))
            sent = [number for number, one in self.sent.items() if one.is_new]
            self._declare_imminent([job.number, *sent, *(number for _, number in line)])
        self.save(job, sync=job.number not in self._imminent)

    def _declare_imminent(self, numbers: list[int]) -> None:
        """In place of earlier ones. Raises Failure."""
        self._imminent = set()
        self.save(sync=False)  # What became of those must reach the disk first.
        try:
            with self.store.transaction(sync=bool(numbers)):
                self.store.set("imminent", (self._boot, numbers))
        except Failure as error:
            self._set_trouble(str(error))
            raise
        self._imminent = set(numbers)

    def _end(self, sent: Sent, event: JobEnded) -> None:
        job, keeping = sent.job, sent.keeping
        assert keeping is not None
        if event.seconds < _SHORT_JOB:
            self._burst_end = time.monotonic() + _BURST_PAUSE
        if keeping.is_suspended:
            job.seconds, job.peak_memory = job.seconds_at(time.time()), sent.peak_memory
            job.outcome, job.suspended_bytes = "suspended", keeping.suspended_bytes
            job.wish = "cancel" if job.wish == "cancel" else None
            return
        if keeping.lacked_room:
            _undo_start(job)
            self._set_trouble(f"the disk of {self.logs.parent} is full.")
            return
        super()._end(sent, event)
        if job.wish == "cancel" and job.outcome in ("interrupted", "waiting"):
            job.outcome, job.ended = "cancelled", time.time()
        job.wish, job.resumes = None, False

    def _ended(self, sent: Sent, event: JobEnded) -> None:
        super()._ended(sent, event)
        if sent.job.outcome == "suspended":
            self._attend_suspended(sent.job)

    def _saved(self, job: QueuedJob) -> None:
        if job.tag and job.outcome not in ("running", "suspended"):
            remove_records(Keeping(folder=self._records, umask=0, tag=job.tag, cards=job.cards))
        super()._saved(job)
        has_failed = job.outcome not in (*UNFINISHED, "succeeded")
        if has_failed or job.number in self.watched or not self.sent:
            self.changed.notify_all()
        if job.outcome not in UNFINISHED:
            self.watched.discard(job.number)

    def _left_pool(self, sent: Sent, pool_job: Job) -> None:
        super()._left_pool(sent, pool_job)
        if self.refusals:
            with self.lock:
                self.changed.notify_all()


def is_on_cluster(job: QueuedJob) -> bool:
    return any("/" in name for name in job.devices)


def _undo_start(job: QueuedJob) -> None:
    """For an attempt that was stored, but whose program never started."""
    job.outcome, job.ended = (
        ("cancelled", time.time()) if job.wish == "cancel" else ("waiting", None)
    )
    job.attempts, job.tries, job.devices, job.wish = job.attempts - 1, job.tries - 1, (), None
