"""What `gpuactors run` needs of a job pool beyond its public methods."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from subprocess import CompletedProcess
from typing import Any

import attrs

from ...actors import Call
from ._command import PathName, checked_command
from ._fresh._dispatcher import JobDispatcher
from ._pool import Pool


@attrs.frozen(kw_only=True)
class RunningJob:
    call: Call[Any]
    devices: tuple[str, ...]
    attempt: int  # From 1.
    seconds: float


class JobControl:
    """Only `wait_for_idle_gpus` may block, so a signal handler may use the rest."""

    def __init__(self, pool: Pool[Any]) -> None:
        assert isinstance(pool._dispatcher, JobDispatcher)
        self._pool, self._dispatcher = pool, pool._dispatcher

    def wait_for_idle_gpus(self) -> None:
        """Start no job on a GPU that another program is using. Without NVML, log a warning."""
        self._dispatcher.waits_for_idle = True
        self._dispatcher.watch_others()

    def busy_gpus(self) -> list[str]:
        """The GPUs that other programs' work keeps a waiting job off."""
        return self._dispatcher.held_by_others()

    def command(
        self,
        argv: Iterable[PathName],
        *,
        log: PathName | None = None,
        env: Mapping[str, str | None] | None = None,
        cwd: PathName | None = None,
        on_start: Callable[[tuple[str, ...], int], object] | None = None,
        on_end: Callable[[BaseException | None], object] | None = None,
    ) -> Call[CompletedProcess[bytes]]:
        """`Pool.command`, with hooks that run on the job's worker thread, for each attempt.

        If a hook raises, the attempt fails with that.

        Args:
            on_start: Gets the devices and the attempt's number, before the process starts.
            on_end: Gets the failure, after the processes have gone and before the slot is reused.
        """
        command = checked_command(argv, log, env, cwd)
        return self._pool._queue_command(attrs.evolve(command, on_start=on_start, on_end=on_end))

    def running(self) -> list[RunningJob]:
        now = time.monotonic()
        return [
            RunningJob(
                call=job.call,
                devices=tuple(device.name for device in job.devices),
                attempt=job.attempts + 1,
                seconds=max(now - job.since, 0.0),
            )
            for job in self._dispatcher.running()
        ]

    def stop_intake(self) -> None:
        """Cancel the waiting jobs, and start or retry no more. The running ones go on."""
        self._dispatcher.starts_jobs = False
        self._dispatcher.post(self._dispatcher.stop_intake)

    def send_signal(self, number: int) -> None:
        """Signal each running job's session. Such a job ends when all of that session has."""
        for executor in self._dispatcher.job_executors.values():
            executor.send_signal(number)

    def kill(self) -> None:
        """Kill every job now, and close the pool."""
        self._dispatcher.abort()
