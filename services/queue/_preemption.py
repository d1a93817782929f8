"""Which running jobs give up their GPUs for an urgent one. It knows no thread, clock or device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ._job import QueuedJob


class Occupancy(NamedTuple):
    """A device with no job of the queue's on it, and the jobs that are."""

    slots: int
    memory: int
    jobs: Sequence[QueuedJob]


def victims(urgent: QueuedJob, devices: Iterable[Occupancy]) -> list[QueuedJob] | None:
    """The fewest jobs, of the lowest priorities, that make room for it. None if none would."""
    ways = [way for device in devices if (way := _way_onto(urgent, device)) is not None]
    ways.sort(
        key=lambda way: (bool(way), way and _rank(way[-1])[0], len(way), list(map(_rank, way)))
    )
    if len(ways) < urgent.gpus:
        return None
    return list({job.number: job for way in ways[: urgent.gpus] for job in way}.values())


def _way_onto(urgent: QueuedJob, device: Occupancy) -> list[QueuedJob] | None:
    lower = [job for job in device.jobs if job.priority < urgent.priority and not job.refusal]
    slots = device.slots - len(device.jobs)
    memory = device.memory - sum(job.memory for job in device.jobs)
    way: list[QueuedJob] = []
    lower.sort(key=_rank, reverse=True)
    while slots < 1 or (urgent.memory and memory < urgent.memory):
        if not lower:
            return None
        way.append(job := lower.pop())
        slots, memory = slots + 1, memory + max(job.memory, job.peak_memory or 0)
    return way


def _rank(job: QueuedJob) -> tuple[int, int]:
    """Of equal priorities, the newest goes first."""
    return job.priority, -job.number
