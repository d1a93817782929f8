"""Seeing stored jobs to their end: giving the pools those that may start, and storing what happens.

The pools decide what runs where. There is no thread here: their workers store each event, and send
the jobs that follow from it, so a device gets its next job with no thread switch.

Invariants:
- A start is stored before its process exists, and an end before any job that waits for it starts.
- An end that the disk has no room for stays in memory, and nothing starts until it is stored.
- `lock` is taken under a pool's lock, so nothing here waits for a pool.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import heapq
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import attrs

from ...actors import CancelledError, Error
from ...actors.lowlevel import text_of
from ..pool._control import JobControl
from ..pool._events import JobEnded, JobStarted
from ..pool._job import Job
from ..pool._spec import Environment, JobOptions, JobSpec, Keeping, Program
from ._input import Failure
from ._job import FAILURES, UNFINISHED, QueuedJob
from ._pools import Pools
from ._store import Store, restrict

# Otherwise a Python job's output reaches its log late, or never if the job is killed.
_UNBUFFERED = {"PYTHONUNBUFFERED": "1"}


class Shape(NamedTuple):
    """Jobs of one shape start in their order, so a pool need know only the first few of each."""

    gpus: int
    memory: int
    priority: int
    preempt: bool

    @classmethod
    def of(cls, job: QueuedJob) -> Shape:
        return cls(job.gpus, job.memory, job.priority, job.preempt)


@attrs.define
class Sent:
    """A job that a pool has. `is_new` holds from when it was next of its shape, until it starts."""

    job: QueuedJob
    control: JobControl
    keeping: Keeping | None
    is_new: bool
    is_adopted: bool = False  # Whether it was taken at once, as it was already under way.
    in_pool: Job = attrs.field(init=False)

    @property
    def peak_memory(self) -> int | None:
        peak = self.in_pool.peak
        return max(self.job.peak_memory or 0, (peak and peak.peak) or 0) or None


class Scheduler:
    """Hold `lock` to use it. Its jobs end with this process, unless a subclass keeps them.

    Attributes:
        refusals: Why no device can take the jobs of a shape. They stay waiting.
        trouble: Why the store cannot be written, while it cannot.
        on_event: Hears of each start and end, with the lock.
        on_problem: Hears of each refusal, and of trouble.
    """

    def __init__(self, store: Store, pools: Pools, logs: Path) -> None:
        self.store, self.pools, self.logs = store, pools, logs.absolute()
        self.lock = threading.RLock()
        self.sent: dict[int, Sent] = {}
        self.urgent: dict[int, Sent] = {}  # Those of them that may preempt.
        self.refusals: dict[Shape, str] = {}
        self.trouble: str | None = None
        self.unsaved: dict[int, QueuedJob] = {}
        self.is_stopping = False
        self.on_event: Callable[[QueuedJob, JobStarted | JobEnded], object] = lambda *_: None
        self.on_problem: Callable[[str], object] = lambda _: None
        self._ready = collections.defaultdict[Shape, list[tuple[int, int]]](list)
        self._new = collections.defaultdict[Shape, set[int]](set)  # The places of those sent.
        self._environment = functools.lru_cache(64)(self._load_environment)

    def offer(self, jobs: Iterable[QueuedJob]) -> None:
        """Have those of these stored jobs that wait start, once nothing holds them back."""
        shapes = {self._put_in_line(job): None for job in jobs if job.outcome == "waiting"}
        for shape in shapes:
            self._feed(shape)

    def current(self, job: QueuedJob) -> QueuedJob:
        """The job as it is now, which the store may not know yet."""
        sent = self.sent.get(job.number)
        return sent.job if sent else self.unsaved.get(job.number, job)

    def waiting_for(self) -> Mapping[str, str]:
        """The GPUs that others keep the first waiting job off, each with words for who does."""
        waiting = [one for one in self.sent.values() if one.job.outcome != "running"]
        jobs = [one.in_pool for one in waiting if one.job.gpus]
        first = max(jobs, key=lambda job: job.priority, default=None)
        return self.pools.main.waiting_for(first.memory) if first and self.pools.main else {}

    def stop_intake(self) -> None:
        """Start no more jobs. It needs no lock, so a signal handler may call it."""
        self.is_stopping = True
        for control in self.pools.opened:
            control.stop_intake()

    def save_later(self, *jobs: QueuedJob, sync: bool = False) -> None:
        """Store these, and earlier ones; or if that fails, keep them for the next call."""
        self.unsaved.update((job.number, job) for job in jobs)
        with contextlib.suppress(Failure):
            self.save(sync=sync)

    def save(self, *jobs: QueuedJob, sync: bool = True) -> None:
        """Store these, and what `save_later` has kept, or raise Failure."""
        try:
            with self.store.transaction(sync=sync):
                self.store.save([*self.unsaved.values(), *jobs])
        except Failure as error:
            self._set_trouble(str(error))
            raise
        saved, self.unsaved = [*self.unsaved.values(), *jobs], {}
        for job in saved:
            self._saved(job)

    # What a subclass extends.

    def _saved(self, job: QueuedJob) -> None:
        if job.outcome not in UNFINISHED:
            self.offer(self.store.dependents(job.number))

    def _set_trouble(self, trouble: str) -> None:
        if self.trouble is None:
            self.trouble = trouble
            self.pools.pause(True)
            self.on_problem(trouble)

    def _keeping(self, job: QueuedJob) -> Keeping | None:
        return None

    def _start(self, sent: Sent, event: JobStarted) -> QueuedJob:
        """The job as it is to be stored, before the attempt may go on."""
        job = sent.job
        return attrs.evolve(
            job,
            outcome="running",
            status=None,
            error=None,
            devices=event.devices if job.gpus else (),
            attempts=job.attempts + 1,
            tries=event.attempt,
            since=time.time(),
            seconds=None,
            peak_memory=None,
            log_offset=self._prepare_log(job),
        )

    def _save_start(self, job: QueuedJob) -> None:
        self.save(job, sync=False)

    def _end(self, sent: Sent, event: JobEnded) -> None:
        """Change the job to what is to be stored."""
        job, now = sent.job, (sent.keeping and sent.keeping.ended) or time.time()
        job.seconds, job.status, job.error = job.seconds_at(now), event.status, event.error
        job.peak_memory = sent.peak_memory
        if event.outcome in FAILURES and job.tries <= job.retries:
            job.outcome = "waiting"
        else:
            job.outcome, job.ended = event.outcome, time.time()

    # Sending.

    def _put_in_line(self, job: QueuedJob) -> Shape:
        heapq.heappush(self._ready[shape := Shape.of(job)], (job.place, job.number))
        return shape

    def _feed(self, shape: Shape) -> None:
        line = self._ready[shape]
        while line and not (self.is_stopping or self.trouble or shape in self.refusals):
            try:
                control = self._control_for(shape)
            except (Error, OSError) as error:
                self._refuse(shape, error)
                break
            # One more than can start at once, so that no device waits for this.
            if len(new := self._new[shape]) > control.width and line[0][0] > max(new):
                break
            job = self.store.numbered(number := heapq.heappop(line)[1])
            assert job is not None
            is_due = self.current(job).outcome == "waiting" and number not in self.sent
            if is_due and self.store.blocker(number) is None:
                self._send(self._prepare(job, control))
        if not line:
            self._ready.pop(shape, None)

    def _control_for(self, shape: Shape) -> JobControl:
        if (control := self.pools.main if shape.gpus else self.pools.without_gpu()) is None:
            raise Error("the queue has no devices")
        try:
            control.check(shape.gpus or 1, shape.memory)  # The devices may have changed.
        except ValueError as error:
            raise Error(error) from None
        return control

    def _prepare(self, job: QueuedJob, control: JobControl) -> Sent:
        """Unless it is waiting, its attempt is under way."""
        is_new = job.outcome == "waiting"
        sent = self.sent[job.number] = Sent(job, control, self._keeping(job), is_new)
        if is_new:
            self._new[Shape.of(job)].add(job.place)
        if job.preempt and job.gpus:
            self.urgent[job.number] = sent
        options = JobOptions(
            priority=job.priority,
            run_limit=job.run_limit,
            gpus=job.gpus or 1,
            memory=job.memory,
            retries=job.retries if is_new else 0,  # A retry is not bound to the same devices.
            grace=job.grace,
        )
        log = f"{self.logs}/{job.log_name}"
        argv, variables = tuple(job.argv), {}
        if control.cluster is not None:  # A worker has its own bash, and its own environment.
            if os.path.basename(argv[0]) == "bash" and argv[1:3] == ("-c", "--"):
                argv = "bash", *argv[1:]
            variables = _UNBUFFERED
        program = Program(name=str(job), argv=argv, log=log, variables=variables)
        spec = JobSpec(
            name=program.name,
            number=job.number,
            work=program,
            options=options,
            environment=self._environment(job.surroundings),
        )
        pool_job = sent.in_pool = control.job(spec, functools.partial(self._hear, sent))
        pool_job.number, pool_job.attempts = job.place, job.tries - (not is_new)
        pool_job.keeping, pool_job.on_end = sent.keeping, functools.partial(self._left_pool, sent)
        return sent

    def _send(self, sent: Sent) -> None:
        try:
            sent.control.send(sent.in_pool)
        except Error as error:  # No device is left, or the pool is closed.
            self._take_back(sent, error)

    def _load_environment(self, key: int) -> Environment:
        """A run stores none, since its store may be public."""
        stored = self.store.surroundings(key)
        variables = {**_UNBUFFERED, **stored.get("environment", os.environ)}
        return Environment(variables, stored["cwd"], ())

    def _prepare_log(self, job: QueuedJob) -> int:
        """Make its log, or set its earlier output apart. Returns where new output begins."""
        path, flags = f"{self.logs}/{job.log_name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with contextlib.suppress(OSError):
            os.mkdir(self.logs, 0o700)  # The user may have cleared the logs away.
        # If the log cannot be written, the attempt fails with that error when the pool opens it.
        with (
            contextlib.suppress(OSError),
            open(os.open(path, flags, self.store.mode), "ab", 0) as log,
        ):
            if log.tell():
                restrict(path, self.store.mode)
                log.write(
                    f"\n--- gpuactors: started again at {time.strftime('%F %T')} ---\n".encode()
                )
            return log.tell()
        return 0

    def forget(self, sent: Sent) -> None:
        """The pool is done with it, or is to be."""
        del self.sent[sent.job.number]
        self.urgent.pop(sent.job.number, None)
        self._no_longer_new(sent)

    def _no_longer_new(self, sent: Sent) -> None:
        if sent.is_new:
            sent.is_new = False
            self._new[shape := Shape.of(sent.job)].remove(sent.job.place)
            self._feed(shape)

    def _refuse(self, shape: Shape, error: BaseException) -> None:
        if shape not in self.refusals:
            self.refusals[shape] = text_of(error)
            self.on_problem(text_of(error))

    def _take_back(self, sent: Sent, error: BaseException | None) -> None:
        """The pool will not start it."""
        is_refusal = sent.job.outcome == "waiting" and not isinstance(error, CancelledError)
        if error is not None and is_refusal:
            self._refuse(Shape.of(sent.job), error)
        self.forget(sent)
        self._put_in_line(sent.job)

    # On the pools' threads.

    def _left_pool(self, sent: Sent, pool_job: Job) -> None:
        error = pool_job.call.exception()
        with self.lock:
            if self.sent.get(sent.job.number) is sent:
                self._take_back(sent, error)

    def _hear(self, sent: Sent, event: JobStarted | JobEnded) -> None:
        with self.lock:
            if isinstance(event, JobStarted):
                self._started(sent, event)
            else:
                self._ended(sent, event)

    def _started(self, sent: Sent, event: JobStarted) -> None:
        if self.sent.get(sent.job.number) is sent and not self.is_stopping:
            with contextlib.suppress(Failure):
                self._save_start(job := self._start(sent, event))
                sent.job = job
                self._no_longer_new(sent)
                self.on_event(job, event)
                return
        sent.in_pool.call.cancel()
        raise CancelledError(f"{sent.job} is not to start")

    def _ended(self, sent: Sent, event: JobEnded) -> None:
        self._end(sent, event)
        job = sent.job
        is_retried = event.will_retry and job.outcome == "waiting"
        if not is_retried:
            self.forget(sent)
            if event.will_retry:
                sent.in_pool.call.cancel()
        self.save_later(job)
        self.on_event(job, event)
        if not is_retried:
            self.offer([job])
