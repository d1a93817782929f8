"""Which job runs where, and when. It knows no thread, clock or device.

Invariants, after every `take`:
- No device has more jobs than slots, or has promised more memory than it has, but by adoption.
- A job has all of its devices or none, and they are on one machine.
- A waiting job could not start, or is kept out only so that an earlier job can.

Jobs that may go to the same devices share a queue, so a decision looks at the head of each queue
and its cost does not grow with the length of the queue.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from ._claims import Claim


class DeviceCapacity:
    """A device, as far as scheduling goes."""

    def __init__(self, name: str, slots: int, memory: int) -> None:
        self.name = name
        self.machine = ""  # A job's devices all have the same.
        self.slots = slots
        self.memory = memory
        self.free_slots = slots
        self.extra_jobs = 0  # Adopted ones, beyond its slots.
        self.free_memory = memory
        self.others_memory = 0  # What other programs hold, where that is known.
        self.is_taken = False  # Whether jobs must wait for another program to leave it.
        self.card: str | None = None  # The UUID by which jobs claim it, if they do.
        self.is_claimed = False  # Whether it is the turn of another run or queue.
        self.is_opening = False  # If so it is not in use yet, and a job that asks for it waits.
        self.ready = True  # False while its worker restarts.
        self.rests_until = 0.0  # Until then it takes only jobs that ask for it.
        self.last_start = -1  # Of equally busy devices, the one that started a job first is next.
        self.turn_shift = 0.0  # Added to that, until its next start.

    @property
    def room(self) -> int:
        """The bytes that another job could be promised."""
        return self.free_memory - self.others_memory

    def __repr__(self) -> str:
        return self.name


class ScheduledJob:
    """A job, as far as scheduling goes. While it waits or runs, only the schedule writes to it."""

    claim: Claim | None = None  # On its cards, while it runs.
    returns_to: tuple[DeviceCapacity, ...] = ()  # If it has begun: the devices that it needs again.
    keeps_turn = False  # Set once another job is giving up a card for it, so that nobody cuts in.

    def __init__(
        self,
        priority: float = 0,
        memory: int = 0,
        pin: DeviceCapacity | None = None,
        count: int = 1,
    ) -> None:
        self.count = count  # How many devices it needs, with a slot and `memory` on each.
        self.priority = priority
        self.memory = memory
        self.pin = pin
        self.alone = False  # Whether it needs all of a device's slots.
        self.tried: tuple[DeviceCapacity, ...] = ()  # Where it has failed, in order.
        self.number = -1  # Its order of arrival, which it keeps when it runs again.
        self.waits_for: tuple[DeviceCapacity, ...] = ()  # Empty unless it is waiting.
        self.devices: tuple[DeviceCapacity, ...] = ()  # Where it runs, or last ran.

    def __lt__(self, other: ScheduledJob) -> bool:
        """A job that was withdrawn may still be in a queue when another with its number comes."""
        return False

    @property
    def identity(self) -> int:
        """What its descendants know its claims by."""
        return self.number


J = TypeVar("J", bound=ScheduledJob)
# The devices that a queue's jobs may go to, whether they asked for one, and whether they need
# more than a slot: memory, the device to themselves, or several devices.
_QueueKey = tuple[tuple[DeviceCapacity, ...], bool, bool]
_SPARE_TOMBSTONES = 64
_STILL_TO_COME = (DeviceCapacity("a device that is still to come", 0, 0),)
_STILL_TO_COME[0].ready = False


class Schedule(Generic[J]):
    """Higher priorities first, then first come. A job gets its device only as it starts."""

    def __init__(self, devices: Sequence[DeviceCapacity] = (), can_grow: bool = False) -> None:
        self.devices = tuple(devices)  # Those still in use.
        self._can_grow = can_grow  # If so, a job that fits no device waits for a new one.
        self.waiting = 0
        self.is_paused = False
        self.stagger = 0.0  # The least time between two starts.
        self.next_start = 0.0
        self.starting: J | None = None  # With a stagger, none follows it until it has `begun`.
        self._queues: dict[_QueueKey, list[tuple[float, int, J]]] = {}
        self._tombstones = 0
        self._numbers, self._starts = itertools.count(), itertools.count()

    def candidates(self, job: ScheduledJob) -> tuple[DeviceCapacity, ...]:
        """Where it may run. Of those, a job that has failed gets the ones it has tried least."""
        devices = self.devices
        if job.pin is not None:
            devices = (job.pin,) if job.pin in devices else ()
        if job.returns_to:
            devices = tuple(device for device in job.returns_to if device in devices)
        if job.memory:
            devices = tuple(device for device in devices if device.memory >= job.memory)
        if job.count > 1:
            return tuple(d for group in _by_machine(devices, job.count) for d in group)
        if job.tried and len(devices) > 1:
            others = [device for device in devices if device is not job.tried[-1]]
            # Another program may hold a device for days.
            others = [
                d
                for d in others
                if not (d.is_taken or d.is_claimed) and d.memory - d.others_memory >= job.memory
            ]
            if others:
                fewest = min(map(job.tried.count, others))
                devices = tuple(device for device in others if job.tried.count(device) == fewest)
        return devices

    def add(self, job: J) -> bool:
        """Queue it, unless no device is left that could run it."""
        if not (devices := self.candidates(job)):
            if not self._can_grow or (job.pin is not None and not job.pin.is_opening):
                return False
            devices = _STILL_TO_COME
        if job.number < 0:
            job.number = self.next_number()
        job.waits_for = devices
        key = devices, job.pin is not None, job.alone or job.memory > 0 or job.count > 1
        heapq.heappush(self._queues.setdefault(key, []), (-job.priority, job.number, job))
        self.waiting += 1
        return True

    def next_number(self) -> int:
        return next(self._numbers)

    def is_full(self) -> bool:
        """Whether jobs wait, and no slot is free. It needs no lock."""
        return self.waiting > 0 and not any(device.free_slots for device in self.devices)

    def stranded(self) -> list[J]:
        """The jobs that wait for a new device. It needs no lock."""
        heaps = [
            heap.copy() for key, heap in self._queues.copy().items() if key[0] is _STILL_TO_COME
        ]
        return [job for heap in heaps for _, _, job in heap if job.waits_for]

    def heads(self) -> list[J]:
        """The first job of each queue, in the order in which they would start."""
        if self.is_paused:
            return []
        for key, heap in list(self._queues.items()):
            while heap and not heap[0][2].waits_for:
                heapq.heappop(heap)
                self._tombstones -= 1
            if not heap:
                del self._queues[key]
        return [job for _, _, job in sorted(heap[0] for heap in self._queues.values())]

    def withdraw(self, job: J) -> bool:
        """Take it out for good, and say whether it was waiting."""
        if not job.waits_for:
            return False
        job.waits_for = ()
        self.waiting -= 1
        self._tombstones += 1
        if self._tombstones > self.waiting + _SPARE_TOMBSTONES:
            self._sort_again()
        return True

    def take(self, now: float) -> list[J]:
        """The jobs that start now, each with its `devices` set."""
        started: list[J] = []
        if not self._queues or self.is_paused:
            return started
        free = [d for d in self.devices if d.free_slots and d.ready and not d.is_claimed]
        keys = list(self._queues)
        # A job that does not fit yet holds the devices that are nearest to fitting it, so that
        # later jobs cannot keep those full for ever. They may use every other.
        held: dict[DeviceCapacity, J] = {}
        passed: list[J] = []
        while free and keys and self.starting is None and now >= self.next_start:
            key = keys[0] if len(keys) == 1 else min(keys, key=lambda at: self._queues[at][0])
            devices, pinned, needs_room = key
            usable = [p for p in free if p in devices and (pinned or p.rests_until <= now)]
            if held:
                usable = [
                    p for p in usable if not (p in held and (needs_room or _needs_slots(held[p])))
                ]
            if not usable:
                keys.remove(key)
                continue
            heap = self._queues[key]
            job = heapq.heappop(heap)[2]
            if not heap:
                del self._queues[key]
                keys.remove(key)
            if not job.waits_for:
                self._tombstones -= 1
                continue
            self.waiting -= 1
            if needs_room and not (usable := _with_room(job, usable)):
                rest = [d for d in devices if d.ready and not d.is_claimed and d not in held]
                held.update(dict.fromkeys(_nearest(job, rest), job))
                passed.append(job)
                continue
            if job.count > 1:
                usable.sort(key=lambda device: (job.tried.count(device), _load(device)))
                usable = [device for device in devices if device in usable[: job.count]]
            elif len(usable) > 1:
                usable = [min(usable, key=_load)]
            self._start(job, usable)
            started.append(job)
            if self.stagger:
                self.starting = job
            for device in usable:
                if not device.free_slots:
                    free.remove(device)
        for job in passed:
            self.add(job)
        return started

    def adopt(self, job: J) -> None:
        """Count a job that already runs on its `returns_to`, whether or not it fits."""
        for device in job.returns_to:
            if not device.free_slots:
                device.free_slots, device.extra_jobs = 1, device.extra_jobs + 1
        self._start(job, list(job.returns_to))

    def begun(self, now: float) -> None:
        """The `starting` job is under way. It needs no lock."""
        self.next_start = now + self.stagger
        self.starting = None

    def finish(self, job: J) -> None:
        """Give back what a job that was started holds."""
        if job is self.starting:
            self.starting = None
        if job.claim is not None:
            job.claim.release()
        for device in job.devices:
            if device.extra_jobs:
                device.extra_jobs -= 1
            else:
                device.free_slots += device.slots if job.alone else 1
            device.free_memory += job.memory

    def use(self, devices: Sequence[DeviceCapacity]) -> list[J]:
        """Start jobs on these from now on. Returns the waiting jobs that have nowhere to go."""
        self.devices = tuple(devices)
        return self._sort_again()

    def retire(self, device: DeviceCapacity) -> list[J]:
        return self.use([other for other in self.devices if other is not device])

    def _start(self, job: J, devices: list[DeviceCapacity]) -> None:
        job.waits_for, job.devices = (), tuple(devices)
        for device in devices:
            device.free_slots -= device.slots if job.alone else 1
            device.free_memory -= job.memory
            device.last_start, device.turn_shift = next(self._starts), 0.0

    def _sort_again(self) -> list[J]:
        items = sorted(item for heap in self._queues.values() for item in heap if item[2].waits_for)
        self._queues, self.waiting, self._tombstones = {}, 0, 0
        stranded = [job for _, _, job in items if not self.add(job)]
        for job in stranded:
            job.waits_for = ()
        return stranded


def _fits(job: ScheduledJob, device: DeviceCapacity) -> bool:
    has_slots = not job.alone or device.free_slots == device.slots
    return has_slots and (not job.memory or device.room >= job.memory)


def _by_machine(devices: Sequence[DeviceCapacity], least: int) -> list[list[DeviceCapacity]]:
    """Those of each machine that has at least that many."""
    groups: dict[str, list[DeviceCapacity]] = {}
    for device in devices:
        groups.setdefault(device.machine, []).append(device)
    return [group for group in groups.values() if len(group) >= least]


def _with_room(job: ScheduledJob, devices: list[DeviceCapacity]) -> list[DeviceCapacity]:
    """Enough of those that fit it, or none. A job of several leaves larger gaps to larger jobs."""
    devices = [device for device in devices if _fits(job, device)]
    if job.count == 1:
        return devices
    groups = _by_machine(devices, job.count)
    return min(groups, key=lambda g: (any(d in job.tried for d in g), len(g)), default=[])


def _needs_slots(job: ScheduledJob) -> bool:
    """Whether even a job that needs no memory would stand in its way."""
    return job.alone or job.count > 1


def _nearest(job: ScheduledJob, devices: list[DeviceCapacity]) -> list[DeviceCapacity]:
    """The devices to hold for it. Those that fit it come first, so their number only grows."""
    if job.count == 1:
        return [max(devices, key=lambda device: device.free_slots if job.alone else device.room)]
    fitting = {device for device in devices if device.free_slots and _fits(job, device)}
    ranked = sorted(devices, key=lambda device: (device not in fitting, -device.room))
    groups = [group[: job.count] for group in _by_machine(ranked, 1)]
    return max(groups, key=lambda group: (len(group), len(fitting.intersection(group))))


def _load(device: DeviceCapacity) -> tuple[int, float]:
    return device.slots - device.free_slots, device.last_start + device.turn_shift
