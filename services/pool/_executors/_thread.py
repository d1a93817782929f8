"""Jobs on threads of this process."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import uuid
from collections.abc import Callable
from types import FunctionType, GeneratorType
from typing import Any

from ....actors import Call, ClosedError, DeviceFaultError, DeviceHandle, Error
from ....actors.lowlevel import End, Stepper, exit_hooks, expiry, notifier, tasks, this_thread
from ...gpu import Gpu
from ...gpu._gpu import open_to_lend
from ...gpu._job_scope import release_unused_memory
from .._job import Batch, Job
from .._wrappers import build_service, run_fenced
from ._base import FINISHED, NOT_BEGUN, YIELDS, Attempt, DeviceConfig, Executor, error_of


class ThreadExecutor(Executor, tasks.TaskPlace):
    """As the place of its tasks, it gives `ga.open()` in them its `device_id`."""

    summary = "threads"
    copies, gathers = False, True
    _gpu: Gpu | None = None
    _handle: DeviceHandle[Any] | None = None

    def __init__(self, device_id: Any, config: DeviceConfig) -> None:
        super().__init__(device_id, config)
        self._sending = threading.Lock()  # No call is sent to a service that has been replaced.
        self._replacing = threading.Lock()
        self._old_methods: dict[Any, str] = {}  # Those of replaced classes, with their names.
        self._retiring: list[threading.Thread] = []

    def __str__(self) -> str:
        return f"a job on {self.name}"

    def open(self) -> None:
        self._gpu = open_to_lend(self.device_id)
        self.memory = self._gpu.memory
        if self.config.service is not None:
            self._handle = self._build(self.config)

    def _build(self, config: DeviceConfig) -> DeviceHandle[Any]:
        assert config.service is not None
        name = f"pool {uuid.uuid4().hex[:12]}"
        return build_service(config.service, self.device_id, config.args, name)

    def replace(self, config: DeviceConfig) -> None:
        with self._replacing:
            old = self._handle
            assert old is not None
            if not old._target.admits(this_thread()):
                raise old._target.refusal()
            new = self._build(config)
            for cls in old.service_id.service_type.__mro__:
                found = {one: name for name, one in vars(cls).items() if type(one) is FunctionType}
                self._old_methods.update(found)
            with self._sending:
                self._handle, self.config = new, config
            error_of(old.flush_queue)  # Its last calls may begin generators.
            if old._target.feeds:
                retire = functools.partial(_retire, old)
                self._retiring = [one for one in self._retiring if one.is_alive()]
                self._retiring.append(notifier.start_thread(retire, "replaced service"))
            else:
                _retire(old)

    def _current(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """A method of a replaced class stands for the new one's method of that name."""
        assert self._handle is not None
        if type(fn) is not FunctionType or (name := self._old_methods.get(fn)) is None:
            return fn
        service = self._handle.service_id.service_type
        # One that it lacks must fail as a call, and not on the worker that sends a batch.
        return getattr(service, name, lambda *_, **__: getattr(service, name))

    def _release_memory(self, job: Job) -> None:
        assert self._gpu is not None
        if self._must_release_memory(job):
            with contextlib.suppress(Exception):  # The job may well fit without it.
                release_unused_memory(self._gpu._context)

    def start_batch(self, batch: Batch, jobs: list[Job], slot: int) -> list[Call[Any]]:
        self._release_memory(batch)
        with self._sending:
            assert self._handle is not None
            entry, fn, items = self._handle._target, self._current(jobs[0].task.fn), []
            for job in jobs:
                items.append(item := tasks.Task(fn, job.task.args, job.task.kwargs))
                item.entry, item.context, item.expires_at = entry, job.task.context, job.expires_at
                if job.expires_at:
                    expiry.watch(item)
            run = functools.partial(entry.run_gathered, items, items[0].batching is job.batching)
            whole = tasks.Task(run, role=tasks.INTERNAL)
            whole.is_ranked = True
            try:
                entry.send(whole, None)
            except Error as refusal:
                whole.call._fail(refusal)
        return self._await_return(jobs, [item.call for item in items], whole.call)

    def attempt(self, job: Job, slot: int) -> Attempt:
        if (reason := self.fault()) is not None:
            return None, reason, NOT_BEGUN
        self._release_memory(job)
        job.task.expires_at = job.expires_at
        value = self.perform(job.task)
        if self._handle is not None:
            return self._follow(job, value)
        if type(value) is GeneratorType:
            return _Steps(self, job, Stepper(value, job.task.context.copy())), None, YIELDS
        return value, None, FINISHED

    def perform(self, task: tasks.Task) -> Any:
        task.entry = self
        # A service's own call is the one that a trace shows.
        return task.perform(this_thread(), observed=self._handle is None)[0]

    def invoke(self, task: tasks.Task) -> tuple[Any, None]:
        if self._handle is not None:
            with self._sending:
                handle, fn = self._handle, self._current(task.fn)
                if task.expires_at:
                    left = max(task.expires_at - time.monotonic_ns(), 0)
                    handle = handle.options(expires_in=left / 1e9)
                return handle.spawn(fn, *task.args, **task.kwargs), None
        assert self._gpu is not None
        args, own = (self._gpu, *task.args), self.config.slots > 1
        return run_fenced(self._gpu._context.entry, task.fn, args, task.kwargs, own=own), None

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
            # A fault was logged, and failed its jobs.
            with self._replacing, contextlib.suppress(DeviceFaultError):
                for thread in self._retiring:
                    thread.join()
                self._handle.close()
        # Python waits for threads before the exit's drain, and not for those that jobs start in it.
        has_ended = exit_hooks.is_draining() and not threading.main_thread().is_alive()
        while has_ended and exit_hooks.stop_signal is None and _has_user_threads():
            time.sleep(0.01)


def _has_user_threads() -> bool:
    others = [one for one in threading.enumerate() if one is not threading.main_thread()]
    return any(not (one.daemon or one.name.startswith("gpuactors ")) for one in others)


class _Steps:
    """Runs each step of a job's generator as the job itself ran."""

    def __init__(self, executor: ThreadExecutor, job: Job, stepper: Stepper) -> None:
        self._executor, self._job, self._stepper = executor, job, stepper

    def __next__(self) -> Any:
        if type(item := self._run(self._stepper.step, self._job.call)) is End:
            raise StopIteration(item.value)
        return item

    def close(self) -> None:
        if not self._stepper.is_finished:
            self._run(self._stepper.close, Call())  # The job's cancelling must not stop this.

    def _run(self, fn: Callable[..., Any], call: Call[Any]) -> Any:
        task = tasks.Task(fn)
        task.call, task.name, task.context = call, self._job.name, self._stepper.context
        return self._executor.perform(task)


def _retire(old: DeviceHandle[Any]) -> None:
    """Close a replaced service, once its generators have ended."""
    for feed in old._target.feeds.copy():
        feed.closed._wait(None)
    if (error := error_of(old.close)) is not None:
        notifier.log_failure(f"closing {old.service_id}", error)
