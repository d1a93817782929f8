"""One job, from `spawn` until its Call ends."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from gpuactors._native import CallBase

from ...actors import Call, CancelledError, wire
from ...actors.lowlevel import Batching, IterableCall, ThreadState, derive, is_instance, tasks
from ..cuda._usage import PeakMemory
from ._events import Listener
from ._generators import JobFeed
from ._schedule import ScheduledJob
from ._spec import JobOptions, JobRelay, JobSpec, Keeping

T_co = TypeVar("T_co", covariant=True)


class JobOwner(Protocol):
    """What a job needs of its dispatcher. Any thread may use it."""

    def cancel(self, job: Job) -> None: ...
    def expire(self, job: Job) -> None: ...
    def blockers(self, call: Job) -> Iterable[ThreadState | None]: ...


class ResultCopy:
    """A job's result as it was returned, for another process. It is loaded as that result."""

    def __init__(self, service: wire.ServiceCopy | None) -> None:
        self._service = service
        self.payload: wire.Payload | None = None

    def take(self, value: object) -> None:
        if self.payload is None:
            with contextlib.suppress(Exception, SystemExit):  # Its jobs meet the error themselves.
                self.payload = wire.pack(value, "a result", self._service)

    def __reduce__(self) -> Any:
        return wire.Payload.load, (self.payload,)


class PoolCall(Call[T_co]):
    """A Call that tells its owner of a cancellation, since the work may be in another process."""

    __slots__ = ()

    def cancel(self) -> bool:
        owner = self._owner
        never_starts = super().cancel()
        if owner is not None and not self._inherited:
            owner.dispatcher.cancel(owner)
        return never_starts


class IterablePoolCall(PoolCall[Any], IterableCall):
    """The call of a decorated generator function, whose result may or may not be an iterator."""

    __slots__ = ()


class Job(ScheduledJob):
    """Made by the sender; from then on, only the pool's threads write to it."""

    # What it runs, if that is not its task.
    payload: Any = None  # The copy of its function and arguments. In a batch it may be bare.
    is_partly_copied = False  # Whether that still lacks the results of its Call arguments.
    service: wire.ServiceCopy | None = None  # For that: the service as it was at the calling line.
    copied_results: dict[int, ResultCopy] | None = None  # Of those arguments, by their ids.
    refusal: BaseException | None = None  # Why it could not be copied.
    spec: JobSpec | None = None  # If it runs in processes of its own.
    keeping: Keeping | None = None  # If those outlive this one.
    relay: JobRelay | None = None  # If they run for a pool on another machine.
    batching: Batching | None = None  # If the pool gathers it into a batch.
    expires_at = 0  # Until its first attempt has ended, if it has an `expires_in`.

    # Who hears of it.
    listener: Listener | None = None
    on_end: Callable[[Job], None] | None = None
    feed: JobFeed | None = None  # Where its items go, if it is an iteration.
    only_result_for: str | None = None  # The method that cannot take a generator from it.
    recall: Callable[[], object] | None = None  # Tells its attempt of a cancellation.

    # What has become of it.
    devices: tuple[Any, ...]  # The schedule's, which in a pool are `PoolDevice`s.
    batch: Batch | None = None  # What stands for it in the schedule.
    has_expired = False  # Whether it did so on its device, behind other jobs.
    returned: tuple[Any] | None = None  # Its result, on the way to its call.
    attempts = 0  # The runs that count against its retries.
    devices_lost = 0  # How many faulted for good while it ran.
    last_device: str | None = None
    attempt_key = 0  # What another machine knows its latest attempt by.
    status: int | None = None  # With which its program last exited.
    peak: PeakMemory | None = None  # Of a kept program's latest attempt.
    ran_out_of_memory = False  # In any attempt.
    blames_device = False  # Whether its last failure may say something of the device's health.

    def __init__(
        self,
        dispatcher: JobOwner,
        options: JobOptions,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        super().__init__(options.priority, options.memory, None, options.gpus or 1)
        self.dispatcher = dispatcher
        self.options = options
        self.call: Call[Any] = PoolCall(self)
        self.task = tasks.Task(fn, args, kwargs)  # What `check_cancelled` finds.
        self.task.call = self.call
        self.name = self.task.name
        self.has_needs = False  # Whether it was sent with a Call among its arguments.
        for value in (*args, *kwargs.values()) if kwargs else args:
            if issubclass(type(value), Call):
                self.has_needs = True
        if options.expires_in is not None:
            self.expires_at = self.task.sent_at + int(options.expires_in * 1e9)
        self.since = time.monotonic()  # When it began to wait, or to run.
        self.unmet: dict[int, Call[Any]] = {}  # Its arguments that have not ended, by their ids.
        self.result_copies: dict[object, ResultCopy] = {}  # For the jobs whose argument it is.

    def __str__(self) -> str:
        return f"the job {self.name}" if self.listener is None else self.name  # As in "job 7".

    @property
    def identity(self) -> int:
        return self.number if self.spec is None else self.spec.number

    def needs(self) -> list[Call[Any]]:
        given = (*self.task.args, *self.task.kwargs.values())
        # `isinstance` would ask a proxy for its class, and so run user code under the pool's lock.
        return [value for value in given if is_instance(value, Call)]

    def fill_in(self) -> BaseException | None:
        """Replace its Call arguments, which have ended, with their results; or say why not."""
        needs = self.needs()
        for need in needs:
            if (error := Call.exception(need)) is not None:
                for other in needs:
                    # One failure that came by several paths is passed on, and so logged, once.
                    if other._error is not None and other._error.error is error:
                        other._error.take()
                return error
        task = self.task
        self.since = time.monotonic()
        task.args = tuple(map(self._value_of, task.args))
        task.kwargs = {name: self._value_of(value) for name, value in task.kwargs.items()}
        self.copied_results = None
        return None

    def _value_of(self, argument: Any) -> Any:
        if not is_instance(argument, Call):
            return argument
        copy = (self.copied_results or {}).get(id(argument))
        return argument._value if copy is None or copy.payload is None else copy

    def note_result(self, value: object) -> None:
        """For its worker: copy it for the jobs that need it, before its caller can change it."""
        self.returned = (value,)  # First: a sender that asks for a copy too late then sees this.
        for copy in self.result_copies.copy().values() if self.result_copies else ():
            copy.take(value)

    def forget_work(self) -> None:
        self.task.forget()
        self.payload = self.spec = self.service = None

    def on_cancel(self, recall: Callable[[], object]) -> None:
        """For its attempt: have that called, perhaps twice, once the job is cancelled."""
        self.recall = recall
        if self.call._cancel_requested:  # Read after the store, so that none is missed.
            recall()

    def expire(self) -> None:
        if self.call._expire():
            self.dispatcher.expire(self)

    def pass_cancel_on(self) -> None:
        if (recall := self.recall) is not None:
            recall()
        if (feed := self.feed) is not None:
            feed.wake()

    def was_cancelled_by(self, error: BaseException) -> bool:
        return is_instance(error, CancelledError) and self.call._cancel_requested

    def end(self, value: object, error: BaseException | None) -> None:
        """Settle its call, unless that has been done. The error has been through `detach`."""
        call = self.call
        self.forget_work()
        if error is None:
            call._resolve(value)
        elif self.was_cancelled_by(error):
            call._fail(error, None, detached=(error,))  # Not logged if unread: it was asked for.
        else:
            call._fail(error, f"{self} on {self.last_device or self.dispatcher}", detached=(error,))
        self._tell_readers()
        self.unmet.clear()
        self.result_copies.clear()
        call._owner = self.on_end = self.feed = self.returned = self.copied_results = None
        self.batch = self.recall = None

    def end_in_batch(self, device: str) -> None:
        """As `end`, with the value that it has `returned`, and in half the time."""
        self.attempts, self.last_device, call = self.attempts + 1, device, self.call
        call._settle(self.returned[0], None)  # type: ignore[index]
        if self.on_end is not None:
            self.on_end(self)
        if self.result_copies:
            self.result_copies.clear()
        call._owner = self.on_end = self.returned = self.batch = None

    def abandon(self, error: BaseException) -> None:
        """Fail its call from any thread, without the pool's lock."""
        self.call._fail(error)
        self._tell_readers()

    def _tell_readers(self) -> None:
        if (feed := self.feed) is not None:
            feed.wake()
        if (on_end := self.on_end) is not None:
            on_end(self)

    # As the owner of its call. Any thread may use these.

    def blockers(self, call: CallBase) -> Iterable[ThreadState | None]:
        return self.dispatcher.blockers(self)

    def depends_on(self, call: CallBase) -> Iterable[CallBase]:
        return self.unmet.copy().values()

    def describe(self, call: CallBase) -> str:
        return f"{self} in {self.dispatcher}"


class Batch(Job):
    """Stands in the schedule, and in a slot, for jobs of one batched method that run as one."""

    def __init__(self, jobs: list[Job]) -> None:
        first = jobs[0]
        super().__init__(first.dispatcher, first.options, str, (), {})
        self.jobs, self.name, self.call._owner = jobs, first.name, None
        self.pin, self.alone, self.tried = first.pin, first.alone, first.tried
        self.ran_out_of_memory = first.ran_out_of_memory


class BroadcastCall(Call[dict[str, Any]]):
    """Stands for one job on each device."""

    __slots__ = ("_parts",)
    _parts: dict[str, Call[Any]]

    @classmethod
    def of(cls, name: str, parts: dict[str, Call[Any]]) -> BroadcastCall:
        whole = cls()
        whole._parts = parts
        whole._start()
        # That owner tells a search for deadlocks, and a time-out, what is still awaited.
        whole._owner = derive([*parts.values()], whole._gather, f"the broadcast of {name}")._owner
        return whole

    def cancel(self) -> bool:
        never_starts = super().cancel()
        for part in self._parts.values():
            part.cancel()
        return never_starts

    def _gather(self) -> None:
        parts, self._parts, self._owner = self._parts.items(), {}, None
        if errors := {name: e for name, part in parts if (e := part.exception()) is not None}:
            words = f"the broadcast failed on {', '.join(errors)}"
            group = BaseExceptionGroup(words, [*errors.values()])
            self._fail(group, None if self._cancel_requested else "a broadcast")
        else:
            self._resolve({name: part.result() for name, part in parts})
