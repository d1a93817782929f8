"""One `replace`: building the new child beside the one that serves, and closing the old one.

Both can be slow, so they have a thread to themselves. The runner only switches.
"""

from __future__ import annotations

import math
import select
from collections.abc import Callable
from typing import Protocol

from .._core import _notifier
from .._core._call import Call
from .._core._clock import running_time
from .._errors import CancelledError
from .._runtime._entry import ServiceEntry
from .._runtime._runner import OPEN
from ..wire._codec import Blueprint, pack
from ..wire._exceptions import load_outcome
from ..wire._logs import LogRelay
from ..wire._packets import Packet, send_payload
from ._marks import Marks
from ._protocol import Op
from ._session import TICK, ChildSession


class ChildOwner(Protocol):
    """What a replacement needs of the `Supervisor`."""

    replacements: dict[Replacement, None]
    logs: LogRelay
    why_over: str | None
    why_killed: str | None

    def wake(self) -> None: ...
    def start_child(
        self, change: Blueprint, is_wanted: Callable[[], bool]
    ) -> ChildSession | None: ...


class Replacement:
    """Its thread has a session only while the runner does not.

    Attributes:
        call: The user's. It ends when the old child has gone, or stays only for its generators.
        new: For the runner to switch to, once it is built.
        old: The one that the runner switched from. It is the runner's until `released` ends.
    """

    def __init__(
        self,
        entry: ServiceEntry,
        supervisor: ChildOwner,
        marks: Marks,
        change: Blueprint,
        close_limit: float,
        call: Call[None],
        on_switch: Callable[[], None],
    ) -> None:
        self.call = call
        self.call._name, self.call._place = "replace", entry.service_id
        self.released: Call[None] = Call()
        self.finished: Call[None] = Call()
        self.new: ChildSession | None = None
        self.old: ChildSession | None = None
        self.change, self.on_switch = change, on_switch
        self._entry, self._supervisor = entry, supervisor
        self._marks, self._close_limit = marks, close_limit

    def begin(self) -> Call[None]:
        replacements = self._supervisor.replacements
        try:
            replacements[self] = None
            earlier = (waiting := list(replacements))[: waiting.index(self)]
            _notifier.start_thread(lambda: self._run(earlier), f"{self._entry} replacement")
        except BaseException:
            if self.call._cancel():
                replacements.pop(self, None)
            raise
        return self.call

    def _run(self, earlier: list[Replacement]) -> None:
        """They take turns, so that one which leaves out the class or the args finds them."""
        try:
            for other in earlier:
                other.call._wait(None)
            earlier.clear()
            if self.call._start():
                self._replace()
        except BaseException as error:
            self.call._fail(error, f"replacing {self._entry}")
        finally:
            self._supervisor.replacements.pop(self, None)
            self.finished._resolve(None)

    def _replace(self) -> None:
        supervisor = self._supervisor
        new = supervisor.start_child(self.change, self._is_wanted) if self._is_wanted() else None
        if new is None:
            raise self._why_unwanted()
        try:
            self._await_build(new)
            self.new = new
            supervisor.wake()
            while not self.released._wait(TICK):
                if supervisor.why_over is not None and self.new is not None:
                    raise self._entry.refusal()
        except BaseException:
            new.stop(self._entry)
            new.pair.socket.close()
            raise
        if (old := self.old) is not None and not old.is_stopped:
            try:
                self._close(old)
            except Exception as error:
                _notifier.log_failure(f"closing the replaced instance of {self._entry}", error)
            finally:
                old.stop(self._entry)
                old.pair.socket.close()
        self.call._resolve(None)

    def _is_wanted(self) -> bool:
        return self._entry.state.phase == OPEN and not self.call._cancel_requested

    def _why_unwanted(self) -> BaseException:
        if self.call._cancel_requested:
            return CancelledError("the replacement was cancelled while it was being built")
        return self._entry.refusal()

    def _await_build(self, new: ChildSession) -> None:
        while not new.is_built:
            if not self._is_wanted():
                raise self._why_unwanted()
            if new.is_late(self._entry) or self._read(new) is None or new.loss is not None:
                if not isinstance(new.loss, TimeoutError):
                    new.await_exit(self._is_wanted)  # For its own status.
                raise new.loss or new.stop(self._entry)

    def _close(self, old: ChildSession) -> None:
        supervisor, deadline = self._supervisor, running_time() + self._close_limit
        if not old.is_built or supervisor.why_over is not None:
            return
        (row,) = self._marks.take_rows(1)
        send_payload(old.pair.socket, pack(True, "a close"), Op.CLOSE, 1, (row.number, 0, 0, 0))
        failure = None
        while supervisor.why_killed is None and (answers := self._read(old)) is not None:
            for answer in answers:
                failure, deadline = load_outcome(answer.payload(), "close")[1], math.inf
            if running_time() >= deadline:
                raise TimeoutError(f"it ran past its limit of {self._close_limit:g} s")
        while not old.await_exit(lambda: supervisor.why_killed is None):
            pass
        if failure is not None:
            raise failure

    def _read(self, session: ChildSession) -> list[Packet] | None:
        """Wait a moment for a packet, and return it if it is an answer. None if none can come."""
        poller = select.poll()
        poller.register(session.fd, select.POLLIN)
        has_ended = session.child.has_ended()
        if not poller.poll(0 if has_ended else TICK * 1000):
            return None if has_ended else []
        if (packet := session.receiver.receive()) is None:
            return None
        if packet.serial:
            return [packet]
        session.take_notice(packet, self._supervisor.logs)
        return []
