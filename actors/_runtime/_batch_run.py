"""Running one batch, and giving each caller its own row."""

from __future__ import annotations

import contextvars
import functools
import operator
import sys
import threading
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple, Protocol

from gpuactors._native import batching_of

from .._core import _notifier
from .._core._call import Call
from .._core._inspection import add_note, is_instance, type_name
from .._core._overrides import override_of
from .._core._task import Task
from .._core._waits import ThreadState, this_thread
from .._errors import CancelledError, DeviceFaultError
from .._service import DeviceService
from ._kept_arrays import copy_of, is_on_host, views_of_kept, with_copies

_NOT_ROWS: Any = tuple | Mapping | Set | str | bytes | None
# Waiting this long for the device costs less than having another thread hand out the rows.
_BRIEF_WORK = 100e-6
_ARGS = operator.attrgetter("args")


class Method(Protocol):
    """What running a batch needs of its `Batching`."""

    @property
    def method(self) -> Any: ...
    @property
    def single(self) -> Any: ...
    @property
    def retries_alone(self) -> bool: ...


class BatchRequest:
    """One caller's part in the batch that is running."""

    def __init__(self, task: Task) -> None:
        self._call = task.call
        self.context: contextvars.Context = task.context
        """The caller's context variables. They do not cross to another process."""

    @property
    def cancelled(self) -> bool:
        """Whether its caller has given up by now."""
        return self._call._cancel_requested


class _Running(threading.local):
    tasks: list[Task] | None = None


_running = _Running()


def current_batch() -> list[BatchRequest]:
    """Inside a batched method: its requests, in the order of its items."""
    if (tasks := _running.tasks) is None:
        raise RuntimeError("current_batch() works only inside a method that has @ga.batched")
    return [BatchRequest(task) for task in tasks]


class BatchCall(Call[Any]):
    """Stands for a batch while it runs, for `check_cancelled`."""

    __slots__ = ("tasks",)
    tasks: list[Task]

    @property
    def _cancel_requested(self) -> bool:
        return all(task.call._cancel_requested for task in self.tasks)


class _Unread(NamedTuple):
    """Rows that the device may still be writing: a host array, views of one, or a download's Call.

    Attributes:
        copy: Copies the source, if the next batch may reuse it.
    """

    source: Any
    split: Callable[[Any], list[Any]]
    copy: Callable[[Any], Any] | None = None

    def rows(self) -> list[Any]:
        source = self.source.result() if is_instance(self.source, Call) else self.source
        return self.split(source if self.copy is None else self.copy(source))


def run_alone(
    batching: Method, service: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A direct call of the method, which is a batch of one."""
    task = Task(batching.single, args, kwargs)
    if (outer := this_thread().task) is not None:
        task.call = outer.call
    rows = _call_method(batching, service, [task])
    if isinstance(rows, _Unread) and rows.copy and isinstance(service, DeviceService):
        service._await_work()
    (row,) = rows.rows() if isinstance(rows, _Unread) else rows
    if is_instance(row, Exception):
        raise row
    return row


def run_batch(tasks: list[Task], batching: Method, me: ThreadState) -> None:
    """Run those of the tasks that can still start as one call, and end each."""
    if not (tasks := list(filter(Task.start, tasks))):
        return
    if (error := _attempt(tasks, batching, me, len(tasks))) is None:
        return
    is_final = is_instance(error, DeviceFaultError) or is_instance(error, CancelledError)
    if len(tasks) == 1 or is_final or not batching.retries_alone:
        if len(tasks) > 1 and not is_final:
            add_note(error, f"It failed all {len(tasks)} items of its batch: see on_error.")
        for task in tasks:
            task.fail(error)
        return
    del error  # Its frames may hold the memory that the batch ran out of.
    for task in tasks:
        if task.call._cancel_requested:
            task.fail(CancelledError("the call was cancelled while its batch ran"))
        elif task.call._start() and (error := _attempt([task], batching, me, 0)) is not None:
            task.fail(error)


def _attempt(
    tasks: list[Task], batching: Method, me: ThreadState, requests: int
) -> BaseException | None:
    """End each task with its row; or return the method's exception, and end none."""
    first = tasks[0]

    def call_method(service: object) -> list[Any] | _Unread:
        single = override_of(batching.single, type(service)) if first.cast else batching.single
        if (its_batching := batching_of(single)) is None:
            return [single(service, *task.args, **task.kwargs) for task in tasks]
        return _call_method(its_batching, service, tasks)

    whole, call = Task(call_method), BatchCall()
    call.tasks = tasks
    whole.name, whole.requests, whole.call = first.name, requests, call
    whole.entry, whole.cast, whole.context = first.entry, first.cast, contextvars.Context()
    whole.sender, whole.sent_at = first.sender, first.sent_at
    first.entry.count_batch(first.name, len(tasks))
    try:
        rows, device_work = whole.perform(me)
        if type(rows) is _Unread:
            if device_work is not None:
                must_wait = rows.copy or any(_notifier.is_thread(t.sender) for t in tasks)
                if not device_work._wait(None if must_wait else _BRIEF_WORK):
                    _end_later(tasks, rows, device_work, me)
                    return None
            rows = rows.rows()
    except BaseException as error:
        return error
    for task, row in zip(tasks, rows, strict=True):
        if issubclass(type(row), Exception):  # `isinstance` would ask the row for its class.
            task.fail(row)
        else:
            task.succeed(me, row, device_work)
    return None


def _end_later(tasks: list[Task], unread: _Unread, device_work: Call[Any], me: ThreadState) -> None:
    """Have the notifier hand out the rows, so that the runner can go on to the next batch."""
    ready: Call[None] = Call()

    def hand_out(_: object) -> None:
        if (failure := device_work._failure) is not None:
            return ready._reject(failure)
        try:
            rows = unread.rows()
        except Exception as error:
            rows = [error] * len(tasks)
        for task, row in zip(tasks, rows, strict=True):
            if issubclass(type(row), Exception):
                task.fail(row)
            else:
                task.call._value = row
        ready._resolve(None)

    def await_source(_: object) -> None:
        last = unread.source if is_instance(unread.source, Call) else device_work
        last.add_done_callback(hand_out)

    for task in tasks:
        task.succeed(me, None, ready)
    device_work.add_done_callback(await_source)


def _call_method(batching: Method, service: object, tasks: list[Task]) -> list[Any] | _Unread:
    """The method's row for each item. It raises if any row may belong to another item."""
    name = batching.single.__qualname__
    calls = list(map(_ARGS, tasks))
    columns = [list(map(operator.itemgetter(n), calls)) for n in range(len(tasks[0].args))]
    lists, outer = list(map(list, columns)), _running.tasks
    split = functools.partial(_split, name, len(tasks))
    try:
        _running.tasks = tasks
        returned = batching.method(service, *lists, **tasks[0].kwargs)
        rows: list[Any] | _Unread
        if is_instance(returned, Call):
            rows = _Unread(returned, split)
        elif hasattr(type(returned), "__dlpack__"):
            # Its rows are views, and the next batch may reuse an array that the service has kept.
            only_here = object()  # Interpreters count references differently, so compare.
            is_kept = sys.getrefcount(returned) > sys.getrefcount(only_here)
            is_kept = is_kept or bool(views_of_kept([returned]))
            if is_on_host(returned):
                rows = _Unread(returned, split, copy_of if is_kept else None)
            else:
                rows = split(copy_of(returned) if is_kept else returned)
        elif views := views_of_kept(rows := split(returned)):
            # A device's copy is in its stream's order. One on the host has to wait for the device.
            on_host = {id(view) for view in views if is_on_host(view)}
            rows = with_copies(set(map(id, views)) - on_host, rows)
            if on_host:
                rows = _Unread(rows, split, functools.partial(with_copies, on_host))
    finally:
        _running.tasks = outer
    for given, items in zip(lists, columns, strict=True):
        del given[len(items) :]  # It may have been padded to a fixed size.
        if any(map(operator.is_not, given, items)) and _identities(given) == _identities(items):
            raise ValueError(
                f"{name} reordered its list of items, so its rows would reach the wrong callers. "
                "Sort a copy, and return the rows in the order that the items came in."
            )
    return rows


def _split(name: str, count: int, returned: Any) -> list[Any]:
    # With as many outputs, keys, characters or columns as items, these would pass for rows.
    if issubclass(type(returned), _NOT_ROWS) or hasattr(type(returned), "columns"):
        raise TypeError(
            f"{name} returned a {type_name(returned)}. Return a list with a row for each item, "
            "in order. For several outputs, that is list(zip(first, second))."
        )
    if len(rows := list(returned)) != count:
        raise ValueError(
            f"{name} was given {count} items and returned {len(rows)} rows. "
            "Return one for each item, in order."
        )
    return rows


def _identities(items: Any) -> list[int]:
    return sorted(map(id, items))
