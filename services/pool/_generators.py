"""Generators that jobs have returned. Each stays in the process that made it.

The pool's worker gets a `Kept` in its place, and has it advanced and closed by further attempts at
the same site. So every step runs where a job does, and ends when its device work has.
"""

from __future__ import annotations

import contextvars
import uuid
from collections.abc import Callable, Generator, Iterator
from typing import Any

import attrs

from ...actors import WorkerLostError
from ...actors.lowlevel import type_name

_kept: dict[int, tuple[Generator[Any, None, Any], contextvars.Context]] = {}


@attrs.frozen
class Kept:
    key: int  # Random, so that it means nothing to a process that has replaced the generator's.


def keep(generator: Generator[Any, None, Any]) -> Kept:
    key = uuid.uuid4().int
    _kept[key] = generator, contextvars.copy_context()
    return Kept(key)


def advance(held: object, key: int) -> tuple[bool, Any]:
    """False and the next item, or True and what it returned."""
    if key not in _kept:
        raise WorkerLostError("the worker process was lost between two items, with the generator")
    generator, context = _kept[key]
    try:
        return False, context.run(next, generator)
    except StopIteration as stop:
        del _kept[key]
        return True, stop.value


def close(held: object, key: int) -> None:
    """Run its `finally`. Repeating it is harmless."""
    if (found := _kept.pop(key, None)) is not None:
        generator, context = found
        context.run(generator.close)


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
