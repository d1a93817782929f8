"""What the queue says of its devices and its jobs, as plain data."""

from __future__ import annotations

import collections
import math
import os
import threading
import time
from collections.abc import Iterable
from typing import Any

from ..cuda._usage import GpuUsage, NvmlUnavailable, gibibytes, gpu_usage
from ..pool._claims import holders
from ..pool._devices import PoolDevice
from ._job import QueuedJob
from ._queue import MOMENT, Queue
from ._scheduler import Shape

_READING_PATIENCE = 0.02


class Reasons:
    """Why jobs are as they are, at one moment."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._held = queue, queue.waiting_for()

    def of(self, job: QueuedJob) -> str | None:
        queue = self._queue
        if job.wish is not None and job.outcome in ("running", "suspended"):
            return "being cancelled" if job.wish == "cancel" else "being suspended"
        if job.outcome == "running":
            if (sent := queue.sent.get(job.number)) and sent.keeping and sent.keeping.obstacle:
                return f"cannot resume yet: {sent.keeping.obstacle}"
            return job.refusal and f"cannot be suspended: {job.refusal}"
        if job.outcome == "suspended":
            if not job.resumes:
                return "until it is resumed"
            if missing := queue.missing_devices(job):
                return f"needs {missing[0]}, which the queue does not use"
            return self._turn(job, ", ".join(job.devices) or "a free core")
        if job.outcome != "waiting":
            return None
        if (number := queue.store.blocker(job.number)) is not None:
            earlier = queue.store.numbered(number)
            if earlier is not None and earlier.ended is not None:
                return advice_to_retry(earlier)
            return f"after {earlier}"
        what = {0: "a free core", 1: "a GPU"}.get(job.gpus, f"{job.gpus} GPUs")
        room = f" with {gibibytes(job.memory)} free" if job.memory else ""
        return queue.refusals.get(Shape.of(job)) or self._turn(job, what + room)

    def _turn(self, job: QueuedJob, what: str) -> str:
        if self._queue.trouble or self._queue.is_paused:
            return "the queue cannot write" if self._queue.trouble else "the queue is paused"
        usable = job.devices if job.outcome == "suspended" or not job.gpus else self._held
        held = [f" ({name}: {words})" for name, words in self._held.items() if name in usable]
        return f"needs {what}{''.join(held[:1])}"


def advice_to_retry(job: QueuedJob) -> str:
    return f"{job} {job.outcome.replace('_', ' ')}, so retry it"


def reports(queue: Queue, jobs: Iterable[QueuedJob]) -> list[dict[str, Any]]:
    reasons, found = Reasons(queue), []
    for job in map(queue.current, jobs):
        more = {"name": job.name, "gpus": job.gpus, "priority": job.priority}
        more |= {"peak_memory": job.peak_memory, "why": reasons.of(job)}
        found.append(job.report(queue.logs) | more)
    return found


def overview(queue: Queue, most: int) -> dict[str, Any]:
    """All jobs that are under way, and at most that many of the next and the last to have ended."""
    store = queue.store
    counts = collections.Counter(store.counts())
    for job in queue.unsaved.values():
        counts[job.outcome] += 1
        counts[(store.numbered(job.number) or job).outcome] -= 1
    begun = [
        *map(queue.current, (*store.with_outcome("running"), *store.with_outcome("suspended")))
    ]
    ended = list(store.last_ended(max(most - counts.get("waiting", 0), most // 3)))
    earlier = sorted([*ended, *begun], key=lambda job: (job.ended is None, job.number))
    waiting = store.with_outcome("waiting", most - len(ended))
    present = queue.pools.main.devices.values() if queue.pools.main else ()
    devices = [device for device in present if not device.is_opening]
    no_devices = queue.no_devices or (not devices and "no worker offers a device yet.")
    return {
        "devices": [_describe(device, begun) for device in devices],
        "jobs": reports(queue, [*earlier, *waiting]),
        "counts": counts,
        "scheduler": queue.scheduler,
        "wait": store.setting("wait", True),
        "paused": queue.is_paused,
        "jobs_per_device": store.setting("jobs_per_device", 1),
        "problems": [str(problem) for problem in (no_devices, queue.trouble) if problem],
        "folder": str(store.path.parent),
        "pid": os.getpid(),
    }


def _describe(device: PoolDevice, jobs: list[QueuedJob]) -> dict[str, Any]:
    others = device.executor.others
    return {
        "id": device.name,
        "name": device.executor.config.infos[device.name].name,
        "uuid": device.card,
        "memory": device.memory,
        "jobs": [
            job.number for job in jobs if job.outcome == "running" and device.name in job.devices
        ],
        "others": [others.holder] if device.machine and others and others.is_busy else [],
        "problem": device.reason and device.health,
    }


class Meters:
    """The GPUs' use. NVML can take seconds, so each is read on a thread of its own."""

    def __init__(self, devices: Iterable[PoolDevice]) -> None:
        self._cards = {device.card for device in devices if device.card}
        self._latest: dict[str, GpuUsage | None] = {}
        self._readers: dict[str, tuple[threading.Thread, float]] = {}  # With when each began.
        self._lock = threading.Lock()

    def refresh(self, pause: float = 0.0) -> None:
        """Begin a reading of each GPU, unless one is under way or began within `pause`."""
        with self._lock:
            for card in self._cards:
                reader, began = self._readers.get(card, (None, -math.inf))
                if not (reader and reader.is_alive()) and time.monotonic() >= began + pause:
                    reader = threading.Thread(target=self._read, args=(card,), daemon=True)
                    reader.start()
                    self._readers[card] = reader, time.monotonic()

    def add_usage(self, devices: list[dict[str, Any]]) -> None:
        """Complete an overview's GPUs, from the last reading if a new one is slow."""
        self.refresh()
        cards, start = {one["uuid"]: one for one in devices if one["uuid"]}, time.monotonic()
        for card, users in holders(cards).items() if cards else ():
            patience = _READING_PATIENCE if card in self._latest else MOMENT
            self._readers[card][0].join(start + patience - time.monotonic())
            device = cards[card]
            if (usage := self._latest.get(card)) is not None:
                device["utilization"] = usage.utilization
                if usage.free is not None:
                    device["used"] = max(device["memory"] - usage.free, 0)
                processes = [one for one in usage.processes or () if one.computes]
                users = users or [f"{one.name or 'process'} ({one.pid})" for one in processes]
            device["others"] = users

    def _read(self, card: str) -> None:
        try:
            self._latest[card] = gpu_usage(card)
        except NvmlUnavailable:
            self._latest[card] = None
