"""A generator that runs on a service of this process, one step a call."""

from __future__ import annotations

import collections
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from gpuactors._native import CallBase

from .._core._call import Call
from .._core._functions import check_result
from .._core._inspection import came_during, is_instance, type_name
from .._core._iteration import AHEAD, End, ended_call
from .._core._task import ClosingTask, Task, TaskPlace
from .._core._torch_modes import TorchModes
from .._core._waits import ThreadState, this_thread
from .._errors import CancelledError, ClosedError, Error
from .._target import Kind
from ._runner import Runner


class GeneratorOwner(TaskPlace, Protocol):
    """What a generator needs of its `ServiceEntry`."""

    kind: Kind
    runner: Runner
    requests: int
    generators: dict[ServiceGenerator, None]

    def runs_inline(self, task: Task) -> bool: ...
    def admit(self, me: ThreadState) -> None: ...
    def send(self, task: Task, timeout: float | None) -> None: ...
    def post(self, call: CallBase, task: Task, me: ThreadState, *, bounded: bool) -> Any: ...
    def post_essential(self, task: ClosingTask) -> bool: ...
    def run_as_call(self, fn: Callable[[Any], Any]) -> tuple[Any, Call[Any] | None]: ...


class _Step(Task):
    """Its failure is for the iterator to raise, not for a flush."""

    __slots__ = ()
    reaches_flush = False


class ServiceGenerator:
    """The `Source` of an iteration. Only the service's owner touches the generator itself."""

    def __init__(
        self, entry: GeneratorOwner, task: Task, made: Iterator[Any] | None = None
    ) -> None:
        """`made` is a generator that the task has returned. Otherwise the first step calls it."""
        self.stopped: Call[None] = Call(entry)
        self.stopped._start()
        self._entry = entry
        self._name, self._timeout, self._priority = task.name, task.timeout, task.priority
        # One context for all steps, so that what the generator sets lasts.
        self._context: contextvars.Context = task.context.copy()
        self._recipe = None if made else (task.fn, task.cast, task.args, task.kwargs)
        self._generator = made
        self._modes = TorchModes(made)
        self._borrowed = made is not None  # The service may have kept it too.
        self._sent: collections.deque[CallBase] = collections.deque(maxlen=AHEAD)
        self._admission: CallBase | None = None
        self._accepted = False
        # A step sets this and then reads `_stopping`, and `_stop` does the reverse. So a generator
        # that `_stop` finds unbegun never begins.
        self._begun = made is not None
        self._stopping = self._finished = self._cut_short = False
        self._last_thread: ThreadState | None = None
        self._last_failure: BaseException | None = None
        if made is not None:
            entry.generators[self] = None

    def __str__(self) -> str:
        return f"{self._name} on {self._entry}"

    # For the consumer.

    def begin(self, steps: collections.deque[Call[Any]]) -> None:
        """Send the first steps, or raise as any send does. It never blocks."""
        if self._borrowed:
            return
        task = self._task()
        inline = self._entry.runs_inline(task)
        self._entry.admit(task.sender)
        if not inline and self._entry.kind == "channel":
            steps.append(self._post(task))
            self.read_ahead(steps)

    def request(self, steps: collections.deque[Call[Any]], may_block: bool) -> None:
        if steps and steps[0]._done():
            return
        entry, me = self._entry, this_thread()
        if steps and me.task is None:
            return
        task = self._task()
        inline = entry.runs_inline(task)
        if inline:
            # This thread owns the service, so steps that are queued for it would never run.
            while steps and not steps[-1]._issued and steps[-1]._cancel():
                steps.pop()
        if steps:
            return
        if self._finished and not self._cut_short:
            task.call._resolve(End())
        elif inline or (may_block and entry.kind != "channel"):
            self._sent.append(task.call)
            entry.send(task, self._timeout)
        else:
            self._post(task)
        steps.append(task.call)

    def read_ahead(self, steps: collections.deque[Call[Any]]) -> None:
        if self._entry.kind != "channel" or this_thread().runner is self._entry.runner:
            return
        # A refusal is met again when the consumer has caught up, after the items before it.
        with contextlib.suppress(Error):
            while len(steps) < AHEAD and not (self._finished or self._waits_for_room()):
                steps.append(self.step())

    def step(self) -> Call[Any]:
        """Queue one step: a call of the next item, or of an `End`."""
        return self._post(self._task())

    def stop(self, may_block: bool = False) -> Call[Any]:
        self._borrowed = False
        return self._stop(self._timeout if may_block else 0, may_block)

    def drop(self) -> None:
        # Thread-local state that the generator entered, such as torch.no_grad(), must be left on
        # the same thread. On the lock kinds that is the consumer's.
        me = this_thread()
        self._stop(0, me is self._last_thread and me.task is None and me.runner is None)

    def _stop(self, timeout: float | None, here: bool) -> Call[Any]:
        entry, first = self._entry, not self._stopping
        self._stopping = True
        if self._admission is not None and not self._admission._done():
            entry.runner.mailbox.withdraw(self._admission)
        for step in self._sent.copy():
            step._cancel()
        self._sent.clear()
        if self._finished or not self._begun:
            self._recipe = None
            return self.stopped if self._cut_short and not self.stopped._done() else ended_call()
        if not first and not here:
            return self.stopped
        task = ClosingTask(self.finish, entry)
        task.priority, task.is_ranked = self._priority, True
        if here and self._may_finish_here(task):
            with contextlib.suppress(Error, TimeoutError):
                entry.send(task, timeout)
                return self.stopped
        # Refused only once the service has closed, and has closed the generator before that.
        return self.stopped if entry.post_essential(task) else ended_call()

    def _may_finish_here(self, task: Task) -> bool:
        entry, running = self._entry, task.sender.task
        if entry.kind == "channel" and not entry.runs_inline(task):
            return False
        inside = [] if running is None else [t for t in running.enclosing() if t.entry is entry]
        if any(t.context is self._context for t in inside):
            return False  # The generator is closing its own iterator.
        return not inside or entry.kind != "mutex"

    def _waits_for_room(self) -> bool:
        return self._admission is not None and not self._admission._done()

    def _task(self) -> Task:
        task = _Step(self._advance)
        task.name = task.call._name = self._name
        task.entry = task.call._place = self._entry
        task.context, task.priority, task.requests = self._context, self._priority, 0
        return task

    def _post(self, task: Task) -> Call[Any]:
        # Only the first step takes its turn for room: an overload refuses new work, not half of it.
        is_first = not (self._accepted or self._begun)
        # Nor may the rest keep out a sender that waits: they come for as long as it is read.
        task.takes_room = is_first or self._entry.runner.on_full == "raise"
        self._admission = self._entry.post(task.call, task, task.sender, bounded=is_first)
        self._accepted = True
        self._sent.append(task.call)
        return task.call

    # On the owner.

    def _advance(self, service: object) -> Any:
        self._begun = True
        if self._cut_short and not self._stopping:
            raise ClosedError(f"{self} was stopped: its service was closed")
        if self._finished or self._stopping:
            return End()
        self._last_thread = this_thread()
        try:
            if self._generator is None:
                self._generator = self._make(service)
                self._modes = TorchModes(self._generator)
            try:
                return self._modes.run(self._generator.__next__)
            except StopIteration as end:
                self._forget()
                return End(end.value)
        except BaseException as error:
            step = self._last_thread.task
            is_stopped = step is not None and step.call._cancel_requested
            if is_stopped and came_during(error, CancelledError) and self._generator is not None:
                # `check_cancelled` sent it into its `finally`, whose failure is the stop's.
                self._last_failure = None if is_instance(error, CancelledError) else error
                raise CancelledError(f"{self} was stopped") from None
            self._forget()
            raise

    def _make(self, service: object) -> Iterator[Any]:
        assert self._recipe is not None
        (fn, cast, args, kwargs), self._recipe = self._recipe, None
        self._entry.generators[self] = None
        self._entry.requests += 1
        made: Iterator[Any] = fn(service if cast is None else cast(service), *args, **kwargs)
        check_result(made)
        if not hasattr(type(made), "__next__"):
            raise TypeError(
                f"{self._name} returned a {type_name(made)}, and iterate needs a generator. "
                "Make it yield its items, or use submit_blocking."
            )
        return made

    def _forget(self) -> None:
        self._finished = True
        self._generator = self._recipe = None
        self._entry.generators.pop(self, None)

    def finish(self) -> None:
        """Run the generator's `finally`, as a call would run. Repeating it is harmless."""
        failure, device_work, self._last_failure = self._last_failure, None, None
        if not self._finished:
            self._cut_short = True
        try:
            if self._generator is not None:
                _, device_work = self._context.run(self._entry.run_as_call, self._close)
        except BaseException as error:
            failure = None if is_instance(error, CancelledError) else error
        self._forget()
        if failure is not None:
            self.stopped._fail(failure, f"closing {self}")
        elif device_work is not None:
            self.stopped._follow(device_work)
        elif not self.stopped._issued:
            self.stopped._resolve(None)

    def _close(self, service: object) -> None:
        self._modes.run(self._let_go)

    def _let_go(self) -> None:
        generator, self._generator = self._generator, None
        # Dropping an iterator only gives up one reference to a generator that was returned.
        if not (self._borrowed and self._stopping) and hasattr(generator, "close"):
            generator.close()  # type: ignore[union-attr]
