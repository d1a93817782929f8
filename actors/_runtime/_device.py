"""A device as the registry knows it: its options, its services and its threads."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, Protocol

import attrs

from gpuactors._native import Failure

from .._core import _failures, _notifier, _waits
from .._core._call import Call
from .._core._failures import Failed, Record
from .._core._task import CHORE, Task
from .._core._waits import Party
from .._errors import DeviceFaultError
from .._ids import DeviceId, ServiceId
from .._service import Stage
from .._target import Kind
from ._channel import ChannelSlot
from ._entry import CLOSED, DRAINING, Slot
from ._locks import Lock, LockSlot
from ._runner import Runner

OnFull = Literal["wait", "raise"]
DEFAULT_MAX_PENDING = 4096

_sequence = itertools.count()


class Hardware(Protocol):
    """Work that goes on after it has left the runner. Any thread may call this."""

    def quiesce(self) -> None:
        """Wait for all of it. Only the owner of the device calls this."""

    def idle_mark(self) -> int:
        """A count that grows with the work it is given, or -1 while any is unfinished."""

    def failures(self, sender: int) -> Iterable[tuple[int, Failure]]:
        """When each unobserved command of that thread failed, and how."""

    def abandon(self, failure: Failure) -> None:
        """End the calls of all unfinished work."""


class Device:
    """Making one starts nothing, so the loser of a race to register it is simply dropped."""

    def __init__(self, device_id: DeviceId, kind: Kind, max_pending: int, on_full: OnFull) -> None:
        self.id = attrs.evolve(device_id)  # Its own copy: see `_drain.unregister`.
        self.kind: Kind = kind
        self.max_pending = max_pending
        self.on_full = on_full
        self.alarm: Call[None] = Call()  # Fails at a fault; succeeds when the device ends.
        self.lock = Lock(self.alarm)
        self.hardware: Hardware | None = None
        self.slots: dict[ServiceId, Slot] = {}
        self.runners: dict[object, Runner] = {}
        self.draining = False
        self.ended = False
        self.why_closed = "is closed. Make a new handle to start it afresh."
        self._built: dict[Slot, int] = {}
        self._threads: set[threading.Thread] = set()
        self._watched = False

    # Services and threads.

    def slot(self, service_id: ServiceId) -> Slot:
        """The registered slot, with its threads running. Its service may not be built yet."""
        if (slot := self.slots.get(service_id)) is None:
            made = (ChannelSlot if self.kind == "channel" else LockSlot)(self, service_id)
            if (slot := self.slots.setdefault(service_id, made)) is not made:
                self.runners.pop(made, None)
        # The flags are read after the insertion, so a drain either sees the slot or is seen here.
        if self.draining:
            slot.port.advance(DRAINING)
        _notifier.retain(self)
        if not self._watched:
            self._watched = True
            self.on_fault(self._report_fault)
        if self.ended:
            _notifier.release(self, 0)
        slot.runner.start()
        return slot

    def runner(self, key: object, name: str, run: Callable[[Task, Party], None]) -> Runner:
        return self.runners.get(key) or self.runners.setdefault(key, Runner(self, name, run))

    def adopt(self, thread: threading.Thread) -> None:
        self._threads.difference_update([t for t in self._threads.copy() if not t.is_alive()])
        self._threads.add(thread)

    def enrol(self, slot: Slot) -> None:
        self._built[slot] = next(_sequence)

    def remove(self, slot: Slot) -> None:
        self._built.pop(slot, None)
        if self.slots.get(slot.service_id) is slot:
            del self.slots[slot.service_id]
        if (helper := self.runners.pop(slot, None)) is not None:
            helper.mailbox.close()

    def closing_order(self) -> list[Slot]:
        """Upstream first, then newest first, and last of all the service that the rest use."""
        return sorted(self.slots.copy().values(), key=self.closing_rank)

    def closing_rank(self, slot: Slot) -> tuple[int, float]:
        last = getattr(slot.service_id.service_type, "_closes_last", False)
        group = 2 if last else 0 if slot.stage is Stage.UPSTREAM else 1
        return group, -self._built.get(slot, float("inf"))

    def runner_ended(self, runner: Runner, me: Party) -> None:
        """On a runner that was abandoned and has come unstuck: close what is left there."""
        for slot in self.closing_order():
            if slot.runner is runner and slot.port.state != CLOSED:
                task = Task(slot.finish, role=CHORE, blocking=False)
                task.slot = slot
                runner.run(task, me)

    # Failures.

    @property
    def fault(self) -> DeviceFaultError | None:
        failure = self.alarm._failure
        error = None if failure is None else _failures.error_of(failure)
        return error if isinstance(error, DeviceFaultError) else None

    def on_fault(self, hook: Callable[[DeviceFaultError], object]) -> None:
        def deliver(_: object) -> None:
            if (fault := self.fault) is not None:
                hook(fault)

        self.alarm.add_done_callback(deliver)

    def _report_fault(self, fault: DeviceFaultError) -> None:
        assert self.alarm._failure is not None
        for runner in self.runners.copy().values():
            runner.fail_pending(self.alarm._failure)
        _notifier.log.error("%s", fault)

    def quiesce(self) -> None:
        if (hardware := self.hardware) is not None:
            hardware.quiesce()

    def unobserved(self, sender: Party, before: int) -> tuple[list[Record], Failed | None]:
        """The sender's unobserved failures up to a time, and the first of them, to raise."""
        hardware = self.hardware
        commands = () if hardware is None else hardware.failures(sender.serial)
        records = itertools.starmap(Record.of_command, commands)
        return _failures.unobserved(sender, self, records, before)

    def raise_unobserved(self, sender: Party) -> None:
        _failures.raise_first(*self.unobserved(sender, time.monotonic_ns()))

    # Ending.

    def begin_drain(self, why: str | None = None) -> None:
        """Refuse sends from outside, without blocking."""
        if why is not None:
            self.why_closed = why
        self.draining = True
        for slot in self.slots.copy().values():
            slot.port.advance(DRAINING)
        for runner in self.runners.copy().values():
            runner.nudge()

    def idle_marks(self) -> list[int]:
        """Equal twice over, with no -1, only if the device did nothing in between."""
        hardware = self.hardware
        return [*self.queue_marks(), hardware.idle_mark() if hardware else 0]

    def queue_marks(self) -> list[int]:
        """The same for its runners and its lock alone."""
        marks = [runner.idle_mark() for runner in self.runners.copy().values()]
        return [*marks, self.lock.gate.idle_mark()]

    def running(self) -> Iterator[tuple[Party, Task]]:
        """Each call that is running on this device, with its thread."""
        for known in _waits.parties.valuerefs():
            if (party := known()) is not None and (innermost := party.task) is not None:
                yield from ((party, t) for t in innermost.enclosing() if t.slot.device is self)

    def abandon(self, failure: Failure) -> list[str]:
        """Fail every call that has not ended, and say what was left."""
        slots = self.closing_order()
        left = [_describe(slot) for slot in slots]
        self.ended = True
        # Mailboxes and locks watch the alarm: this fails what they hold, and all that comes later.
        self.alarm._reject(failure)
        for runner in self.runners.copy().values():
            runner.fail_pending(failure)
        for _, task in self.running():
            task.call._reject(failure)
        if (hardware := self.hardware) is not None:
            hardware.abandon(failure)
        for slot in slots:
            slot.closed._reject(failure)
            for generator in slot.generators.copy():
                generator.stopped._reject(failure)
        return left

    def end(self, timeout: float | None) -> None:
        """Stop the threads, and wait that long for them."""
        self.ended = True
        self.alarm._resolve(None)
        for runner in self.runners.copy().values():
            runner.mailbox.close()
        deadline = _waits.deadline_after(timeout)
        for thread in self._threads.copy() - {threading.current_thread()}:
            left = _waits.time_left(deadline)
            thread.join(None if left is None else min(left, threading.TIMEOUT_MAX))


def _describe(slot: Slot) -> str:
    stats = slot.stats()
    doing = (
        f"running {stats.running} for {stats.running_for:.1f} s" if stats.running else "not closed"
    )
    return f"{slot}: {doing}, with {stats.pending} messages waiting"
