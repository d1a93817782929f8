"""A pool as a `concurrent.futures.Executor`."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ...actors import Call
from ...actors.lowlevel import CallFuture, check_function, name_of

P = ParamSpec("P")
T = TypeVar("T")


class _WithoutGpu:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self.__qualname__ = fn, name_of(fn)

    def __call__(self, gpu: object, /, *a: Any, **k: Any) -> Any:
        return self._fn(*a, **k)


class _JobFuture(CallFuture[T]):
    """It can be cancelled exactly while its job has not started."""

    def cancel(self) -> bool:
        return not self.running() and self._call.cancel() and super().cancel()

    def running(self) -> bool:
        job = self._call._owner
        return not self.done() and (bool(job.devices) if job else not self._call._never_started())


class PoolExecutor(concurrent.futures.Executor):
    """It keeps its pool from being dropped, until `shutdown`."""

    def __init__(self, spawn: Callable[..., Call[Any]]) -> None:
        self._spawn: Callable[..., Call[Any]] | None = spawn
        self._unfinished: set[_JobFuture[Any]] = set()

    def submit(
        self, fn: Callable[P, T], /, *a: P.args, **k: P.kwargs
    ) -> concurrent.futures.Future[T]:
        check_function(fn, "a job")
        if (spawn := self._spawn) is None:
            raise RuntimeError("cannot schedule new futures after shutdown")
        future: _JobFuture[T] = _JobFuture(spawn(_WithoutGpu(fn), *a, **k))
        self._unfinished.add(future)
        future.add_done_callback(lambda _: self._unfinished.discard(future))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._spawn, futures = None, self._unfinished.copy()
        for future in futures if cancel_futures else ():
            future.cancel()
        if wait:
            concurrent.futures.wait(futures)
