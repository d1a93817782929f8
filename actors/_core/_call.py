"""The one future."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from gpuactors._native import CallBase

from .._errors import CancelledError, ClosedError
from . import _loops, _notifier, _waits
from ._failures import StoredError, error_of, record_failure
from ._functions import check_function
from ._future import CallFuture
from ._inspection import as_call_failure, is_for_this_thread, type_name

if TYPE_CHECKING:
    import concurrent.futures

T_co = TypeVar("T_co", covariant=True)


def forked(what: object) -> ClosedError:
    return ClosedError(
        f"{what} belongs to the process that this one was forked from, and its threads did not "
        "come along. Make a new handle in this process."
    )


class Call(CallBase, Generic[T_co]):
    """A result to come. Any number of threads and trio or asyncio tasks may wait for it.

    A time-out, or cancelling an `await`, ends only that wait.
    """

    __slots__ = ("__weakref__", "_made_error")
    _made_error: StoredError

    def done(self) -> bool:
        """Whether it has ended, in any way. Device work ends when the device has finished it."""
        return self._done() or self._inherited

    if TYPE_CHECKING:  # The native base has it.

        def result(self, timeout: float | None = None) -> T_co:
            """Wait, then return the result or raise the call's own exception.

            Raises TimeoutError if it has not ended in time, and DeadlockError if it never could.
            """

    def _result(self, timeout: float | None = None) -> T_co:
        """`result`, when there is a time-out, a failure, or a deadlock to look for."""
        if (error := self.exception(timeout)) is None:
            value: T_co = self._value
            return value
        try:
            raise error
        finally:
            del error, self  # This frame is now part of the exception.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait as `result` does, then return what that would raise, or None."""
        if timeout is not None:
            timeout = _waits.check_timeout(timeout)
        if not self._done():
            if self._inherited:
                return forked("this call")
            if not _waits.wait(self, timeout):
                raise TimeoutError(
                    f"{self._describe()} did not end within {timeout:g} s; it goes on"
                )
        return self._verdict()

    def cancel(self) -> bool:
        """Return True only if the function will now never start.

        Otherwise `check_cancelled()` raises inside it. Device commands cannot be cancelled.
        """
        return not self._inherited and (self._cancel() or self._never_started())

    def add_done_callback(self, fn: Callable[[Self], object], /) -> None:
        """Call `fn(call)` when it ends, on the notifier thread; or here and now if it has ended.

        All callbacks share that thread, so keep them short. Their exceptions are logged.
        """
        check_function(fn, "a done-callback")
        if type(fn) is FunctionType and fn.__module__ == "asyncio.tasks":
            raise TypeError(
                "asyncio.wait takes asyncio's own futures, and a Call is not one. "
                "Pass asyncio.ensure_future(call)."
            )
        deliver = _notifier.Callback(fn, self)
        if not self.done():
            self._notify(deliver)
            if not self._done() or _notifier.is_serving():
                return
        try:
            deliver()  # Also if it ended just now, and the notifier with it.
        except BaseException as error:
            if is_for_this_thread(error):
                raise
            _notifier.log.error("a done-callback failed", exc_info=as_call_failure(error))

    def as_future(self) -> concurrent.futures.Future[T_co]:
        """A `concurrent.futures.Future` of it. Cancelling that calls `cancel()`."""
        return CallFuture(self)

    def __await__(self) -> Generator[Any, None, T_co]:
        if not self._inherited:
            yield from _loops.wait(self).__await__()
        try:
            return self.result()
        finally:
            del self  # This frame is now part of any exception.

    def __repr__(self) -> str:
        if not self._done():
            return "<Call pending>"
        if self._error is not None:
            return f"<Call failed: {type_name(self._error.error).rpartition('.')[2]}>"
        return "<Call done>" if self._failure is None else f"<Call failed: {self._failure.type}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Call belongs to its process and cannot be pickled; send its result")

    def _describe(self) -> str:
        """What a time-out calls it."""
        owner = self._owner
        if (describe := getattr(owner, "describe", None)) is not None:
            return str(describe(self))
        if (name := self._name) is not None:
            return f"the call of {name}" + ("" if self._place is None else f" on {self._place}")
        if (device := getattr(owner, "device", None)) is not None and hasattr(device, "id"):
            return f"{self._label or 'a device command'} on {device.id}"
        return self._label or "the call"

    def _verdict(self) -> BaseException | None:
        """The exception of a call that has ended. Asking counts as observing it."""
        if self._error is not None:
            return self._error.take()
        if (failure := self._failure) is None:
            return None
        if not hasattr(self, "_made_error"):
            self._made_error = StoredError(error_of(failure))
        failure.observe()
        return self._made_error.take()

    def _never_started(self) -> bool:
        return self._failure is not None and self._failure.type == CancelledError.__name__

    def _resolve(self, value: object) -> bool:
        return self._settle(value, None)

    def _fail(
        self, error: BaseException, what: str | None = None, detached: Iterable[BaseException] = ()
    ) -> bool:
        """End it with an error. Given `what` it was, a failure that nobody reads is logged."""
        failed = record_failure(error, what, detached=detached)
        if not (settled := self._settle(None, failed)):
            failed.record = None
        return settled


def ended_call() -> Call[None]:
    call: Call[None] = Call()
    call._resolve(None)
    return call
