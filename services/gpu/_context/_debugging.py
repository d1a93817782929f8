"""Python's part of debug mode. native/guards.h has the rest."""

from __future__ import annotations

import os
import sys
from types import FrameType

_PACKAGE = __name__.partition(".")[0]


def is_requested() -> bool:
    value = os.environ.get("GPUACTORS_DEBUG", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"GPUACTORS_DEBUG must be 0 or 1, not {value!r}")
    return value == "1"


def calling_line() -> str:
    """The innermost line of this thread's stack that is not the library's, as `file:number`."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] == _PACKAGE:
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    return f"{frame.f_code.co_filename}:{frame.f_lineno}".encode(errors="replace").decode()
