"""The life of a pool: its start, what its senders ask of it, its own thread, closing and exit."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import threading
import time
from collections.abc import Iterable

from gpuactors._native import CallBase

from ...actors import ClosedError
from ...actors.lowlevel import ThreadState, exit_hooks, expiry, forked, notifier, this_thread
from . import _deadlock
from ._fresh._others import RECHECK_SECONDS
from ._job import Batch, Job
from ._state import PoolState
from ._stats import DeviceReport, PoolHealth, PoolStats
from ._worker import Worker

# How long an interrupted pool is given to stop. Processes need far less; a thread may never.
GRACE = 2.0


class Dispatcher(PoolState):
    """Accepts a pool's jobs and sees each to its end."""

    _thread: threading.Thread | None = None
    _thread_state: ThreadState | None = None

    # On any thread.

    def start(self) -> None:
        notifier.refuse_green_modules("a pool", "queue")
        try:
            exit_hooks.register(self, "a new pool")
            self._thread = notifier.start_thread(self._serve, "pool")
            self.devices.ready.result()
        except BaseException:
            if self.devices.ready._cancel():  # The dispatcher has not begun, and now never will.
                exit_hooks.unregister(self)
            else:
                self.abort()
                self.join(GRACE)
            raise

    def blockers(self, call: Job | CallBase) -> Iterable[ThreadState | None]:
        """The threads that must move before a job, or the close, can end."""
        me, slots = this_thread(), self.devices.slots
        if me is self._holder or me is self._thread_state:
            return [me]  # A finaliser is waiting in the middle of the pool's own work.
        if self._inbox:
            self.wake()  # A map's jobs may lie unread there, and no search concludes until then.
        if not isinstance(call, Job):
            return [slot.thread_state for slot in slots if slot.job is not None]
        if call.unmet:
            return notifier.Notifier().blockers(call.call)  # It reports the ends of arguments.
        batch = call.batch
        if batch is not None and not batch.jobs and any(d.free_slots for d in batch.waits_for):
            return []  # It waits only for its batch to be due.
        return _deadlock.holders(self, slots, batch or call)

    def check_process(self) -> None:
        if self.closed._inherited:
            raise forked(self)

    def admit(self) -> None:
        """Raise unless this thread may add a job. Accepted work may, while the pool drains."""
        self.check_process()
        if self.refusing and (self.stopped or self.aborted or this_thread().is_outside):
            raise self._refusal()
        if not self.schedule.devices and self.isolation.cluster is None:
            raise self.devices.none_left("another job")

    def submit(self, job: Job) -> None:
        self.admit()
        self._inbox.append(job)
        if job.expires_at:
            expiry.watch(job)
        # Behind a backlog, the worker that next frees a slot reads the inbox soon enough for these.
        is_streamed = job.only_result_for == "map" or job.listener is not None
        if not is_streamed or job.refusal is not None or not self.schedule.is_full():
            self.wake()
        # Checked after the append: either the last read of the inbox finds the job, or this does.
        if self.stopped and job.call._cancel():
            raise self._refusal()

    def cancel(self, job: Job) -> None:
        if (room := self.room) and room.on_full == "raise" and job.call._never_started():
            room.withdraw(job)  # Its sender may send another on the next line.
        self.post(self._withdraw, job)

    def expire(self, job: Job) -> None:
        self.post(self._withdraw, job)

    def stop_intake(self) -> None:
        """Cancel the waiting jobs, and start or retry no more. The running ones go on."""
        self.starts_jobs = False
        self.post(self._cancel_all, True)

    def begin_close(self, cancel: bool = False) -> None:
        if cancel:
            self.post(self._cancel_all)
        self.closing = True
        if not self.closed._inherited:
            self.begin_exit()

    def interrupt(self, may_wait: bool) -> None:
        """For Ctrl-C: as `abort`, but jobs in processes of their own first get their grace."""
        is_gentle = self.isolation.kind.is_fresh
        try:
            if is_gentle:
                self.starts_jobs = False
                self.begin_close(cancel=True)
                if may_wait and not self.closed._wait(1.0) and (grace := self.grace()):
                    words = "%s gives its jobs up to %g s to stop. Ctrl-C again kills them."
                    notifier.log.warning(words, self, grace)
                    self.closed._wait(grace)
        finally:
            if may_wait or not is_gentle:
                self.abort()
        if may_wait:
            self.join(GRACE)

    def abort(self) -> None:
        """Close now: cancel every job, and kill those that can be killed."""
        self.post(self._abort)
        self.begin_close()

    def _abort(self) -> None:
        self.aborted, self.starts_jobs = True, False
        self._cancel_all()
        self.devices.kill()

    def join(self, timeout: float | None) -> None:
        """Wait until it has closed and its threads are gone."""
        may_join = not notifier.is_current() and not exit_hooks.is_draining()
        if self.closed._wait(timeout) and self._thread is not None and may_join:
            self._thread.join(GRACE)  # It may be waiting for a slow done-callback.

    def adopt(self, job: Job) -> None:
        """With the lock: attend to a job that is already running, so it waits for nothing."""
        self.jobs[job] = None
        job.call._start()
        self.schedule.adopt(job)
        for device in job.devices:
            device.forget_others()
        if not (device := job.devices[0]).idle:
            self.devices.add_slot(device, lambda slot: Worker(self, slot).serve)
        self._hand_over(job, time.monotonic())

    def report(self) -> dict[str, DeviceReport]:
        self.check_process()
        return self.devices.report(self.closed._done())

    def stats(self) -> PoolStats:
        self.check_process()
        running = [job for job in self.devices.running() if type(job) is not Batch]
        running += [job for batch in self.batches.unfinished.copy() for job in batch.jobs]
        arriving, room = self._arriving(), self.room
        held_back = 0 if room is None else len(room.held_back)
        return PoolStats(
            health=self._health(),
            pending=max(len(self.jobs) + len(arriving) - len(running) - held_back, 0),
            running=tuple(job.name for job in running),
            jobs=self._ended,
            failures=self._failed,
            wait_time=self._wait_time,
            run_time=self._run_time,
            refused=0 if room is None else room.refused,
            expired=self._expired,
        )

    def _health(self) -> PoolHealth:
        if self.failure is not None:
            return "faulted"
        if self.refusing:
            return "closed" if self.closed.done() else "closing"
        present = [one for one in self.devices.report().values() if one.health != "closed"]
        lost = [device.reason is not None for device in present]
        return "faulted" if all(lost) else "degraded" if any(lost) else "healthy"

    # As a client of the exit.

    def begin_exit(self) -> None:
        self.refusing = True
        self.wake()  # For a close; and Ctrl-C may have come between a message and its wake-up.
        for executor in self.devices.executors():
            executor.expect_close()
        if (number := exit_hooks.stop_signal) and self.isolation.kind.is_fresh and self.starts_jobs:
            self.stop_intake()
            self.devices.send_signal(number, stops=True)

    def grace(self) -> float:
        """How long its jobs may take to stop, once they have been told to."""
        return max((job.options.grace for job in self.devices.running() if job.spec), default=0)

    def is_idle(self) -> bool:
        return self.is_settled() and not self.jobs

    def finish_exit(self, timeout: float) -> list[str]:
        self.begin_close()
        if self.closed._wait(timeout):
            return []
        stats = self.stats()
        self._abandon_all(lambda job: ClosedError(f"{job} was abandoned: the process is exiting"))
        # A signal's drain has given the grace already, and a deadline that is set bounds the exit.
        if self.starts_jobs and self.grace() and not os.environ.get("GPUACTORS_EXIT_TIMEOUT"):
            with contextlib.suppress(KeyboardInterrupt):
                self.interrupt(may_wait=True)
        self.abort()
        doing = f"running {', '.join(stats.running)}" if stats.running else "not closed"
        return [f"{self}: {doing}, with {stats.pending} jobs waiting"]

    # On its own thread.

    def _serve(self) -> None:
        if not self.devices.ready._start():
            return
        me = self._thread_state = this_thread()
        me.is_library_thread = True
        try:
            while self.failure is None and self._turn():
                pass
        except BaseException as error:
            self.fail(error)
        finally:
            self.devices.turns.close()
            if self.isolation.cluster is not None:
                self.isolation.cluster.close()
            self.closed._resolve(None)
            self.closed._owner = None
            # At exit the drain waits for done-callbacks, under its one deadline.
            exit_hooks.unregister(self, 0 if exit_hooks.is_draining() else GRACE)

    def _turn(self) -> bool:
        devices = self.devices
        if not self.stopped:
            devices.find_new(self.post)
        with self.lock:
            closing = self.closing  # Read first: jobs accepted before the close are in the inbox.
            self._read_inbox()
            devices.add_new(lambda slot: Worker(self, slot).serve)
            patience = self._advance()
            if closing and not self.jobs and not self._inbox and not self.stopped:
                self.stopped = True
                self._read_inbox()
                devices.dismiss()
            if self.discards:
                notifier.defer(self.discards.clear)
                self.discards = []
        if self.stopped and not devices.slots:
            if devices.close_error is not None and not self.aborted:
                self.closed._fail(devices.close_error, f"closing {self}")
            return False
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=patience)
        return True

    def _advance(self) -> float | None:
        """Start what can start, and say how soon to do so again if no message comes."""
        now, schedule = time.monotonic(), self.schedule
        for device in schedule.devices:
            if device.rests_until <= now:
                device.rests_until = 0.0
        self._start_jobs(now)
        due = [schedule.next_start, *(device.rests_until for device in schedule.devices)]
        if self.batches.next_due < math.inf:
            due.append(self.batches.next_due)
        if self.devices.watches_others and self.jobs:
            due.append(now + RECHECK_SECONDS)
        if (cluster := self.isolation.cluster) is not None and not self.stopped:
            due.append(max(cluster.next_refresh, now + 0.001))
        return min((at - now for at in due if at > now), default=None)
