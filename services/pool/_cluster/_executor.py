"""A device of another machine, whose worker runs the jobs and sends back their output."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

import attrs

from ....actors import CancelledError, Error, WorkerLostError
from ....actors.lowlevel import add_note
from ....actors.wire import LogRelay, load_error, load_outcome, log_settings
from ...gpu._devices import DeviceInfo
from .._executors._base import FINISHED, INTERRUPTED, Attempt, DeviceConfig, Executor
from .._fresh._run import open_log
from .._job import Job
from .._spec import Environment, Program, RelayedFailure
from ._link import Link
from ._messages import AttemptEnd, AttemptProgress, AttemptWork, Obstacle

_POLL_SECONDS = 0.1
_KILL_PATIENCE = 1.0  # For the worker to confirm it. One that is frozen loses its lease instead.
_keys = itertools.count()


class _OthersThere:
    """What the worker last said of the device."""

    def __init__(self, link: Link, device: str) -> None:
        self._link, self._device = link, device

    @property
    def obstacle(self) -> Obstacle:
        if self._link.is_silent:
            return Obstacle("its worker does not answer", is_busy=True)
        return self._link.obstacles.get(self._device) or Obstacle()

    @property
    def memory(self) -> int:
        return self.obstacle.memory

    @property
    def is_busy(self) -> bool:
        return self.obstacle.is_busy

    @property
    def holder(self) -> str:
        return self.obstacle.holder

    def expire(self) -> None:
        pass

    def refresh(self, now: float, has_jobs: bool, set_aside: int, last_start: int) -> None:
        self._link.wanted_at = now


class RemoteExecutor(Executor):
    """Runs each job whose first device this is."""

    summary = "a process for each job, on Dask"
    kills = is_fresh = True
    iterates = False
    others: _OthersThere

    def __init__(self, link: Link, info: DeviceInfo, config: DeviceConfig) -> None:
        super().__init__(f"{link.name}/{info.id}", config)
        self.machine, self.memory = link.name, info.memory
        self.others = _OthersThere(link, str(info.id))
        self._link, self._info = link, info
        self._is_stopped, self._give_up_at = False, float("inf")

    def open(self) -> None:
        self.config.infos[self.name] = attrs.evolve(self._info, uuid=None)  # It is claimed there.

    def close(self) -> None:
        """The cluster ends the session."""

    def check(self) -> bool:
        """Whether it has left."""
        if not self.has_left and self._link.is_lost:
            self._reason, self.has_left = self._loss("the pool"), True
        return self.has_left

    def fault(self) -> BaseException | None:
        if not self.check() and self._reason is None and (fault := self.others.obstacle.fault):
            self._reason = load_error(fault)
        return self._reason

    def take_turn(self, job: Job, waits: bool) -> bool:
        link, job.attempt_key = self._link, next(_keys)
        if link.is_silent or self.fault() is not None:
            return False
        if self._info.uuid is None or not (waits or job.memory):
            return True
        asked = link.ask("take_turn", job.attempt_key, _names(job), job.memory, waits)
        with contextlib.suppress(Error):  # Its pool has lost its last device, and has said so.
            return bool(self._await(asked, lambda: link.is_silent))
        return False

    def attempt(self, job: Job, slot: int) -> Attempt:
        spec, job.status, link, key = job.spec, None, self._link, job.attempt_key
        assert spec is not None
        # The rest of the path is this installation's, and the worker has its own.
        installed = sys.prefix, sys.base_prefix
        path = [p for p in spec.environment.path if not _is_inside(p, installed)]
        spec = attrs.evolve(spec, environment=Environment({}, spec.environment.folder, tuple(path)))
        with contextlib.ExitStack() as stack:
            outputs = [1, 2]
            if isinstance(spec.work, Program) and spec.work.log:
                outputs = [open_log(spec.work.log)]
                stack.callback(os.close, outputs[0])
            stack.callback(link.ended.append, key)
            stack.callback(link.running.discard, key)
            link.running.add(key)
            logs = None if isinstance(spec.work, Program) else log_settings()
            end, log_error = self._relay(job, key, AttemptWork(_names(job), spec, logs), outputs)
        if end is None:
            if self._is_cancelled(job) or self._is_stopped:
                return (
                    None,
                    CancelledError(f"{job} was cancelled: it was asked to stop"),
                    INTERRUPTED,
                )
            return None, self._loss(job), FINISHED
        value, error = self._load(job, end)
        if error is None and log_error is not None:
            return None, log_error, FINISHED
        job.status = end.status
        return value, error, end.result

    def send_signal(self, number: int, stops: bool) -> None:
        self._is_stopped |= stops
        self._link.ask("send_signal", str(self._info.id), number, stops)

    def kill(self) -> None:
        self._is_stopped, self._give_up_at = True, time.monotonic() + _KILL_PATIENCE
        self._link.ask("end")

    def _relay(
        self, job: Job, key: int, work: AttemptWork | None, outputs: list[int]
    ) -> tuple[AttemptEnd | None, OSError | None]:
        """Its end, unless the worker is lost first; and why its output could not be written."""
        link, records, log_error = self._link, LogRelay(self.name), None
        cancelling: concurrent.futures.Future[bool] | None = None

        def pass_cancel_on() -> None:
            nonlocal cancelling
            was_early = cancelling and cancelling.done() and not _answer(cancelling)
            if (cancelling is None or was_early) and self._is_cancelled(job):
                cancelling = link.ask("cancel", key)

        for number in itertools.count():
            asked, work = link.ask("follow", key, number, work), None
            progress: AttemptProgress | None = self._await(asked, pass_cancel_on)
            if progress is None:
                break
            for descriptor, data in zip(outputs, progress.outputs, strict=False):
                try:
                    with open(descriptor, "wb", closefd=False) as file:
                        file.write(data)
                except OSError as error:
                    log_error = OSError(f"some output of {job} was lost: {error}")
            for record in progress.records:
                records.take(record)
            if progress.end is not None:
                return progress.end, log_error
        return None, None

    def _await(self, asked: concurrent.futures.Future[Any], meanwhile: Callable[[], object]) -> Any:
        """The answer. None if the link is lost first, or `meanwhile` says to give up."""
        while not (self.check() or meanwhile() or time.monotonic() > self._give_up_at):
            with contextlib.suppress(concurrent.futures.CancelledError, TimeoutError):
                asked.exception(_POLL_SECONDS)
                break
        self.check()
        return _answer(asked) if asked.done() else None

    def _load(self, job: Job, end: AttemptEnd) -> tuple[Any, BaseException | None]:
        value, dumped = pickle.loads(end.outcome)
        error, notes = None if dumped is None else load_error(dumped), list[str]()
        if type(value) is RelayedFailure:
            notes = getattr(value, "__notes__", [])
            value, error = load_outcome(value.args[0], job.name)
        elif error is None and job.spec and not isinstance(job.spec.work, Program):
            has_ranks = job.options.gpus is not None
            outcomes = [load_outcome(one, job.name) for one in (value if has_ranks else [value])]
            error = next((error for _, error in outcomes if error is not None), None)
            value = [value for value, _ in outcomes] if has_ranks else outcomes[0][0]
        if error is None:
            return value, None
        for note in *notes, f"On the Dask worker {self.machine}.":
            add_note(error, note)
        return None, error

    def _is_cancelled(self, job: Job) -> bool:
        return job.keeping.wish == "cancel" if job.keeping else job.call._cancel_requested

    def _loss(self, what: object) -> WorkerLostError:
        loss = self._link.loss() or "did not answer"
        return WorkerLostError(f"the Dask worker {self.machine} {loss} before {what} had ended")


def _answer(asked: concurrent.futures.Future[Any]) -> Any:
    return None if asked.cancelled() else asked.result()


def _names(job: Job) -> tuple[str, ...]:
    """Its devices, as their worker knows them."""
    return tuple(device.name.partition("/")[2] for device in job.devices)


def _is_inside(path: str, folders: tuple[str, ...]) -> bool:
    return path.endswith("-packages") or path.startswith(tuple(f"{one}/lib" for one in folders))
