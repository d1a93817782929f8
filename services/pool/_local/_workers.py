"""A local pool's devices, and the state of each one's worker threads."""

from __future__ import annotations

import queue
from typing import Any

from ....actors.lowlevel import ThreadState
from .._executors import Executor
from .._job import Job
from .._schedule import DeviceCapacity
from .._stats import DeviceCounters


class Worker:
    def __init__(self, device: LocalDevice, slot: int) -> None:
        self.device = device
        self.slot = slot
        self.mail: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.thread_state: ThreadState | None = None
        self.job: Job | None = None
        self.batching: Any = None  # How its job gathers into batches, if it does.
        self.crashes_seen = 0  # The device's count of crashes when the job started.


class LocalDevice(DeviceCapacity):
    """A device, with its executor and its workers."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor.name, executor.config.slots, 0)
        self.executor = executor
        self.counters = DeviceCounters()
        self.workers = [Worker(self, slot) for slot in range(self.slots)]
        self.idle = list(self.workers)
        self.crashes = 0  # Attempts that were in its process when that died.
        self.recovering = 0  # Workers that wait for its next process.
        self.last_error: BaseException | None = None
        self.awaits_batch = False

    def update_readiness(self) -> None:
        self.ready = not (self.recovering or self.awaits_batch or self.is_taken)

    def add_recovering(self, change: int) -> None:
        self.recovering += change
        self.update_readiness()
        if self.counters.reason is None:
            self.counters.health = "restarting" if self.recovering else "healthy"

    def has_short_batch_due(self, now: float) -> bool:
        """Whether a partial batch is running or due, and holds slots that a full one needs.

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
