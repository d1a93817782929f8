"""Signatures that the user declares, for kernels that arrive already compiled."""

from __future__ import annotations

import re
from collections.abc import Callable

from ...actors import CompileError
from ._signature import Image, Signature
from ._source import Source

_KERNEL = "ga_declared"
_HEADERS = {
    "cuda_fp16.h": r"\b(__)?(nv_)?half2?(_raw)?\b",
    "cuda_bf16.h": r"\b(__)?nv_bfloat162?(_raw)?\b",
    "stdint.h": r"\bu?int\w+_t\b",
    "cstdint": r"\bstd::u?int\w+_t\b",
    "cstddef": r"\bstd::(size|ptrdiff)_t\b",
}


def declared_signature(
    name: str, symbol: str, declaration: str, compile: Callable[[Source], Image]
) -> Signature:
    """Have the compiler read a parameter list, such as `int n, const float* x`.

    Raises CompileError if it is not one.
    """
    if not isinstance(declaration, str):
        raise TypeError(
            f"the signature of {name} must be a string such as 'int n, const float* x', "
            f"not {type(declaration).__name__}"
        )
    parameters = declaration.strip()
    if parameters.startswith("(") and parameters.endswith(")"):
        parameters = parameters[1:-1]
    includes = "".join(
        f"#include <{header}>\n" for header, used in _HEADERS.items() if re.search(used, parameters)
    )
    text = (
        f'{includes}#line 1 "signature"\nextern "C" __global__ void {_KERNEL}({parameters}\n) {{}}'
    )
    refusal = (
        f"The signature declared for {name}, {declaration!r}, is not a list of parameters of "
        "built-in types. Write it like 'int n, const float* x', with void* for a pointer to a "
        "struct of your own."
    )
    try:
        kernels = compile(Source.of(text)).kernels
    except CompileError as error:
        if "signature" not in error.log:
            raise  # The compiler or a header is missing.
        raise CompileError(refusal, error.log) from error
    if len(kernels) != 1:
        raise CompileError(refusal)
    return Signature(name, symbol, kernels[0].parameters)
