"""Why native/numbers.h could not pack a number as a C++ type."""

from __future__ import annotations

import numbers

from ....actors import LaunchError
from ...compiler._signature import CType
from .._context._refusals import ErrorCode, shown


def refuse_number(reason: str, ctype: CType, value: object) -> LaunchError:
    """The message goes after the parameter's name. `reason` is "number" or "range"."""
    is_real = ctype.category in ("float", "bfloat")
    if reason == "number":
        fix = "Convert it with int()" if isinstance(value, numbers.Real) else "Pass an integer"
        fix = (
            "Pass a number"
            if is_real
            else "Pass True or False"
            if ctype.category == "bool"
            else fix
        )
        return ErrorCode.VALUE(f"is {shown(value)}, but is declared {ctype.name}. {fix}.")
    if is_real:
        return ErrorCode.RANGE(
            f"is {shown(value)}, which {ctype.name} would turn into infinity. "
            "Pass a smaller value, or declare a wider type."
        )
    signed = ctype.category == "int"
    bits = 1 if ctype.category == "bool" else 8 * ctype.size - signed
    return ErrorCode.RANGE(
        f"is {value}, but {ctype.name} holds {-(2**bits) if signed else 0} to {2**bits - 1}. "
        "Pass a value in that range, or declare a wider type."
    )
