"""The checks of numeric options, so that every option accepts the same numbers."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
import re
from typing import Any

LONGEST_SECONDS = 1e9
"""Stands for infinity, which waits do not take. It fits 64 bits as nanoseconds."""

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) *"
_SECONDS_IN = {None: 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
# A smaller number with no unit was meant as gigabytes or, as in Slurm, megabytes.
_FEWEST_BARE_BYTES = 1_000_000


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """The value as an int. NumPy's integers are accepted; bools and floats are not."""
    number = None
    if not _is_bool(value):
        with contextlib.suppress(TypeError):
            number = operator.index(value)
    if number is not None and least <= number and (most is None or number <= most):
        return int(number)
    span = f"from {least} up" if most is None else f"from {least} to {most}"
    kind = TypeError if number is None else ValueError
    raise kind(f"{name} is a whole number {span}, not {value!r}")


def seconds(name: str, value: Any, *, zero: bool = False) -> float:
    """A number or a text such as "12h", as a float above 0 (or 0 too) that any wait takes."""
    number = value
    if isinstance(value, str):
        if not (match := re.fullmatch(_NUMBER + "(ms|s|m|h|d)?", value.strip())):
            raise ValueError(f"{name} is a time such as 90, 30s, 5m, 12h or 2d, not {value!r}")
        number = float(match[1]) * _SECONDS_IN[match[2]]
    is_number = _is_real(number)
    if is_number and (number > 0 or (zero and number == 0)):
        return capped(number)
    kind = ValueError if is_number else TypeError
    raise kind(f"{name} is a number of seconds {'from 0 up' if zero else 'above 0'}, not {value!r}")


def size(name: str, value: Any, least: int = 0) -> int:
    """A number of bytes, or a text such as "10G". Units are powers of 1024, as in a GPU's 80GB."""
    if isinstance(value, str):
        if not (
            match := re.fullmatch(_NUMBER + "(?:([KMGT])(?:I?B)?|(B))?", value.strip().upper())
        ):
            raise ValueError(f"{name} is a size such as 512M, 10G or 1.5GiB, not {value!r}")
        number, prefix, says_bytes = match.groups()
        value = math.ceil(float(number) * (1024 << 10 * "KMGT".index(prefix) if prefix else 1))
        if not (prefix or says_bytes) and 0 < value < _FEWEST_BARE_BYTES:
            raise ValueError(f"{name} {number} needs a unit, such as {number}G or {number}M")
    return whole_number(name, value, least)


def finite_number(name: str, value: Any) -> float:
    is_number = _is_real(value)
    with contextlib.suppress(OverflowError):
        if is_number and math.isfinite(value):
            return float(value)
    kind = ValueError if is_number else TypeError
    raise kind(f"{name} is a finite number, not {value!r}")


def capped(seconds: Any) -> float:
    """A number of seconds as a float that any wait takes."""
    try:
        return min(float(seconds), LONGEST_SECONDS)
    except OverflowError:
        return LONGEST_SECONDS


def _is_real(value: object) -> bool:
    # Every wait with a time-out asks, and the abstract class is slow to answer.
    return type(value) in (float, int) or (isinstance(value, numbers.Real) and not _is_bool(value))


def _is_bool(value: object) -> bool:
    # Older NumPy's bool has __index__, and so has a bool tensor.
    return isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")
