"""Telling whether the memory under some views is also that of an array which someone has kept."""

from __future__ import annotations

import collections
import contextlib
import math
import sys
from typing import Any

from gpuactors._native import View

from ...actors.lowlevel import kept_view_finders
from ._tensors import is_torch

_CUPY_LOANS = "UnownedMemory", "DLPackMemory"


def kept_views(arrays: list[Any]) -> list[Any]:
    """Those whose memory is reached from elsewhere too, or may be, since it is on loan."""
    groups = collections.defaultdict[int, dict[int, Any]](dict)
    for array in arrays:
        groups[_memory_of(array)][id(array)] = array
    kept = (one for one in groups.values() if _users(next(iter(one.values()))) > len(one))
    return [view for views in kept for view in views.values()]


def _memory_of(array: Any) -> int:
    if is_torch(array, "Tensor"):
        return id(array) if (storage := _storage_of(array)) is None else storage._cdata
    if isinstance(array, View):
        return array._block
    return id(array if getattr(array, "base", None) is None else array.base)


def _users(array: Any) -> float:
    """How many arrays use its memory, not counting a base that only they refer to."""
    if is_torch(array, "Tensor"):
        if (storage := _storage_of(array)) is None:
            return 1
        return _users_of_storage(array) if storage.resizable() else math.inf
    if isinstance(array, View):
        return array._views or math.inf
    is_cupy = type(array).__module__ == "cupy"
    if is_cupy and type(array.data.mem).__name__ in _CUPY_LOANS:
        return math.inf
    base, only_here = getattr(array, "base", None), object()
    if base is None:
        return 1
    views = sys.getrefcount(base) - sys.getrefcount(only_here)  # Interpreters count differently.
    if is_torch(base, "Tensor"):  # From `numpy()`, after which no storage is resizable.
        return views + _users_of_storage(base) - 1
    return views + _users(base) - 1 if hasattr(base, "base") else math.inf


def _users_of_storage(tensor: Any) -> int:
    """Only the storage leads back from `detach()`, or from a view made in inference mode."""
    storage, base, only_here = tensor.untyped_storage(), tensor._base, object()
    tensors: int = sys.modules["torch"]._C._storage_Use_Count(storage._cdata) - 1
    # PyTorch's views share one reference to their base.
    is_base_unused = base is not None and sys.getrefcount(base) <= sys.getrefcount(only_here) + 1
    return tensors - is_base_unused


def _storage_of(tensor: Any) -> Any:
    """None for a sparse or lazy tensor, and inside `torch.func`'s transforms."""
    with contextlib.suppress(RuntimeError, ValueError):
        return tensor.untyped_storage()
    return None


kept_view_finders.append(kept_views)
