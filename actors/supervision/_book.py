"""The parent's record of accepted requests: how many wait, which is overdue, and how each ends."""

from __future__ import annotations

import itertools
import math
import time

from .._errors import CancelledError
from .._failures import Failed, Record, detach
from .._ids import ServiceId
from ._ledger import FINISHED, RUNNING, Ledger
from ._link import Request
from ._wire import Op

USERS_OPS = Op.CALL, Op.EXPRESS, Op.BATCHED, Op.EXCLUSIVE
# Checking this often spares the sender of a call with a longer limit from waking the keeper.
_LONGEST_UNCHECKED = 0.5


class Book:
    """Any thread may enter a request or read. The keeper ends them, apart from express ones.

    Attributes:
        open: Requests that a child has yet to answer, in the order they were accepted.
        queue: Those among them whose senders still wait for room.
        next_check: No call can pass its limit before this time.
        check_now: Set by whoever enters a request that can.
    """

    def __init__(self, service_id: ServiceId, max_pending: int, in_order: bool) -> None:
        self.open: dict[int, Request] = {}
        self.queue: dict[int, Request] = {}
        self.next_check = math.inf
        self.check_now = False
        self.calls = self.failures = 0
        self.waited = self.ran = 0.0
        self._service_id = service_id
        self._max_pending = max_pending
        self._in_order = in_order
        self._serials = itertools.count(1)
        self._last_run = 0
        self._last_success = math.inf, 0.0  # When it started and ended.

    def number(self, request: Request, ledger: Ledger) -> None:
        # In this order, so that the serials on any one line only grow.
        request.line = ledger.lease()
        request.serial = next(self._serials)

    def requests(self) -> list[Request]:
        return list(self.open.copy().values())

    def pending(self, ledger: Ledger) -> int:
        return max(len(self.open) - len(self.queue) - ledger.count_started(), 0)

    def is_full(self, ledger: Ledger) -> bool:
        return len(self.open) >= self._max_pending and (
            bool(self.queue) or self.pending(ledger) >= self._max_pending
        )

    def admit(self, ledger: Ledger) -> None:
        room = self._max_pending - self.pending(ledger)
        for request in itertools.islice(self.queue.copy().values(), max(room, 0)):
            self._let_go(request)

    def _let_go(self, request: Request) -> None:
        if request.admission is not None:
            self.queue.pop(request.serial, None)
            request.admission._settle(None, None)

    def overdue(self) -> list[Request]:
        """The calls that have passed their limits."""
        # First, so that a request which this misses asks for another check.
        self.next_check, self.check_now = math.inf, False
        now, late = time.monotonic(), []
        soonest = now + _LONGEST_UNCHECKED
        began, ended = self._last_success
        for request in self.requests():
            if (line := request.line) is None or line.state == FINISHED:
                continue
            since = line.started if line.state == RUNNING else now
            if self._in_order and since > began:
                since = max(since, ended)  # Until then its device work was waiting its turn.
            if since + request.limit <= now:
                late.append(request)
            soonest = min(soonest, since + request.limit)
        self.next_check = soonest
        return late

    def count(self, request: Request, run: int, succeeded: bool) -> None:
        """Add an answered request to the statistics."""
        line = request.line
        if line is None or line.state != FINISHED or request.op not in USERS_OPS:
            return
        started, ended = line.started, line.ledger.ended[line.index]
        if succeeded:
            self._last_success = started, ended
        if request.op != Op.BATCHED or run != self._last_run:
            self.calls += 1
            self.waited += started - request.sent_at
            self.ran += ended - started
        self._last_run = run

    def retire(self, request: Request) -> None:
        self.open.pop(request.serial, None)
        request.parcel = request.line = None
        self._let_go(request)

    def succeed(self, request: Request, value: object) -> None:
        self._close(request)
        request._settle(value, None)

    def fail(self, request: Request, error: BaseException) -> None:
        site = f", submitted at {request.site[0]}:{request.site[1]}," if request.site else ""
        what = f"the call of {request.name} on {self._service_id}{site}"
        record = Record(detach(error), what, self)
        line = request.line
        asked = line is not None and line.ledger.cancelled[line.index]
        del line
        self._close(request)
        if request._done() or request.op not in USERS_OPS:
            record.observe()
        elif asked and isinstance(error, CancelledError):
            self.failures += 1
            record.observe()
        else:
            self.failures += 1
            if request.sender is not None:
                record.file(request.sender)
            if request.site:
                record.report()
        request._settle(None, Failed(error, record))

    def _close(self, request: Request) -> None:
        request._start()  # So that a cancel cannot get in ahead of the outcome.
        self.retire(request)
