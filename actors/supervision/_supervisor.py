"""What stands behind a supervised handle, as its callers' threads see it."""

from __future__ import annotations

import contextlib
import pickle
import time
import types
from collections.abc import Callable
from typing import Any

import attrs

from gpuactors._native import Outcome

from .. import _drain, _exit, _failures, _loops, _notifier
from .._batching import batching_of
from .._call import Call, forked
from .._device import OnFull
from .._errors import ClosedError, DeviceFaultError, OverloadedError
from .._handle import DeviceHandle, handle_of
from .._ids import ServiceId
from .._target import HandleStats, Health, Kind, Target
from .._task import CALL, EXCLUSIVE, Task
from .._waits import this_party, time_left, wait
from . import _express
from ._book import USERS_OPS, Book
from ._codec import Codec
from ._keeper import Keeper, greeting_for
from ._ledger import RUNNING, Ledger
from ._link import Request
from ._remote import unsendable
from ._wire import EMPTY, Op

# The ledger has lines for max_pending calls, up to a point, and for those that pass that limit.
_MOST_LINES, _SPARE_LINES = 1 << 24, 1 << 20
# How long the exit waits for a killed child to be gone.
_KILL_PATIENCE = 1.0
# How long it waits for done-callbacks, which may be stuck on something else.
_CALLBACK_PATIENCE = 1.0


@attrs.frozen(kw_only=True)
class Settings:
    restarts: int | None
    run_limit: float
    max_pending: int
    on_full: OnFull
    threads: int
    owned: bool


class Supervisor(Target):
    """Any thread may use it. The package's docstring lists what it offers beyond a handle."""

    kind: Kind = "channel"

    def __init__(self, service_id: ServiceId, args: tuple[Any, ...], settings: Settings) -> None:
        self.service_id = service_id
        self._settings = settings
        self._exiting = False
        self._closes_at_exit = True
        self._codec = Codec()
        self._utilities: dict[bytes, Any] = {}
        if not settings.owned:
            _exit.check_open(service_id)
        try:
            greeting = greeting_for(self._codec, service_id, args, settings.threads)
        except Exception as error:
            raise unsendable(f"{service_id}, or one of its args,", error) from error
        self._codec.target = self
        self._book = Book(service_id, settings.max_pending, in_order=not settings.threads)
        self._keeper = Keeper(
            service_id,
            self._book,
            Ledger.create(min(settings.max_pending, _MOST_LINES) + _SPARE_LINES),
            greeting,
            settings.restarts,
            settings.run_limit,
        )
        self.ready = self._keeper.ready
        del greeting
        try:
            _notifier.retain(self)
            if not settings.owned:
                _exit.arm()
                _exit.clients[self] = _drain.supervised[self] = None
                _exit.check_open(service_id)  # Again: the exit either sees this or is seen here.
            _notifier.start_thread(self._keep, f"{service_id} keeper")
        except BaseException:
            self._keeper.killed = True
            self._leave()
            raise

    def _keep(self) -> None:
        try:
            self._keeper.run()
        finally:
            self._leave()

    def _leave(self) -> None:
        _exit.clients.pop(self, None)
        _drain.supervised.pop(self, None)
        _notifier.release(self, 0)

    def _own_keeper(self) -> Keeper:
        """Raises in a process that was forked from the one it belongs to."""
        if self._keeper.closed._inherited:
            raise forked(self)
        return self._keeper

    def __str__(self) -> str:
        return str(self.service_id)

    # For the library's own use.

    @property
    def handle(self) -> DeviceHandle[Any]:
        return handle_of(self, created=True)

    @property
    def restarts(self) -> int:
        return self._keeper.restarts

    def spawn(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        *,
        run_limit: float | None = None,
        memo: list[bytes] | None = None,
    ) -> Call[Any]:
        make = Task if batching_of(fn) is None else self.handle._task  # Which checks the item.
        request = self._request_for(make(fn, args, kwargs or {}, CALL, False), memo)
        request.sender = None  # No flush will come for its failure.
        if run_limit is not None:
            request.limit = run_limit
        if not self._went_express(request, None):
            self._post(request, bounded=False)
        return request

    def lost(self, call: Call[Any]) -> bool:
        return isinstance(call, Request) and call.lost

    def kill(self) -> Call[None]:
        keeper = self._own_keeper()
        keeper.killed = keeper.closing = True
        keeper.ring()
        return keeper.closed

    # Sending.

    def send(self, task: Task, timeout: float | None) -> None:
        request = self._request_for(task)
        if task.blocking and self._went_express(request, timeout):
            return
        self._post(request, bounded=not (task.sender.insider and _notifier.is_current()))
        if (admission := request.admission) is None:
            return
        try:
            wait(admission, timeout)
        finally:
            withdrawn = not admission._done() and request.cancel()
        if withdrawn:
            raise TimeoutError(f"{self} had no room within {timeout:g} s; nothing was sent")

    def _went_express(self, request: Request, timeout: float | None) -> bool:
        """If the child is idle, send the request and wait a moment for its answer."""
        keeper, link = self._keeper, self._keeper.link
        if link is None or self._book.open or request.op != Op.CALL or self._settings.threads > 1:
            return False
        if timeout is not None and timeout < 2 * _express.PATIENCE:
            return False
        express = link.express
        try:
            if not express.attend(request):
                return False
            request.op = Op.EXPRESS
            self._post(request, bounded=False)
            if (packet := express.peek()) is not None and packet.serial == request.serial:
                if packet.op == Op.RESULT and request.line is not None:
                    keeper.answer(request, packet)
                express.discard()
        finally:
            express.leave(request)
            if self._book.open or keeper.closing:
                keeper.ring()
            del link, express  # A kept exception must hold no descriptor.
        return True

    async def run(self, task: Task, timeout: float | None) -> None:
        request = self._request_for(task)
        self._post(request, bounded=True)
        if not await _loops.wait(request, timeout):
            if request.admission is not None and not request.admission._done():
                request.cancel()
            raise TimeoutError(f"{self} did not answer within {timeout:g} s")

    def flush(self, timeout: float | None) -> None:
        self._admit()
        request = Request.of(Op.FLUSH, EMPTY, "a flush")
        self._post(request, bounded=False)
        request.result(timeout)

    def raise_unobserved(self) -> None:
        now = time.monotonic_ns()
        _failures.raise_first(*_failures.unobserved(this_party(), self._book, (), now))

    def _request_for(self, task: Task, memo: list[bytes] | None = None) -> Request:
        """Copy the task, and make the copy its call."""
        self._admit()
        codec, name = self._codec, task.name
        fn: object = task.fn
        if type(fn) is types.FunctionType:
            fn = codec.methods.get(fn, fn)
        try:
            if task.role is not EXCLUSIVE and batching_of(task.fn) is not None:
                op, parcel = Op.BATCHED, codec.pack((codec.dumps((fn, task.cast)), task.args))
            else:
                op = Op.EXCLUSIVE if task.role is EXCLUSIVE else Op.CALL
                if memo is not None:
                    fn = codec.recall(fn, (*task.args, task.kwargs), memo)
                parcel = codec.pack((fn, task.cast, task.args, task.kwargs))
        except Exception as error:
            raise unsendable(f"{name}, or one of its arguments,", error) from error
        request = task.call = Request.of(op, parcel, name, self._settings.run_limit)
        request.sender, request.site = task.sender, task.site
        task.forget()
        return request

    def _admit(self) -> None:
        """Raise unless this thread may send."""
        self._own_keeper()
        if self._exiting and (me := this_party()).task is None and not me.insider:
            raise ClosedError(f"{self} is closed: the process is exiting.")
        self._ledger()

    def _ledger(self) -> Ledger:
        keeper = self._keeper
        if keeper.closing or (link := keeper.link) is None:
            raise keeper.refusal()
        return link.ledger

    def _post(self, request: Request, bounded: bool) -> None:
        """Accept a request, or raise. Past max_pending it is sent too, but its sender waits."""
        book, keeper = self._book, self._keeper
        if bounded and book.is_full(self._ledger()):
            if self._settings.on_full == "raise":
                request.parcel = None
                raise OverloadedError(
                    f"{self} has {self._settings.max_pending} messages waiting. "
                    "Send less, or raise max_pending."
                )
            request.admission = Outcome()
        book.number(request, self._ledger())
        try:
            if request.admission is not None:
                book.queue[request.serial] = request
            book.open[request.serial] = request
            # Both are read after the entry, so a close or a restart sees it or is seen here.
            if keeper.closing and request.cancel():
                raise keeper.refusal()
            if (link := keeper.link) is not None:
                link.post(request)
                if request.sent_at + request.limit < book.next_check:
                    book.check_now = True
                    link.ring()
                elif request.admission is not None:
                    link.ring()
        except BaseException:
            request.cancel()
            book.queue.pop(request.serial, None)
            if (link := keeper.link) is None:
                book.retire(request)
            elif request.serial in book.open:
                link.defer(request)  # Only the child's answer takes it out of the book.
            del link
            raise

    # Read without queueing.

    @property
    def utilities(self) -> Any:
        if isinstance(pickled := self._keeper.utilities, str):
            raise TypeError(f"{self} has no utilities here: {pickled}")
        if pickled not in (loaded := self._utilities):
            loaded = self._utilities = {pickled: pickle.loads(pickled)}
        return loaded[pickled]

    def on_fault(self, hook: Callable[[DeviceFaultError], object]) -> None:
        keeper = self._own_keeper()
        told: dict[int, object] = {}

        def once(fault: DeviceFaultError, child: int) -> None:
            if told.setdefault(child, mine := object()) is mine:
                hook(fault)

        keeper.fault_hooks.append(once)
        if (latest := keeper.last_fault) is not None and keeper.cause is latest[0]:
            keeper.ready.add_done_callback(lambda _: once(*latest))

    def stats(self) -> HandleStats:
        keeper, book = self._own_keeper(), self._book
        link, cause, now = keeper.link, keeper.cause, time.monotonic()
        health: Health = "healthy" if cause is None else "restarting"
        if keeper.closing or self._exiting:
            health = "closed" if link is None else "closing"
        started, running = min(
            (
                (line.started, request.name)
                for request in book.requests()
                if (line := request.line) and line.state == RUNNING and request.op in USERS_OPS
            ),
            default=(now, None),
        )
        return HandleStats(
            health=health,
            fault=cause if isinstance(cause, DeviceFaultError) else None,
            pending=0 if link is None else book.pending(link.ledger),
            running=running,
            running_for=max(now - started, 0.0),
            calls=book.calls,
            failures=book.failures,
            wait_time=book.waited,
            run_time=book.ran,
        )

    # Closing.

    def begin_close(self) -> Call[None]:
        keeper = self._own_keeper()
        keeper.closing = True
        keeper.ring()
        return keeper.closed

    def close_at_exit(self, enabled: bool) -> None:
        self._closes_at_exit = enabled

    def begin_exit(self) -> None:
        self._exiting = True

    def finish_exit(self, timeout: float) -> list[str]:
        keeper, deadline = self._keeper, time.monotonic() + timeout
        if not keeper.closing:
            keeper.runs_close = self._closes_at_exit
            self._await_quiet(deadline)
        return self.close_within(time_left(deadline), "the process is exiting")

    def close_within(self, timeout: float | None, occasion: str) -> list[str]:
        if self.begin_close()._wait(timeout):
            return []
        stats = self.stats()
        self._keeper.why_closed = f"was abandoned: {occasion}."
        self.kill()._wait(_KILL_PATIENCE)
        doing = f"running {stats.running} for {stats.running_for:.1f} s" if stats.running else ""
        return [f"{self}: {doing or 'not closed'}, with {stats.pending} messages waiting"]

    def _await_quiet(self, deadline: float) -> None:
        """Stay open while the done-callbacks of accepted calls send more."""
        with contextlib.suppress(ClosedError):
            while (left := deadline - time.monotonic()) > 0:
                _notifier.catch_up(min(left, _CALLBACK_PATIENCE))
                if not self._book.open:
                    return
                self._post(Request.of(Op.FLUSH, EMPTY, "a flush"), bounded=False)
                for request in self._book.requests():
                    request._wait(time_left(deadline))
