"""The pools that run stored jobs: one on the chosen devices, and one for jobs that take none."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from ...actors import Error
from ...actors.lowlevel import usable_cores
from ..gpu._devices import job_devices
from ..pool import Pool
from ..pool._control import JobControl
from ._dask_client import connect
from ._input import BadInput
from ._job import QueuedJob

_FEWEST_WITHOUT_GPU = 4  # That may run at once, since many only wait for a disk or a network.


class NoGpu(BadInput):
    """No devices were named, and the machine has none."""


def open_pool(
    devices: Sequence[str] | None, jobs_per_device: int, scheduler: str | None
) -> Pool[object]:
    """With a Dask `scheduler`, the devices are those of its workers. Raises BadInput."""
    with contextlib.ExitStack() as unless_open:
        client = None if scheduler is None else connect(scheduler)
        if client is not None:
            unless_open.callback(client.close)
        try:
            if not (chosen := devices or (job_devices() if client is None else "all")):
                raise NoGpu("no NVIDIA GPU was found; `gpuactors doctor` says why.")
            pool: Pool[object] = Pool(
                chosen, isolation="job", cluster=client, jobs_per_device=jobs_per_device
            )
        except (Error, ValueError) as error:
            raise BadInput(str(error)) from error
        unless_open.pop_all()
    return pool


def close_pool(control: JobControl) -> None:
    try:
        control.pool.close()
    finally:
        if control.cluster is not None:
            control.cluster.client.close()


class Pools:
    """One thread at a time uses it.

    Attributes:
        main: None until `use`.
        opened: Replaced and never changed, so that a signal handler may read it.
    """

    def __init__(self, stagger: float = 0.0) -> None:
        self.main: JobControl | None = None
        self.opened: tuple[JobControl, ...] = ()
        self._without_gpu: JobControl | None = None
        self._stagger, self._is_paused = stagger, False

    def use(self, pool: Pool[object]) -> JobControl:
        """As the main one. An earlier one is the caller's to close."""
        self.opened = tuple(control for control in self.opened if control is not self.main)
        self.main = self._add(pool)
        return self.main

    @property
    def cluster(self) -> Any:
        """The main pool's `JobCluster`, if it has one."""
        return self.main and self.main.cluster

    def without_gpu(self) -> JobControl:
        if self._without_gpu is None:
            slots = max(usable_cores(), _FEWEST_WITHOUT_GPU)
            self._without_gpu = self._add(Pool("host:0", isolation="job", jobs_per_device=slots))
        return self._without_gpu

    def check(self, job: QueuedJob) -> None:
        """Raise ValueError if it could never start."""
        if job.preempt and job.gpus and self.cluster:
            raise ValueError("a job on a cluster cannot preempt, since none there can be suspended")
        if job.gpus and self.main is not None:
            self.main.check(job.gpus, job.memory)
        elif job.memory:
            raise ValueError("memory is a GPU's, and with gpus=0 the job has none")

    def pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        for control in self.opened:
            control.pause(is_paused)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for control in self.opened:
                stack.callback(close_pool, control)

    def _add(self, pool: Pool[object]) -> JobControl:
        control = JobControl(pool)
        self.opened = (*self.opened, control)
        control.stagger(self._stagger)
        control.pause(self._is_paused)
        return control
