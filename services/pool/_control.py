"""What a run or a queue needs of a job pool beyond its public methods."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...actors import OutOfMemoryError
from ...actors.processes import Lease
from ._devices import PoolDevice
from ._events import Listener
from ._job import Job
from ._pool import Pool
from ._spec import JobOptions, JobSpec


class JobControl:
    """Only `watch_gpus` may block, so a signal handler may use the rest."""

    def __init__(self, pool: Pool[Any]) -> None:
        self.pool = pool  # Kept from being dropped, which would close it.
        self._dispatcher, self._devices = pool._dispatcher, pool._dispatcher.devices
        self.cluster = self._dispatcher.isolation.cluster

    @property
    def devices(self) -> Mapping[str, PoolDevice]:
        """But for those of workers that have left."""
        found = self._devices.by_name
        return (
            {n: d for n, d in found.items() if not d.executor.has_left} if self.cluster else found
        )

    @property
    def width(self) -> int:
        return self._dispatcher.width

    @property
    def failure(self) -> BaseException | None:
        """What has stopped the pool, if anything has."""
        return self._dispatcher.failure

    def watch_gpus(self, wait: bool, owner: str | None = None) -> None:
        """Use no GPU that is lost; nor, with `wait`, one that others use or have claimed.

        Claims that were made under the same `owner`, by any process, count as this pool's.
        """
        turns = self._devices.turns
        turns.waits, turns.owner = wait, owner or turns.owner
        self._devices.watch_others()

    def waiting_for(self, memory: int = 0) -> dict[str, str]:
        """The GPUs that other programs keep a waiting job off, each with words for who does."""
        return {
            device.name: claimed or others.holder
            for device in self._devices.in_use()
            if self._devices.schedule.waiting and device.free_slots
            if (others := device.executor.others) is not None
            if (claimed := self._devices.turns.holder(device.card))
            or device.is_taken
            or (memory and device.room < memory <= device.free_memory)
        }

    def bind(self, lease: Lease) -> None:
        """Before any job is sent: have them all killed when that runs out."""
        assert self._dispatcher.config.template is not None
        self._dispatcher.config.template.lease = lease

    def stagger(self, seconds: float) -> None:
        """Leave at least that long between the starts of any two attempts."""
        self._devices.schedule.stagger = seconds

    def pause(self, is_paused: bool) -> None:
        self._devices.schedule.is_paused = is_paused
        self._dispatcher.wake()

    def check(self, gpus: int, memory: int) -> None:
        """Raise ValueError if a job with those needs could never start."""
        if gpus > (count := self._dispatcher.isolation.most_devices):
            which = " on any one worker" if self.cluster else f": {', '.join(self.devices)}"
            raise ValueError(f"it needs {gpus} GPUs, and has only {count}{which}.")
        if memory:
            try:
                self._devices.check_memory(JobOptions(gpus=gpus, memory=memory))
            except OutOfMemoryError as error:
                raise ValueError(error) from None

    def job(self, spec: JobSpec, listener: Listener) -> Job:
        """A job, to `send` or `adopt`.

        Nothing is checked here, so a log that cannot be opened fails an attempt like any other.
        """
        job = Job(self._dispatcher, spec.options, lambda gpu: None, (), {})
        job.name, job.spec, job.listener = spec.name, spec, listener
        return job

    def send(self, job: Job) -> None:
        self._dispatcher.submit(job)

    def adopt(self, job: Job) -> None:
        """Take a job that is running on its `returns_to`, ahead of any that is sent later."""
        self._dispatcher.post(self._dispatcher.adopt, job)

    def keep_turn(self, job: Job, keeps: bool) -> None:
        """Say whether another job is giving up its GPU for this one."""
        self._dispatcher.post(setattr, job, "keeps_turn", keeps)

    def stop_intake(self) -> None:
        """Cancel the waiting jobs, and start or retry no more. The running ones go on."""
        self._dispatcher.stop_intake()

    def stop_jobs(self, number: int) -> None:
        """Ask each running job to stop, by that signal. Its outcome is "interrupted"."""
        self._devices.send_signal(number, stops=True)

    def pass_signal(self, number: int) -> None:
        """Give each running job a signal that does not mean stop, such as SIGUSR1."""
        self._devices.send_signal(number, stops=False)

    def kill(self) -> None:
        """Kill every job now, and close the pool."""
        self._dispatcher.abort()
