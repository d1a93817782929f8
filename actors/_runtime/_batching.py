"""Gathering single calls into one."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Set
from types import FunctionType
from typing import Any, TypeVar

import attrs

from .._core._call import Call
from .._core._checks import LONGEST_SECONDS, whole_number
from .._core._functions import check_function
from .._core._inspection import is_instance
from .._core._task import Task
from .._core._waits import ThreadState
from .._errors import DeviceFaultError

S = TypeVar("S")
Item = TypeVar("Item")
Row = TypeVar("Row")


@attrs.frozen(eq=False)
class Batching:
    method: Callable[[Any, list[Any]], Iterable[Any]]
    single: Callable[..., Any]
    max_size: int
    max_wait_nanos: int

    def rows(self, service: object, items: list[Any]) -> list[Any]:
        count = len(items)
        given = self.method(service, items)
        # With as many keys or characters as items, these would pass for rows.
        if given is None or isinstance(given, Mapping | Set | str | bytes):
            raise TypeError(
                f"{self.single.__qualname__} returned a {type(given).__name__}. "
                "Return a list with a row for each item, in order."
            )
        rows = list(given)
        if len(rows) != count:
            raise ValueError(
                f"{self.single.__qualname__} was given {count} items and returned {len(rows)} "
                "rows. Return one for each item, in order."
            )
        return rows


def batched(
    max_size: int, max_wait: float
) -> Callable[[Callable[[S, list[Item]], Iterable[Row | Exception]]], Callable[[S, Item], Row]]:
    """Make a method that takes a list and returns a list serve callers who each pass one item.

    A batch runs when it has `max_size` items, when its oldest has waited `max_wait` seconds, or
    at a flush, `exclusive` or close. Other calls may overtake it while it gathers.

    An exception in the returned list fails that row alone. If the method raises, its items are
    run again one by one, so that only the bad one fails: the method must be safe to repeat. A
    device fault fails the whole batch.
    """
    max_size = whole_number("max_size", max_size, 1)
    if not 0 <= max_wait < math.inf:
        raise ValueError(f"max_wait is a finite number of seconds from 0 up, not {max_wait!r}")
    nanos = int((float(min(max_wait, LONGEST_SECONDS))) * 1e9)

    def decorate(method: Callable[[S, list[Item]], Iterable[Any]]) -> Callable[[S, Item], Row]:
        check_function(method, "a batched method")

        @functools.wraps(method)
        def single(service: S, item: Item) -> Any:
            (row,) = vars(single)["_batching"].rows(service, [item])
            if is_instance(row, Exception):
                raise row
            return row

        vars(single)["_batching"] = Batching(method, single, max_size, nanos)
        return single

    return decorate


def batching_of(fn: object) -> Batching | None:
    batching = fn.__dict__.get("_batching") if type(fn) is FunctionType else None
    # A decorator on top copies the attribute, and must not be bypassed.
    return batching if type(batching) is Batching and batching.single is fn else None


class Batches:
    """The batches that one runner is gathering. Only that runner changes them."""

    def __init__(self) -> None:
        self.gathering: dict[tuple[Batching, object, object], list[Task]] = {}

    def add(self, task: Task, batching: Batching, me: ThreadState) -> None:
        key = batching, task.entry, id(task.cast)
        tasks = self.gathering.setdefault(key, [])
        tasks.append(task)
        if len(tasks) >= batching.max_size:
            tasks[:] = [waiting for waiting in tasks if not waiting.call._done()]
            if len(tasks) >= batching.max_size or not tasks:
                self._run(key, me)
        # An overdue batch still takes what is already queued for it; under load, all are overdue.
        self.run_due(me, task.sent_at, spare=key)

    def next_due(self) -> int:
        return min(map(self._due, self.gathering))

    def run_due(self, me: ThreadState, now: float = math.inf, spare: object = None) -> None:
        for key in list(self.gathering):
            if key != spare and self._due(key) <= now:
                self._run(key, me)

    def tasks(self) -> list[Task]:
        """Safe from any thread."""
        return [task for tasks in self.gathering.copy().values() for task in tasks.copy()]

    def _due(self, key: tuple[Batching, object, object]) -> int:
        return self.gathering[key][0].sent_at + key[0].max_wait_nanos

    def _run(self, key: tuple[Batching, object, object], me: ThreadState) -> None:
        if tasks := [task for task in self.gathering[key] if task.call._start()]:
            _run_batch(tasks, key[0], me)
        del self.gathering[key]  # Only now, so that a drain sees the runner busy.


def _end_with(row: object, task: Task, device_work: Call[Any] | None) -> None:
    if is_instance(row, Exception):
        task.fail(row)
        return
    try:
        row = task.checked(row)
    except BaseException as error:  # Closing a coroutine runs its `finally`.
        task.fail(error)
    else:
        task.succeed(row, device_work)


def _run_batch(tasks: list[Task], batching: Batching, me: ThreadState) -> None:
    first = tasks[0]

    def rows(service: object) -> list[Any]:
        return batching.rows(service, [task.args[0] for task in tasks])

    whole = Task(rows)
    whole.name = first.name
    whole.entry, whole.cast, whole.context = first.entry, first.cast, first.context
    whole.sender, whole.sent_at = first.sender, first.sent_at
    for task in tasks:
        task.started_at = time.monotonic_ns()
    try:
        results, device_work = whole.perform(me)
    except BaseException as error:
        if len(tasks) == 1 or is_instance(error, DeviceFaultError):
            for task in tasks:
                task.fail(error)
            return
    else:
        for task, row in zip(tasks, results, strict=True):
            _end_with(row, task, device_work)
        return
    for task in tasks:
        _run_batch([task], batching, me)
