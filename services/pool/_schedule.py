"""Which job runs where, and when. It knows no thread, clock or device.

Invariants, after every `take`:
- No device has more jobs than slots, or has promised more memory than it has.
- A waiting job could not start, or is kept out only so that an earlier job can.

Jobs that may go to the same devices share a lane, so a decision looks at the head of each lane and
its cost does not grow with the length of the queue.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from typing import Generic, TypeVar


class Place:
    """A device, as far as scheduling goes."""

    def __init__(self, name: str, slots: int, memory: int) -> None:
        self.name = name
        self.slots = slots
        self.memory = memory
        self.free_slots = slots
        self.free_memory = memory
        self.ready = True  # False while its worker restarts.
        self.rests_until = 0.0  # Until then it takes only jobs that ask for it.
        self.last_start = -1

    def __repr__(self) -> str:
        return self.name


class Entry:
    """A job, as far as scheduling goes. While it waits or runs, only the schedule writes to it."""

    __slots__ = ("alone", "memory", "number", "pin", "place", "priority", "tried", "waits_for")

    def __init__(self, priority: float = 0, memory: int = 0, pin: Place | None = None) -> None:
        self.priority = priority
        self.memory = memory
        self.pin = pin
        self.alone = False  # Whether it needs all of a device's slots.
        self.tried: tuple[Place, ...] = ()  # Where it has failed, in order.
        self.number = -1  # Its turn, which it keeps when it runs again.
        self.waits_for: tuple[Place, ...] = ()  # Empty unless it is waiting.
        self.place: Place | None = None  # Where it runs, or last ran.


E = TypeVar("E", bound=Entry)
# The devices that its jobs may go to, whether they asked for one, and whether they need room.
_Lane = tuple[tuple[Place, ...], bool, bool]
_SPARE_TOMBSTONES = 64


class Schedule(Generic[E]):
    """Higher priorities first, then first come. A job gets its device only as it starts."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = tuple(places)  # Those still in use.
        self.waiting = 0
        self._lanes: dict[_Lane, list[tuple[float, int, E]]] = {}
        self._tombstones = 0
        self._numbers = itertools.count()

    def candidates(self, entry: Entry) -> tuple[Place, ...]:
        """Where it may run. Of those, a job that has failed gets the ones it has tried least."""
        places = self.places
        if entry.pin is not None:
            places = (entry.pin,) if entry.pin in places else ()
        if entry.memory:
            places = tuple(place for place in places if place.memory >= entry.memory)
        if entry.tried and len(places) > 1:
            others = [place for place in places if place is not entry.tried[-1]]
            fewest = min(map(entry.tried.count, others))
            places = tuple(place for place in others if entry.tried.count(place) == fewest)
        return places

    def add(self, entry: E) -> bool:
        """Queue it, unless no device is left that could run it."""
        if not (places := self.candidates(entry)):
            return False
        if entry.number < 0:
            entry.number = next(self._numbers)
        entry.waits_for = places
        lane = places, entry.pin is not None, entry.alone or entry.memory > 0
        heapq.heappush(self._lanes.setdefault(lane, []), (-entry.priority, entry.number, entry))
        self.waiting += 1
        return True

    def withdraw(self, entry: E) -> bool:
        """Take it out for good, and say whether it was waiting."""
        if not entry.waits_for:
            return False
        entry.waits_for = ()
        self.waiting -= 1
        self._tombstones += 1
        if self._tombstones > self.waiting + _SPARE_TOMBSTONES:
            self._sort_again()
        return True

    def take(self, now: float) -> list[E]:
        """The jobs that start now, each with its `place` set."""
        started: list[E] = []
        if not self._lanes:
            return started
        free = [place for place in self.places if place.free_slots and place.ready]
        lanes = list(self._lanes)
        # A job that does not fit yet holds the device that is nearest to fitting it, so that later
        # jobs cannot keep that one full for ever. They may use every other.
        held: dict[Place, E] = {}
        passed: list[E] = []
        while free and lanes:
            lane = lanes[0] if len(lanes) == 1 else min(lanes, key=lambda at: self._lanes[at][0])
            places, pinned, needs_room = lane
            usable = [p for p in free if p in places and (pinned or p.rests_until <= now)]
            if held:
                usable = [p for p in usable if not (p in held and (needs_room or held[p].alone))]
            if not usable:
                lanes.remove(lane)
                continue
            heap = self._lanes[lane]
            entry = heapq.heappop(heap)[2]
            if not heap:
                del self._lanes[lane]
                lanes.remove(lane)
            if not entry.waits_for:
                self._tombstones -= 1
                continue
            self.waiting -= 1
            if needs_room and not (usable := [p for p in usable if _fits(entry, p)]):
                rest = [place for place in places if place.ready and place not in held]
                held[max(rest, key=_slots_left if entry.alone else _memory_left)] = entry
                passed.append(entry)
                continue
            place = usable[0] if len(usable) == 1 else min(usable, key=_load)
            self._start(entry, place)
            started.append(entry)
            if not place.free_slots:
                free.remove(place)
        for entry in passed:
            self.add(entry)
        return started

    def finish(self, entry: E) -> None:
        """Give back what a job that was started holds."""
        place = entry.place
        assert place is not None
        place.free_slots += place.slots if entry.alone else 1
        place.free_memory += entry.memory

    def retire(self, place: Place) -> list[E]:
        """Start nothing more there. Returns the waiting jobs that have nowhere else to go."""
        self.places = tuple(other for other in self.places if other is not place)
        return self._sort_again()

    def _start(self, entry: E, place: Place) -> None:
        entry.waits_for, entry.place = (), place
        place.free_slots -= place.slots if entry.alone else 1
        place.free_memory -= entry.memory
        place.last_start = next(self._numbers)

    def _sort_again(self) -> list[E]:
        items = sorted(item for heap in self._lanes.values() for item in heap if item[2].waits_for)
        self._lanes, self.waiting, self._tombstones = {}, 0, 0
        stranded = [entry for _, _, entry in items if not self.add(entry)]
        for entry in stranded:
            entry.waits_for = ()
        return stranded


def _fits(entry: Entry, place: Place) -> bool:
    has_slots = not entry.alone or place.free_slots == place.slots
    return has_slots and place.free_memory >= entry.memory


def _load(place: Place) -> tuple[int, int]:
    return place.slots - place.free_slots, place.last_start


def _slots_left(place: Place) -> int:
    return place.free_slots


def _memory_left(place: Place) -> int:
    return place.free_memory
