"""One service's children, one after another: starting each, serving it, and replacing a lost one.

building ──► serving ◄──► restarting
    └───────────┴─────────────┴──► over

After a `replace`, the old child stays for its generators. Only one child at a time has requests.
"""

from __future__ import annotations

import copy
import functools
import math
import os
import select
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gpuactors._native import await_readable

from .._core import _notifier
from .._core._call import Call
from .._core._clock import running_time
from .._core._inspection import detach
from .._core._task import Task
from .._errors import DeviceFaultError, WorkerLostError
from .._lifecycle import _exit
from .._runtime._entry import ServiceEntry
from .._runtime._runner import CLOSING, OPEN
from ..processes._shortage import FIRST_START_PATIENCE, RESTART_PATIENCE, outlast, shortage_behind
from ..wire._codec import Blueprint, pack
from ..wire._descriptors import Descriptor
from ..wire._exceptions import caused_by, summary_of
from ..wire._logs import LogRelay
from ..wire._packets import Packet, SocketPair, send_payload
from ..wire._payload import Payload
from ._direct import DirectCalls
from ._marks import RemoteCall, Terms
from ._protocol import Op, Setup
from ._replacement import Replacement
from ._session import TICK, ChildSession, Starts
from ._window import Request, Window, quiet_task

E = TypeVar("E", bound=BaseException)

# The pause before a restart doubles with each child in a row that completes no call.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# With no limit on restarts, a service that can no longer be built must still end its calls.
_MOST_FAILED_BUILDS = 5
# With no answer due, the socket is read this many nanoseconds after a notice, and ever more rarely.
# After the longest wait passes with no call, the runner sleeps on the socket instead.
_SHORTEST_IDLE, _LONGEST_IDLE = 250_000, 50_000_000
_BURST = 64  # How many packets to read before looking at everything else.


class Supervisor:
    """It works on the entry's runner, inside `take` and `serve_until`. Any thread may read it.

    Attributes:
        ready: Ends when the first child has built the service, or cannot.
        cause: What ended the last child, until another is serving.
        is_idle: Whether it last found a child serving, and no request waiting or in that.
        on_tick: Called now and then, until it returns False and again after each `wake`.
        on_change: Called when a child is built or lost, before any call fails of that.
        why_over: Once there will be no other child.
        utilities: The outcome of the latest child's `utilities()`.
        setup: What the next child is to build.
        session: The child that has the requests which have been sent.
    """

    def __init__(
        self,
        entry: ServiceEntry,
        window: Window,
        setup: Setup,
        starter: Starts,
        most_restarts: int | None,
        start_limit: float,
    ) -> None:
        self.ready: Call[None] = Call(entry)
        self.ready._start()
        self.restarts = 0
        self.cause: BaseException | None = None
        self.why_over: str | None = None
        self.why_killed: str | None = None
        self.utilities: Payload | None = None
        self.on_tick: Callable[[], bool] = lambda: False
        self.on_change: Callable[[], None] = lambda: None
        self._entry, self._window, self._mailbox = entry, window, entry.runner.mailbox
        self.setup: Setup | None = setup
        self.replacements: dict[Replacement, None] = {}
        self._starter = starter
        self._most_restarts, self._start_limit = most_restarts, start_limit
        self.session: ChildSession | None = None
        self._newest: ChildSession | None = None  # Differs while a replaced one has requests.
        self._closing: RemoteCall | None = None  # The service's own close, once that is due.
        self._quick_losses = self._failed_builds = 0
        self._start_at = self._tick_at = 0.0
        self._fault_hooks: list[Callable[[DeviceFaultError, int], object]] = []
        self._last_fault: tuple[DeviceFaultError, int] | None = None  # And which child had it.
        self.logs = LogRelay(str(entry.service_id.device_id))
        bell = Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        self._bell: Descriptor | None = bell  # None once the service has closed.
        self.direct = DirectCalls(entry, window)
        self.is_idle, self._idle_nanos = False, _SHORTEST_IDLE
        self._listens = True  # Whether new mail needs the bell.
        self._poller = select.poll()
        self._poller.register(bell.fd, select.POLLIN)

    # For any thread.

    @property
    def pid(self) -> int | None:
        return None if (session := self._newest) is None else session.child.pid

    @property
    def is_serving(self) -> bool:
        return (session := self.session) is not None and session.is_built

    def wake(self) -> None:
        if (bell := self._bell) is not None:
            os.eventfd_write(bell.fd, 1)

    def note_mail(self, priority: float) -> None:
        """After each post. If Ctrl-C cuts this short, the mail is found with the next."""
        self._window.recall(priority)
        if self._listens:
            self._listens = self.is_idle  # An idle runner has no tick, to make up for a lost ring.
            self.wake()

    def on_fault(self, hook: Callable[[DeviceFaultError], object]) -> None:
        told: dict[int, object] = {}

        def once(fault: DeviceFaultError, child: int) -> None:
            if told.setdefault(child, mine := object()) is mine:
                hook(fault)

        self._fault_hooks.append(once)
        if (latest := self._last_fault) is not None and self.cause is latest[0]:
            self.ready.add_done_callback(lambda _: once(*latest))

    def start_child(self, change: Blueprint, is_wanted: Callable[[], bool]) -> ChildSession | None:
        """Start one that builds the service with that change, unless it stops being wanted."""
        if (setup := self.setup) is None:
            return None
        pair, marks = SocketPair(), self._window.marks
        send_payload(pair.socket, pack(setup.changed(change), "the setup"))
        with pair.far_end as far_end:
            child = self._starter.start((far_end.fileno(), marks.file.fd), is_wanted)
        return None if child is None else ChildSession(child, pair, self._start_limit)

    # For the runner.

    def take(self, deadline: int | None) -> Task | None:
        """As `Mailbox.take`, but only when the child has room, and serving it meanwhile."""
        window, mailbox = self._window, self._mailbox
        while True:
            if window.unsent:
                self._send(lets_pass=True)
            if self.replacements and self._advance_replacements():
                continue
            if self._bell is None:
                return mailbox.take(deadline)  # What slipped in behind the close, and then None.
            due = deadline if deadline is not None and window.wants_batch() else math.inf
            self.is_idle = not window.sent and not window.unsent and self.is_serving
            if self.is_idle:
                if task := self._await_mail(due):
                    return task
            else:
                is_wanted = window.wants_more()
                # Set before the mailbox is read, so a sender rings or has its mail seen here.
                self._listens = is_wanted and not window.can_wait_for_answer()
                if not is_wanted:
                    due = math.inf
                elif (mailbox.size() or not window.sent) and (task := mailbox.take(0)):
                    return task
                self._serve((due - time.monotonic_ns()) / 1e9)
            if due < math.inf and time.monotonic_ns() >= due:
                return None

    def _await_mail(self, due: float) -> Task | None:
        """No answer is due. The mailbox's own wait is the quickest, and leaves the socket free."""
        mailbox, session, calls = self._mailbox, self.session, self._entry.calls
        assert session is not None
        self._listens, self._idle_nanos = False, min(2 * self._idle_nanos, _LONGEST_IDLE)
        if not mailbox.is_gathering:
            self.direct.begin(session.fd)
        task = mailbox.take(int(min(due, time.monotonic_ns() + self._idle_nanos)))
        self.direct.end()
        if task is None and not self._window.sent:
            if self._idle_nanos == _LONGEST_IDLE and calls == self._entry.calls:
                self._sleep(session, due)
            self._serve(0)
        return task

    def _sleep(self, session: ChildSession, due: float) -> None:
        """Until there is mail, a packet, or news of the child's end."""
        self._listens = True
        if self.on_tick() or self._mailbox.size() or session.child.is_known_ended:
            return
        if self.replacements:
            return
        self._poller.register(session.child, select.POLLIN)
        self._poller.poll(None if due == math.inf else max(due - time.monotonic_ns(), 0) / 1e6)
        self._poller.unregister(session.child)
        if not self._mailbox.size():
            self._tick_at = 0.0

    def serve_until(self, condition: Callable[[], bool]) -> None:
        """Meanwhile nothing is taken from the mailbox."""
        while True:
            self._send(lets_pass=False)
            if condition() or self.why_over is not None:
                return
            self._serve(TICK)

    def close(self, runs_close: bool, terms: Terms) -> None:
        """Let accepted calls end, then close the service and wait for its child to exit."""
        window = self._window
        self.serve_until(lambda: self.ready._done() and not self._has_work())
        self._end_replacements()
        call = self._closing = RemoteCall()
        if (session := self.session) is not None and session.is_built:
            # A loss may have come just ahead of the drain. A rebuilt service that has run no call
            # has nothing to save, and its `close` might overwrite what the lost one saved.
            is_blank = self.restarts and session.calls == self._entry.calls and _exit.is_draining()
            payload = pack(runs_close and not is_blank, "a close")
            window.add([quiet_task(self._entry, call, Op.CLOSE, terms, "close", payload)])
            self.serve_until(call._done)
            if not session.await_exit(self._is_spared):
                _notifier.log.warning("%s has closed, and waits for its own threads", self._entry)
                while not session.await_exit(self._is_spared):
                    pass
        self._finish("is closed. Supervise it again to start afresh.")
        self._bell = None
        window.marks.close()
        if call._done() and (error := call._verdict()) is not None and self.why_killed is None:
            raise error

    def _send(self, lets_pass: bool) -> None:
        if not self._window.unsent:
            pass
        elif (session := self.session) is not None and session.is_built:
            self._window.send_waiting(self._route, lets_pass)
        elif self.why_over is not None:
            self._window.fail_all(self._entry.refusal)
        else:
            self._window.settle_without_child(flushes=self._is_ending())

    def _route(self, request: Request) -> socket.socket | None:
        """The socket of the child that is to run it; or None, until another has answered."""
        terms, session = request.call.terms, self._newest
        if request.op == Op.BEGIN:
            terms.home = session
        elif terms.home is not None and not terms.home.is_stopped:
            session = terms.home
        if session is not self.session:
            if self._window.sent:
                return None
            self._turn_to(session)
        return None if session is None else session.pair.socket

    def _turn_to(self, session: ChildSession | None) -> None:
        if self.session is not None:
            self._poller.unregister(self.session.fd)
        self.session = session
        if session is not None:
            self._poller.register(session.fd, select.POLLIN)

    def _adopt(self, session: ChildSession) -> None:
        """From now on, calls go to that child."""
        session.successes, session.calls = self._window.successes, self._entry.calls
        self._newest = session
        if not self._window.sent:
            self._turn_to(session)

    def _note_built(self, session: ChildSession, cause: BaseException | None = None) -> None:
        self.utilities, self.cause = session.utilities, cause
        self.on_change()
        self.ready._resolve(None)

    def _advance_replacements(self) -> bool:
        """Switch to a child that is built, and let go of those that are done. True at a switch."""
        window = self._window
        if not window.sent and not window.unsent and self.session is not self._newest:
            self._turn_to(self._newest)
        for one in self.replacements.copy():
            if one.new is not None and self.setup is not None:
                new, one.new, one.old = one.new, None, self._newest
                self.setup = self.setup.changed(one.change)
                self._adopt(new)
                one.on_switch()
                self._note_built(new)
                if one.old is None:
                    one.released._resolve(None)
                return True
            if one.old is not None and one.old is not self.session:
                feeds: list[Any] = list(self._entry.feeds.copy())
                users = *feeds, *(request.call for request in window.unsent)
                is_used = any(user.terms.home is one.old for user in users)
                (one.call if is_used and not one.old.is_stopped else one.released)._resolve(None)
        return False

    def _end_replacements(self) -> None:
        """No request is left. A child that has been built is switched to, so that it is closed."""
        while replacements := list(self.replacements):
            self._advance_replacements()
            for one in replacements:
                if one.old is not None:
                    one.released._resolve(None)
            replacements[0].finished._wait(_FIRST_PAUSE)

    def _has_work(self) -> bool:
        return bool(self._window.unsent or self._window.sent)

    def _is_spared(self) -> bool:
        return self.why_killed is None

    def _is_ending(self) -> bool:
        """Whether a close is coming, so that a lost child is replaced only for a call."""
        is_closing = self._entry.state.phase != OPEN or _exit.is_draining()
        return is_closing and self.ready._done()

    def _serve(self, longest: float) -> None:
        """Wait at most that long for news, and act on it."""
        try:
            now, session = running_time(), self.session
            due = min(self._tick_at, self._window.check_at if session else self._start_at)
            if now >= due or (self.why_killed is not None and self.why_over is None):
                self._check(now)
                return
            # The answer may come within microseconds, and this spins for it.
            if session and self._window.is_awaited() and await_readable(session.fd, 0):
                ready = [(session.fd, 0)]
            else:
                ready = self._poller.poll(max(min(longest, due - now), 0) * 1000)
            for fd, _ in ready:
                if session is None or fd != session.fd:
                    os.eventfd_read(fd)
                elif not self._read(session, most=_BURST) or session.loss is not None:
                    self._lose(session)
        except BaseException as error:
            lacking = shortage_behind(error)
            why = (
                f"there was a shortage of {lacking}" if lacking else "its process could not be run"
            )
            self._give_up(why, detach(error))

    def _read(self, session: ChildSession, most: float = math.inf) -> bool:
        """Take the packets that are waiting, and say whether more can come."""
        count = 0
        while count < most:
            try:
                packet = session.receiver.receive(False)
            except BlockingIOError:
                break
            if packet is None:
                return False
            if not packet.serial:
                self._take_notice(session, packet)
            else:
                self._window.answer(packet)
                if not self._window.sent and most < math.inf:
                    break
            count += 1
        return True

    def _take_notice(self, session: ChildSession, packet: Packet) -> None:
        self._idle_nanos = _SHORTEST_IDLE
        if packet.op == Op.CLOSING:
            self._entry.begin_close()
            self.on_change()
        session.take_notice(packet, self.logs)
        if packet.op == Op.BUILT:
            self._note_built(session)

    def _check(self, now: float) -> None:
        """All that no packet announces."""
        self._tick_at, session = now + TICK, self.session
        self.on_tick()
        if self.why_killed is not None:
            self._finish(self.why_killed)
        elif session is None:
            self._start_if_due(now)
        elif session.child.has_ended() or not self._read(session, most=_BURST) or session.loss:
            self._lose(session)
        elif session.is_built:
            if (late := self._window.overdue(now)) is not None:
                session.loss, session.overran = self._too_long(late), late.call.terms
                self._lose(session, late)
        elif session.is_late(self._entry):
            self._lose(session)

    def _is_wanted(self) -> bool:
        has_work = self._window.unsent or self._mailbox.next_priority() is not None
        return self.why_killed is None and (bool(has_work) or not self._is_ending())

    def _start_if_due(self, now: float) -> None:
        if now < self._start_at:
            return
        self._start_at = now + _FIRST_PAUSE
        if self._is_wanted():
            patience = RESTART_PATIENCE if self.ready._done() else FIRST_START_PATIENCE
            patience = patience if self._start_limit == math.inf else self._start_limit
            outlast(self._start, patience, self._is_wanted)

    def _start(self) -> None:
        if (session := self.start_child(Blueprint(), self._is_wanted)) is not None:
            self._adopt(session)

    def _stop(self, session: ChildSession) -> BaseException:
        """Kill the child that has the requests, take its last answers, and give its `loss`."""
        if session is self._newest:
            self._newest = None
        self._turn_to(self._newest)
        with session.pair.socket:
            lost = session.stop(self._entry)
            self._read(session)
        session.loss = session.loss or lost
        return session.loss

    def _lose(self, session: ChildSession, late: Request | None = None) -> None:
        if not isinstance(session.loss, DeviceFaultError | TimeoutError):
            session.await_exit(self._is_spared)  # For its own status, and its atexit handlers.
        was_replaced = session is not self._newest
        window, loss = self._window, self._stop(session)
        if self.why_killed is not None or (self._closing is not None and self._closing._done()):
            return
        child = self.restarts

        def error_for(request: Request) -> BaseException:
            terms = request.call.terms  # A late generator may just have begun its next step.
            is_late = request is late or (terms is session.overran and terms.home is session)
            if late is not None and not is_late:
                return WorkerLostError(f"{request.name} was stopped with its process: {loss}")
            return _copy_of(loss)

        if was_replaced:
            self._log("has lost the instance that it replaced,", loss)
            window.lose_child(late, error_for)
            return
        self._quick_losses = 1 if window.successes > session.successes else self._quick_losses + 1
        self._failed_builds = 0 if session.is_built else self._failed_builds + 1
        if not self.ready._done():
            self._give_up("it could not be built", loss)
            return
        # Whoever hears of a lost call must find the handle restarting, or closed.
        self.cause = loss
        self._tell_of_fault(loss, child)
        most = self._most_restarts
        may_restart = self._failed_builds < _MOST_FAILED_BUILDS if most is None else child < most
        if may_restart and self._closing is None:
            self.restarts += 1
            pause = _FIRST_PAUSE * 2 ** min(self._quick_losses - 1, 32)
            self._start_at = running_time() + min(pause, _LONGEST_PAUSE)
            self._log("restarts only for a call" if self._is_ending() else "is restarting", loss)
            self.on_change()
            window.lose_child(late, error_for)
        else:
            lose_calls = functools.partial(window.lose_child, late, error_for)
            self._give_up(f"it failed after {child} restarts", loss, lose_calls)

    def _tell_of_fault(self, loss: BaseException, child: int) -> None:
        if type(loss) is DeviceFaultError:
            self._last_fault = loss, child
            for hook in self._fault_hooks.copy():
                _notifier.defer(functools.partial(hook, _copy_of(loss), child))

    def _give_up(
        self, why: str, cause: BaseException, lose_calls: Callable[[], None] | None = None
    ) -> None:
        self.cause = cause
        if self.ready._done():  # Otherwise `ready` reports it.
            self._log("is closed", cause)
        self._finish(f"is closed, as {why}: {summary_of(cause)}", lose_calls)

    def _finish(self, why: str, lose_calls: Callable[[], None] | None = None) -> None:
        """There will be no other child. The entry stays, refusing calls, until it is closed."""
        self.why_over, self._start_at, self.setup = self.why_over or why, math.inf, None
        self._entry.state.advance(CLOSING)
        try:
            while (session := self.session) is not None:
                self._stop(session)
            self._end_replacements()
        finally:
            self._starter.close()
            self.on_change()
            if lose_calls is not None:
                lose_calls()
            self._window.fail_all(self._entry.refusal)
            self.ready._fail(self.cause or self._entry.refusal())

    def _too_long(self, request: Request) -> TimeoutError:
        what = f"{request.name} on {self._entry}"
        limit = f"its limit of {request.call.terms.run_limit:g} s"
        if not request.started():
            return TimeoutError(
                f"{what} did not start within {limit}, so its process was killed. That was "
                "stopped or stuck, or still loading the call's arguments and their imports."
            )
        return TimeoutError(f"{what} ran past {limit}, so its process was killed")

    def _log(self, outlook: str, error: BaseException) -> None:
        what, text = f"{self._entry} {outlook}", summary_of(error)
        _notifier.defer(lambda: _notifier.log.error("%s after %s", what, text))


def _copy_of(loss: E) -> E:
    """Each waiter adds its own frames to the exception that it raises."""
    caused_by(copied := copy.copy(loss), loss.__cause__)
    return copied
