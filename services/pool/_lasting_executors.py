"""The executors that keep a device open between jobs: on threads, or in a supervised child."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...actors import (
    Call,
    ClosedError,
    DeviceFaultError,
    DeviceHandle,
    Error,
)
from ...actors.lowlevel import (
    FIRST_START_PATIENCE,
    PickleMemo,
    batching_of,
    is_instance,
    outlast,
    start_supervisor,
    tasks,
    this_thread,
)
from ..gpu import Gpu
from ..gpu._devices import device_info
from ..gpu._gpu import open_to_lend
from ..gpu._job_scope import release_unused_memory
from ._executors import (
    CRASHED,
    FINISHED,
    RETRY_FREE,
    TIMED_OUT,
    Attempt,
    AttemptResult,
    Executor,
    Task,
)
from ._wrappers import (
    ChoosesItsGpus,
    FencedJob,
    PoolWorker,
    build_in_child,
    build_service,
    release_memory,
    run_fenced,
)

if TYPE_CHECKING:
    from ...actors.lowlevel import Supervisor

# Collecting garbage is not the job's own work, so it gets this much beyond the job's run limit.
_RELEASE_ALLOWANCE = 3.0


class ThreadExecutor(Executor, tasks.TaskPlace):
    summary = "threads"
    kills = False
    _gpu: Gpu | None = None
    _handle: DeviceHandle[Any] | None = None

    def __str__(self) -> str:
        return f"a job on {self.name}"

    def open(self) -> None:
        self._gpu = open_to_lend(self.device_id)
        self.memory = self._gpu.memory
        if (service := self.config.service) is not None:
            name = f"pool {uuid.uuid4().hex[:12]}"
            self._handle = build_service(service, self.device_id, self.config.args, name)

    def attempt(
        self, task: Task, slot: int, limit: float | None, memo: PickleMemo | None
    ) -> Attempt:
        if (reason := self.fault()) is not None:
            return None, reason, RETRY_FREE
        task.entry = self
        try:
            # A service's own call is the one that a trace shows.
            attempt: Attempt = task.perform(this_thread(), observed=self._handle is None)[0]
        except BaseException as error:
            return None, error, FINISHED
        return attempt

    def invoke(self, task: Task) -> tuple[Attempt, None]:
        if self._handle is not None:
            call = self._handle.spawn(_for_service(task, self.kills), *task.args, **task.kwargs)
            error = self._follow(task, call)
            return (call.result() if error is None else None, error, FINISHED), None
        gpu, own = self._gpu, self.config.slots > 1
        assert gpu is not None
        value = run_fenced(gpu._context.entry, task.fn, gpu, task.args, task.kwargs, own=own)
        return (value, None, FINISHED), None

    def release_memory(self, name: str, run_limit: float | None, slot: int) -> Attempt:
        assert self._gpu is not None
        with contextlib.suppress(Exception):  # The job may well fit without it.
            release_unused_memory(self._gpu._context)
        return None, None, FINISHED

    def probe(self) -> Call[Any] | None:
        if self._gpu is None or self._gpu._context.is_host or self.fault() is not None:
            return None
        try:
            return self._gpu.zeros(1, "uint8").download()
        except Error:
            return None

    def serves(self, task: tasks.RunningTask) -> bool:
        return self._handle is not None and task.entry is self._handle._target

    def fault(self) -> BaseException | None:
        if self._gpu is None or not (context := self._gpu._context).is_closed:
            return None
        return context.fault or ClosedError(f"{self.name} was closed while a pool had it")

    def close(self) -> None:
        if self._handle is not None:
            with contextlib.suppress(DeviceFaultError):  # It was logged, and failed its jobs.
                self._handle.close()


class ProcessExecutor(Executor):
    summary = "processes"
    kills = True
    _child: Supervisor | None = None
    _killed = _closing = False
    _reason: BaseException | None = None

    def open(self) -> None:
        try:
            self._start_child(build_in_child if self.config.service else None)
        except ChoosesItsGpus:
            self._start_child(None)

    def _start_child(self, build: Callable[..., DeviceHandle[Any]] | None) -> None:
        service, template = self.config.service, self.config.template
        # A service is promised one call at a time. A bare job gets a thread, off the runner.
        child = self._child = start_supervisor(
            service or PoolWorker,
            self.device_id,
            self.config.args,
            restarts=None,
            threads=None if service else self.config.slots,
            owned=True,
            start_limit=self.config.start_limit,
            build=build,
            starter=None if template is None else template.starter(),
        )
        if self._closing:
            child.begin_exit()
        if self._killed:
            child.kill()
        self.memory = device_info(self.device_id).memory
        child.ready.result()

    def attempt(
        self, task: Task, slot: int, limit: float | None, memo: PickleMemo | None
    ) -> Attempt:
        child = self._child
        assert child is not None
        try:
            if self.config.service:
                fn = _for_service(task, self.kills)
            else:
                fn = FencedJob(task.fn, task.name, alone=self.config.slots == 1)
            call = outlast(
                lambda: child.spawn(
                    fn, task.args, task.kwargs, run_limit=limit, memo=memo, thread=slot
                ),
                FIRST_START_PATIENCE,
                lambda: not task.call._cancel_requested,
            )
        except BaseException as refusal:
            return None, refusal, self._classify(refusal)
        if (error := self._follow(task, call)) is None:
            return call.result(), None, FINISHED
        if child.lost(call):
            return None, error, TIMED_OUT if is_instance(error, TimeoutError) else CRASHED
        return None, error, self._classify(error)

    def release_memory(self, name: str, run_limit: float | None, slot: int) -> Attempt:
        release = functools.partial(release_memory, device_id=self.device_id)
        limit = None if run_limit is None else run_limit + _RELEASE_ALLOWANCE
        _, error, result = self.attempt(Task(release), slot, limit, None)
        if result is TIMED_OUT:
            error = TimeoutError(
                f"{name} on {self.name} passed its limit of {run_limit:g} s before it had started: "
                "its process was stuck while freeing memory for it, and was killed"
            )
        return None, None if result is FINISHED else error, result  # The job may fit without it.

    def _classify(self, error: BaseException) -> AttemptResult:
        assert self._child is not None
        # A job may raise ClosedError itself, so ask whether the child really has closed.
        gone = is_instance(error, ClosedError) and self._child.is_closed
        if gone and not self._killed:
            self._reason = error
        return RETRY_FREE if gone else FINISHED

    def recover(self) -> None:
        assert self._child is not None
        if self._closing:
            return  # Asking would have the service rebuilt, perhaps only to be closed.
        try:
            self._child.serving().result()
        except Exception as error:
            self._classify(error)

    def expect_close(self) -> None:
        self._closing = True
        if self._child is not None:
            self._child.begin_exit()

    def fault(self) -> BaseException | None:
        return self._reason

    def restarts(self) -> int:
        return 0 if self._child is None else self._child.restarts

    def kill(self) -> None:
        self._killed = True
        if self._child is not None:
            self._child.kill()

    def close(self) -> None:
        if self._child is not None:
            self._child.begin_close().result()


def _for_service(task: Task, alone: bool) -> Any:
    # Calls gather into a batch by their function, so that must go as it is.
    if batching_of(task.fn) is not None:
        return task.fn
    return FencedJob(task.fn, task.name, alone=alone)
