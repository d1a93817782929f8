"""A pool's devices: which there are, which are in use, and the jobs that wait for them.

The pool's threads change them under its lock. Any thread may read, so the collections of devices
and slots are replaced, and never changed in place.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from ...actors import Call, ClosedError, DeviceFaultError, DeviceNotFoundError, OutOfMemoryError
from ...actors.lowlevel import ThreadState, notifier, text_of, this_thread
from ..backend._protocol import visible_devices
from ..gpu._devices import find_device
from ._executors._base import Executor
from ._fresh._others import OthersWork
from ._isolation import Isolation
from ._job import Job
from ._quarantine import Quarantine
from ._schedule import DeviceCapacity, Schedule
from ._spec import JobOptions
from ._stats import DeviceHealth, DeviceReport
from ._turns import Turns


class Slot:
    """Room for one job on a device, and the state of the worker thread that runs it."""

    thread: threading.Thread

    def __init__(self, device: PoolDevice, index: int) -> None:
        self.device, self.index = device, index
        self.mail: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None dismisses it.
        self.thread_state: ThreadState | None = None
        self.job: Job | None = None
        self.crashes_seen = 0  # The device's count of crashes when the job started.


class PoolDevice(DeviceCapacity):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor.name, executor.config.slots, 0)
        self.executor, self.machine = executor, executor.machine
        self.all_slots = [Slot(self, index) for index in range(self.slots)]
        self.idle = list(self.all_slots)
        self.is_opening = True
        self.health: DeviceHealth = "healthy"
        self.reason: BaseException | None = None  # Why it is out of use.
        self.last_error: BaseException | None = None
        self.jobs = self.failures = 0
        self.crashes = 0  # Attempts that were in its process when that died.
        self._recovering = 0  # Workers that wait for its next process.
        self._busy = 0.0, 0, 0.0  # Busy seconds, running jobs, and last change. Read atomically.

    @property
    def is_in_use(self) -> bool:
        return not self.is_opening and self.reason is None

    def occupy(self, change: int, now: float) -> None:
        total, jobs, since = self._busy
        self._busy = total + (now - since if jobs else 0), jobs + change, now

    def add_recovering(self, change: int) -> None:
        self._recovering += change
        self._update_readiness()
        if self.reason is None:
            self.health = "restarting" if self._recovering else "healthy"

    def look_at_others(self, now: float, waits_for_idle: bool) -> None:
        if (others := self.executor.others) is None:
            return
        if self.is_claimed:
            others.expire()
        elif self.free_slots and self.reason is None:
            set_aside = self.memory - self.free_memory
            others.refresh(now, self.free_slots < self.slots, set_aside, self.last_start)
            self.others_memory, self.is_taken = others.memory, waits_for_idle and others.is_busy
            self._update_readiness()

    def forget_others(self) -> None:
        """What looked like another program is a job that has just been adopted."""
        if self.executor.others is not None:
            self.executor.others = OthersWork(self.executor.config.infos[self.name])

    def _update_readiness(self) -> None:
        self.ready = not (self._recovering or self.is_taken)

    def report(self, stopped: bool, closed: bool) -> DeviceReport:
        total, jobs, since = self._busy
        reason, health = self.reason, self.health
        if reason is None:
            reason = None if stopped else self.executor.fault()  # No job may have met it yet.
            health = "faulted" if reason is not None else "closed" if closed else health
        return DeviceReport(
            health="closed" if self.executor.has_left else health,
            reason=reason,
            jobs=self.jobs,
            failures=self.failures,
            restarts=self.executor.restarts(),
            busy_time=total + (time.monotonic() - since if jobs else 0),
        )


class Devices:
    def __init__(
        self, isolation: Isolation, end: Callable[..., None], wake: Callable[[], None]
    ) -> None:
        """`end` fails a job that no device can take, and `wake` has `take` called."""
        self.by_name: dict[str, PoolDevice] = {}
        self.slots: list[Slot] = []  # Those whose threads have not ended.
        self.schedule: Schedule[Job] = Schedule(can_grow=isolation.cluster is not None)
        self.quarantine = Quarantine()
        self.ready: Call[None] = Call()  # Ends once the first devices are open.
        self.close_error: BaseException | None = None
        # Whether other programs' memory counts. A cluster's workers watch their own devices.
        self.watches_others = isolation.cluster is not None and isolation.kind.is_fresh
        self.turns = Turns(wake)  # If it `waits`, other programs keep jobs off too.
        self._has_cards = False
        self._cluster, self._end = isolation.cluster, end
        self._new = list(isolation.executors)
        self._are_killed = self._are_dismissed = False

    # On any thread.

    def executors(self) -> list[Executor]:
        return [device.executor for device in self.by_name.values()]

    def running(self) -> list[Job]:
        return [job for slot in self.slots if (job := slot.job) is not None]

    def in_use(self) -> list[PoolDevice]:
        return [device for device in self.by_name.values() if device.is_in_use]

    def report(self, closed: bool = False) -> dict[str, DeviceReport]:
        return {name: one.report(self._are_dismissed, closed) for name, one in self.by_name.items()}

    def is_inside_service(self) -> bool:
        """Whether the calling thread is running a call on one of their services."""
        tasks = () if (task := this_thread().task) is None else task.enclosing()
        return any(executor.serves(task) for task in tasks for executor in self.executors())

    def name_of(self, device: Any, pool: object) -> str:
        """The key in the report of a device that a job asks for."""
        if (name := str(device if self._cluster else find_device(device))) not in self.by_name:
            visible = f" {visible_devices()}." if name.startswith("cuda") else ""
            raise DeviceNotFoundError(
                f"{name} is not in {pool}. Name one of {', '.join(self.by_name)}.{visible}"
            )
        return name

    def watch_others(self) -> None:
        """From now on, count other programs' work, where the executors can. This starts NVML."""
        if not self.watches_others:
            blind = [reason for one in self.executors() if (reason := one.watch_others())]
            self.watches_others = any(one.others for one in self.executors())
            if blind:
                words = "%s. Jobs are placed by the GPUs' total memory, blind to other programs."
                notifier.log.warning(words, blind[0])

    def check_memory(self, options: JobOptions) -> None:
        """Raise unless enough devices are large enough."""
        count = options.gpus or 1
        allowed = [d for d in self.by_name.values() if options.device in (None, d.name)]
        allowed.sort(key=lambda device: -device.memory)
        if len(allowed) < count or any(device.is_opening for device in allowed):
            return  # A cluster's workers are still to come.
        if options.memory > (least := allowed[count - 1]).memory:
            which = "largest device" if count == 1 else f"smallest of the best {count} devices"
            raise OutOfMemoryError(
                f"a job that needs {options.memory:,} bytes could never start: the {which} "
                f"it may use, {least}, has {least.memory:,}. Ask for less, or split the job."
            )

    def none_left(self, what: object) -> BaseException:
        """The error of a job whose every device is out of use."""
        if self._cluster is not None and self._cluster.is_closed:
            return ClosedError(f"the Dask scheduler or its client had gone before {what} ran")
        lost = {name: one for name, one in self.report().items() if one.reason is not None}
        message = f"no device is left for {what}. "
        if self._cluster is not None and self.in_use():
            message += "No worker has as many as it needs, or with as much memory. "
            lost = {name: one for name, one in lost.items() if one.health != "closed"}
        message += "; ".join(
            f"{name} is {one.health}: {type(one.reason).__qualname__}: {text_of(one.reason)}"
            for name, one in lost.items()
        )
        cause = next((device.reason for device in lost.values()), None)
        error: BaseException = ClosedError(message)
        if type(cause) is DeviceFaultError:
            error = DeviceFaultError(message, cause.cause, cause.suspects)
        error.__cause__ = cause
        return error

    def send_signal(self, number: int, stops: bool) -> None:
        for executor in self.executors():
            executor.send_signal(number, stops)

    def kill(self) -> None:
        self._are_killed = True
        for executor in self.executors():
            executor.kill()

    def dismiss(self) -> None:
        """Have the workers release their devices and end. Repeating it is harmless."""
        self._are_dismissed = True
        for slot in self.slots:
            slot.mail.put(None)

    def find_new(self, post: Callable[..., None]) -> None:
        """On the dispatcher's thread, without the lock, since a cluster has to be asked."""
        if self._cluster is not None and self._cluster.next_refresh <= time.monotonic():
            stranded = self.schedule.stranded()  # First: the answer must be newer than these.
            out_of_use = [name for name, one in self.by_name.items() if one.reason is not None]
            self._new = self._cluster.refresh(out_of_use, bool(stranded))
            if self._cluster.refusal is not None:
                self.ready._fail(self._cluster.refusal)
            post(self._cluster_refreshed, stranded)

    # With the lock.

    def add_new(self, worker_of: Callable[[Slot], Callable[[], None]]) -> None:
        """Start the new devices' workers. The first of each opens it, and then calls `opened`."""
        while self._new:
            device = PoolDevice(self._new.pop(0))
            self.by_name = {**self.by_name, device.name: device}
            try:
                for slot in device.all_slots:
                    slot.thread = notifier.start_thread(worker_of(slot), f"pool {device.name}")
                    self.slots = [*self.slots, slot]
            except Exception as error:
                self.opened(device, error)
        if not self.ready._done() and not self._are_opening():
            self.ready._resolve(None)

    def _are_opening(self) -> bool:
        is_coming = self._new or (self._cluster is not None and self._cluster.is_opening)
        return bool(is_coming) or any(one.is_opening for one in self.by_name.values())

    def add_slot(self, device: PoolDevice, worker_of: Callable[[Slot], Callable[[], None]]) -> None:
        """A worker for an adopted job that the device has no slot for."""
        slot = Slot(device, len(device.all_slots))
        slot.thread = notifier.start_thread(worker_of(slot), f"pool {device.name}")
        device.all_slots, self.slots = [*device.all_slots, slot], [*self.slots, slot]
        device.idle.append(slot)

    def opened(self, device: PoolDevice, error: BaseException | None) -> None:
        if error is None:
            device.memory = device.free_memory = device.executor.memory
            if (info := device.executor.config.infos.get(device.name)) and info.uuid:
                device.card, self._has_cards = info.uuid, True
        elif not self.ready._fail(error):
            self.retire(device, "faulted", error)
        device.is_opening = False
        if error is None and device.reason is None:
            self.quarantine.devices.add(device)
            self.schedule.use(self.in_use())  # As they were named, which is the order of ranks.

    def recovered(self, slot: Slot) -> None:
        if not self._are_dismissed:
            self.retire_faulted()
        slot.device.add_recovering(-1)
        slot.device.idle.append(slot)

    def _cluster_refreshed(self, stranded: list[Job]) -> None:
        """Jobs wait for a worker to come, unless those that are there can do nothing for them."""
        assert self._cluster is not None
        self.retire_faulted()
        for slot in self.slots:
            # One that has left since `retire_faulted` can still be given a job, and needs workers.
            if slot.device.executor.has_left and slot.device.reason is not None:
                slot.mail.put(None)
        present = [device for device in self.by_name.values() if not device.executor.has_left]
        if (present and not self._are_opening()) or self._cluster.is_closed:
            for job in filter(set(stranded).__contains__, self.schedule.stranded()):
                self.schedule.withdraw(job)
                self._end(job, None, self.none_left(job))

    def queue(self, job: Job) -> bool:
        """Have the job wait for its turn, unless no device can ever take it."""
        if job.options.device is not None:
            job.pin = self.by_name[job.options.device]
        return self.schedule.add(job)

    def enqueue(self, job: Job) -> None:
        if not self.queue(job):
            self._end(job, None, self.none_left(job))

    def take(self, now: float) -> list[Job]:
        """The jobs that start now, with claims on their GPUs."""
        if self._has_cards:
            return self.turns.take(self.schedule, now, lambda: self._look_at_others(now))
        if self._cluster is not None:
            self._look_at_others(now)
        return self.schedule.take(now)

    def _look_at_others(self, now: float) -> None:
        if self.watches_others and self.schedule.waiting:
            for device in self.in_use():
                device.look_at_others(now, self.turns.waits or self._cluster is not None)
            self.retire_faulted()

    def worker_ended(self, slot: Slot, close_error: BaseException | None) -> None:
        slot.thread.join()
        self.slots = [other for other in self.slots if other is not slot]
        self.close_error = self.close_error or close_error

    def retire_faulted(self) -> None:
        for device in self.by_name.values():
            if device.reason is None:
                self.retire(device, "faulted", device.executor.fault())

    def retire_condemned(self, condemned: list[DeviceCapacity]) -> None:
        for device in (self.by_name[one.name] for one in condemned):
            self.retire(device, "quarantined", device.last_error)

    def retire(
        self, device: PoolDevice, health: DeviceHealth, reason: BaseException | None
    ) -> None:
        """Take the device out of use, if there is a reason to and it is still in use."""
        if reason is None or device.reason is not None:
            return
        device.health, device.reason = health, reason
        self.quarantine.forget(device)
        if not self._are_killed and not device.executor.has_left:
            words = "%s is %s, and gets no more jobs: %s: %s", device.name, health
            notifier.defer(
                lambda: notifier.log.warning(*words, type(reason).__qualname__, text_of(reason))
            )
        for job in self.schedule.retire(device):
            self._end(job, None, self.none_left(job))
