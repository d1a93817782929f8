"""The thread that starts each child, reads its answers, and replaces it when it is lost."""

from __future__ import annotations

import copy
import functools
import math
import os
import select
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from .._core import _notifier
from .._core._call import Call
from .._core._inspection import detach, is_instance, text_of
from .._core._task import never_iterated
from .._errors import ClosedError, DeviceFaultError, WorkerLostError
from .._ids import ServiceId
from .._lifecycle import _exit
from .._runtime._device import OnFull
from .._target import HandleStats, Health
from . import _process
from ._codec import Codec, SentClass
from ._connection import Connection, Request
from ._remote import caused_by, summary_of, unpack_error
from ._requests import USERS_OPS, PendingRequests, load_answer
from ._shortage import FIRST_START_PATIENCE, RESTART_PATIENCE, outlast, shortage_behind
from ._status import LOADING, RUNNING, WAITING, StatusTable
from ._wire import DONT_WAIT, EMPTY, Op, Packet, Payload, receive

if TYPE_CHECKING:
    from ._supervisor import Supervisor

# The pause before a restart doubles with each child in a row that completes no call.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# With no limit on restarts, a service that can no longer be built must still end its calls.
_MOST_FAILED_BUILDS = 5
# A forked process can hold the socket open, so its closing is not the only sign of a death.
_POLL_SECONDS = 0.2
# Nothing announces that a call has started, which makes room, or that the kernel has some again.
_SHORT_POLL_SECONDS = 0.01
# How long a child that has closed its service, or its socket, may take to exit.
_EXIT_PATIENCE = 10.0
# How many answers to read, or requests to send, before looking at everything else.
_BURST = 64
_MOST_CLASSES_A_PACKET = 2048
# The status table has max_pending rows, up to a point, and spares for calls that pass that limit.
_MOST_ROWS, _SPARE_ROWS = 1 << 24, 1 << 20


@attrs.frozen(kw_only=True)
class Settings:
    restarts: int | None
    run_limit: float
    start_limit: float
    max_pending: int
    on_full: OnFull
    threads: int
    owned: bool
    build: Callable[..., Any] | None

    def patience(self, default: float) -> float:
        """How long a start waits for a shortage to pass."""
        return default if self.start_limit == math.inf else self.start_limit


class ChildMonitor:
    """Other threads use the methods above `run` and set `exiting`; the rest they only read.

    Attributes:
        connection: To the current child or the next. None once it has all ended.
        cause: What ended the last child, until another is serving.
        ready: Ends when the first child has built the service.
        closed: Ends when the last child has gone.
        exiting: Whether a close is coming, so that a lost child is replaced only for a call.
    """

    def __init__(
        self,
        service_id: ServiceId,
        settings: Settings,
        start_payloads: tuple[Payload, Payload],
        dead_classes: list[SentClass],
        owner: Callable[[], Supervisor | None],
    ) -> None:
        """`owner` is a weak reference. The service closes when that dies."""
        self.ready: Call[None] = Call()
        self.closed: Call[None] = Call()
        self.ready._start()
        self.closed._start()
        self.requests = PendingRequests(service_id, settings.max_pending, settings.threads)
        self.closing = self.killed = self.exiting = False
        self.closes_at_exit = self._runs_close = True
        self.restarts = 0
        self.cause: BaseException | None = None
        self.utilities: bytes | str = "it has not been built"
        self.fault_hooks: list[Callable[[Any, int], object]] = []
        self.last_fault: tuple[DeviceFaultError, int] | None = None  # And which child had it.
        self.why_closed = "is closed. Supervise it again to start afresh."
        self._name = str(service_id)
        self._settings = settings
        self._start_payloads: tuple[Payload, ...] = start_payloads
        self._dead_classes = dead_classes
        self._owner = owner
        self._starter = _process.ChildStarter()
        self._quick_losses = self._failed_builds = 0
        self._calls_before = self._successes_before = 0  # Those of earlier children.
        self._short_until: float | None = None  # While builds fail of a shortage: when to give up.
        self._close_request: Request | None = None
        self._flushed = self._built = self._was_short = False
        self._loss: BaseException | None = None
        self._late: list[Request] = []
        self.connection: Connection | None = None
        self._connect(StatusTable.create(min(settings.max_pending, _MOST_ROWS) + _SPARE_ROWS))

    def wake(self) -> None:
        if (connection := self.connection) is not None:
            connection.wake()

    def refusal(self) -> BaseException:
        cause = self.cause if self.connection is None else None
        return caused_by(ClosedError(f"{self._name} {self.why_closed}"), cause)

    def status_table(self) -> StatusTable:
        """Raises if no request may be entered."""
        if self.closing or (connection := self.connection) is None:
            raise self.refusal()
        return connection.status_table

    def post(self, request: Request) -> None:
        """Accept a request, or raise. One that awaits room is sent when there is some."""
        requests = self.requests
        requests.number(request, self.status_table())
        try:
            request.on_cancel = self._note_cancel
            requests.open[request.serial] = request
            # Both are read after the entry, so a close or a restart sees it or is seen here.
            if self.closing and request.cancel():
                raise self.refusal()
            if request.admission is not None:
                requests.queue[request.serial] = request
                self.wake()
            elif (connection := self.connection) is not None:
                connection.post(request)
                if request.sent_at + request.limit < requests.next_check:
                    requests.check_now = True
                    connection.wake()
        except BaseException:
            cancelled, connection = request.cancel(), None
            if self.connection is None:
                requests.retire(request)
            elif cancelled:
                self._note_cancel(request)  # Ctrl-C may have come before it had `on_cancel`.
            raise

    def post_flush(self) -> Request:
        request = Request.of(Op.FLUSH, EMPTY, "a flush", self._settings.run_limit)
        self.post(request)
        return request

    def _note_cancel(self, request: Request) -> None:
        if request.serial in self.requests.open:
            self.requests.cancelled.append(request)
            self.wake()

    def begin_close(self) -> Call[None]:
        self.closing = True
        self.wake()
        return self.closed

    def close_unasked(self) -> None:
        """For the exit, or a dropped handle, which `close_at_exit(False)` covers as well."""
        if not self.closing:
            self._runs_close = self.closes_at_exit
            self.begin_close()

    def kill(self) -> Call[None]:
        self.killed = True
        return self.begin_close()

    def stats(self) -> HandleStats:
        requests, connection, cause, now = (
            self.requests,
            self.connection,
            self.cause,
            time.monotonic(),
        )
        health: Health = "healthy" if cause is None else "restarting"
        if self.closing or self.exiting:
            health = "closed" if connection is None else "closing"
        started, running = min(
            (
                (row.started, request.name)
                for request in requests.requests()
                if (row := request.row) and row.state == RUNNING and request.op in USERS_OPS
            ),
            default=(now, None),
        )
        return HandleStats(
            health=health,
            fault=cause if is_instance(cause, DeviceFaultError) else None,
            pending=0 if connection is None else requests.pending(connection.status_table),
            running=running,
            running_for=max(now - started, 0.0),
            calls=requests.calls,
            failures=requests.failures,
            wait_time=requests.waited,
            run_time=requests.ran,
        )

    def run(self) -> None:
        """The thread's whole life."""
        try:
            while self._live_once():
                pass
        except BaseException as error:
            lacking = shortage_behind(error)
            why = (
                f"there was a shortage of {lacking}" if lacking else "its process could not be run"
            )
            self._give_up(why, detach(error))
            if self.ready._done():
                _log(f"{self._name} is closed", error)
        finally:
            self._end()

    def _end(self) -> None:
        self.closing, self.connection, self._start_payloads = True, None, ()
        try:
            self.requests.release_cancelled(None)
            for request in self.requests.requests():
                self.requests.fail(request, self.refusal())
        finally:
            self.ready._fail(self.refusal() if self.cause is None else self.cause)
            close_request = self._close_request
            failure = (
                close_request._verdict()
                if close_request is not None and close_request._done()
                else None
            )
            if failure is None or self.killed:
                self.closed._resolve(None)
            else:
                self.closed._fail(failure, f"closing {self._name}")

    # From one child to the next.

    def _connect(self, status_table: StatusTable) -> None:
        connection = Connection(status_table)
        start_payloads = [
            Request.of(op, payload, "the constructor")
            for op, payload in zip((Op.SETUP, Op.BUILD), self._start_payloads, strict=True)
        ]
        # A backlog holds senders off the socket until the older requests are ahead of them.
        placeholder = Request.of(Op.FLUSH, EMPTY, "nothing")
        placeholder.payload = None
        connection.backlog.append(placeholder)
        self.connection = connection
        accepted = [request for request in self.requests.requests() if not request.awaits_room]
        connection.backlog.extendleft(reversed([*start_payloads, *accepted]))

    def _is_wanted(self) -> bool:
        """Whether there is a use for a child that has yet to build its service."""
        if self.killed:
            return False
        return not self.closing or not self.ready._done() or self.requests.has_unstarted_calls()

    def _patience(self) -> float:
        first = not self.ready._done()
        return self._settings.patience(FIRST_START_PATIENCE if first else RESTART_PATIENCE)

    def _live_once(self) -> bool:
        """See one child through its life, and say whether there is to be another."""
        connection = self.connection
        assert connection is not None
        self._built = self._flushed = self._was_short = False
        self._loss, self._late = None, []
        self._calls_before, self._successes_before = self.requests.calls, self.requests.successes
        with connection.far_end as main, connection.direct.far_end as direct:
            ends = main.fileno(), direct.fileno(), connection.status_table.file.fd
            child = outlast(lambda: self._starter.start(*ends), self._patience(), self._is_wanted)
        try:
            if self._watch(connection, child):
                self._await_exit(child)
        finally:
            ended = child.stop()
        self._read_direct(connection)
        while self._read(connection):
            pass
        if self.killed or (self._close_request is not None and self._close_request._done()):
            return False
        if not self._built and not self._is_wanted():
            self.requests.settle_without_child()
            return False
        if (loss := self._loss) is None:
            loss = WorkerLostError(f"the process of {self._name} ({child.pid}) {ended}")
        if self._may_outlast_shortage():
            return self._prepare_next(connection.status_table, _FIRST_PAUSE)
        return self._recover(connection.status_table, loss)

    def _await_exit(self, child: _process.ChildProcess) -> None:
        deadline = time.monotonic() + _EXIT_PATIENCE
        while not child.has_ended() and not self.killed and time.monotonic() < deadline:
            time.sleep(0.002)

    def _may_outlast_shortage(self) -> bool:
        """Whether the build is to be tried again, at no cost in restarts."""
        now = time.monotonic()
        if not self._was_short:
            self._short_until = None
            return False
        self._short_until = self._short_until or now + self._patience()
        return now < self._short_until

    def _recover(self, status_table: StatusTable, loss: BaseException) -> bool:
        fault = loss if type(loss) is DeviceFaultError else None
        if fault is not None:
            self.last_fault = fault, self.restarts
        self.cause, child = loss, self.restarts
        had_success = self.requests.successes > self._successes_before
        self._quick_losses = 1 if had_success else self._quick_losses + 1
        self._failed_builds = 0 if self._built else self._failed_builds + 1
        if not self.ready._done():
            self._give_up("it could not be built", loss)
            return False
        if (most := self._settings.restarts) is None:
            again = self._failed_builds < _MOST_FAILED_BUILDS
        else:
            again = self.restarts < most
        if not again or self._close_request is not None or not self._is_wanted():
            self._give_up(f"it failed after {self.restarts} restarts", loss)
            again, self.connection, outlook = False, None, "is closed"
        else:
            self.restarts += 1
            outlook = "restarts only for a call" if self._is_ending() else "is restarting"
        _log(f"{self._name} {outlook}", loss)
        if fault is not None:
            for hook in self.fault_hooks.copy():
                _notifier.defer(functools.partial(hook, _copy_of(fault), child))
        self._fail_started(loss)
        pause = min(_FIRST_PAUSE * 2 ** min(self._quick_losses - 1, 32), _LONGEST_PAUSE)
        return again and self._prepare_next(status_table, pause)

    def _give_up(self, why: str, cause: BaseException) -> None:
        self.cause = cause
        self.why_closed = f"is closed, as {why}: {summary_of(cause)}"
        self.closing = True

    def _fail_started(self, loss: BaseException) -> None:
        for request in self.requests.requests():
            if (row := request.row) is None:
                continue  # Its caller has just read the answer.
            if row.state == LOADING:
                # Once may be chance. A call whose unpickling kills must not take every restart.
                request.deaths += 1
                row.status_table.state[row.index] = WAITING
            if row.state >= RUNNING or request.deaths > 1 or request in self._late:
                request.lost = True
                self.requests.fail(request, self._error_for(request, loss))
            elif request._done():
                self.requests.retire(request)

    def _error_for(self, request: Request, loss: BaseException) -> BaseException:
        if request in self._late:
            return self._too_long(request)
        if self._late:
            return WorkerLostError(f"{request.name} was stopped with its process: {loss}")
        return _copy_of(loss)

    def _too_long(self, request: Request) -> TimeoutError:
        what, limit = f"{request.name} on {self._name}", f"its limit of {request.limit:g} s"
        if (row := request.row) is not None and row.state < RUNNING:
            return TimeoutError(
                f"{what} did not start within {limit}, so its process was killed. That was "
                "stopped or stuck, or still loading the call's arguments and their imports."
            )
        return TimeoutError(f"{what} ran past {limit}, so its process was killed")

    def _is_ending(self) -> bool:
        return self.closing or self.exiting or _exit.is_draining()

    def _prepare_next(self, status_table: StatusTable, pause: float) -> bool:
        """Back off, and say whether a child is still wanted. None is built only to be closed."""
        deadline = time.monotonic() + pause
        while not self.killed:
            self.requests.release_cancelled(None)
            if self._owner() is None:
                self.close_unasked()
            closing = self.closing
            if self.ready._done() and self._is_ending() and self.requests.settle_without_child():
                if closing:
                    break
            elif time.monotonic() >= deadline:
                outlast(lambda: self._connect(status_table), self._patience(), self._is_wanted)
                return True
            time.sleep(_SHORT_POLL_SECONDS)
        return False

    # While a child lives.

    def _watch(self, connection: Connection, child: _process.ChildProcess) -> bool:
        """Return when the child has closed its service, or is lost. True if it ends by itself."""
        requests, wakeup, direct = self.requests, connection.wakeup.fd, connection.direct
        poller = select.poll()
        poller.register(wakeup, select.POLLIN)
        poller.register(connection.socket, select.POLLIN)
        next_poll, writing, covering = 0.0, False, False
        start_by = time.monotonic() + self._settings.start_limit
        while not self.killed and self._loss is None:
            now = time.monotonic()
            unattended = not direct.is_attended(now)
            if unattended and direct.has_unread:
                self._read_direct(connection)
            if covering != (covering := unattended and bool(requests.open)):
                poller.register(direct.socket, select.POLLIN if covering else 0)
            if now >= next_poll:
                if child.has_ended():
                    return True
                if self._owner() is None:
                    self.close_unasked()
                next_poll = now + _POLL_SECONDS
            if requests.cancelled:
                requests.release_cancelled(connection)
            if self._dead_classes:
                self._forget_classes(connection)
            if requests.queue:
                requests.admit(connection)
            if self.closing and self._built and not self._wind_down(connection):
                return True
            if connection.backlog or writing:
                self._write(connection)
                writing = bool(connection.backlog)
                poller.modify(connection.socket, select.POLLIN | (select.POLLOUT if writing else 0))
            if not self._built:
                if not self._is_wanted():
                    return False
                if now >= start_by:
                    self._loss = self._too_slow_to_start()
                    return False
            elif (requests.check_now or now >= requests.next_check) and (
                late := requests.overdue()
            ):
                self._late, self._loss = late, self._too_long(late[0])
                return False
            until = min(next_poll, requests.next_check if self._built else start_by)
            wait = min(until - now, _SHORT_POLL_SECONDS if requests.queue else _POLL_SECONDS)
            for fd, events in poller.poll(max(wait, 0) * 1000):
                if fd == wakeup:
                    os.eventfd_read(wakeup)
                elif fd == direct.socket.fileno():
                    if events & select.POLLHUP:
                        return True
                    self._read_direct(connection)
                elif events & ~select.POLLOUT and not self._read_some(connection):
                    return True
        return not self.killed and not is_instance(self._loss, DeviceFaultError)

    def _too_slow_to_start(self) -> TimeoutError:
        return TimeoutError(
            f"{self._name} was not built within its start_limit of "
            f"{self._settings.start_limit:g} s, so its process was killed"
        )

    def _forget_classes(self, connection: Connection) -> None:
        dead = self._dead_classes
        numbers = [dead.pop().number for _ in range(min(len(dead), _MOST_CLASSES_A_PACKET))]
        connection.backlog.append(
            Request.of(Op.FORGET, Codec().pack(numbers), "forgetting classes")
        )

    def _wind_down(self, connection: Connection) -> bool:
        """Take the next step of closing, and say whether there is more to wait for."""
        if self._close_request is not None:
            return not self._close_request._done()
        limit = self._settings.run_limit
        if not self._flushed:
            self._flushed = True  # It sends the batches that are gathering.
            request = Request.of(Op.FLUSH, EMPTY, "a flush", limit)
        elif not self.requests.open:
            # The loss may have come just ahead of the drain. A rebuilt service that has run no
            # call has nothing to save, and its `close` might overwrite what the lost one saved.
            is_blank = self.restarts and self.requests.calls == self._calls_before
            is_draining = self.exiting or _exit.is_draining()
            payload = Codec().pack(self._runs_close and not (is_blank and is_draining))
            request = self._close_request = Request.of(Op.CLOSE, payload, "close", limit)
        else:
            return True
        self.requests.check_now = True
        self.requests.number(request, connection.status_table)
        self.requests.open[request.serial] = request
        connection.backlog.append(request)
        return True

    def _write(self, connection: Connection) -> None:
        for _ in range(min(len(connection.backlog), _BURST)):
            request = connection.backlog[0]
            try:
                if not connection.transmit(request):
                    return
            except OSError as error:
                if not request.serial:
                    raise
                self.requests.fail(request, error)
            connection.backlog.popleft()

    def _read_some(self, connection: Connection) -> bool:
        """Take the answers that are waiting, and say whether more can come."""
        for _ in range(_BURST):
            if (got := self._read(connection)) is None:
                return False
            if not got or not self.requests.open:
                break
        return True

    def _read_direct(self, connection: Connection) -> None:
        for packet in connection.direct.take_all():
            if packet.op == Op.RESULT and (request := self.requests.open.get(packet.serial)):
                self.requests.answer(request, packet)

    def _read(self, connection: Connection) -> bool | None:
        """Take one answer, and say whether there was one. None if there never will be."""
        try:
            packet = receive(connection.socket, DONT_WAIT)
        except BlockingIOError:
            return False
        if packet is None:
            return None
        if not packet.serial:
            self._take_notice(packet)
        elif (request := self.requests.open.get(packet.serial)) is not None:
            if packet.op == Op.KEPT:
                self._adopt(request, packet)
            else:
                self.requests.answer(request, packet)
        return True

    def _adopt(self, request: Request, packet: Packet) -> None:
        """End a call that has returned a generator."""
        self.requests.count(request, packet.extra, True)
        if (owner := self._owner()) is None:
            self.requests.fail(
                request, ClosedError(f"{self._name} was dropped, with its generators")
            )
            return
        items = owner.adopt(request)
        if request.site is None:
            self.requests.succeed(request, items)
        else:
            self.requests.fail(request, never_iterated(request.name))

    def _take_notice(self, packet: Packet) -> None:
        if packet.op == Op.CLOSING:
            self.closing = True
        elif packet.op == Op.RESULT:
            utilities, error = load_answer(packet, "utilities")
            self.utilities = utilities if isinstance(utilities, bytes | str) else text_of(error)
            self._built, self.cause = True, None
            self.requests.begin_child()
            self.ready._resolve(None)
        elif self._loss is None:
            # A first constructor's own shortage is its caller's to see at once.
            self._was_short = packet.op == Op.SHORTAGE and bool(packet.extra or self.restarts)
            self._loss = unpack_error(packet)


def pack_start(
    codec: Codec, service_id: ServiceId, args: object, settings: Settings
) -> tuple[Payload, Payload]:
    """What every child is sent first: how to import, and then what to build."""
    service = service_id.service_type
    setup = codec.pack((sys.argv, _process.module_files(), settings.threads))
    return setup, codec.pack_service(service, (service, service_id.device_id, args, settings.build))


def _copy_of(loss: BaseException) -> BaseException:
    """Each waiter adds its own frames to the exception that it raises."""
    if type(loss) not in (DeviceFaultError, WorkerLostError):
        text = f"the service could not be built again: {text_of(loss)}"
        return caused_by(WorkerLostError(text), loss)
    return caused_by(copy.copy(loss), loss.__cause__)


def _log(what: str, error: BaseException) -> None:
    text = summary_of(error)
    _notifier.defer(lambda: _notifier.log.error("%s after %s", what, text))
