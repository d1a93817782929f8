"""A call as a `concurrent.futures.Future`."""

from __future__ import annotations

import concurrent.futures
from typing import Any, TypeVar

from . import _notifier
from ._waits import wait

T = TypeVar("T")


class CallFuture(concurrent.futures.Future[T]):
    """The notifier gives it the call's outcome, so there it has to wait for the call itself."""

    def __init__(self, call: Any) -> None:
        super().__init__()
        self._call, self._is_copied = call, False
        self.add_done_callback(lambda future: future.cancelled() and call.cancel())
        call.add_done_callback(self._copy)

    def result(self, timeout: float | None = None) -> T:
        return super().result(self._time_left(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._time_left(timeout))

    def _time_left(self, timeout: float | None) -> float | None:
        if self.done() or not _notifier.is_current():
            return timeout
        if wait(self._call, timeout and max(timeout, 0)):
            self._copy(self._call)
        return 0

    def _copy(self, call: Any) -> None:
        if self._is_copied:
            return
        self._is_copied = True
        if call._never_started():
            super().cancel()
        if not self.set_running_or_notify_cancel():
            return
        if (error := call.exception()) is None:
            self.set_result(call._value)
        else:
            self.set_exception(error)
