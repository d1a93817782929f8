"""The checks of numeric options, so that every option accepts the same numbers."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
from typing import Any

LONGEST_SECONDS = 1e9
"""Stands for infinity, which waits do not take. It fits 64 bits as nanoseconds."""


class OptionTypeError(TypeError, ValueError):
    """An option of the wrong type. Callers catch it as either, since options have raised both."""


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """The value as an int. NumPy's integers are accepted; bools and floats are not."""
    number = None
    if not _is_bool(value):
        with contextlib.suppress(TypeError):
            number = operator.index(value)
    if number is not None and least <= number and (most is None or number <= most):
        return int(number)
    span = f"from {least} up" if most is None else f"from {least} to {most}"
    kind = OptionTypeError if number is None else ValueError
    raise kind(f"{name} is a whole number {span}, not {value!r}")


def seconds(name: str, value: Any, *, zero: bool = False) -> float:
    """The value as a float above 0 (or 0 too), and at most LONGEST_SECONDS."""
    is_number = isinstance(value, numbers.Real) and not _is_bool(value)
    if is_number and (value > 0 or (zero and value == 0)):
        return capped(value)
    kind = ValueError if is_number else OptionTypeError
    raise kind(f"{name} is a number of seconds {'from 0 up' if zero else 'above 0'}, not {value!r}")


def finite_number(name: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not _is_bool(value)
    with contextlib.suppress(OverflowError):
        if is_number and math.isfinite(value):
            return float(value)
    kind = ValueError if is_number else OptionTypeError
    raise kind(f"{name} is a finite number, not {value!r}")


def capped(seconds: Any) -> float:
    """A number of seconds as a float that any wait takes."""
    try:
        return min(float(seconds), LONGEST_SECONDS)
    except OverflowError:
        return LONGEST_SECONDS


def _is_bool(value: object) -> bool:
    # Older NumPy's bool has __index__, and so has a bool tensor.
    return isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")
