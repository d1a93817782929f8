"""One run of NVRTC."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...actors import CompileError
from ..compiler._diagnosis import shows_host_code
from ..compiler._source import Source, encode
from ._toolkit import INSTALL_HINT, load_nvrtc
from ._unit import PRELUDE, Output, translation_unit

SHIMS = Path(__file__).resolve().parent / "include"

# NVRTC looks for quoted includes beside the program, so a bare name would search the working
# directory, unseen by the cache.
_PROGRAM = PRELUDE.with_name("kernel.cu")
_MISSING = re.compile(r'(?:cannot|could not) open source file "([^"]+)"')
_CUDA_HEADER = re.compile(
    r"(cuda|nv|crt|cub|thrust)/|cooperative_groups|cuda(_\w+)?\.h"
    r"|(mma|curand\w*|cuComplex|math_constants)\.h"
    r"|(vector|device)_(types|functions|launch_parameters)\.h"
)


def run_nvrtc(source: Source, options: Sequence[str]) -> Output:
    """Compile with these options alone, and without the GIL. Raises CompileError."""
    nvrtc = load_nvrtc()
    text, options = translation_unit(source, options)
    program = _ok(nvrtc.nvrtcCreateProgram(encode(text), os.fsencode(_PROGRAM), 0, [], []))
    try:
        expressions = [expression.encode() for expression in source.instantiate]
        for expression in expressions:
            _ok(nvrtc.nvrtcAddNameExpression(program, expression))
        flags = [os.fsencode(option) for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        log = log.replace(str(_PROGRAM), source.name)
        if status:
            raise _failure(source, status.name, log)
        return Output(
            _fetch(program, "PTX").rstrip(b"\0").decode(errors="replace"),
            _fetch(program, "CUBIN"),
            tuple(_ok(nvrtc.nvrtcGetLoweredName(program, e)).decode() for e in expressions),
            log.strip(),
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
        message = (
            f"NVRTC refused the options {list(source.options)}. Correct or remove one, or pass "
            'compiler="nvcc" if only nvcc has it.'
        )
    elif status == "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE":
        message = f"NVRTC cannot load its builtins library. {INSTALL_HINT}"
    elif missing := _MISSING.search(log):
        if _CUDA_HEADER.match(missing[1]):
            message += f" The CUDA header {missing[1]} was not found. {INSTALL_HINT}"
        else:
            message += (
                f" {missing[1]} was not found. Add its folder to include_dirs. If it belongs to "
                'the system or to a CUDA library, pass compiler="nvcc", which takes host code too.'
            )
    elif "__nv_name_map" in log:
        message += f" Check that each of instantiate={list(source.instantiate)} names one kernel."
    elif shows_host_code(log):
        message += ' NVRTC takes only device code. For a whole program, pass compiler="nvcc".'
    elif "/thrust/" in log or "/cub/" in log:
        message += ' Parts of CUB and Thrust need compiler="nvcc".'
    return CompileError(message, log)
