"""Leaving the `with` blocks that a generator has yielded inside, and entering them again.

It is for thread-local modes that cannot be swapped around a step: those that cannot be read, and
those that were entered before anyone knew that the call would return a generator.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator
from types import GeneratorType
from typing import Any

mode_blocks: dict[str, set[str]] = {}
"""By library, the names of the context managers that set a mode and can be entered again."""
after_leaving: list[Callable[[Any], object]] = []
"""Each is called with such a manager, once its block has been left."""

_left: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def leave_blocks(generator: object, libraries: Collection[str] = mode_blocks) -> None:
    """Leave a suspended generator's blocks of those libraries, unless that has been done."""
    if blocks := [one for one in _managers(generator, set()) if _sets_mode(one, libraries)]:
        _left[generator] = blocks
        for block in reversed(blocks):
            block.__exit__(None, None, None)
            for hook in after_leaving:
                hook(block)


def enter_blocks(generator: object) -> None:
    if _left and type(generator) is GeneratorType:
        for block in _left.pop(generator, ()):
            block.__enter__()


def _sets_mode(manager: object, libraries: Collection[str]) -> bool:
    return any(
        (library := cls.__module__.partition(".")[0]) in libraries
        and cls.__name__ in mode_blocks[library]
        for cls in type(manager).__mro__
    )


def _managers(generator: object, seen: set[object]) -> Iterator[Any]:
    """Those of its open blocks, and of the generators that it is reading, outermost first."""
    if type(generator) is not GeneratorType or not generator.gi_suspended:
        return
    if generator in seen or generator in _left:
        return
    seen.add(generator)
    # Its frame's stack has each block's `__exit__`: bound, or since Python 3.14 before its object.
    for held, following in itertools.pairwise([*gc.get_referents(generator), None]):
        kind = type(held).__name__
        if "method" not in kind and "function" not in kind:
            yield from _managers(held, seen)
        elif getattr(held, "__name__", None) == "__exit__":
            yield from _with_inner(getattr(held, "__self__", following), seen)


def _with_inner(manager: Any, seen: set[object]) -> Iterator[Any]:
    yield manager
    if type(manager) is contextlib.ExitStack:
        for _, leave in vars(manager)["_exit_callbacks"]:
            yield from _with_inner(getattr(leave, "__self__", None), seen)
    elif type(manager).__module__ == "contextlib":
        yield from _managers(getattr(manager, "gen", None), seen)
