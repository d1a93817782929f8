"""One run of NVRTC."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from ...actors import CompileError
from ..compiler._source import Source, encode, include_line, macro_line
from ._toolkit import INSTALL_HINT, load_nvrtc

SHIMS = Path(__file__).resolve().parent / "include"
PRELUDE = SHIMS.parent.parent / "compiler" / "include" / "ga_tile.h"

# NVRTC looks for quoted includes beside the program, so a bare name would search the working
# directory, unseen by the cache.
_PROGRAM = PRELUDE.with_name("kernel.cu")
_FOR_BUILT_INS = re.compile(r"#\w+ (_|NDEBUG|CUDA|GA_)")
_MISSING = re.compile(r'(?:cannot|could not) open source file "([^"]+)"')
_CUDA_HEADER = re.compile(
    r"(cuda|nv|crt|cub|thrust)/|cooperative_groups|cuda(_\w+)?\.h"
    r"|(mma|curand\w*|cuComplex|math_constants)\.h"
    r"|(vector|device)_(types|functions|launch_parameters)\.h"
)


@attrs.frozen
class Output:
    """`cubin` is empty for a virtual architecture. `lowered` has the symbol of each instance."""

    ptx: str
    cubin: bytes
    lowered: tuple[str, ...]


def run_nvrtc(source: Source, options: Sequence[str]) -> Output:
    """Compile with these options alone, and without the GIL. Raises CompileError."""
    nvrtc = load_nvrtc()
    # The build that describes kernels must see the same declarations as the real one.
    head = "#undef __CUDACC_DEBUG__\n" if "-DGA_DESCRIBE" in options else ""
    # A header included by an option comes before any text, and must see the macros too.
    pre_includes = any(map(include_line, options))
    lines = [None if pre_includes else macro_line(option) for option in options]
    late = [line if line and not _FOR_BUILT_INS.match(line) else "" for line in lines]
    options = [option for option, line in zip(options, late, strict=True) if not line]
    text = f'{head}#include "{PRELUDE.name}"\n{"".join(late)}#line 1 "{source.name}"\n{source.text}'
    program = _ok(nvrtc.nvrtcCreateProgram(encode(text), os.fsencode(_PROGRAM), 0, [], []))
    try:
        expressions = [expression.encode() for expression in source.instantiate]
        for expression in expressions:
            _ok(nvrtc.nvrtcAddNameExpression(program, expression))
        flags = [os.fsencode(option) for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise _failure(source, status.name, log.replace(str(_PROGRAM), source.name))
        return Output(
            _fetch(program, "PTX").rstrip(b"\0").decode(errors="replace"),
            _fetch(program, "CUBIN"),
            tuple(_ok(nvrtc.nvrtcGetLoweredName(program, e)).decode() for e in expressions),
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _ok(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}.")
    return result[-1]


def _fetch(program: Any, what: str) -> bytes:
    nvrtc = load_nvrtc()
    data = bytearray(_ok(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
    if data:
        _ok(getattr(nvrtc, f"nvrtcGet{what}")(program, data))
    return bytes(data)


def _failure(source: Source, status: str, log: str) -> CompileError:
    message = f"{source.name} did not compile."
    if status == "NVRTC_ERROR_INVALID_OPTION":
        message = f"NVRTC refused the options {list(source.options)}. Correct or remove one."
    elif status == "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE":
        message = f"NVRTC cannot load its builtins library. {INSTALL_HINT}"
    elif missing := _MISSING.search(log):
        if _CUDA_HEADER.match(missing[1]):
            message += f" The CUDA header {missing[1]} was not found. {INSTALL_HINT}"
        else:
            message += (
                f" {missing[1]} was not found. Add its folder to include_dirs, or remove the "
                "include if only host code needs it."
            )
    elif "__nv_name_map" in log:
        message += f" Check that each of instantiate={list(source.instantiate)} names one kernel."
    return CompileError(message, log)
