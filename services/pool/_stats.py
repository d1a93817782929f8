"""What a pool says of itself, and the counters behind that."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Literal

import attrs

from ...actors import ClosedError, DeviceFaultError
from ...actors.lowlevel import text_of, type_name

DeviceHealth = Literal["healthy", "restarting", "quarantined", "faulted", "closed"]
PoolHealth = Literal["healthy", "degraded", "faulted", "closing", "closed"]


@attrs.frozen(kw_only=True)
class DeviceReport:
    """One device of a pool at one moment.

    Attributes:
        health: "quarantined" if it failed jobs that others could do; "faulted" if it broke.
        reason: The error that put it out of use, if one did.
        jobs: Attempts that have ended there, failed ones included.
        failures: Those that failed. An attempt cut short by another job is neither.
        restarts: How often its worker process was replaced.
        busy_time: Seconds for which it had at least one job.
    """

    health: DeviceHealth
    reason: BaseException | None
    jobs: int
    failures: int
    restarts: int
    busy_time: float


@attrs.frozen(kw_only=True)
class PoolStats:
    """A pool at one moment. Times are in seconds.

    Attributes:
        health: "degraded" if some devices are out of use, and "faulted" if all are, or if one of
            the pool's own threads has failed.
        pending: Jobs that wait for a device, or for other jobs.
        running: The names of the functions that are running.
        jobs: Jobs that have ended, in any way.
        failures: Those that failed, after any retries. Cancelled ones do not count.
        wait_time: How long attempts waited for a device, in all.
        run_time: How long they ran, in all.
    """

    health: PoolHealth
    pending: int
    running: tuple[str, ...]
    jobs: int
    failures: int
    wait_time: float
    run_time: float


class DeviceCounters:
    """One device's counters. The pool's threads write them under its lock; anyone may read."""

    def __init__(self) -> None:
        self.health: DeviceHealth = "healthy"
        self.reason: BaseException | None = None
        self.jobs = self.failures = 0
        self._busy = 0.0, 0, 0.0  # Busy seconds, running jobs, and last change. Read atomically.

    def occupy(self, change: int, now: float) -> None:
        total, jobs, since = self._busy
        self._busy = total + (now - since if jobs else 0), jobs + change, now

    def add_busy_time(self, seconds: float) -> None:
        total, jobs, since = self._busy
        self._busy = total + seconds, jobs, since

    def report(self, restarts: int, closed: bool, fault: BaseException | None) -> DeviceReport:
        """`fault` is the device's own, which no job may have run into yet."""
        total, jobs, since = self._busy
        reason, health = self.reason, self.health
        if reason is None:
            reason = fault
            health = "faulted" if fault is not None else "closed" if closed else health
        return DeviceReport(
            health=health,
            reason=reason,
            jobs=self.jobs,
            failures=self.failures,
            restarts=restarts,
            busy_time=total + (time.monotonic() - since if jobs else 0),
        )


def no_device_left(
    what: object, devices: Mapping[str, DeviceCounters | DeviceReport]
) -> BaseException:
    """The error of a job whose every device is out of use."""
    lost = {name: device for name, device in devices.items() if device.reason is not None}
    message = f"no device is left for {what}. " + "; ".join(
        f"{name} is {device.health}: {type_name(device.reason)}: {text_of(device.reason)}"
        for name, device in lost.items()
    )
    cause = next((device.reason for device in lost.values()), None)
    error: BaseException = ClosedError(message)
    if type(cause) is DeviceFaultError:
        error = DeviceFaultError(message, cause.cause, cause.suspects)
    error.__cause__ = cause
    return error
