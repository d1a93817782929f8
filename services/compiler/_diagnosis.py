"""What a failed compile's log shows of a source that was written for nvcc."""

from __future__ import annotations

import re

# What ga_implied.h declares.
_IMPLIED = (
    r"u(?:short|int|long)|u?int(?:8|16|32|64|ptr)_t|INFINITY|NAN|HUGE_VALF?|M_[A-Z0-9_]+|offsetof"
    r"|(?:FLT|DBL)_[A-Z_]+|[US]?(?:CHAR|SHRT|INT|LONG|LLONG|SIZE)\d*_(?:MIN|MAX)|CHAR_BIT"
)
# As NVRTC, Clang and g++ word it.
_UNDECLARED = re.compile(
    rf"""(?:identifier|type name) ["'](?:{_IMPLIED})["']"""
    rf"|'(?:{_IMPLIED})' (?:was not|has not been|does not name)"
)
# Compilers quote the line that they refuse.
_HOST_CODE = re.compile(
    r"<<<|\b(?:int|void) +main *\(|\bcuda(?:Malloc|Free|Mem|Device|Get|Set|Event|Stream|Error)\w*"
    r"|\b(?:cublas|cudnn|cufft|cusparse|cusolver)\w*(?:\.h\b|\()"
)


def lacks_implied_names(log: str) -> bool:
    """Whether the source uses a name, such as `uint` or `INFINITY`, that `Source.implied` adds."""
    return bool(_UNDECLARED.search(log))


def shows_host_code(log: str) -> bool:
    """Whether the compiler stopped at a `main`, a launch, or a call of CUDA's runtime."""
    return bool(_HOST_CODE.search(log))
