"""`@batched`: what a method declares, and what is worked out at each calling line."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, get_args, overload

import attrs

from gpuactors._native import batching_of

from .._core import _notifier
from .._core._call import Call
from .._core._checks import capped, finite_number, seconds, whole_number
from .._core._functions import check_function
from .._core._task import Task
from ._batch_policy import Limits
from ._batch_run import run_alone

S = TypeVar("S")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
Row = TypeVar("Row")
P = ParamSpec("P")

OnError = Literal["fail", "retry_alone"]
Rows = Iterable[Row | Exception] | Call[Iterable[Row | Exception]]
StandIn = Callable[[Any], Hashable]
"""Gives what an object of an unknown type is compared by."""

_ATOMS = frozenset([type(None), int, str, bytes])


class _Equal:
    """The stand-in within one process. It never raises, since a runner does the comparing.

    An array, or anything else with no hash, equals only itself. It is held, so that no other
    object can take its id.
    """

    def __init__(self, value: object) -> None:
        self._value, self._hash = value, None
        if not hasattr(type(value), "__dlpack__"):
            with contextlib.suppress(TypeError):
                self._hash = hash(value)

    def __hash__(self) -> int:
        return id(self._value) if self._hash is None else self._hash

    def __eq__(self, other: object) -> bool:
        if type(other) is not _Equal or type(self._value) is not type(other._value):
            return False
        try:
            is_same = self._value is other._value
            return is_same or (self._hash is not None and bool(self._value == other._value))
        except Exception:
            return False


by_equality: StandIn = _Equal


def _frozen(value: Any, stand_in: StandIn) -> Hashable:
    """Equal only if one value can serve for the other. Later changes to a container do not show."""
    if (kind := type(value)) in _ATOMS:
        return value  # type: ignore[no-any-return]
    if kind is bool or kind is float:
        return kind.__name__, repr(value)
    if kind is dict:  # A method may answer in the order of its keys.
        return "dict", tuple([_frozen(pair, stand_in) for pair in value.items()])
    if kind is tuple or kind is list or kind is set or kind is frozenset:
        parts = [_frozen(part, stand_in) for part in value]
        return kind.__name__, tuple(parts) if kind is tuple or kind is list else frozenset(parts)
    return "object", stand_in(value)


@attrs.frozen(eq=False)
class Batching:
    """All that `batched` was told. To gather a method's items, only its `limits` are needed.

    Attributes:
        single: What `batched` returned.
        lists: How many positional arguments a call may have.
    """

    limits: Limits
    method: Any = None
    single: Any = None
    retries_alone: bool = False
    key: Callable[..., object] | None = None
    cost: Callable[..., float] | None = None
    lists: range = range(1, 2)

    def describe(
        self, task: Task, args: tuple[Any, ...], kwargs: dict[str, Any], stand_in: StandIn
    ) -> None:
        """Set the `group` and `cost` of an item with those arguments. It runs the user's code."""
        key, cost = self.key, self.cost
        if len(args) != 1 or kwargs:
            self.check(args)
            task.group = len(args), *[(n, _frozen(kwargs[n], stand_in)) for n in sorted(kwargs)]
        if key is not None:
            task.group = task.group, _frozen(key(*args), stand_in)
        if cost is not None:
            found = cost(*args)
            if type(found) is not int:
                found = finite_number(f"the cost of an item of {task.name}", found)
            if found < 0:
                raise ValueError(f"an item of {task.name} costs {found!r}. A cost is from 0 up.")
            task.cost = found

    def check(self, args: tuple[Any, ...]) -> None:
        if len(args) not in (lists := self.lists):
            wanted = "one item" if lists == range(1, 2) else "one item for each of its lists"
            raise TypeError(
                f"{self.single.__qualname__} is batched: pass it {wanted}, by position, and not "
                f"{len(args)}. What a whole batch shares goes by keyword."
            )


def keep_apart(task: Task, run_limit: float | None, version: int) -> None:
    """In another process a batch has one run limit, and one version of a script's globals."""
    assert task.batching is not None
    if run_limit is not None:
        task.group = task.group, run_limit
    if version:
        task.batching = _with_globals(task.batching, version)


@functools.lru_cache(128)
def _with_globals(batching: Batching, version: int) -> Batching:
    """It counts as another method, so that its items do not pass older ones either."""
    return attrs.evolve(batching)


class _Decorator(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[S, list[A], list[B], list[C], P], Rows[Row]], /
    ) -> Callable[Concatenate[S, A, B, C, P], Row]: ...
    @overload
    def __call__(
        self, method: Callable[Concatenate[S, list[A], list[B], P], Rows[Row]], /
    ) -> Callable[Concatenate[S, A, B, P], Row]: ...
    @overload
    def __call__(
        self, method: Callable[Concatenate[S, list[A], P], Rows[Row]], /
    ) -> Callable[Concatenate[S, A, P], Row]: ...


def batched(
    max_size: int,
    max_wait: float | str = 0,
    *,
    key: Callable[..., object] | None = None,
    cost: Callable[..., float] | None = None,
    max_cost: float | None = None,
    on_error: OnError = "fail",
) -> _Decorator:
    """Make a method that takes lists and returns a list serve callers who each pass one item.

    Each positional argument becomes a list. Only calls with equal keywords and an equal `key` share
    a batch, and their `cost`s sum to at most `max_cost`; a dearer one runs alone. Both functions
    get a call's positional arguments, at its calling line.

    A batch runs when it is full, when its oldest has waited `max_wait` seconds, or before any later
    message that is not batched. It sees no caller's context variables: see `current_batch`.

    An exception in the returned list fails that row alone. If the method raises, its whole batch
    fails. With `on_error="retry_alone"`, for a method that is safe to repeat, the items are then
    run again one by one, so that only the bad one fails.
    """
    max_size = whole_number("max_size", max_size, 1)
    if isinstance(max_wait, str):
        max_wait = seconds("max_wait", max_wait, zero=True)
    if not 0 <= max_wait < math.inf:
        raise ValueError(f"max_wait is a finite number of seconds from 0 up, not {max_wait!r}")
    if on_error not in get_args(OnError):
        raise ValueError(f"on_error is one of {get_args(OnError)}, not {on_error!r}")
    for name, function in ("key", key), ("cost", cost):
        if function is not None:
            check_function(function, f"a batch's {name}")
    if (cost is None) != (max_cost is None):
        raise TypeError("cost and max_cost go together: what an item costs, and a batch at most")
    most = math.inf if max_cost is None else finite_number("max_cost", max_cost)
    if most <= 0:
        raise ValueError(f"max_cost is a number above 0, not {max_cost!r}")
    limits = Limits(max_size, int(capped(max_wait) * 1e9), most)

    def decorate(method: Any, /) -> Any:
        check_function(method, "a batched method")

        @functools.wraps(method)
        def single(service: object, /, *args: Any, **kwargs: Any) -> Any:
            if len(args) != 1:
                vars(single)["_batching"].check(args)
            return run_alone(vars(single)["_batching"], service, args, kwargs)

        retries = on_error == "retry_alone"
        batching = Batching(limits, method, single, retries, key, cost, _lists_of(method))
        vars(single).update(_batching=batching, _batched_function=single)
        return single

    return decorate


def _lists_of(method: Callable[..., Any]) -> range:
    parameters = list(inspect.signature(method).parameters.values())
    positional = [one for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD][1:]
    is_open = any(one.kind is one.VAR_POSITIONAL for one in parameters)
    required = sum(one.default is one.empty for one in positional)
    return range(max(required, 1), 1 << 30 if is_open else len(positional) + 1)


def warn_of_hidden_batches(service_type: type) -> None:
    """A decorator above `batched` must run for each call, so no batch is ever gathered."""
    members = {
        name: one for cls in reversed(service_type.__mro__) for name, one in vars(cls).items()
    }
    for name, member in members.items():
        if type(member) is FunctionType and "_batching" in vars(member) and not batching_of(member):
            _notifier.log.warning(
                "%s.%s will run one item at a time. Put @ga.batched above its other decorators.",
                service_type.__name__,
                name,
            )
