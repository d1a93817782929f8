"""A job that makes a generator. Its worker fetches an item for each step that the reader sends."""

from __future__ import annotations

import collections
import contextlib
import queue
from collections.abc import Callable, Generator, Iterable
from typing import Any

from gpuactors._native import CallBase

from ...actors import Call, CancelledError
from ...actors.lowlevel import (
    End,
    Feed,
    Recipe,
    ThreadState,
    add_note,
    ended_call,
    is_instance,
    text_of,
)

_POLL = 0.05
# Of items that are copied. With none, each would cost two more wake-ups. A worker process runs as
# many ahead again.
_AHEAD = 2
_ENDED = object()


class JobFeed(Feed):
    """`call` stands for the whole generator, and ends after its last item and its `finally`."""

    def __init__(self, call: Call[Any], is_copied: bool, pool: object = None) -> None:
        super().__init__()
        self.call, self.ahead = call, _AHEAD if is_copied else 0
        self.has_yielded = False  # If so the job cannot run again, since items would repeat.
        self._pool = pool  # Kept from being dropped, which would close it.
        self._label = call._describe()
        self._asked: collections.deque[Call[Any]] = collections.deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._closing: Call[Any] | None = None
        self._interruption: BaseException | None = None
        self.has_warned = False  # Of its going unread.

    def __str__(self) -> str:
        return self._label

    # For the reader.

    def new_step(self) -> Call[Any]:
        return _JobStep(self)

    def send(self, step: Call[Any], may_block: bool) -> None:
        self._asked.append(step)
        self.wake()

    def close(self, may_block: bool, dropped: bool) -> Call[Any]:
        if self._closing is None:  # A failure that came first is not the `finally`'s.
            self._closing = ended_call() if self.call._done() else self.call
        if not self.call._done():
            self.call.cancel()
        return self._closing

    def failure(self) -> BaseException | None:
        error = self.call.exception()
        is_stopped = error is None or is_instance(error, CancelledError)
        return self._interruption if is_stopped and self._interruption is not None else error

    def blockers(self, call: CallBase) -> Iterable[ThreadState | None]:
        return ()

    def depends_on(self, call: CallBase) -> Iterable[CallBase]:
        return (self.call,)

    def wake(self) -> None:
        """After a new step, or the call's cancelling or end. Any thread may use it."""
        if self.call._done():
            with contextlib.suppress(IndexError):
                while True:
                    self._asked.popleft()._resolve(_ENDED)
        if self._wakeups.empty():
            self._wakeups.put(None)

    # For the worker.

    def run(self, items: Any, while_idle: Callable[[], None]) -> Any:
        """Step an executor's iterator until it ends, fails or is stopped, and then close it."""
        try:
            while (step := self._next_step(while_idle)) is not None:
                try:
                    step._resolve(next(items))
                except BaseException:
                    self._asked.appendleft(step)  # For a retry's first item, or for the job's end.
                    raise
                self.has_yielded, step = True, None  # The item's memory is the reader's to release.
            raise CancelledError(f"{self} was stopped")
        except StopIteration as end:
            return end.value
        except BaseException as error:
            try:
                items.close()
            except BaseException as also:
                if self.call._cancel_requested and is_instance(error, CancelledError):
                    raise
                add_note(
                    error, f"Closing it failed too: {type(also).__qualname__}: {text_of(also)}"
                )
            raise

    def interrupt(self, error: BaseException) -> None:
        """Stop it against the reader's will, who gets the items so far and then the error."""
        self._interruption = error
        self.call.cancel()

    def _next_step(self, while_idle: Callable[[], None]) -> Call[Any] | None:
        while not (self.call._cancel_requested or self.call._done()):
            try:
                if not self._asked:
                    self._wakeups.get(timeout=_POLL)
                elif (step := self._asked.popleft())._start() or not step._done():
                    return step
            except (queue.Empty, IndexError):  # `wake` takes the steps of an abandoned job.
                while_idle()
        return None


class _JobStep(Call[Any]):
    """Past the last item it ends as the job did, whose failure is logged if nobody reads this."""

    __slots__ = ()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        return self._owner.failure() if self._value is _ENDED else error

    def result(self, timeout: float | None = None) -> Any:
        item = super().result(timeout)
        return End(self._owner.call._value) if item is _ENDED else item


def items_of(
    fn: Callable[..., Any], held: object, /, *a: Any, **k: Any
) -> Generator[Any, None, Any]:
    """The job behind `iterate`, for a function that may return any iterator."""
    return (yield from Recipe(fn, a, k).make(held))


def refusal(name: str, where: str) -> TypeError:
    return TypeError(
        f"{name} makes a generator, which {where} cannot run. Return a list instead, or use "
        "iterate on a pool of threads or processes."
    )
