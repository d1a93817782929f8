"""Generators that jobs have returned. Each stays in the process that made it.

The pool's worker gets a `Kept` in its place, and has it advanced and closed by further attempts at
the same executor. So every step runs where a job does, and ends when its device work has.
"""

from __future__ import annotations

import contextvars
import queue
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from typing import Any

import attrs

from ...actors import Call, WorkerLostError
from ...actors.lowlevel import Feed, TorchModes, type_name

_kept: dict[int, tuple[Generator[Any, None, Any], contextvars.Context, TorchModes]] = {}


@attrs.frozen
class Kept:
    key: int  # Random, so that it means nothing to a process that has replaced the generator's.


class ItemQueue:
    """Carries a generator's items from its worker to its consumer, who grants room for more."""

    def __init__(self, call: Call[Any], pool: object = None) -> None:
        self._pool = pool  # Kept from being dropped, which would close it.
        self.granted = 0  # Only the consumer writes this and `last_read`.
        self.last_read = time.monotonic()
        self.wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.feed = Feed(call, stop=call.cancel, grant=self._grant)

    def wake(self) -> None:
        if self.wakeups.empty():
            self.wakeups.put(None)

    def _grant(self, count: int) -> None:
        self.granted += count
        self.last_read = time.monotonic()
        self.wake()


def keep(generator: Generator[Any, None, Any]) -> Kept:
    key = uuid.uuid4().int
    _kept[key] = generator, contextvars.copy_context(), TorchModes(generator)
    return Kept(key)


def advance(held: object, key: int) -> tuple[bool, Any]:
    """False and the next item, or True and what it returned."""
    if key not in _kept:
        raise WorkerLostError("the worker process was lost between two items, with the generator")
    generator, context, modes = _kept[key]
    try:
        return False, context.run(modes.run, generator.__next__)
    except StopIteration as stop:
        del _kept[key]
        return True, stop.value


def close(held: object, key: int) -> None:
    """Run its `finally`. Repeating it is harmless."""
    if (found := _kept.pop(key, None)) is not None:
        generator, context, modes = found
        context.run(modes.run, generator.close)


def items_of(
    fn: Callable[..., Any], held: object, /, *a: Any, **k: Any
) -> Generator[Any, None, Any]:
    """The job behind `iterate`, for a function that may return any iterator."""
    if not isinstance(items := fn(held, *a, **k), Iterator):
        raise TypeError(
            f"iterate takes a generator function, and this one returned a {type_name(items)}. "
            "Use spawn for a single result."
        )
    return (yield from items)


def refusal(name: str, where: str) -> TypeError:
    return TypeError(
        f"{name} makes a generator, which {where} cannot run. Return a list instead, or use "
        "iterate on a pool of threads or processes."
    )
