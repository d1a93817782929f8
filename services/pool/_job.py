"""One job, from `spawn` until its Call ends."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from gpuactors._native import Outcome
from gpuactors.actors import Call, CancelledError
from gpuactors.actors._internal import Party, blockers, derive, tasks

from ._schedule import Entry

if TYPE_CHECKING:
    from ._engine import Engine

T_co = TypeVar("T_co", covariant=True)
Memo = list[bytes]
"""Where the jobs of one map keep their function's pickle."""


@attrs.frozen(kw_only=True)
class Options:
    """What `Pool.options` sets. `device` is a key of the pool's report."""

    priority: float = 0
    device: str | None = None
    run_limit: float | None = None
    memory: int = 0


class PoolCall(Call[T_co]):
    """A Call that tells its owner of a cancellation, since the work may be in another process."""

    __slots__ = ()

    def cancel(self) -> bool:
        owner = self._owner
        never_starts = super().cancel()
        if owner is not None and not self._inherited:
            owner.cancelled()
        return never_starts


class Job(Entry):
    """Made by the sender; from then on, only the pool's threads write to it."""

    __slots__ = (
        *("attempts", "call", "device", "engine", "gate", "on_end", "options", "remote", "since"),
        *("devices_lost", "memo", "name", "task"),
    )

    def __init__(
        self,
        engine: Engine,
        options: Options,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        memo: Memo | None = None,
    ) -> None:
        super().__init__(options.priority, options.memory)
        self.engine = engine
        self.options = options
        self.memo = memo
        self.call: Call[Any] = PoolCall(self)
        self.task = tasks.Task(fn, args, kwargs)  # What `check_cancelled` finds.
        self.task.call = self.call
        self.name = self.task.name
        self.since = time.monotonic()  # When it began to wait, or to run.
        self.attempts = 0  # Those that count against its retries.
        self.devices_lost = 0  # Those that faulted under it for good.
        self.device: str | None = None  # Of the last attempt.
        self.gate: Call[Any] | None = None  # Ends once its arguments have.
        self.remote: Any = None  # Its attempt, while Dask has one.
        self.on_end: Callable[[Job], None] | None = None

    def __str__(self) -> str:
        return f"the job {self.name}"

    def needs(self) -> list[Call[Any]]:
        given = (*self.task.args, *self.task.kwargs.values())
        return [value for value in given if _is_call(value)]

    def fill_in(self) -> BaseException | None:
        """Replace its Call arguments, which have ended, with their results; or say why not."""
        for need in self.needs():
            if (error := need.exception()) is not None:
                return error
        task = self.task
        self.gate, self.since = None, time.monotonic()
        task.args = tuple(map(_value_of, task.args))
        task.kwargs = {name: _value_of(value) for name, value in task.kwargs.items()}
        return None

    def end(self, value: object, error: BaseException | None) -> None:
        """Settle its call, unless that has been done."""
        call = self.call
        # Nobody need be told of a cancellation that they asked for.
        news = error is not None and not (
            isinstance(error, CancelledError) and call._cancel_requested
        )
        what = f"{self} on {self.device or self.engine}" if news else None
        self.task.forget()
        if error is None:
            call._resolve(value)
        else:
            call._fail(error, what)
        on_end = self.on_end
        call._owner = self.gate = self.remote = self.on_end = None
        if on_end is not None:
            on_end(self)

    # As the owner of its call. Any thread may use these.

    def cancelled(self) -> None:
        self.engine.post(self.engine.withdraw, self)

    def blockers(self, call: Outcome) -> Iterable[Party | None]:
        gate = self.gate
        return self.engine.blockers(self) if gate is None else blockers(gate)


class Broadcast:
    """The owner of the call that stands for one job on each device."""

    def __init__(self, parts: dict[str, Call[Any]]) -> None:
        self._parts = parts

    def start(self) -> Call[dict[str, Any]]:
        whole: Call[dict[str, Any]] = PoolCall(self)
        whole._start()
        derive(list(self._parts.values()), lambda: self._gather(whole), "broadcast")
        return whole

    def cancelled(self) -> None:
        for part in self._parts.values():
            part.cancel()

    def blockers(self, call: Outcome) -> Iterable[Party | None]:
        return [party for part in self._parts.values() for party in blockers(part)]

    def _gather(self, whole: Call[dict[str, Any]]) -> None:
        parts = self._parts.items()
        if errors := {name: e for name, part in parts if (e := part.exception()) is not None}:
            group = BaseExceptionGroup(
                f"the broadcast failed on {', '.join(errors)}", [*errors.values()]
            )
            whole._fail(group, None if whole._cancel_requested else "a broadcast")
        else:
            whole._resolve({name: part.result() for name, part in parts})
        whole._owner = None


def _is_call(argument: object) -> bool:
    # `isinstance` would ask a proxy for its class, and so run user code under the pool's lock.
    return issubclass(type(argument), Call)


def _value_of(argument: Any) -> Any:
    return argument.result() if _is_call(argument) else argument
