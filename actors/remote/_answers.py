"""In a child: the calls of one request, from their start marks to their answers."""

from __future__ import annotations

import errno
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from gpuactors._native import CallBase

from .._core._call import Call
from .._lifecycle._exit import end_process
from .._runtime._entry import ServiceEntry
from .._runtime._runner import CLOSING
from ..wire._codec import is_constant, pack
from ..wire._exceptions import pack_outcome
from ..wire._packets import send_payload
from ..wire._payload import NONE, Payload
from ._marks import Marks
from ._protocol import Op

# With nothing else to do, waiting this long for the device costs less than waking other threads.
_BRIEF_WORK = 200e-6
_NO_NUMBERS = 0, 0, 0, 0


class Responder:
    """The answering half of a connection. Any thread may use it.

    Attributes:
        issued: The replies that wait only for device work.
    """

    entry: ServiceEntry  # The service's, once that is built.
    has_next: Callable[[], bool]  # For the runner: whether another request is waiting.

    def __init__(self, connection: socket.socket, marks: Marks) -> None:
        self.connection, self.marks = connection, marks
        self.issued: dict[Reply, bool] = {}
        self._origin = CallBase()  # Tells whether this process is a fork.

    def send(
        self,
        op: int,
        payload: Payload = NONE,
        serial: int = 0,
        numbers: tuple[int, int, int, int] = _NO_NUMBERS,
    ) -> None:
        if self._origin._inherited:
            os._exit(0)  # A call forked, and its copy has returned.
        while True:
            try:
                return send_payload(self.connection, payload, op, serial, numbers)
            except ConnectionError:
                end_process(1)
            except OSError as error:
                if error.errno not in (errno.ETOOMANYREFS, errno.ENOBUFS):
                    raise
            time.sleep(0.01)

    def die_if_faulted(self, seen_as: BaseException | None = None) -> None:
        """Pass on the results that were complete before the fault. The parent settles the rest."""
        device = self.entry.device
        if device.fault_call._done() and (fault := device.fault) is not None:
            try:
                for reply in self.issued.copy():
                    if all(call._succeeded for call in reply.calls):
                        reply.send_issued()
                fault.__cause__ = seen_as
                self.send(Op.LOST, pack_outcome("the device", None, fault))
            finally:
                end_process(1)


class MarkedCall(Call[Any]):
    """A call that keeps its row of the marks.

    Attributes:
        reply_to: The payload that brought it, or one with the same classes.
        device_work: What must end before it does, once its function has returned.
    """

    reply: Reply
    row: int
    name, reply_to = "a call", NONE
    has_started = False
    device_work: CallBase | None = None

    @property
    def _cancel_requested(self) -> bool:
        return bool(self.reply.responder.marks.cancelled[self.row])

    def _start(self) -> bool:
        return self.reply.start(self) and super()._start()

    def _follow(self, leader: CallBase, /) -> None:
        self.device_work = leader
        super()._follow(leader)


class Reply:
    """To one request. Results are copied on the thread that ran it, before any later call."""

    def __init__(self, responder: Responder, serial: int, op: int) -> None:
        self.responder, self.serial, self.op = responder, serial, op
        self.calls: list[MarkedCall] = []
        self._started_at = self._size = 0

    def add_call(self, row: int) -> MarkedCall:
        call = MarkedCall()
        call.reply, call.row = self, row
        self.calls.append(call)
        return call

    def start(self, call: MarkedCall) -> bool:
        self.responder.die_if_faulted()  # The next child will run it.
        if call.has_started:  # An item that runs again, alone, and so has a limit of its own.
            self._await_device()
            self._send(Op.SOME_ROWS)
            self._size = 1
        elif self.responder.marks.start(call.row):
            call.has_started = True
            self._size += self.op == Op.BATCH
        else:
            return False
        self._started_at = time.monotonic_ns()
        return True

    def finish(self) -> None:
        """Answer, now that the function has returned. Only constants can wait for device work."""
        responder, last = self.responder, None
        for call in self.calls:
            if call.device_work is not None and not call._done():
                last = call
        if last is not None and all(is_constant(call._value) for call in self.calls):
            assert last.device_work is not None
            has_next = responder.has_next()
            if has_next or not last.device_work._wait(_BRIEF_WORK):
                responder.issued[self] = True
                if not has_next:  # Otherwise the next answer says as much.
                    responder.send(Op.ISSUED, NONE, self.serial)
                responder.marks.finish_with(last, self._started_at)
                last._notify(self.send_issued)
                return
        if last is not None:
            self._await_device()
        self._send(Op.ROWS)

    def send_issued(self) -> None:
        if self.responder.issued.pop(self, False):
            self._await_device()
            self._send(Op.ROWS)

    def send_item(self, item: object) -> None:
        """Answer a step that has ended, and mark the start of the next."""
        (call,) = self.calls
        self._send_packet(
            Op.ITEM, pack((item, None), f"an item of {call.name}", None, call.reply_to)
        )
        self._started_at = self.responder.marks.started[call.row] = time.monotonic_ns()

    def send_kept(self) -> None:
        self._await_device()
        self.calls = []
        self._send_packet(Op.KEPT, NONE)

    def _await_device(self) -> None:
        for call in self.calls:
            if call.device_work is not None:
                call.device_work._wait(None)  # Its waiter polls, and so hears sooner.
                call._wait(None)

    def _send(self, op: int) -> None:
        """Answer the calls that have ended."""
        calls, self.calls = self.calls, []
        outcomes: list[tuple[int, Any]] = []
        for call in calls:
            if call._done():
                if (error := call._verdict()) is not None:
                    self.responder.die_if_faulted(error)
                outcomes.append(
                    (call.row, pack_outcome(call.name, call._value, error, call.reply_to))
                )
            elif op == Op.SOME_ROWS:
                self.calls.append(call)
        try:
            if self.op != Op.BATCH and outcomes:
                self._send_packet(Op.OUTCOME, outcomes[0][1])
            else:
                self._send_packet(op, pack([(row, one.bare()) for row, one in outcomes], "rows"))
        except OSError as error:  # A large answer needs a descriptor, and this needs none.
            if op == Op.SOME_ROWS:
                self.calls = calls
            else:
                self._send_packet(Op.OUTCOME, pack_outcome("a call", None, error))

    def _send_packet(self, op: int, payload: Payload) -> None:
        responder, started_at = self.responder, self._started_at
        if responder.entry.state.phase >= CLOSING:
            responder.send(Op.CLOSING)  # Ahead of the answer, so that its reader finds it so.
        is_counted = started_at and self.op < Op.STOP
        ran = time.monotonic_ns() - started_at if is_counted else -1
        peak = responder.entry.device.peak_bytes()
        responder.send(op, payload, self.serial, (ran, -1 if peak is None else peak, self._size, 0))
        self._size = 0
