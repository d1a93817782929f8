"""The lock of the mutex and reentrant kinds."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gpuactors._native import CallBase, FairLock

from .._core import _waits
from .._core._failures import error_of
from .._core._waits import ThreadState


class Lock:
    """A fair lock whose waits take part in deadlock detection."""

    def __init__(self, fault_call: CallBase) -> None:
        self.fair_lock = FairLock(fault_call)
        self._fault_call = fault_call

    def blockers(self, call: CallBase) -> Iterable[ThreadState | None]:
        return map(_waits.thread_states.get, self.fair_lock.ahead_of(call))

    def hold(
        self,
        shared: bool,
        deadline: float | None,
        work: Callable[[], None],
        closing: bool = False,
        priority: float | None = None,
    ) -> None:
        """Run `work` under the lock. A fault ends the wait, unless it is to close a service."""
        request = CallBase(self)
        try:
            self.fair_lock.enter(request, shared, priority)
            if not request._done():
                # A fault fails the requests that are waiting then, but not later ones.
                if not closing and (failure := self._fault_call._failure) is not None:
                    raise error_of(failure)
                if not _waits.wait_in_line(request, _waits.time_left(deadline)):
                    raise TimeoutError("the service was still busy at the time-out; nothing ran")
            if request._failure is None:
                work()
            elif closing:
                self.hold(shared, deadline, work, closing)  # A device faults only once.
            else:
                raise error_of(request._failure)
        finally:
            self.fair_lock.leave(request)
