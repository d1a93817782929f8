"""Packing one number as the C++ type that a kernel declares."""

from __future__ import annotations

import ctypes
import math
import numbers
import struct

import numpy as np

from ...compiler._signature import CType
from .._context._refusals import ErrorCode, shown

_FORMATS = {2: "<e", 4: "<f", 8: "<d"}
NUMBERS = ("bool", "int", "uint", "float", "bfloat")


def pack_number(ctype: CType, value: object) -> bytes:
    """The bytes of the value. A refusal's message goes after the parameter's name."""
    given = value
    if isinstance(value, ctypes._SimpleCData):
        value = value.value
    elif isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, np.bool_):
        value = bool(value)
    elif isinstance(value, np.generic) and value.dtype.isbuiltin == 2:  # One of ml_dtypes'.
        value = value.item()
    elif isinstance(value, bytes) and len(value) == ctype.size == 1 and "char" in ctype.name:
        return value

    if ctype.category in ("float", "bfloat"):
        if not isinstance(value, numbers.Real):
            raise ErrorCode.VALUE(
                f"is {shown(given)}, but is declared {ctype.name}. Pass a number."
            )
        return _pack_real(ctype, value)
    if not isinstance(value, numbers.Integral):
        fix = "Convert it with int()" if isinstance(value, numbers.Real) else "Pass an integer"
        fix = "Pass True or False" if ctype.category == "bool" else fix
        raise ErrorCode.VALUE(f"is {shown(given)}, but is declared {ctype.name}. {fix}.")
    signed = ctype.category == "int"
    bits = 1 if ctype.category == "bool" else 8 * ctype.size - signed
    least, most = -(2**bits) if signed else 0, 2**bits - 1
    if not least <= int(value) <= most:
        raise ErrorCode.RANGE(
            f"is {value}, but {ctype.name} holds {least} to {most}. "
            "Pass a value in that range, or declare a wider type."
        )
    return int(value).to_bytes(ctype.size, "little", signed=signed)


def _pack_real(ctype: CType, value: numbers.Real) -> bytes:
    try:
        if ctype.category == "bfloat":
            return _pack_bfloat(float(value))
        return struct.pack(_FORMATS[ctype.size], float(value))
    except OverflowError:
        raise ErrorCode.RANGE(
            f"is {shown(value)}, which {ctype.name} would turn into infinity. "
            "Pass a smaller value, or declare a wider type."
        ) from None


def _pack_bfloat(value: float) -> bytes:
    if math.isfinite(value) and value:
        # Round once, to 8 significant bits; going through float32 first would round twice.
        step = 2.0 ** (max(math.frexp(value)[1], -125) - 8)
        value = math.copysign(round(value / step) * step, value)
    return struct.pack("<f", value)[2:]
