"""What a training step keeps outside its arguments and results: gradients and learning rates."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ._recorder import is_on_gpu, storage_id

_grad_of = operator.attrgetter("grad")
_requires_grad = operator.attrgetter("requires_grad")
_hooks_of = operator.attrgetter("_backward_hooks")
_PLAIN = frozenset({type(None), bool, int, float, str})


def groups_of(optimisers: list[Any]) -> list[tuple[Any, dict[str, Any]]]:
    return [(optimiser, group) for optimiser in optimisers for group in optimiser.param_groups]


def has_free_rate(optimiser: Any, group: dict[str, Any]) -> bool:
    """Whether a graph can read its learning rate from the device, though it is not there."""
    takes_tensor = "capturable" in group or type(optimiser) is torch.optim.SGD
    return takes_tensor and isinstance(group["lr"], float | int)


def options(optimisers: list[Any]) -> tuple[Hashable, list[float]]:
    """The options that a graph depends on, and apart from them the free learning rates."""
    fixed, rates = [], []
    for optimiser, group in groups_of(optimisers):
        values: dict[str, Any] = dict(group, params=None, param_names=None)
        if has_free_rate(optimiser, group):
            rates.append(values.pop("lr"))
        fixed += [v if type(v) in _PLAIN else _frozen(v) for v in values.values()]
    return tuple(fixed), rates


def _frozen(value: Any) -> object:
    if isinstance(value, tuple | list):
        return tuple([v if type(v) in _PLAIN else _frozen(v) for v in value])
    if isinstance(value, torch.Tensor):
        return value.data_ptr() if is_on_gpu(value) else value.item()
    return value if isinstance(value, Hashable) else repr(value)


def move_counters(optimisers: list[Any]) -> None:
    """Put the step counts beside the parameters, where a graph can advance them."""
    for optimiser, group in groups_of(optimisers):
        for parameter in group["params"] if "capturable" in group else ():
            state = optimiser.state.get(parameter, {})
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and value.device != parameter.device:
                    state[name] = value.to(parameter.device)


@contextlib.contextmanager
def capturable(optimisers: list[Any], rates: list[Any]) -> Iterator[None]:
    """Have the optimisers work wholly on the device, with any `rates` for their free ones."""
    saved, tensors = [], iter(rates)
    for optimiser, group in groups_of(optimisers):
        changes: dict[str, object] = {"capturable": True} if "capturable" in group else {}
        if rates and has_free_rate(optimiser, group):
            changes["lr"] = next(tensors)
            if not changes.get("capturable"):
                changes.update(fused=True, foreach=False)  # No other SGD takes a tensor.
        saved.append((group, {name: group[name] for name in changes}))
        group.update(changes)
    try:
        yield
    finally:
        for group, values in saved:
            group.update(values)


def learning_flags(leaves: list[Any]) -> Hashable:
    """Which of them get gradients, and the hooks that those pass through."""
    return bytes(map(_requires_grad, leaves)), *map(tuple, filter(None, map(_hooks_of, leaves)))


def gradients_of(leaves: list[Any]) -> list[Any]:
    return list(map(_grad_of, leaves))


def gradient_storages(leaves: list[Any]) -> set[int]:
    return {storage_id(gradient) for gradient in gradients_of(leaves) if gradient is not None}


class GradientStore:
    """The tensors in which one function's graphs leave the gradients that they make.

    A replay overwrites them, so it may run only while nobody but their leaves has them. To let
    that be counted, graphs know them only by their leaves' ids.
    """

    def __init__(self) -> None:
        self._leaves: list[Any] = []  # So that no id is used again.
        self._tensors: dict[int, Any] = {}
        self._storages: dict[int, int] = {}
        self._usual_holders: dict[int, int] = {}

    def add(self, leaf: Any) -> Any:
        if (key := id(leaf)) not in self._tensors:
            self._leaves.append(leaf)
            leaf.grad = self._tensors[key] = torch.empty_like(leaf)
            self._storages[key] = storage_id(leaf.grad)
            self._usual_holders[key] = self._count_holders([key])
        return self._tensors[key]

    def attach(self, leaves: list[Any]) -> list[Any] | None:
        """Make these the leaves' gradients, and return the old. None if somebody has kept one."""
        keys, tensors, replaced = list(map(id, leaves)), self._tensors, []
        for key, leaf in zip(keys, leaves, strict=True):
            if leaf.grad is not tensors[key]:
                replaced.append((leaf, leaf.grad))
                leaf.grad = tensors[key]
        if self._count_holders(keys) == sum(map(self._usual_holders.__getitem__, keys)):
            return replaced
        for leaf, gradient in replaced:
            leaf.grad = gradient
        return None

    def _count_holders(self, keys: list[int]) -> int:
        of_tensors = sum(map(sys.getrefcount, map(self._tensors.__getitem__, keys)))
        of_views = sum(map(torch._C._storage_Use_Count, map(self._storages.__getitem__, keys)))
        return int(of_tensors + of_views)


class Gradients:
    """What one graph does with its leaves' gradients."""

    def __init__(self, store: GradientStore) -> None:
        self._store = store
        self._read: list[tuple[Any, int]] = []  # Each leaf, and where its gradient must be.
        self._made: list[Any] = []
        self._cleared: list[Any] = []

    def capture(
        self, leaves: list[Any], before: list[Any], used: dict[int, Any], outside: Any
    ) -> None:
        """End the capture by copying the new ones to the store. The old ones leave `used`."""
        made = []
        for leaf, old, new in zip(leaves, before, gradients_of(leaves), strict=True):
            if old is not None and storage_id(old) in used:
                self._read.append((leaf, old.data_ptr()))
            if new is None and old is not None:
                self._cleared.append(leaf)
            elif new is not old:
                self._made.append(leaf)
                made.append(new.detach())
        for old in before:
            used.pop(None if old is None else storage_id(old), None)  # type: ignore[arg-type]
        if made:
            with outside:
                stored = [self._store.add(leaf) for leaf in self._made]
            torch._foreach_copy_(stored, made)

    def are_in_place(self) -> bool:
        return not self._read or all(leaf.grad.data_ptr() == at for leaf, at in self._read)

    def attach(self) -> list[Any] | None:
        return self._store.attach(self._made) if self._made else []

    def clear(self) -> None:
        for leaf in self._cleared:
            leaf.grad = None
