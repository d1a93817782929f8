"""Telling a bad device from bad jobs. Like the schedule, it knows no thread or clock.

A streak of failures proves nothing, since the jobs may be at fault. A failure is a strike against
its device only if work succeeded elsewhere: the same job afterwards, or, since the last strike, a
job newer than the streak. One success on the device wipes out its strikes. It is quarantined when
they are too many to be luck, given how often jobs fail on devices that work.
"""

from __future__ import annotations

from collections.abc import Sequence

from ._schedule import DeviceCapacity, ScheduledJob

_FEWEST_STRIKES = 5
_LUCK = 1e-9
# A device that fails at once would swallow the queue before another had finished one job. So from
# the third failure in a row it rests, twice as long each time, until a job ends elsewhere.
_RESTS_FROM, _FIRST_REST, _LONGEST_REST = 3, 0.001, 1.0
_REMEMBERED = 1024


class _FailureStreak:
    """One device's failures since its last success."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.failures = 0
        self.strikes = 0
        self.outdone = False  # Whether another device has succeeded since the last strike.
        self.unproved: set[int] = set()  # The jobs whose failures here are not strikes yet.


class Quarantine:
    """`succeeded` and `failed` return the devices that are to be quarantined as a result."""

    def __init__(self, devices: Sequence[DeviceCapacity]) -> None:
        self._devices = set(devices)
        self._streaks: dict[DeviceCapacity, _FailureStreak] = {}
        self._successes = 0
        self._excused = 0  # Failures on devices that went on to succeed.

    def succeeded(self, job: ScheduledJob, device: DeviceCapacity) -> list[DeviceCapacity]:
        self._successes += 1
        if not self._streaks or device not in self._devices:
            return []
        if (own := self._streaks.pop(device, None)) is not None:
            self._excused += own.failures
        for streak in self._streaks.values():
            if job.number in streak.unproved:
                streak.unproved.remove(job.number)
                streak.strikes += 1
            elif job.number > streak.first and job.pin is None:
                streak.outdone = True
        self._wake()
        return [other for other in list(self._streaks) if self._condemn(other)]

    def failed(self, job: ScheduledJob, device: DeviceCapacity, now: float) -> list[DeviceCapacity]:
        if job.pin is not None or device not in self._devices:
            return []  # No other device was given the chance to do better.
        streak = self._streaks.get(device) or self._streaks.setdefault(
            device, _FailureStreak(job.number)
        )
        streak.failures += 1
        if streak.outdone:
            streak.outdone = False
            streak.strikes += 1
        elif len(streak.unproved) < _REMEMBERED:
            streak.unproved.add(job.number)
        if len(self._streaks) == len(self._devices):
            self._wake()  # Jobs fail everywhere.
            return []
        if (doublings := streak.failures - _RESTS_FROM) >= 0:
            device.rests_until = now + min(_FIRST_REST * 2 ** min(doublings, 30), _LONGEST_REST)
        return [device] if self._condemn(device) else []

    def forget(self, device: DeviceCapacity) -> None:
        """The device is out of use."""
        self._devices.discard(device)
        self._streaks.pop(device, None)
        self._wake()

    def _wake(self) -> None:
        for device in self._devices:
            device.rests_until = 0.0

    def _condemn(self, device: DeviceCapacity) -> bool:
        strikes = self._streaks[device].strikes
        usual = (self._excused + 1) / (self._excused + self._successes + 2)
        if strikes < _FEWEST_STRIKES or usual**strikes > _LUCK:
            return False
        self.forget(device)
        return True
