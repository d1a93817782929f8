"""Telling a bad device from bad jobs. Like the schedule, it knows no thread or clock.

A run of failures proves nothing, since the jobs may be at fault. A failure is a strike against its
device only if work succeeded elsewhere: the same job afterwards, or a job no older than the run
since the last strike. One success on the device wipes out its strikes. It is condemned when they
are too many to be luck, given how often jobs fail on devices that work.
"""

from __future__ import annotations

from collections.abc import Sequence

from ._schedule import Entry, Place

_FEWEST_STRIKES = 5
_LUCK = 1e-9
# A device that fails at once would swallow the queue before another had finished one job. So from
# the third failure in a row it rests, twice as long each time, until a job ends elsewhere.
_RESTS_FROM, _FIRST_REST, _LONGEST_REST = 3, 0.001, 1.0
_REMEMBERED = 1024


class _Run:
    """One device's failures since its last success."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.failures = 0
        self.strikes = 0
        self.outdone = False  # Whether another device has succeeded since the last strike.
        self.unproved: set[int] = set()  # The jobs whose failures here are not strikes yet.


class Blame:
    """Each method returns the devices that its news condemns."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._places = set(places)
        self._runs: dict[Place, _Run] = {}
        self._successes = 0
        self._excused = 0  # Failures on devices that went on to succeed.

    def succeeded(self, entry: Entry, place: Place) -> list[Place]:
        self._successes += 1
        if not self._runs or place not in self._places:
            return []
        if (own := self._runs.pop(place, None)) is not None:
            self._excused += own.failures
        for run in self._runs.values():
            if entry.number in run.unproved:
                run.unproved.remove(entry.number)
                run.strikes += 1
            elif entry.number > run.first and entry.pin is None:
                run.outdone = True
        self._wake()
        return [other for other in list(self._runs) if self._condemn(other)]

    def failed(self, entry: Entry, place: Place, now: float) -> list[Place]:
        if entry.pin is not None or place not in self._places:
            return []  # No other device was given the chance to do better.
        run = self._runs.get(place) or self._runs.setdefault(place, _Run(entry.number))
        run.failures += 1
        if run.outdone:
            run.outdone = False
            run.strikes += 1
        elif len(run.unproved) < _REMEMBERED:
            run.unproved.add(entry.number)
        if len(self._runs) == len(self._places):
            self._wake()  # Jobs fail everywhere.
            return []
        if (doublings := run.failures - _RESTS_FROM) >= 0:
            place.rests_until = now + min(_FIRST_REST * 2 ** min(doublings, 30), _LONGEST_REST)
        return [place] if self._condemn(place) else []

    def forget(self, place: Place) -> None:
        """The device is out of use."""
        self._places.discard(place)
        self._runs.pop(place, None)
        self._wake()

    def _wake(self) -> None:
        for place in self._places:
            place.rests_until = 0.0

    def _condemn(self, place: Place) -> bool:
        strikes = self._runs[place].strikes
        usual = (self._excused + 1) / (self._excused + self._successes + 2)
        if strikes < _FEWEST_STRIKES or usual**strikes > _LUCK:
            return False
        self.forget(place)
        return True
