"""Calls made of other calls."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from gpuactors._native import Outcome

from ._call import Call
from ._notifier import Notifier
from ._waits import Party, blockers, this_party

T = TypeVar("T")


class _Parts(Notifier):
    """The owner of a call that waits for others, and then for a callback."""

    def __init__(self, calls: Sequence[Call[Any]]) -> None:
        self._calls = calls

    def blockers(self, call: Outcome) -> Iterable[Party | None]:
        yield from super().blockers(call)
        for part in self._calls:
            yield from blockers(part)


def derive(calls: Sequence[Call[Any]], finish: Callable[[], T], what: str) -> Call[T]:
    """A call of `finish()`, which runs as a done-callback once all the calls have ended."""
    whole: Call[T] = Call()
    whole._start()
    _after(calls, whole, lambda: whole._resolve(finish()), what)
    return whole


def chain(first: Call[Any], proceed: Callable[[], Call[T]], what: str) -> Call[T]:
    """A call that ends as `proceed()`'s does, which is made as a done-callback of `first`."""
    whole: Call[T] = Call()
    whole._start()

    def step() -> None:
        second = proceed()
        _after([second], whole, lambda: whole._resolve(second.result()), what)

    _after([first], whole, step, what)
    return whole


def _after(
    calls: Sequence[Call[Any]], whole: Call[Any], step: Callable[[], Any], what: str
) -> None:
    pending = [call for call in calls if not call.done()]
    remaining = list(range(len(pending) + 1))  # pop() is atomic, with or without the GIL.
    whole._owner = _Parts(pending)

    def arrive(_: object) -> None:
        if remaining.pop() == 0:
            whole._owner = None
            try:
                step()
            except BaseException as error:
                if not isinstance(error, Exception) and not this_party().insider:
                    raise  # Ctrl-C, on the thread that is making this call.
                whole._fail(error, what)

    for call in pending:
        call.add_done_callback(arrive)
    arrive(None)


def join_all(calls: Iterable[Call[T]]) -> Call[list[T]]:
    """A call of all the results, in order. It ends when every one of the calls has.

    If any failed, it fails with an `ExceptionGroup` of their exceptions.
    """
    parts = list(calls)
    for stray in itertools.filterfalse(lambda part: isinstance(part, Call), parts):
        raise TypeError(f"join_all takes Calls, not {stray!r}. Start an operation with spawn().")

    def gather() -> list[T]:
        if errors := [error for part in parts if (error := part.exception()) is not None]:
            raise BaseExceptionGroup(f"{len(errors)} of {len(parts)} calls failed", errors)
        return [part.result() for part in parts]

    return derive(parts, gather, "join_all")
