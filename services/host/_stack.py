"""Keeps a kernel within its stack.

A frame that can never fit is refused when it is compiled. On x86-64, frames that only add up to too
much, as in recursion, and `alloca` are caught as they run: see `__morestack` in ga_host_block.h.
"""

from __future__ import annotations

import os
import re

from gpuactors import _host

from ...actors import CompileError
from ..compiler._names import readable

_IS_X86 = os.uname().machine == "x86_64"
REPORT_FLAGS = ("-fstack-usage",)
CHECK_FLAGS = ("-fsplit-stack", "-DGA_CHECK_STACK") if _IS_X86 else ()
# gold and lld make every function that calls libc ask for more stack.
LINK_FLAGS = ("-fuse-ld=bfd",) if _IS_X86 else ()
# What Clang says of a function with C's `...`, which it cannot check.
UNCHECKABLE = "Segmented stacks do not support"

# A frame also holds arguments, and values that a GPU keeps in registers.
_SPILL_BYTES = 32 * 1024
_FRAME = re.compile(r"^(?:.*?:\d+:(?:\d+:)?)?(.*)\t(\d+)\t", re.MULTILINE)
_INLINED_KERNEL = re.compile(r"kKernel\)\(.*?\) = ([^;\]]+)|Entry<&\(?(.+?)\(")


def check_frames(report: str, source_name: str) -> None:
    """Raise CompileError if the compiler's `-fstack-usage` report has a frame that is too large."""
    for function, size in _FRAME.findall(report):
        if int(size) > _host.MAX_LOCAL_BYTES + _SPILL_BYTES:
            name = readable(function)
            if kernel := _INLINED_KERNEL.search(name):
                name = kernel[1] or kernel[2]
            raise CompileError(
                f"{name} in {source_name} needs {size} bytes of stack for its local variables, and "
                f"a GPU gives a thread {_host.MAX_LOCAL_BYTES}. Keep large arrays in a buffer."
            )
