"""Taking the tensors out of nested values, and putting others in their places."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from gpuactors._native import View

Outline = tuple[Any, Any]
"""A value without its tensors: a kind, and what that kind needs. Equal values have equal ones."""

_TENSOR, _AS_IS, _OBJECT = "tensor", "as is", "object"
_SCALARS = frozenset({type(None), bool, int, str, bytes})
_NEVER_COPIED = torch.optim.Optimizer, torch.Generator, View, enum.Enum, type(torch)


def flatten(value: Any, tensors: list[Any], opaque: list[Any]) -> Outline:
    """Append its tensors, each once, and the objects that count by identity, such as models."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind, tuple([flatten(item, tensors, opaque) for item in value])
    if kind is dict:
        return kind, tuple([(key, flatten(item, tensors, opaque)) for key, item in value.items()])
    if isinstance(value, torch.Tensor):
        for index, known in enumerate(tensors):
            if known is value:
                return _TENSOR, index
        tensors.append(value)
        return _TENSOR, len(tensors) - 1
    if kind in _SCALARS:
        return _AS_IS, (kind, value)
    if kind is float:
        return kind, value.hex()  # NaN is not equal to itself, and -0.0 is equal to 0.0.
    if _holds_data(value):
        # As `copy` takes it apart: how to make it, its state, and iterators over its items.
        parts = value.__reduce_ex__(4)
        items = [None if part is None else list(part) for part in parts[3:5]]
        return _OBJECT, flatten([*parts[:3], *items], tensors, opaque)
    if not isinstance(value, Hashable):
        raise TypeError(f"a graph cannot take or return a {kind.__qualname__}. Use a tensor.")
    opaque.append(value)
    return _AS_IS, (kind, value)


def _holds_data(value: object) -> bool:
    if callable(value) or isinstance(value, _NEVER_COPIED):
        return False
    if isinstance(value, tuple | list | dict | set | slice | np.ndarray):
        return True
    is_ours = any(base.__module__.startswith("gpuactors.") for base in type(value).__mro__)
    return not is_ours and (hasattr(value, "__dict__") or dataclasses.is_dataclass(value))


def call(function: Any, outline: Outline, tensors: list[Any]) -> tuple[Any, dict[Any, Any]]:
    """Call it on copies of its arguments. Returns its result, and the copies that it changed."""
    args, kwargs = rebuild(outline, tensors)
    given = dict(enumerate(args)) | kwargs
    before = {name: flatten(value, list(tensors), []) for name, value in given.items()}
    result = function(*args, **kwargs)
    return result, {k: v for k, v in given.items() if flatten(v, list(tensors), []) != before[k]}


def overwrite(target: Any, source: Any) -> None:
    """Make an argument what its copy has become."""
    if isinstance(target, tuple):
        for old, new in zip(target, source, strict=True):
            if old is not new:
                overwrite(old, new)
    elif isinstance(target, list | np.ndarray):
        target[:] = source
    elif isinstance(target, dict | set):
        target.clear()
        target.update(source)
    elif dataclasses.is_dataclass(target):
        for field in dataclasses.fields(target):
            object.__setattr__(target, field.name, getattr(source, field.name))
    elif hasattr(target, "__dict__"):
        vars(target).update(vars(source))


def rebuild(outline: Outline, tensors: list[Any]) -> Any:
    kind, inner = outline
    if kind is _TENSOR:
        return tensors[inner]
    if kind is _AS_IS:
        return inner[1]
    if kind is float:
        return float.fromhex(inner)
    if kind is dict:
        return {key: rebuild(item, tensors) for key, item in inner}
    if kind is _OBJECT:
        return copy._reconstruct(None, None, *rebuild(inner, tensors))  # type: ignore[attr-defined]
    return kind([rebuild(item, tensors) for item in inner])
