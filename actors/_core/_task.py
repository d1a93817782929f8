"""A Python call on its way to a service, and the running of it."""

from __future__ import annotations

import contextvars
import enum
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FunctionType, GeneratorType
from typing import Any, ClassVar, Protocol

from .._errors import CancelledError
from ._call import Call
from ._failures import record_failure
from ._functions import check_result, nothing
from ._inspection import is_for_this_thread, is_instance, name_of, type_name
from ._waits import RunningTask as RunningTask
from ._waits import ThreadState, this_thread

observer: Callable[[Task], AbstractContextManager[object]] | None = None
"""While set, each user's call runs inside the context that this makes for it."""


class Role(enum.Enum):
    CALL = enum.auto()  # fn(service, *args, **kwargs)
    EXCLUSIVE = enum.auto()  # fn(*args, **kwargs), with the device to itself
    INTERNAL = enum.auto()  # fn(), the library's own: build, flush or close


CALL, EXCLUSIVE, INTERNAL = Role


class TaskPlace(Protocol):
    """Where tasks run: a service's entry, or a pool's threads. Its `str` names it in errors."""

    device: Any = None  # The registry's device, if its tasks occupy one.
    failures: int = 0

    def invoke(self, task: Task) -> tuple[Any, Call[Any] | None]:
        """Call the task's function. Returns its value, and any device work that must end too."""

    def adopt(self, task: Task, generator: Iterator[Any]) -> Iterator[Any]:
        """The call's result when its function has returned a generator."""
        return generator


class Task:
    """Made by the sender; from then on, only the thread that runs it writes to it."""

    __slots__ = (
        *("args", "blocking", "call", "cast", "context", "entry", "fn", "kwargs", "name", "outer"),
        *("role", "sender", "sent_at", "site", "started_at", "timeout", "waits_in_send"),
    )
    entry: TaskPlace
    reaches_flush: ClassVar[bool] = True  # Whether the sender's flush raises its unread failure.
    is_closing: ClassVar[bool] = False

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        role: Role = CALL,
        blocking: bool = True,
    ) -> None:
        self.call: Call[Any] = Call()
        self.fn = fn
        self.name = self.call._name = fn.__qualname__ if type(fn) is FunctionType else name_of(fn)
        self.timeout: float | None = None  # Its handle's time-out, for a generator's steps.
        self.args = args
        self.kwargs = kwargs or {}
        self.role = role
        self.blocking = blocking  # Whether the sender is about to wait for it.
        self.waits_in_send = False  # Whether `send` may do that waiting, with no time-out.
        self.cast: Callable[[Any], Any] | None = None
        self.site: tuple[str, int] | None = None  # Where `submit` was called.
        self.context = contextvars.copy_context()
        self.sender = this_thread()
        self.sent_at = self.started_at = time.monotonic_ns()
        self.outer: RunningTask | None = None  # The call it runs inside.

    def enclosing(self) -> Iterator[RunningTask]:
        """This task and those it runs inside, innermost first."""
        task: RunningTask | None = self
        while task is not None:
            yield task
            task = task.outer

    def run(self, me: ThreadState) -> None:
        """Run it on the thread that now owns its service, and settle its call."""
        if not self.call._start():
            return
        try:
            value, device_work = self.perform(me)
            value = self.checked(value)
        except BaseException as error:
            if me.runner is None and is_for_this_thread(error):
                # Ctrl-C is for the calling thread, even if that only meant to submit.
                self.forget()
                self.call._fail(CancelledError(f"the call was ended by {type_name(error)}"))
                raise
            self.fail(error)
        else:
            self.succeed(value, device_work, me.runner is not None and self.outer is None)

    def checked(self, value: object) -> object:
        """The call's result for what its function returned. A generator stays on the owner."""
        if type(value) is not GeneratorType or self.role is not CALL:
            check_result(value)
            return value
        if self.site is not None:
            raise never_iterated(self.name)
        return self.entry.adopt(self, value)

    def perform(self, me: ThreadState, observed: bool = True) -> tuple[Any, Call[Any] | None]:
        """Run `entry.invoke` as this thread's current task, in the sender's context."""
        self.outer = me.task
        self.started_at = time.monotonic_ns()
        try:
            me.task = self
            if observer is None or self.role is INTERNAL or not observed:
                return self.context.run(self.entry.invoke, self)
            with observer(self):
                return self.context.run(self.entry.invoke, self)
        finally:
            me.task = self.outer

    def succeed(self, value: object, device_work: Call[Any] | None, last: bool = False) -> None:
        """`last` says that this is a runner, and that it takes its next message right after."""
        self.forget()
        if device_work is None:
            self.call._settle(value, None, last)
        else:
            self.call._value = value
            self.call._follow(device_work)

    def fail(self, error: BaseException) -> None:
        entry = self.entry
        entry.failures += self.role is CALL
        self.forget()
        was_asked_for = is_instance(error, CancelledError) and self.call._cancel_requested
        what = None if was_asked_for else f"the call of {self.name} on {entry}"
        sender = self.sender if self.role is not INTERNAL and self.reaches_flush else None
        stored = record_failure(error, what, sender=sender, device=entry.device, site=self.site)
        self.call._settle(None, stored)

    def forget(self) -> None:
        """Drop the arguments. Do it before the waiter wakes, which expects their memory back."""
        self.fn, self.args, self.kwargs = nothing, (), {}


class ClosingTask(Task):
    """Closes a service or a generator, so it must run even after its device has faulted."""

    __slots__ = ()
    is_closing = True

    def __init__(self, close: Callable[[], None], entry: TaskPlace) -> None:
        super().__init__(close, role=INTERNAL)
        self.entry = entry


def never_iterated(name: str) -> TypeError:
    return TypeError(
        f"{name} makes a generator, and after submit nothing would run it. Use handle.iterate."
    )


def check_cancelled() -> None:
    """Raise CancelledError if the call that this thread is running has been asked to stop.

    Outside a call it does nothing.
    """
    task = this_thread().task
    if task is not None and any(t.call._cancel_requested for t in task.enclosing()):
        raise CancelledError("the call was cancelled while it ran")
