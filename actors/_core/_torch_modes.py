"""Keeping a suspended generator's PyTorch modes to itself.

`no_grad`, `inference_mode` and `autocast` belong to a thread. A generator that yields inside one
would leave it on for every other call there, and two that overlap would leave it on for good.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import GeneratorType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
_AUTOCAST_DEVICES = "cpu", "cuda"


class _Modes(NamedTuple):
    inference: bool
    grad: bool
    autocast: list[tuple[bool, object]]  # Whether it is on, and its dtype, for each device.
    autocast_cache: bool
    autocast_depth: int


class TorchModes:
    """One generator's, which begin as the thread's at its first step.

    It does nothing unless PyTorch has been imported and the generator has not begun. One that has
    may have entered a mode already, and must be able to leave it.
    """

    __slots__ = ("_own", "_torch")

    def __init__(self, generator: object) -> None:
        torch = sys.modules.get("torch")
        # Another thread may be importing it, and before version 2.4 it lacks the second.
        is_usable = hasattr(torch, "inference_mode") and hasattr(torch, "get_autocast_dtype")
        has_begun = type(generator) is GeneratorType and generator.gi_suspended
        self._torch: Any = torch if is_usable and not has_begun else None
        self._own: _Modes | None = None  # What it left at its last yield.

    def run(self, step: Callable[[], T]) -> T:
        if (torch := self._torch) is None:
            return step()
        outer = _read(torch)
        inner = self._own or outer
        # Inference mode has no setter. Leaving this guard undoes any that the step has left open.
        with torch.inference_mode(inner.inference):
            torch.set_grad_enabled(inner.grad)
            if inner != outer:
                _set_autocast(torch, outer, inner)
            try:
                return step()
            finally:
                if (left := _read(torch)) != outer:
                    _set_autocast(torch, left, outer)
                self._own = left


def _read(torch: Any) -> _Modes:
    torch.autocast_increment_nesting()  # The depth has no getter.
    return _Modes(
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _AUTOCAST_DEVICES],
        torch.is_autocast_cache_enabled(),
        torch.autocast_decrement_nesting(),
    )


def _set_autocast(torch: Any, old: _Modes, new: _Modes) -> None:
    for device, (is_on, dtype) in zip(_AUTOCAST_DEVICES, new.autocast, strict=True):
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(new.autocast_cache)
    for _ in range(new.autocast_depth - old.autocast_depth):
        torch.autocast_increment_nesting()
    for _ in range(old.autocast_depth - new.autocast_depth):
        torch.autocast_decrement_nesting()
    if new.autocast_depth != old.autocast_depth:
        torch.clear_autocast_cache()  # Other calls may change the weights that it has cast.
