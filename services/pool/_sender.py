"""Making jobs at the calling line, and handing them to the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs

from gpuactors._native import CallBase, batching_of

from ...actors import Call, Iteration, wire
from ...actors.lowlevel import (
    Batching,
    IterableCall,
    by_equality,
    check_function,
    is_generator_function,
    keep_apart,
    name_of,
    override_of,
    this_thread,
)
from . import _generators
from ._copies import SharedFunction, copy_job
from ._dispatcher import Dispatcher
from ._job import BroadcastCall, IterablePoolCall, Job
from ._spec import Environment, JobOptions, JobSpec, PathName, Program, current_environment

_NOWHERE: Any = None  # The place of a job that waits for a batch.


class Sender:
    """One view of a pool: it gives its jobs these options. Any thread may use it."""

    def __init__(self, dispatcher: Dispatcher, options: JobOptions) -> None:
        self.dispatcher, self.options = dispatcher, options
        self._kind = dispatcher.isolation.kind

    def spawn(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        may_block: bool,
        pool: object,
    ) -> Call[Any]:
        yields = False
        if batching_of(fn) is None or id(fn) in self.dispatcher.config.overridden:
            yields = is_generator_function(fn := self._checked(fn)) and batching_of(fn) is None
        if yields and is_generator_function(fn, wrapped=False):
            return IterableCall.of(self.iterate(fn, args, kwargs, pool))
        job = self._job(fn, args, kwargs)
        if yields:
            job.call = job.task.call = IterablePoolCall(job)
        call = job.call  # A job that returns a generator goes on with another.
        self._submit(job, may_block)
        return call

    def iterate(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], pool: object
    ) -> Iteration[Any]:
        """The iterator keeps `pool` from being dropped."""
        name = name_of(fn := self._checked(fn))
        if batching_of(fn) is not None:
            raise TypeError(f"{name} is batched, and gives one result. Use spawn.")
        if not self._kind.iterates or self.options.gpus is not None:
            raise _generators.refusal(name, "a job with ranks" if self._kind.iterates else "Dask")
        if not is_generator_function(fn, wrapped=False):
            fn = functools.partial(_generators.items_of, fn)
        job = self._job(fn, args, kwargs, name=name)
        job.feed = _generators.JobFeed(job.call, self._kind.copies, pool)
        items: Iteration[Any] = Iteration(job.feed, self.options.timeout)
        self._submit(job, may_block=False)
        return items

    def command(self, program: Program, cwd: PathName | None) -> Call[Any]:
        environment = current_environment(cwd, is_here=self.dispatcher.isolation.cluster is None)
        self.dispatcher.isolation.require_fresh("command")
        job = Job(self.dispatcher, self.options, lambda gpu: None, (), {})
        job.name = program.name
        job.spec = self._spec(job, program, environment)
        self._submit(job, may_block=True)
        return job.call

    def mapper(self, fn: Callable[..., Any], pool: object) -> Callable[[Any], Job]:
        """Makes the job of each item. All but the item is as it is now, and `pool` is kept open."""
        fn, function = self._checked(fn, "map"), None
        self.dispatcher.admit()
        if self._kind.copies:
            function = SharedFunction(fn, name_of(fn), self.dispatcher.config.copy)
        environment = current_environment() if self._kind.is_fresh else None

        def make(item: Any, pool: object = pool) -> Job:
            job = self._job(fn, (item,), {}, function=function, environment=environment)
            job.only_result_for = "map"
            return job

        return make

    def broadcast(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call[dict[str, Any]]:
        fn, dispatcher, jobs = self._checked(fn, "broadcast"), self.dispatcher, {}
        if self.options.device is not None:
            raise ValueError("broadcast runs on every device. Leave the device option out.")
        if self.options.gpus is not None:
            raise ValueError("broadcast runs on each device alone. Leave the gpus option out.")
        dispatcher.admit()
        for device in dispatcher.devices.in_use():
            if device.executor.fault() is None:
                pinned = Sender(dispatcher, attrs.evolve(self.options, device=device.name))
                dispatcher.devices.check_memory(pinned.options)
                jobs[device.name] = job = pinned._job(fn, args, kwargs)
                job.only_result_for = "broadcast"
        if not jobs:
            raise dispatcher.devices.none_left("a broadcast")
        for job in jobs.values():
            dispatcher.submit(job)
        return BroadcastCall.of(name_of(fn), {name: job.call for name, job in jobs.items()})

    def _checked(
        self, fn: Callable[..., Any], only_result_for: str | None = None
    ) -> Callable[..., Any]:
        check_function(fn, "a job")
        if self.dispatcher.config.service is not None:
            fn = override_of(fn, self.dispatcher.config.service)
        if only_result_for is not None and is_generator_function(fn, wrapped=False):
            raise _generators.refusal(name_of(fn), only_result_for)
        return fn

    def _job(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        name: str | None = None,
        function: SharedFunction | None = None,
        environment: Environment | None = None,
    ) -> Job:
        job, config = Job(self.dispatcher, self.options, fn, args, kwargs), self.dispatcher.config
        task = job.task
        if name is not None:
            job.name = task.name = name
        if (batching := task.batching) is not None and config.service is not None:
            if len(args) != 1 or kwargs or batching.key or batching.cost:
                self._describe(job, batching)
            if self._kind.gathers:
                job.batching, task.priority, task.entry = batching, job.priority, _NOWHERE
        if self._kind.copies:
            copy_job(job, config.copy, function)
            if job.batching is not None and config.copy is not None:
                copy = config.copy if function is None else function.service or config.copy
                keep_apart(task, self.options.run_limit, copy.version)
            if self._kind.is_fresh:
                job.spec = self._spec(job, job.payload, environment or current_environment())
        return job

    def _describe(self, job: Job, batching: Batching) -> None:
        """Work out which jobs it may share a batch with."""
        task, stand_in = job.task, wire.by_pickle if self._kind.copies else by_equality
        if job.has_needs and (task.kwargs or batching.key or batching.cost):
            batching.check(task.args)
            task.group = job.call  # What it would be compared by is still to come.
        else:
            batching.describe(task, task.args, task.kwargs, stand_in)

    def _spec(self, job: Job, work: Any, environment: Environment) -> JobSpec:
        number = next(self.dispatcher.numbers)
        return JobSpec(
            name=job.name, number=number, work=work, options=job.options, environment=environment
        )

    def _submit(self, job: Job, may_block: bool) -> None:
        """Send it, subject to `max_pending`."""
        dispatcher, call = self.dispatcher, job.call
        if (room := dispatcher.room) is None:
            dispatcher.submit(job)
            return
        dispatcher.admit()
        try:
            fits = room.enter(job, dispatcher, width := dispatcher.width_for(job.batching))
            dispatcher.submit(job)
            # Inside a job or a callback, the wait might be for the very thread that waits.
            if not fits and may_block and this_thread().is_outside:
                dispatcher.post(room.hold_back, job, admission := CallBase(), width)
                call._notify(lambda: admission._settle(None, None))  # In case the pool fails.
                timeout = self.options.timeout
                if not admission._wait(timeout) and not job.devices and call._cancel():
                    raise TimeoutError(f"{dispatcher} had no room for {job} within {timeout:g} s")
        except BaseException:
            room.withdraw(job)
            call.cancel()  # Its sender will never have it.
            raise
