"""The thread that starts each child, reads its answers, and replaces it when it is lost."""

from __future__ import annotations

import copy
import functools
import math
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .. import _notifier
from .._call import Call
from .._errors import ClosedError, DeviceFaultError, WorkerLostError
from .._failures import add_note, detach
from .._ids import ServiceId
from . import _process
from ._book import Book
from ._codec import Codec, unpack
from ._ledger import LOADING, RUNNING, WAITING, Ledger
from ._link import Link, Request
from ._remote import caused_by, unpack_error
from ._wire import DONT_WAIT, EMPTY, Op, Packet, Parcel, receive

# The pause before a restart doubles with each child in a row that completes no call.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# With no limit on restarts, a service that can no longer be built must still end its calls.
_MOST_FAILED_BUILDS = 5
# A forked process can hold the socket open, so its closing is not the only sign of a death.
_PULSE = 0.2
# Nothing announces that a call has started, which makes room, or that the kernel has some again.
_SHORT_PULSE = 0.01
# How long a child that has closed its service, or its socket, may take to exit.
_EXIT_PATIENCE = 10.0
# How many answers to read, or requests to send, before looking at everything else.
_BURST = 64


class Keeper:
    """Other threads set `closing`, `killed` or `runs_close` and ring; the rest they only read.

    Attributes:
        link: To the current child or the next. None once it has all ended.
        cause: What ended the last child, until another is serving.
        ready: Ends when the first child has built the service.
        closed: Ends when the last child has gone.
    """

    def __init__(
        self,
        service_id: ServiceId,
        book: Book,
        ledger: Ledger,
        greeting: tuple[Parcel, Parcel],
        most_restarts: int | None,
        run_limit: float,
    ) -> None:
        self.ready: Call[None] = Call()
        self.closed: Call[None] = Call()
        self.ready._start()
        self.closed._start()
        self.closing = self.killed = False
        self.runs_close = True
        self.restarts = 0
        self.cause: BaseException | None = None
        self.utilities: bytes | str = "it has not been built"
        self.fault_hooks: list[Callable[[Any, int], object]] = []
        self.last_fault: tuple[DeviceFaultError, int] | None = None  # And which child had it.
        self.why_closed = "is closed. Supervise it again to start afresh."
        self._name = str(service_id)
        self._book = book
        self._greeting: tuple[Parcel, ...] = greeting
        self._launcher = _process.Launcher()
        self._most_restarts = most_restarts
        self._run_limit = run_limit
        self._fruitless = self._failed_builds = 0
        self._farewell: Request | None = None
        self._flushed = self._built = False
        self._loss: BaseException | None = None
        self._late: list[Request] = []
        self.link: Link | None = None
        self._connect(ledger)

    def ring(self) -> None:
        if (link := self.link) is not None:
            link.ring()

    def refusal(self) -> BaseException:
        cause = self.cause if self.link is None else None
        return caused_by(ClosedError(f"{self._name} {self.why_closed}"), cause)

    def run(self) -> None:
        """The thread's whole life."""
        try:
            while self._live_once():
                pass
        except BaseException as error:
            self._give_up("its process could not be run", detach(error))
            if self.ready._done():
                _log(f"{self._name} is closed", error)
        self.closing, self.link, self._greeting = True, None, ()
        for request in self._book.requests():
            self._book.fail(request, self.refusal())
        self.ready._fail(self.cause or self.refusal())
        farewell = self._farewell
        if farewell is None or self.killed or (failure := farewell.exception()) is None:
            self.closed._resolve(None)
        else:
            self.closed._fail(failure, f"closing {self._name}")

    # From one child to the next.

    def _connect(self, ledger: Ledger) -> None:
        link = Link(ledger)
        greeting = [
            Request.of(op, parcel, "the constructor")
            for op, parcel in zip((Op.SETUP, Op.BUILD), self._greeting, strict=True)
        ]
        # A backlog holds senders off the socket until the older requests are ahead of them.
        placeholder = Request.of(Op.FLUSH, EMPTY, "nothing")
        placeholder.parcel = None
        link.backlog.append(placeholder)
        self.link = link
        link.backlog.extendleft(reversed([*greeting, *self._book.requests()]))

    def _live_once(self) -> bool:
        """See one child through its life, and say whether there is to be another."""
        link = self.link
        assert link is not None
        self._built = self._flushed = False
        self._loss, self._late = None, []
        with link.far_end as main, link.express.far_end as express:
            child = self._launcher.start(main.fileno(), express.fileno(), link.ledger.file.fd)
        try:
            self._watch(link, child)
            if not self.killed and not self._late and not isinstance(self._loss, DeviceFaultError):
                self._await_exit(child)
        finally:
            _process.stop(child)
        self._read_express(link)
        while self._read(link):
            pass
        if self.killed or (self._farewell is not None and self._farewell._done()):
            return False
        ended = _process.describe_end(child.returncode)
        loss = self._loss or WorkerLostError(f"the process of {self._name} ({child.pid}) {ended}")
        return self._recover(link.ledger, loss)

    def _await_exit(self, child: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _EXIT_PATIENCE
        while child.poll() is None and not self.killed and time.monotonic() < deadline:
            time.sleep(0.002)

    def _recover(self, ledger: Ledger, loss: BaseException) -> bool:
        if isinstance(loss, DeviceFaultError):
            self.last_fault = loss, self.restarts
        self.cause, child = loss, self.restarts
        self._fruitless += 1
        self._failed_builds = 0 if self._built else self._failed_builds + 1
        if not self.ready._done():
            self._give_up("it could not be built", loss)
            return False
        if self._most_restarts is None:
            again = self._failed_builds < _MOST_FAILED_BUILDS
        else:
            again = self.restarts < self._most_restarts
        again = again and self._farewell is None
        if again:
            self.restarts += 1
        else:
            self._give_up(f"it failed after {self.restarts} restarts", loss)
            self.link = None
        _log(f"{self._name} {'is restarting' if again else 'is closed'}", loss)
        if isinstance(loss, DeviceFaultError):
            for hook in self.fault_hooks.copy():
                _notifier.defer(functools.partial(hook, _copy_of(loss), child))
        self._fail_started(loss)
        if again:
            self._connect(ledger)
            return self._pause()
        return False

    def _give_up(self, why: str, cause: BaseException) -> None:
        self.cause = cause
        self.why_closed = f"is closed, as {why}: {type(cause).__name__}: {cause}"
        self.closing = True

    def _fail_started(self, loss: BaseException) -> None:
        for request in self._book.requests():
            if (line := request.line) is None:
                continue  # Its caller has just read the answer.
            if line.state == LOADING:
                # Once may be chance. A call whose unpickling kills must not take every restart.
                request.deaths += 1
                line.ledger.state[line.index] = WAITING
            if line.state >= RUNNING or request.deaths > 1:
                request.lost = True
                self._book.fail(request, self._blame(request, loss))
            elif request._done():
                self._book.retire(request)

    def _blame(self, request: Request, loss: BaseException) -> BaseException:
        if request in self._late:
            return self._too_long(request)
        if self._late:
            return WorkerLostError(f"{request.name} was stopped with its process: {loss}")
        return _copy_of(loss)

    def _too_long(self, request: Request) -> TimeoutError:
        return TimeoutError(
            f"{request.name} on {self._name} ran past its limit of {request.limit:g} s, "
            "so its process was killed"
        )

    def _pause(self) -> bool:
        """Back off, and say whether a child is still wanted."""
        pause = min(_FIRST_PAUSE * 2 ** min(self._fruitless - 1, 32), _LONGEST_PAUSE)
        deadline = time.monotonic() + pause
        while not self.killed and (self._book.open or not self.closing):
            if time.monotonic() >= deadline:
                return True
            time.sleep(_SHORT_PULSE)
        return False

    # While a child lives.

    def _watch(self, link: Link, child: subprocess.Popen[bytes]) -> None:
        """Return when the child has closed its service, or is lost."""
        book, bell, express = self._book, link.bell.fd, link.express
        poller = select.poll()
        poller.register(bell, select.POLLIN)
        poller.register(link.socket, select.POLLIN)
        pulse, writing, covering = 0.0, False, False
        while not self.killed and self._loss is None:
            now = time.monotonic()
            unattended = not express.is_attended(now)
            if unattended and express.has_unread:
                self._read_express(link)
            if covering != (covering := unattended and bool(book.open)):
                poller.register(express.socket, select.POLLIN if covering else 0)
            if self.closing and not self._wind_down(link):
                return
            if link.backlog or writing:
                self._write(link)
                writing = bool(link.backlog)
                poller.modify(link.socket, select.POLLIN | (select.POLLOUT if writing else 0))
            if book.queue:
                book.admit(link.ledger)
            if now >= pulse:
                if child.poll() is not None:
                    return
                pulse = now + _PULSE
            if (book.check_now or now >= book.next_check) and (late := book.overdue()):
                self._late, self._loss = late, self._too_long(late[0])
                return
            until = min(pulse, book.next_check, now + _SHORT_PULSE if book.queue else math.inf)
            for fd, events in poller.poll(max(until - now, 0) * 1000):
                if fd == bell:
                    os.eventfd_read(bell)
                elif fd == express.socket.fileno():
                    if events & select.POLLHUP:
                        return
                    self._read_express(link)
                elif events & ~select.POLLOUT and not self._read_some(link):
                    return

    def _wind_down(self, link: Link) -> bool:
        """Take the next step of closing, and say whether there is more to wait for."""
        if self._farewell is not None:
            return not self._farewell._done()
        if not self._flushed:
            self._flushed = True  # It sends the batches that are gathering.
            request = Request.of(Op.FLUSH, EMPTY, "a flush")
        elif not self._book.open:
            parcel = Codec().pack(self.runs_close)
            request = self._farewell = Request.of(Op.CLOSE, parcel, "close", self._run_limit)
            self._book.check_now = True
        else:
            return True
        self._book.number(request, link.ledger)
        self._book.open[request.serial] = request
        link.backlog.append(request)
        return True

    def _write(self, link: Link) -> None:
        for _ in range(min(len(link.backlog), _BURST)):
            request = link.backlog[0]
            try:
                if not link.transmit(request):
                    return
            except OSError as error:
                if not request.serial:
                    raise
                self._book.fail(request, error)
            link.backlog.popleft()

    def _read_some(self, link: Link) -> bool:
        """Take the answers that are waiting, and say whether more can come."""
        for _ in range(_BURST):
            if (got := self._read(link)) is None:
                return False
            if not got or not self._book.open:
                break
        return True

    def _read_express(self, link: Link) -> None:
        for packet in link.express.take_all():
            if packet.op == Op.RESULT and (request := self._book.open.get(packet.serial)):
                self.answer(request, packet)

    def _read(self, link: Link) -> bool | None:
        """Take one answer, and say whether there was one. None if there never will be."""
        try:
            packet = receive(link.socket, DONT_WAIT)
        except BlockingIOError:
            return False
        if packet is None:
            return None
        if not packet.serial:
            self._hear_of_service(packet)
        elif (request := self._book.open.get(packet.serial)) is not None:
            self.answer(request, packet)
        return True

    def _hear_of_service(self, packet: Packet) -> None:
        if packet.op == Op.RESULT:
            self.utilities = unpack(packet.parts())
            self._built, self.cause = True, None
            self.ready._resolve(None)
        elif self._loss is None:
            self._loss = unpack_error(packet)

    def answer(self, request: Request, packet: Packet) -> None:
        """End a request as the child says. An express caller does this for itself."""
        book = self._book
        if packet.op == Op.DROPPED:
            request._cancel()
            book.retire(request)
            return
        succeeded = packet.op == Op.RESULT
        book.count(request, packet.extra, succeeded)
        try:
            outcome: Any = unpack(packet.parts()) if succeeded else unpack_error(packet)
        except BaseException as error:
            if (
                not isinstance(error, Exception)
                and threading.current_thread() is threading.main_thread()
            ):
                raise  # Ctrl-C, not the answer's doing.
            add_note(error, f"This came from loading the answer of {request.name}, which did run.")
            book.fail(request, error)
            return
        if succeeded:
            if request.op != Op.FLUSH:
                self._fruitless = 0
            book.succeed(request, outcome)
        else:
            book.fail(request, outcome)


def greeting_for(
    codec: Codec, service_id: ServiceId, args: object, threads: int
) -> tuple[Parcel, Parcel]:
    """What every child is sent first: how to import, and then what to build."""
    service = service_id.service_type
    setup = codec.pack((sys.argv, _process.module_files(), threads))
    return setup, codec.pack_service(service, (service, service_id.device_id, args))


def _copy_of(loss: BaseException) -> BaseException:
    """Each waiter adds its own frames to the exception that it raises."""
    if not isinstance(loss, DeviceFaultError | WorkerLostError):
        return caused_by(WorkerLostError(f"the service could not be built again: {loss}"), loss)
    return caused_by(copy.copy(loss), loss.__cause__)


def _log(what: str, error: BaseException) -> None:
    text = f"{type(error).__name__}: {error}"
    _notifier.defer(lambda: _notifier.log.error("%s after %s", what, text))
