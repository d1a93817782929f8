"""Telling whether the memory under some views is also that of an array which someone has kept.

For each kind of array, one function names its memory. Another counts the arrays that use that,
leaving out a base that only they refer to. Memory that is on loan has unknown users, so infinitely
many.
"""

from __future__ import annotations

import collections
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from gpuactors._native import View

from ...actors.lowlevel import kept_view_finders
from ._tensors import is_torch

_CUPY_LOANS = "UnownedMemory", "DLPackMemory"


def kept_views(arrays: list[Any]) -> list[Any]:
    """Those whose memory has other users too. They are all of one type."""
    memory_of: Callable[[Any], int] = _memory_of_array
    users_of: Callable[[Any], float] = _users_of_array
    if is_torch(arrays[0], "Tensor"):
        memory_of, users_of = _memory_of_tensor, _users_of_tensor
    elif isinstance(arrays[0], View):
        memory_of, users_of = operator.attrgetter("_block"), _users_of_buffer
    groups = collections.defaultdict[int, dict[int, Any]](dict)
    for array in arrays:
        groups[memory_of(array)][id(array)] = array
    kept = (one for one in groups.values() if users_of(next(iter(one.values()))) > len(one))
    return [view for views in kept for view in views.values()]


def _users_of_buffer(buffer: View) -> float:
    return buffer._views or math.inf


def _memory_of_array(array: Any) -> int:
    return id(array if (base := getattr(array, "base", None)) is None else base)


def _users_of_array(array: Any) -> float:
    if type(array).__module__ == "cupy" and type(array.data.mem).__name__ in _CUPY_LOANS:
        return math.inf
    base, only_here = getattr(array, "base", None), object()
    if base is None:
        return 1
    views = sys.getrefcount(base) - sys.getrefcount(only_here)  # Interpreters count differently.
    if is_torch(base, "Tensor"):  # From `numpy()`, after which no storage is resizable.
        return views + _users_of_storage(base) - 1
    return views + _users_of_array(base) - 1 if hasattr(base, "base") else math.inf


def _memory_of_tensor(tensor: Any) -> int:
    return id(tensor) if (storage := _storage_of(tensor)) is None else storage._cdata


def _users_of_tensor(tensor: Any) -> float:
    if (storage := _storage_of(tensor)) is None:
        return 1
    return _users_of_storage(tensor) if storage.resizable() else math.inf


def _users_of_storage(tensor: Any) -> int:
    """Only the storage leads back from `detach()`, or from a view made in inference mode."""
    storage, base, only_here = tensor.untyped_storage(), tensor._base, object()
    tensors: int = sys.modules["torch"]._C._storage_Use_Count(storage._cdata) - 1
    # PyTorch's views share one reference to their base.
    is_base_unused = base is not None and sys.getrefcount(base) <= sys.getrefcount(only_here) + 1
    return tensors - is_base_unused


def _storage_of(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # It is sparse or lazy, or inside a `torch.func` transform.
        return None


kept_view_finders.append(kept_views)
