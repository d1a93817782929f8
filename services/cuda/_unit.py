"""What NVRTC and nvcc are given, and what they give back."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from ..compiler._source import Source, include_line, macro_line

PRELUDE = Path(__file__).resolve().parent.parent / "compiler" / "include" / "ga_tile.h"

_FOR_BUILT_INS = re.compile(r"#\w+ (_|NDEBUG|CUDA|GA_)")


@attrs.frozen
class Output:
    """One run of a compiler.

    Attributes:
        cubin: Empty for a virtual architecture.
        lowered: The symbol of each of `Source.instantiate`.
        log: Its warnings.
        headers: The files that it read, if it tells.
    """

    ptx: str
    cubin: bytes
    lowered: tuple[str, ...]
    log: str
    headers: tuple[Path, ...] = ()


Compiler = Callable[[Source, Sequence[str]], Output]
"""Compiles with these options alone, and without the GIL. Raises CompileError."""


def translation_unit(source: Source, options: Sequence[str]) -> tuple[str, list[str]]:
    """The text to compile, and the options that have not become directives in it."""
    # The build that describes kernels must see the same declarations as the real one.
    head = "#undef __CUDACC_DEBUG__\n" if "-DGA_DESCRIBE" in options else ""
    head += f'#include "{PRELUDE.name}"\n'
    if source.implied:
        head += '#include "ga_implied.h"\n'
    # A header included by an option comes before any text, and must see the macros too.
    pre_includes = any(map(include_line, options))
    lines = [None if pre_includes else macro_line(option) for option in options]
    late = [line if line and not _FOR_BUILT_INS.match(line) else "" for line in lines]
    kept = [option for option, line in zip(options, late, strict=True) if not line]
    return f'{head}{"".join(late)}#line 1 "{source.name}"\n{source.text}', kept
