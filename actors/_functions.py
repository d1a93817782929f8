"""Refusing what cannot be run as a plain function."""

from __future__ import annotations

import inspect
from types import CoroutineType, FunctionType
from typing import Any

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_REMEDY = "nothing would await it. Use a plain function; async code can `await handle.run(fn)`."


def check_function(fn: object, role: str) -> None:
    if type(fn) is FunctionType:  # Nearly always, and `inspect` would cost as much as the send.
        is_async = bool(fn.__code__.co_flags & _ASYNC)
    elif callable(fn):
        is_async = inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn)
    else:
        raise TypeError(f"{role} must be callable, and {fn!r} is not. Pass the function itself.")
    if is_async:
        raise TypeError(f"{getattr(fn, '__qualname__', fn)} is async, and as {role} {_REMEDY}")


def check_result(value: Any) -> None:
    """Catch an async function that was called through a plain one."""
    if type(value) is CoroutineType:
        value.close()
        raise TypeError(f"{value.__qualname__} is async, and on a service {_REMEDY}")
