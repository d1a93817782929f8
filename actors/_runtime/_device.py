"""A device as the registry knows it: its options, its services and its threads."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, Protocol

import attrs

from gpuactors._native import NativeError

from .._core import _failures, _notifier, _waits
from .._core._call import Call
from .._core._failures import StoredError, UnreadError
from .._core._task import ClosingTask, Task
from .._core._waits import RunningTask, ThreadState
from .._errors import DeviceFaultError
from .._ids import DeviceId, ServiceId
from .._service import Stage
from .._target import Kind
from ._channel import ChannelEntry
from ._entry import CLOSED, DRAINING, ServiceEntry
from ._locks import Lock, LockEntry
from ._runner import Runner

OnFull = Literal["wait", "raise"]
DEFAULT_MAX_PENDING = 4096

_sequence = itertools.count()


class BackgroundWork(Protocol):
    """Work that goes on after it has left the runner. Any thread may call this."""

    def quiesce(self) -> None:
        """Wait for all of it. Only the owner of the device calls this."""

    def idle_mark(self) -> int:
        """A count that grows with the work it is given, or -1 while any is unfinished."""

    def failures(self, sender: int) -> Iterable[tuple[int, NativeError]]:
        """When each unobserved command of that thread failed, and how."""

    def abandon(self, failure: NativeError) -> None:
        """End the calls of all unfinished work."""


class Device:
    """Making one starts nothing, so the loser of a race to register it is simply dropped."""

    def __init__(self, device_id: DeviceId, kind: Kind, max_pending: int, on_full: OnFull) -> None:
        self.id = attrs.evolve(device_id)  # Its own copy: see `_drain.unregister`.
        self.kind: Kind = kind
        self.max_pending = max_pending
        self.on_full = on_full
        self.fault_call: Call[None] = Call()  # Fails at a fault; succeeds when the device ends.
        self.lock = Lock(self.fault_call)
        self.background_work: BackgroundWork | None = None
        self.entries: dict[ServiceId, ServiceEntry] = {}
        self.runners: dict[object, Runner] = {}
        self.draining = False
        self.ended = False
        self.why_closed = "is closed. Make a new handle to start it afresh."
        self._built: dict[ServiceEntry, int] = {}
        self._threads: set[threading.Thread] = set()
        self._watched = False

    # Services and threads.

    def entry(self, service_id: ServiceId) -> ServiceEntry:
        """The registered slot, with its threads running. Its service may not be built yet."""
        if (entry := self.entries.get(service_id)) is None:
            made = (ChannelEntry if self.kind == "channel" else LockEntry)(self, service_id)
            if (entry := self.entries.setdefault(service_id, made)) is not made:
                self.runners.pop(made, None)
        # The flags are read after the insertion, so a drain either sees the slot or is seen here.
        if self.draining:
            entry.state.advance(DRAINING)
        _notifier.retain(self)
        if not self._watched:
            self._watched = True
            self.on_fault(self._report_fault)
        if self.ended:
            _notifier.release(self, 0)
        entry.runner.start()
        return entry

    def runner(self, key: object, name: str, run: Callable[[Task, ThreadState], None]) -> Runner:
        return self.runners.get(key) or self.runners.setdefault(key, Runner(self, name, run))

    def adopt(self, thread: threading.Thread) -> None:
        self._threads.difference_update([t for t in self._threads.copy() if not t.is_alive()])
        self._threads.add(thread)

    def enrol(self, entry: ServiceEntry) -> None:
        self._built[entry] = next(_sequence)

    def remove(self, entry: ServiceEntry) -> None:
        self._built.pop(entry, None)
        if self.entries.get(entry.service_id) is entry:
            del self.entries[entry.service_id]
        if (helper := self.runners.pop(entry, None)) is not None:
            helper.mailbox.close()

    def closing_order(self) -> list[ServiceEntry]:
        """Upstream first, then newest first, and last of all the service that the rest use."""
        return sorted(self.entries.copy().values(), key=self.closing_rank)

    def closing_rank(self, entry: ServiceEntry) -> tuple[int, float]:
        last = getattr(entry.service_id.service_type, "_closes_last", False)
        group = 2 if last else 0 if entry.stage is Stage.UPSTREAM else 1
        return group, -self._built.get(entry, float("inf"))

    def runner_ended(self, runner: Runner, me: ThreadState) -> None:
        """On a runner that was abandoned and has come unstuck: close what is left there."""
        for entry in self.closing_order():
            if entry.runner is runner and entry.state.phase != CLOSED:
                runner.run(ClosingTask(entry.finish, entry), me)

    # Failures.

    @property
    def fault(self) -> DeviceFaultError | None:
        failure = self.fault_call._failure
        error = None if failure is None else _failures.error_of(failure)
        return error if isinstance(error, DeviceFaultError) else None

    def on_fault(self, hook: Callable[[DeviceFaultError], object]) -> None:
        def deliver(_: object) -> None:
            if (fault := self.fault) is not None:
                hook(fault)

        self.fault_call.add_done_callback(deliver)

    def _report_fault(self, fault: DeviceFaultError) -> None:
        assert self.fault_call._failure is not None
        for runner in self.runners.copy().values():
            runner.fail_pending(self.fault_call._failure)
        _notifier.log.error("%s", fault)

    def quiesce(self) -> None:
        if (background_work := self.background_work) is not None:
            background_work.quiesce()

    def unobserved(
        self, sender: ThreadState, before: int
    ) -> tuple[list[UnreadError], StoredError | None]:
        """The sender's unobserved failures up to a time, and the first of them, to raise."""
        background_work = self.background_work
        commands = () if background_work is None else background_work.failures(sender.serial)
        records = itertools.starmap(UnreadError.of_command, commands)
        return _failures.unobserved(sender, self, records, before)

    def raise_unobserved(self, sender: ThreadState) -> None:
        _failures.raise_first(*self.unobserved(sender, time.monotonic_ns()))

    # Ending.

    def begin_drain(self, why: str | None = None) -> None:
        """Refuse sends from outside, without blocking."""
        if why is not None:
            self.why_closed = why
        self.draining = True
        for entry in self.entries.copy().values():
            entry.state.advance(DRAINING)
        for runner in self.runners.copy().values():
            runner.nudge()

    def idle_marks(self) -> list[int]:
        """Equal twice over, with no -1, only if the device did nothing in between."""
        background_work = self.background_work
        return [*self.queue_marks(), background_work.idle_mark() if background_work else 0]

    def queue_marks(self) -> list[int]:
        """The same for its runners and its lock alone."""
        marks = [runner.idle_mark() for runner in self.runners.copy().values()]
        return [*marks, self.lock.fair_lock.idle_mark()]

    def running(self) -> Iterator[tuple[ThreadState, RunningTask]]:
        """Each call that is running on this device, with its thread."""
        for known in _waits.thread_states.valuerefs():
            if (thread_state := known()) is not None and (
                innermost := thread_state.task
            ) is not None:
                yield from (
                    (thread_state, t) for t in innermost.enclosing() if t.entry.device is self
                )

    def abandon(self, failure: NativeError) -> list[str]:
        """Fail every call that has not ended, and say what was left."""
        entries = self.closing_order()
        left = [_describe(entry) for entry in entries]
        self.ended = True
        # Mailboxes and locks watch the alarm: this fails what they hold, and all that comes later.
        self.fault_call._reject(failure)
        for runner in self.runners.copy().values():
            runner.fail_pending(failure)
        for _, task in self.running():
            task.call._reject(failure)
        if (background_work := self.background_work) is not None:
            background_work.abandon(failure)
        for entry in entries:
            entry.closed._reject(failure)
            for generator in entry.generators.copy():
                generator.stopped._reject(failure)
        return left

    def end(self, timeout: float | None) -> None:
        """Stop the threads, and wait that long for them."""
        self.ended = True
        self.fault_call._resolve(None)
        for runner in self.runners.copy().values():
            runner.mailbox.close()
        deadline = _waits.deadline_after(timeout)
        for thread in self._threads.copy() - {threading.current_thread()}:
            left = _waits.time_left(deadline)
            thread.join(None if left is None else min(left, threading.TIMEOUT_MAX))


def _describe(entry: ServiceEntry) -> str:
    stats = entry.stats()
    doing = (
        f"running {stats.running} for {stats.running_for:.1f} s" if stats.running else "not closed"
    )
    return f"{entry}: {doing}, with {stats.pending} messages waiting"
