"""Refusing what cannot be run as a plain function."""

from __future__ import annotations

import contextlib
import functools
import inspect
from types import AsyncGeneratorType, CoroutineType, FunctionType, MethodType
from typing import Any

from ._inspection import name_of

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_WRAPPERS = 100  # `__wrapped__` may lead in a circle.
_CONTEXT_MANAGER = contextlib.contextmanager(lambda: iter(())).__code__
_REMEDY = "nothing would await it. Use a plain function; async code can `await handle.run(fn)`."


def check_function(fn: object, role: str) -> None:
    if type(fn) is FunctionType:  # Nearly always, and `inspect` would cost as much as the send.
        is_async = bool(fn.__code__.co_flags & _ASYNC)
    elif callable(fn):
        is_async = False
        with contextlib.suppress(Exception):  # Its attributes may raise. `check_result` remains.
            is_async = inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn)
    else:
        raise TypeError(f"{role} must be callable, and {fn!r} is not. Pass the function itself.")
    if is_async:
        raise TypeError(f"{name_of(fn)} is async, and as {role} {_REMEDY}")


def is_generator_function(fn: Any, *, wrapped: bool = True) -> bool:
    """Looks through partials, bound methods, callable objects and `functools.wraps`.

    A wrapper may return something else, such as a list. Without `wrapped`, True is certain.
    """
    if type(fn) is FunctionType and not (wrapped and fn.__dict__):
        return bool(fn.__code__.co_flags & inspect.CO_GENERATOR)
    with contextlib.suppress(Exception):
        for _ in range(_MOST_WRAPPERS):
            if isinstance(fn, functools.partial):
                fn = fn.func
            elif type(fn) is MethodType:
                fn = fn.__func__
            elif type(fn) is FunctionType:
                if fn.__code__.co_flags & inspect.CO_GENERATOR:
                    return True
                if not wrapped or fn.__code__ is _CONTEXT_MANAGER:
                    return False
                fn = fn.__dict__["__wrapped__"]
            elif type(call := type(fn).__call__) is FunctionType:
                fn = getattr(fn, "__dict__", {}).get("__wrapped__", call) if wrapped else call
            else:
                break
    return False


def check_result(value: Any) -> None:
    """Catch an async function that was called through a plain one."""
    if type(value) is CoroutineType:
        value.close()
    elif type(value) is not AsyncGeneratorType:
        return
    raise TypeError(f"{value.__qualname__} is async, and on a service {_REMEDY}")


def nothing() -> None:
    """The function of a message that only wakes a thread or marks a place in its queue."""
