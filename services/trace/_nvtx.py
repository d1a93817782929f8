"""NVTX ranges, through whichever library has them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import NamedTuple

_DOMAIN = "gpuactors"
_FRAMEWORKS = {"torch": ("range_push", "range_pop"), "cupy": ("RangePush", "RangePop")}


class Ranges(NamedTuple):
    push: Callable[[str], object]
    pop: Callable[[], object]


def find_ranges() -> Ranges:
    """The nvtx package's, or else those of a framework that is already imported."""
    try:
        nvtx = importlib.import_module("nvtx")
    except ImportError as error:
        if ranges := _borrow():
            return ranges
        raise ModuleNotFoundError(
            "nvtx=True needs the nvtx package. Install it with `pip install 'gpuactors[nvtx]'`, or "
            "first import a CUDA build of PyTorch or CuPy, whose ranges serve too.",
            name="nvtx",
        ) from error
    return Ranges(
        functools.partial(nvtx.push_range, domain=_DOMAIN),
        functools.partial(nvtx.pop_range, domain=_DOMAIN),
    )


def _borrow() -> Ranges | None:
    for framework, names in _FRAMEWORKS.items():
        if framework in sys.modules:
            with contextlib.suppress(ImportError, AttributeError, RuntimeError):
                module = importlib.import_module(f"{framework}.cuda.nvtx")
                ranges = Ranges(*(getattr(module, name) for name in names))
                ranges.push(_DOMAIN)  # A build without CUDA has the functions, and they raise.
                ranges.pop()
                return ranges
    return None
