"""Lazy operations. Device steps in a row are fused into one command, with one completion."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import attrs
import numpy as np
from numpy.typing import NDArray

from gpuactors._native import Step, device_seconds
from gpuactors.actors import Call
from gpuactors.actors._internal import (
    chain,
    check_function,
    deadline_after,
    derive,
    this_party,
    time_left,
)

from ._refusals import Code, releasing
from ._work import Work, freed

if TYPE_CHECKING:
    from ._buffer import Buffer
    from ._link import Link

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
Part = Callable[[Work], object]
"""Adds its steps to a command, and returns what its value will be once that has ended."""
Pick = int | tuple["Pick", "Pick"]
"""Which parts' values are the result, counted from the end so that prepending changes nothing."""

_WHAT = "an operation"


@attrs.frozen
class _Fixed:
    """A part whose steps are the same every time."""

    steps: Sequence[Step]
    buffers: Sequence[Buffer]
    recorded: bool = False

    def __call__(self, work: Work) -> None:
        if not self.recorded and any(step.freed for step in self.steps):
            raise freed()
        work.steps += self.steps
        work.buffers += self.buffers


def fixed_part(steps: Sequence[Step], buffers: Sequence[Buffer]) -> Part:
    return _Fixed(steps, buffers)


@attrs.frozen
class _Command:
    """A stage that is all on one device."""

    link: Link
    parts: tuple[Part, ...]
    pick: Pick = -1
    replayed: bool = False
    timed: bool = False
    used: tuple[NDArray[Any], ...] = ()
    written: tuple[NDArray[Any], ...] = ()

    def __call__(self, _: object, patient: bool) -> Call[Any]:
        work = Work(self.link)
        work.replayed, work.timed = self.replayed, self.timed
        value = _picked(self.pick, [part(work) for part in self.parts])
        call = self.link.send(work, patient=patient)
        call._value = value
        if self.timed:
            return derive([call], lambda: (call.result(), device_seconds(call)), _WHAT)
        return call

    def fuses_with(self, other: _Command) -> bool:
        # A download reaches its array only when its command ends.
        clash = any(np.may_share_memory(a, b) for a in self.written for b in other.used)
        return other.link is self.link and not (self.timed or other.timed or clash)

    def followed_by(self, other: _Command, pick: Pick) -> _Command:
        return _Command(
            self.link,
            self.parts + other.parts,
            pick,
            self.replayed and other.replayed,
            used=self.used + other.used,
            written=self.written + other.written,
        )


Stage = Callable[[Any, bool], Call[Any]]
"""Starts its work, given the result of the stage before, and whether it may block."""


class Operation(Generic[T_co]):
    """Work that has been checked but not sent: from `finalize`, or from `gpuactors.ops`.

    It is immutable, so any thread may run it, any number of times: by `sync()`, `spawn()` or
    `await`. Functions given to `map` and `then` run as done-callbacks, so keep them short.
    """

    __slots__ = ("_name", "_stages")
    _stages: tuple[Stage, ...]
    _name: str

    def __init__(self) -> None:
        raise TypeError("an Operation comes from kernel.builder() or from gpuactors.ops")

    def spawn(self) -> Call[T_co]:
        """Send it, and return its Call."""
        return self._start(True)

    def sync(self, timeout: float | None = None) -> T_co:
        """Send it, and wait for its result."""
        if this_party().task is None:
            return self._start(True).result(timeout)
        # Inside a call, later stages must run inline too: queued, they would be behind it.
        deadline, value = deadline_after(timeout), None
        for stage in self._stages:
            if isinstance(stage, functools.partial) and stage.func is _proceed:
                value = _following(stage.args[0], value).sync(time_left(deadline))
            else:
                value = stage(value, True).result(time_left(deadline))
        return value  # type: ignore[return-value]

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._start(False).__await__()

    @overload
    def then(self, following: Operation[U], /) -> Operation[U]: ...
    @overload
    def then(self, following: Callable[[T_co], Operation[U]], /) -> Operation[U]: ...
    def then(self, following: Operation[U] | Callable[[T_co], Operation[U]], /) -> Operation[U]:
        """This and, if it succeeds, another: given, or made by a function of the result."""
        if not isinstance(following, Operation):
            _check_callable("then", following)
            return self._with((*self._stages, functools.partial(_proceed, following)), "...")
        *before, last = self._stages
        first, *after = following._stages
        if isinstance(last, _Command) and isinstance(first, _Command) and last.fuses_with(first):
            return self._with(
                (*before, last.followed_by(first, first.pick), *after), following._name
            )
        return self._with(self._stages + following._stages, following._name)

    def map(self, fn: Callable[[T_co], U], /) -> Operation[U]:
        """This, with `fn` applied to its result."""
        _check_callable("map", fn)
        return self._with((*self._stages, functools.partial(_apply, fn)), "map")

    def zip(self, other: Operation[U], /) -> Operation[tuple[T_co, U]]:
        """Both, with both results. It fails if either does."""
        if not isinstance(other, Operation):
            raise TypeError(f"zip takes an Operation, not {other!r}")
        mine, theirs = self._command(), other._command()
        stage: Stage = functools.partial(_both, self, other)
        if mine is not None and theirs is not None and mine.fuses_with(theirs):
            stage = mine.followed_by(theirs, (_shifted(mine.pick, len(theirs.parts)), theirs.pick))
        return _make((stage,), f"({self._name}) zip ({other._name})")

    def owning(self, resources: U, /) -> Operation[U]:
        """This, holding `resources` until the device is done, and giving them back as its result.

        They are held even if nobody keeps the Call.
        """
        *before, last = self._stages
        if not isinstance(last, _Command) or last.timed:
            return self.map(lambda _: resources)
        held = _Command(last.link, (functools.partial(_hold, resources),), replayed=True)
        return _make((*before, last.followed_by(held, -1)), self._name)

    def timed(self) -> Operation[tuple[T_co, float]]:
        """This, with the seconds that it took on the device beside its result."""
        stage = attrs.evolve(self._one_command("timed"), timed=True)
        return _make((stage,), self._name)

    def __repr__(self) -> str:
        return f"<Operation {self._name}>"

    @releasing
    def _start(self, patient: bool) -> Call[T_co]:
        first, *rest = self._stages
        call = first(None, patient)
        for stage in rest:
            call = chain(call, functools.partial(_continue, call, stage), _WHAT)
        return call

    def _with(self, stages: tuple[Stage, ...], next_name: str) -> Operation[Any]:
        return _make(stages, f"{self._name}, then {next_name}")

    def _command(self) -> _Command | None:
        only = self._stages[0]
        return only if len(self._stages) == 1 and isinstance(only, _Command) else None

    def _one_command(self, verb: str) -> _Command:
        if (command := self._command()) is None or command.timed:
            raise Code.NOT_ONE_COMMAND(
                f"{self!r} cannot be {verb}: it runs Python between its steps, uses several "
                "devices or is already timed. Use only steps on one device, and map afterwards."
            )
        return command


def _make(stages: tuple[Stage, ...], name: str) -> Operation[Any]:
    operation: Operation[Any] = object.__new__(Operation)
    operation._stages = stages
    operation._name = name if len(name) <= 120 else f"{name[:60]} ... {name[-50:]}"
    return operation


def device_operation(
    link: Link, part: Part, name: str, *, reads: object = None, writes: object = None
) -> Operation[Any]:
    """`reads` and `writes` are the caller's own arrays that it uses, if any."""
    written = (writes,) if isinstance(writes, np.ndarray) else ()
    used = (reads,) if isinstance(reads, np.ndarray) else written
    return _make((_Command(link, (part,), used=used, written=written),), name)


def record(link: Link, operation: Operation[U]) -> Operation[U]:
    if not isinstance(operation, Operation):
        raise TypeError(f"record takes an Operation, not {operation!r}")
    command = operation._one_command("recorded")
    if command.link is not link:
        raise Code.OTHER_DEVICE(
            f"{operation!r} is on {command.link.device_id}, not {link.device_id}. Record it there."
        )
    # Runs of fixed parts become one, so that a replay costs little Python however long it is.
    parts: list[Part] = []
    places = []
    run = Work(link)
    for part in command.parts:
        if not isinstance(part, _Fixed):
            parts.append(part)
        elif not (parts and isinstance(parts[-1], _Fixed)):
            run = Work(link)
            parts.append(_Fixed(run.steps, run.buffers, recorded=True))
        if isinstance(part, _Fixed):
            part(run)
            run.buffers[:] = {id(buffer): buffer for buffer in run.buffers}.values()
        places.append(len(parts) - 1)
    pick = _picked(command.pick, [place - len(parts) for place in places])
    stage = attrs.evolve(command, parts=tuple(parts), pick=pick, replayed=True)
    return _make((stage,), f"graph of {operation._name}")


def _picked(pick: Pick, values: Sequence[Any]) -> Any:
    return values[pick] if isinstance(pick, int) else tuple(_picked(one, values) for one in pick)


def _shifted(pick: Pick, by: int) -> Pick:
    return pick - by if isinstance(pick, int) else (_shifted(pick[0], by), _shifted(pick[1], by))


def _check_callable(verb: str, fn: object) -> None:
    if not callable(fn):
        hint = " A builder must be finalised first." if hasattr(fn, "finalize") else ""
        raise TypeError(f"{verb} cannot take {fn!r}.{hint}")
    check_function(fn, "an operation's step")


def _hold(resources: object, work: Work) -> object:
    work.keep.append(resources)
    return resources


def _continue(before: Call[Any], stage: Stage) -> Call[Any]:
    return stage(before.result(), False)


def _apply(fn: Callable[[Any], Any], value: object, _: bool) -> Call[Any]:
    return derive([], functools.partial(fn, value), _WHAT)


def _following(fn: Callable[[Any], Operation[Any]], value: object) -> Operation[Any]:
    if not isinstance(following := fn(value), Operation):
        raise TypeError(f"the function given to then returned {following!r}. For a value, use map.")
    return following


def _proceed(fn: Callable[[Any], Operation[Any]], value: object, patient: bool) -> Call[Any]:
    return _following(fn, value)._start(patient)


def _both(left: Operation[Any], right: Operation[Any], _: object, patient: bool) -> Call[Any]:
    calls = left._start(patient), right._start(patient)
    return derive(calls, lambda: (calls[0].result(), calls[1].result()), _WHAT)
