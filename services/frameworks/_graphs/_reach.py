"""The modules, optimisers and tensors that a function reaches, and whether they have changed."""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import itertools
import operator
import sys
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from gpuactors._native import View, identities

from .._arrays import introduce
from ._recorder import storage_id

_CHILDREN = "_modules", "_parameters", "_buffers"
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"
_MAX_ITEMS = 1024  # A longer list or dict is data, and is not searched.
_MAX_FUNCTIONS = 256  # The search of the user's code goes no deeper once it has read so many.
_is_training = operator.itemgetter("training")


class Reach:
    """A snapshot of all that closures, globals and attributes lead to from some roots.

    It follows the attributes that the user's code names, or that hold a root or a tensor over one
    of the storages. It keeps only the references that lead to something on the device. Every call
    checks it, so those checks have no loop in Python.
    """

    def __init__(self, roots: list[object], storages: Iterable[int] = ()) -> None:
        self._names: set[str] = {"__call__", "__wrapped__", "forward"}
        self.roots, self.storages, self._known = roots, set(storages), set(map(id, roots))
        self._read: dict[CodeType, frozenset[str]] = {}  # The globals that each function names.
        while True:  # Each pass goes one call deeper.
            self._unread: set[CodeType] = set()
            self.optimisers: list[Any] = []
            self.tensors: list[Any] = []
            self._modules: list[dict[str, Any]] = []
            self._schedulers: list[Any] = []
            self._containers: list[object] = []  # In which nothing may change.
            self._entries: list[tuple[Any, object]] = []  # Of dicts in which the rest may.
            self._matters: dict[int, tuple[object, bool]] = {}
            for root in roots:
                self._visit(root, is_root=True)
            if not self._unread or len(self._read) > _MAX_FUNCTIONS:
                break
            for code in self._unread:
                names, self._read[code] = _names_in(code)
                self._names |= names
        self._matters = {key: pair for key, pair in self._matters.items() if pair[1]}
        self._known.update(self._matters)
        self.storages.update(map(storage_id, self.tensors))
        introduce("torch")
        dicts, keys = [d for d, _ in self._entries], [k for _, k in self._entries]
        self._read_identities = functools.partial(
            identities, self._containers, dicts, keys, self.tensors
        )
        # Held, so that no other object gets one of their ids.
        self._objects = [*gc.get_referents(*self._containers), *map(dict.get, dicts, keys)]
        self._identities = self._read_identities()
        self.leaves = [t for t in self.tensors if t.is_leaf and _may_learn(t)]

    def is_intact(self) -> bool:
        """Whether the same objects are in the same places, over the same memory."""
        return self._read_identities() == self._identities

    def covers(self, roots: Iterable[object]) -> bool:
        return self._known.issuperset(map(id, roots))

    def training_flags(self) -> bytes:
        return bytes(map(_is_training, self._modules))

    def epochs(self) -> list[int]:
        return [scheduler.last_epoch for scheduler in self._schedulers]

    def _visit(self, value: Any, is_root: bool = False) -> bool:
        """Whether a graph depends on it."""
        if value is None or isinstance(value, int | float | str):
            return False
        if id(value) not in self._matters:
            self._matters[id(value)] = value, isinstance(value, torch.nn.Module)  # For cycles.
            self._matters[id(value)] = value, self._search(value, is_root)
        return self._matters[id(value)][1]

    def _search(self, value: Any, is_root: bool) -> bool:
        if isinstance(value, torch.Tensor):
            if _is_dense(value):
                self.tensors.append(value)
            return True
        if isinstance(value, View | torch.Generator):
            return True
        if isinstance(value, property):
            return self._visit(value.fget)
        if isinstance(value, FunctionType):
            return self._search_function(value, is_root)
        if isinstance(value, MethodType):
            return self._visit(value.__func__, is_root) | self._visit(value.__self__)
        if isinstance(value, functools.partial):
            return self._visit(value.func, is_root) | self._visit((value.args, value.keywords))
        if isinstance(value, dict):
            return len(value) <= _MAX_ITEMS and self._search_entries(value, list(value))
        if isinstance(value, list | tuple | CellType):
            items = gc.get_referents(value)
            matters = len(items) <= _MAX_ITEMS and any([self._visit(item) for item in items])  # noqa: C419
            is_unset = isinstance(value, CellType) and all(item is None for item in items)
            if (matters or is_unset) and not isinstance(value, tuple):
                self._containers.append(value)
            return matters
        if isinstance(value, type):
            is_users = not _is_library(vars(sys.modules.get(value.__module__, sys)))
            return is_users and self._search_class(value)
        if isinstance(value, ModuleType) and _is_library(vars(value)):
            return False
        return self._search_object(value)

    def _search_function(self, function: FunctionType, is_root: bool) -> bool:
        matters = self._visit((function.__closure__, function.__defaults__))
        if (code := function.__code__) in self._read:
            matters |= self._search_entries(function.__globals__, self._read[code])
        elif is_root or not _is_library(function.__globals__):
            self._unread.add(code)
        return matters

    def _search_object(self, value: Any) -> bool:
        attributes: dict[str, Any] = {}
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            self._schedulers.append(value)
            return True
        if isinstance(value, torch.optim.Optimizer):
            self.optimisers.append(value)
            lists = [group["params"] for group in value.param_groups]
            for container in value.param_groups, value.state, *lists, *value.state.values():
                self._containers.append(container)
            self._entries += [(attributes, "param_groups"), (attributes, "state")]
            kept = itertools.chain(*(state.values() for state in value.state.values()))
            self.storages.update(storage_id(item) for item in kept if _is_dense(item))
            for parameter in itertools.chain(*lists):
                self._visit(parameter)
            return True
        names = self._names | {
            name for name, item in list(attributes.items()) if self._is_sought(item)
        }
        if is_module := isinstance(value, torch.nn.Module):
            self._modules.append(attributes)
            tables = [attributes[name] for name in _CHILDREN + _HOOKS]
            self._containers += [table for table in tables if isinstance(table, dict)]
            for table in tables[: len(_CHILDREN)]:
                for _, child in table.items():
                    self._visit(child)
            names.update(name for name, item in attributes.items() if torch.is_tensor(item))
        matters = self._search_entries(attributes, names) | self._visit(type(value))
        for defaults in map(vars, type(value).__mro__):  # Which the instance may yet hide.
            for name in names & defaults.keys():
                if name not in attributes and (defaults[name] is None or _is_dense(defaults[name])):
                    self._entries.append((attributes, name))
        if not attributes and getattr(type(value), "__slots__", None):
            slots = [getattr(value, name, None) for name in names & {*value.__slots__}]
            if self._visit(tuple(slots)):
                self._containers.append(value)
                return True
        return matters or is_module

    def _is_sought(self, item: object) -> bool:
        return id(item) in self._known or (_is_dense(item) and storage_id(item) in self.storages)

    def _search_class(self, kind: type) -> bool:
        (attributes,) = gc.get_referents(vars(kind))  # The dict behind the proxy.
        return self._search_entries(attributes, self._names) | self._visit(kind.__bases__)

    def _search_entries(self, table: dict[Any, Any], keys: Iterable[object]) -> bool:
        values = {key: table.get(key) for key in table.keys() & keys}
        found = [key for key, value in values.items() if self._visit(value)]
        unset = [key for key, value in values.items() if value is None]  # It may yet matter.
        self._entries += [(table, key) for key in (*found, *unset)]
        return bool(found)


def _is_library(namespace: dict[str, Any]) -> bool:
    package = namespace.get("__name__", "").partition(".")[0]
    if package in ("torch", "gpuactors") or package in sys.stdlib_module_names:
        return True
    return "-packages/" in (namespace.get("__file__") or "")


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _may_learn(tensor: Any) -> bool:
    return bool(tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Every name in it and in the functions that it defines, and those that are of globals."""
    names = set(code.co_names)
    variables = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_names, inner_variables = _names_in(constant)
            names |= inner_names
            variables |= inner_variables
    return frozenset(names), frozenset(variables)
