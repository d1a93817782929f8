"""One attempt at a job, from the start of its processes until the last has gone.

The job's worker thread drives it, and looks for a cancellation or the run limit between short
waits. Other threads only send signals.
"""

from __future__ import annotations

import abc
import contextlib
import math
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ....actors import CancelledError, WorkerLostError
from ....actors.lowlevel import FIRST_START_PATIENCE, PickleMemo, notifier, outlast, tasks
from .._executors import FINISHED, Attempt
from .._job import Job
from ._placement import Placement

if TYPE_CHECKING:
    from ....actors.lowlevel import Template, TemplateChild

STOP_GRACE = 3.0
"""Seconds from SIGTERM to SIGKILL, for a job that is cancelled or passes its run limit."""
POLL_SECONDS = 0.05
# Helpers such as multiprocessing's resource tracker end by themselves, just after their program.
_SURVIVORS_GRACE = 0.5
_LOG_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_CLOEXEC


class JobRun(abc.ABC):
    def __init__(self, job: Job, placement: Placement, template: Template) -> None:
        self.job, self.placement, self.template = job, placement, template
        self.signal: int | None = None  # The last that was passed on to it.
        self._deadline = math.inf

    def attempt(self, task: tasks.Task, limit: float | None, memo: PickleMemo | None) -> Attempt:
        self._deadline = math.inf if limit is None else time.monotonic() + limit
        try:
            return self._perform(task, memo), None, FINISHED
        except BaseException as error:
            return None, error, FINISHED

    @abc.abstractmethod
    def _perform(self, task: tasks.Task, memo: PickleMemo | None) -> object: ...

    @abc.abstractmethod
    def _children(self) -> Sequence[TemplateChild]: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """Return when every process of the job has gone."""

    def send_signal(self, number: int) -> None:
        """From any thread. A job that has no process yet will not start."""
        if self.signal != signal.SIGKILL:
            self.signal = number
        for child in self._children():
            child.send_signal(number)

    def _reason_to_stop(self, task: tasks.Task) -> BaseException | None:
        if task.call._cancel_requested or self.signal == signal.SIGKILL:
            return self._cancelled()
        if time.monotonic() < self._deadline:
            return None
        return TimeoutError(
            f"{self.job.name} on {self.placement} ran past its limit of "
            f"{self.job.options.run_limit:g} s, so it was stopped"
        )

    def _reason_not_to_start(self, task: tasks.Task) -> BaseException | None:
        return self._reason_to_stop(task) if self.signal is None else self._cancelled()

    def _warn(self, what: str) -> None:
        text = f"{self.job.name} on {self.placement} {what}"
        notifier.defer(lambda: notifier.log.warning("%s", text))

    def _cancelled(self) -> CancelledError:
        self.job.call._cancel()  # So that it counts as asked for, and is not retried.
        return CancelledError(f"{self.job} was cancelled: it was asked to stop")


class CommandRun(JobRun):
    _child: TemplateChild | None = None

    def _children(self) -> Sequence[TemplateChild]:
        return () if self._child is None else (self._child,)

    def _perform(self, task: tasks.Task, memo: PickleMemo | None) -> object:
        command = self.job.command
        assert command is not None
        child = self._child = outlast(
            lambda: self._start(task),
            FIRST_START_PATIENCE,
            lambda: self._reason_not_to_start(task) is None,
        )
        if self.signal is not None:  # Read after the store, so `send_signal` misses none.
            child.send_signal(self.signal)
        while not self._has_ended(child):
            if (reason := self._reason_to_stop(task)) is not None:
                child.terminate(STOP_GRACE)  # `finish` waits that out.
                raise reason
        if self.signal == signal.SIGKILL and child.status:
            raise self._cancelled()
        if child.status is None:
            raise WorkerLostError(f"{self.job.name} on {self.placement} {child.describe_end()}")
        if child.status:
            raise subprocess.CalledProcessError(child.status, command.argv)
        self._warn_of_survivors(child)
        return subprocess.CompletedProcess(command.argv, 0)

    def _warn_of_survivors(self, child: TemplateChild) -> None:
        """It may have succeeded only because it did not wait for its real work."""
        deadline = time.monotonic() + _SURVIVORS_GRACE
        while (survivors := child.survivors()) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 2)
        names = set()
        for pid in survivors:
            with contextlib.suppress(OSError):
                names.add(Path(f"/proc/{pid}/comm").read_text(errors="replace").strip())
        if names:
            self._warn(
                f"ended with status 0 while {', '.join(sorted(names))} still ran, and that was "
                "killed. If it was the job's work, do not start it in the background."
            )

    def _start(self, task: tasks.Task) -> TemplateChild:
        command = self.job.command
        assert command is not None
        if (reason := self._reason_not_to_start(task)) is not None:
            raise reason
        variables = {**command.variables, **self.placement.variables()}
        log = None if command.log is None else os.open(command.log, _LOG_FLAGS, 0o666)
        try:
            child = self.template.run(
                command.argv,
                variables,
                command.folder,
                log,
                lambda: self._reason_not_to_start(task) is None,
            )
        finally:
            if log is not None:
                os.close(log)
        if child is None:
            raise self._reason_not_to_start(task) or self._cancelled()
        return child

    def _has_ended(self, child: TemplateChild) -> bool:
        if not child.wait(POLL_SECONDS):
            return False
        # A signal ends a shell at once, while the program that it started is still saving.
        if self.signal is not None and child.send_signal(0):
            time.sleep(POLL_SECONDS / 2)
            return False
        return True

    def finish(self) -> None:
        if self._child is not None:
            self._child.stop()
