"""The life of a pool, wherever its jobs run: intake, dependencies, closing and exit.

Invariant: only the pool's own threads take its lock. Everyone else appends to the inbox and rings
a bell, and neither can block or be left half done, so Ctrl-C, a finaliser or a signal handler may
come at any instant.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gpuactors._native import Outcome
from gpuactors.actors import Call, CancelledError, ClosedError, DeviceFaultError
from gpuactors.actors._internal import Party, derive, exit_hooks, forked, notifier, this_party

from ._job import Job, Options
from ._stats import Account, DeviceReport, PoolHealth, PoolStats

# How long an interrupted pool is given to stop. Processes need far less; a thread may never.
GRACE = 2.0
# Without process isolation, a fault takes a device for good. One may be the device's doing; two
# are the job's, and it gets no third.
_MOST_DEVICES_LOST = 2


class Engine(abc.ABC):
    """One thread, the dispatcher, lives as long as the pool. Subclasses may add workers."""

    summary: str  # Its devices and isolation, for a repr.

    def __init__(self, retries: int) -> None:
        self.retries = retries
        self.lock = threading.Lock()
        self.accounts: dict[str, Account] = {}
        self.jobs: dict[Job, None] = {}  # Accepted, and not ended.
        self.ready: Call[None] = Call()
        self.closed: Call[None] = Call(self)
        self.closed._start()
        self.refusing = False  # Of jobs from outside.
        self.closing = False  # Whether to stop once no job is left.
        self.aborted = False
        self.stopped = False  # Whether it is too late for any job.
        self.ended = self.failed = 0
        self.wait_time = self.run_time = 0.0
        self._inbox: collections.deque[Job | Callable[[], object]] = collections.deque()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    # What subclasses provide. Any thread may use the first group.

    @abc.abstractmethod
    def check(self, options: Options) -> None:
        """Raise if no job could ever run with these."""

    @abc.abstractmethod
    def device_name(self, device: Any) -> str:
        """The key in the report of a device that a job asks for."""

    @abc.abstractmethod
    def report(self) -> dict[str, DeviceReport]: ...

    @abc.abstractmethod
    def running(self) -> list[Job]: ...

    @abc.abstractmethod
    def width(self) -> int:
        """How many jobs can run at once."""

    def is_inside_service(self) -> bool:
        """Whether the calling thread is running a call on one of its services."""
        return False

    def blockers(self, call: Job | Outcome) -> Iterable[Party | None]:
        """The threads that must move before a job, or the close, can end."""
        return ()

    def _can_lie_unread(self, job: Job) -> bool:
        """Whether nothing could become of it before a thread next reads the inbox unasked."""
        return False

    @abc.abstractmethod
    def _open(self) -> None:
        """Start. `ready` is to be settled, now or later."""

    @abc.abstractmethod
    def _enqueue(self, job: Job) -> None:
        """Take a job whose arguments are ready."""

    @abc.abstractmethod
    def _recall(self, job: Job) -> None:
        """Act on the cancelling of a job that was enqueued."""

    @abc.abstractmethod
    def _advance(self) -> float | None:
        """Start what can start, and say how soon to do so again if no news comes."""

    @abc.abstractmethod
    def _stop(self) -> bool:
        """Release the devices, and say whether that is done. Repeated at each piece of news."""

    @abc.abstractmethod
    def _kill(self) -> None:
        """End the running jobs by force, if there is a way."""

    # On any thread.

    def start(self) -> None:
        exit_hooks.check_open("a new pool")
        exit_hooks.arm()
        try:
            exit_hooks.clients[self] = None
            exit_hooks.check_open("a new pool")  # Again: the exit either sees it or is seen here.
            notifier.retain(self)
            self._thread = notifier.start_thread(self._serve, "pool")
            self.ready.result()
        except BaseException:
            if self.ready._cancel():  # The dispatcher has not begun, and now never will.
                exit_hooks.clients.pop(self, None)
                notifier.release(self, GRACE)
            else:
                self.abort()
                self.join(GRACE)
            raise

    def post(self, action: Callable[..., object], *args: Any) -> None:
        """Have one of the pool's threads do something, under the lock."""
        self._inbox.append(functools.partial(action, *args))
        self.ring()

    def ring(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def check_process(self) -> None:
        if self.closed._inherited:
            raise forked(self)

    def admit(self) -> None:
        """Raise unless this thread may add a job. Accepted work may, while the pool drains."""
        self.check_process()
        if self.refusing:
            me = this_party()
            if self.stopped or self.aborted or (me.task is None and not me.insider):
                raise ClosedError(f"{self} is closed. Make a new pool.")

    def submit(self, job: Job) -> None:
        self.admit()
        self._inbox.append(job)
        # Both are asked after the append, so a last look at the inbox sees it or is seen here.
        if not self._can_lie_unread(job):
            self.ring()
        if self.stopped and job.call._cancel():
            raise ClosedError(f"{self} is closed. Make a new pool.")

    def begin_close(self) -> None:
        self.refusing = self.closing = True
        self.ring()

    def cancel_all(self) -> None:
        self.post(self._cancel_all)

    def abort(self) -> None:
        """Close now: cancel every job, and kill those that can be killed."""
        self.post(self._abort)
        self.begin_close()

    def join(self, timeout: float | None) -> bool:
        """Wait until it has closed and its threads are gone, and say whether it has."""
        if not self.closed._wait(timeout):
            return False
        if self._thread is not None and not notifier.is_current():
            self._thread.join(GRACE)  # It may be waiting for a slow done-callback.
        return True

    def stats(self) -> PoolStats:
        self.check_process()
        running = self.running()
        arriving = sum(isinstance(news, Job) for news in self._inbox.copy())
        return PoolStats(
            health=self.health(),
            pending=max(len(self.jobs) + arriving - len(running), 0),
            running=tuple(job.name for job in running),
            jobs=self.ended,
            failures=self.failed,
            wait_time=self.wait_time,
            run_time=self.run_time,
        )

    def health(self) -> PoolHealth:
        if self.closed.done():
            return "closed"
        if self.refusing:
            return "closing"
        present = [device for device in self.report().values() if device.health != "closed"]
        lost = [device.reason is not None for device in present]
        return "faulted" if all(lost) else "degraded" if any(lost) else "healthy"

    def begin_exit(self) -> None:
        self.refusing = True

    def finish_exit(self, timeout: float) -> list[str]:
        self.begin_close()
        if self.join(timeout):
            return []
        stats = self.stats()
        for job in self.jobs.copy():
            job.call._fail(ClosedError(f"{job} was abandoned: the process is exiting"))
        self.abort()
        self.join(min(timeout, GRACE) or 0.2)
        doing = f"running {', '.join(stats.running)}" if stats.running else "not closed"
        return [f"{self}: {doing}, with {stats.pending} jobs waiting"]

    # On the pool's threads, with the lock.

    def is_settled(self) -> bool:
        """Whether it has acted on all its news. It needs no lock."""
        return not self._inbox and not self.lock.locked()

    def read_inbox(self) -> None:
        inbox = self._inbox
        while inbox:
            if isinstance(news := inbox.popleft(), Job):
                self._accept(news)
            else:
                news()

    def end(self, job: Job, value: object, error: BaseException | None) -> None:
        if job not in self.jobs:
            return
        del self.jobs[job]
        self.ended += 1
        self.failed += error is not None and not isinstance(error, CancelledError)
        job.end(value, error)
        if self.closing and not self.jobs:
            self.ring()

    def end_cancelled(self, job: Job) -> None:
        why = "the pool was interrupted" if self.aborted else "it was asked to stop"
        self.end(job, None, CancelledError(f"{job} was cancelled: {why}"))

    def may_retry(self, job: Job) -> bool:
        allowed = job.attempts <= self.retries and job.devices_lost < _MOST_DEVICES_LOST
        return allowed and not job.call._cancel_requested

    def withdraw(self, job: Job) -> None:
        if job in self.jobs:
            if job.gate is None:
                self._recall(job)
            else:
                self.end_cancelled(job)

    def _accept(self, job: Job) -> None:
        self.jobs[job] = None
        if self.stopped:
            self.end(job, None, ClosedError(f"{self} closed before {job} started"))
        elif self.aborted or job.call._done():
            job.call._cancel()
            self.end_cancelled(job)
        elif needs := job.needs():
            job.gate = derive(needs, lambda: self.post(self._release, job), str(job))
        else:
            self._enqueue(job)

    def _release(self, job: Job) -> None:
        if job not in self.jobs:
            return
        if (error := job.fill_in()) is not None:
            self.end(job, None, error)
        else:
            self._enqueue(job)

    def _cancel_all(self) -> None:
        for job in list(self.jobs):
            job.call._cancel()
            self.withdraw(job)

    def _abort(self) -> None:
        self.aborted = True
        self._cancel_all()
        self._kill()

    def _serve(self) -> None:
        if not self.ready._start():
            return
        this_party().insider = True
        try:
            try:
                self._open()
            except BaseException as error:
                self.ready._fail(error)
                self.begin_close()
            while self._turn():
                pass
        except BaseException as error:
            self.refusing = self.stopped = True
            for job in self.jobs.copy():
                job.call._fail(error)
            self.closed._fail(error, str(self))
        finally:
            self.closed._resolve(None)
            self.closed._owner = None
            exit_hooks.clients.pop(self, None)
            notifier.release(self, GRACE)

    def _turn(self) -> bool:
        with self.lock:
            closing = self.closing  # Read first: jobs accepted before the close are in the inbox.
            self.read_inbox()
            patience = self._advance()
            if closing and not self.jobs and not self._inbox:
                self.stopped = True
                self.read_inbox()
                if self._stop():
                    return False
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=patience)
        return True


def no_device_left(what: object, accounts: Mapping[str, Account | DeviceReport]) -> BaseException:
    """The error of a job whose every device is out of use."""
    reasons = {name: account for name, account in accounts.items() if account.reason is not None}
    message = f"no device is left for {what}. " + "; ".join(
        f"{name} is {account.health}: {type(account.reason).__name__}: {account.reason}"
        for name, account in reasons.items()
    )
    cause = next((account.reason for account in reasons.values()), None)
    error = (
        DeviceFaultError(message, cause.cause, cause.suspects)
        if isinstance(cause, DeviceFaultError)
        else ClosedError(message)
    )
    error.__cause__ = cause
    return error
