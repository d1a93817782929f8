"""What every buffer, kernel and client of one open device shares. Any thread may use it."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
from collections.abc import Iterable
from typing import Any

from gpuactors import _native

from ....actors import Call, DeviceFaultError, DeviceId
from ....actors.lowlevel import (
    ServiceEntry,
    UnreadError,
    claim_first,
    notifier,
    tasks,
    this_thread,
    wait,
)
from ...backend._protocol import CPU, Backend, Library
from .._memory._buffer import Buffer
from . import _frameworks
from ._overdraft import current_overdraft
from ._refusals import ErrorCode
from ._work import FENCE, Work


class _NonBlockingCall(Call[Any]):
    """The call of a sender that must not block: on a full mailbox it waits in line by itself."""

    __slots__ = ()


class _Fence(Call[None]):
    __slots__ = ("device", "found", "sender")
    device: Any
    sender: Any
    found: dict[None, Any]

    @property
    def _succeeded(self) -> bool:
        return False  # Only `_verdict` can tell.

    def _verdict(self) -> BaseException | None:
        if (error := super()._verdict()) is not None:
            return error
        if None not in self.found:
            # All waiters must get one answer, so nothing counts as observed until that is fixed.
            unobserved = self.device.unobserved(self.sender, _native.issued_at(self))
            claim_first(self.found.setdefault(None, unobserved)[0])
        first = self.found[None][1]
        return None if first is None else first.take()


class DeviceContext:
    """It is also the device's `BackgroundWork`, for the actor layer."""

    def __init__(
        self, entry: ServiceEntry, backend: Backend, policy: int, streams: int, batching: bool
    ) -> None:
        self.entry = entry
        self.backend = backend
        self.device_id: DeviceId = entry.service_id.device_id
        self.ordinal = backend.dlpack_device[1]
        self.is_host = backend.dlpack_device[0] == CPU
        self.shares_streams = backend.shares_streams
        self.queues = entry.kind == "channel"
        self.libraries: set[Library] = set()
        self.unused: collections.deque[Library] = collections.deque()
        self.client = _native.Client(
            backend.table,
            str(self.device_id),
            backend.memory,
            policy,
            streams,
            batching,
            entry.runner.mailbox,
            entry.state,
            self.queues,
            entry.runner,
            Call,
            Buffer,
            self._send_slowly,
            self.ordinal,
        )

    @property
    def fault(self) -> DeviceFaultError | None:
        return self.entry.device.fault

    @property
    def is_closed(self) -> bool:
        """Whether it takes no more work, because of a close or a fault."""
        return self.entry.closed.done() or self.entry.device.fault_call.done()

    @property
    def is_idle(self) -> bool:
        return -1 not in self.entry.device.idle_marks()

    def check_open(self) -> None:
        self.entry.admit(this_thread())

    def send(self, work: Work, *, patient: bool = True) -> Call[Any]:
        """Send it as one command. Unless `patient`, wait neither for room nor for its issue.

        Another library's array cannot wait in a mailbox, since its owner may use it on the next
        line. So with one, this returns only once that library's streams wait for the command.
        """
        shared = [buffer for buffer in work.buffers if buffer._origin or buffer._exported]
        if any(buffer._exported for buffer in shared):
            _frameworks.follow_jax(self.backend)
        streams = _frameworks.streams_for(self.backend, shared) if shared else {}
        keep = (work.keep, streams) if work.keep or streams else None
        if shared and patient:
            # With no stream to hold the owner back by, only the end of the work will do.
            unknown = any(b._origin and not b._origin.follows_streams for b in shared)
            return self.hand_over(
                work.steps,
                list(streams),
                until_done=not self.shares_streams or unknown,
                keep=keep,
                replayed=work.replayed,
                timed=work.timed,
            )
        kind = None if patient else _NonBlockingCall
        call: Call[Any] = self.client.send(
            work.steps, keep, None, list(streams), work.replayed, work.timed, kind
        )
        return call

    def hand_over(
        self, steps: list[_native.Step], streams: list[int], *, until_done: bool, **details: Any
    ) -> Call[Any]:
        """Send a command and wait until it is issued, or done. Its failure is raised here."""
        issued = _native.CallBase(self.entry.runner)
        call: Call[Any] = self.client.send(steps, issued=issued, foreign=streams, **details)
        if not until_done:
            wait(issued, None)
        if until_done or issued._failure is not None:
            call.result()
        return call

    def fence(self, own: bool = False) -> Call[None]:
        """With `own`, it waits only for what this thread has sent."""
        fence: _Fence = self.client.send(
            [_native.Step(self.client, FENCE, (), int(own))], type=_Fence
        )
        fence.device, fence.sender, fence.found = self.entry.device, this_thread(), {}
        return fence

    def needs_fence(self, own: bool) -> bool:
        """False only if a fence would succeed at once. Asking takes no trip to the runner."""
        device, me = self.entry.device, this_thread()
        # In the order that work moves, so that none slips by.
        if -1 in device.queue_marks() or not self.client.has_ended(own):
            return True
        if me.failures and device.unobserved(me, time.monotonic_ns())[0]:
            return True
        return not self.entry.admits(me)

    def raise_refused(self, since: int) -> None:
        """Raise the first unobserved failure among the commands that this thread has issued."""
        failures = self.failures(_native.thread_serial())
        records = [UnreadError.of_command(*failure) for failure in failures if failure[0] >= since]
        if records and (error := records[0].error) is not None:
            claim_first(records)
            raise error

    def _send_slowly(self, call: Call[Any]) -> None:
        me = this_thread()
        if self.queues and me.runner is not self.entry.runner and self._overdraws(call):
            entry = self.entry
            if entry.runner.post(call, None, entry.state, entry.last_admitted_phase(me), False):
                raise entry.refusal()
        elif type(call) is not _NonBlockingCall or me.task is not None:
            self.entry.send_command(call, self._issue)
        elif self.queues:
            self.entry.post(call, None, me)
        else:
            # Sending means taking the lock, so leave that to the device's helper.
            errand = tasks.Task(functools.partial(self._issue, call), role=tasks.INTERNAL)
            errand.entry = self.entry
            self.entry.post(errand.call, errand, me)
            errand.call.add_done_callback(functools.partial(self._end_if_unsent, call))

    def _overdraws(self, call: Call[Any]) -> bool:
        device = self.entry.device
        if device.on_full == "raise" or type(call) is _NonBlockingCall:
            return False
        overdraft = current_overdraft()
        return overdraft is not None and overdraft.takes_command(call, device.max_pending)

    def _end_if_unsent(self, call: Call[Any], errand: Call[Any]) -> None:
        if (error := errand.exception()) is not None:
            lost = self.entry.device.fault_call._failure
            call._reject(lost or _native.NativeError("ClosedError", [str(error)]))

    def _issue(self, call: Call[Any]) -> None:
        if not self.client.issue(call):
            raise ErrorCode.STILL_QUEUED(
                "this runs inline, ahead of the queue, but uses a buffer whose allocation is still "
                "in the queue. Make the buffer before sending this call, or inside it."
            )

    def unload_unused(self) -> None:
        """Unloading may wait for the whole device, so it is done only where loading might too."""
        with contextlib.suppress(IndexError):
            while library := self.unused.popleft():
                with contextlib.suppress(KeyError):  # A close has unloaded it already.
                    self.libraries.remove(library)
                    library.unload()

    def close(self) -> None:
        self.client.quiesce()
        self.client.close()
        self.unused.extend(self.libraries.copy())
        self.unload_unused()
        failures, forgotten = self.client.failures()
        for _, when, failure in failures:
            UnreadError.of_command(when, failure).report()
        if forgotten:
            text = f"{forgotten} more commands on {self.device_id} failed, and nobody looked"
            notifier.defer(lambda: notifier.log.error(text))

    def quiesce(self) -> None:
        self.client.quiesce()

    def idle_mark(self) -> int:
        return self.client.idle_mark()

    def failures(self, sender: int) -> Iterable[tuple[int, _native.NativeError]]:
        return [(when, failure) for by, when, failure in self.client.failures()[0] if by == sender]

    def abandon(self, failure: _native.NativeError) -> None:
        self.libraries.clear()  # Kernels may still be running, so their code must stay loaded.
        self.client.abandon(failure)
