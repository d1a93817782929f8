"""A connected service's entry. It is a supervised one whose far end is the broker, not a child.

So a lost broker is a lost child: calls that had started fail, and the rest go to the next broker.
Batching, limits and the service's own restarts are the broker's.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import os
import select
import socket
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from gpuactors import _background

from .._core._call import Call
from .._core._task import CALL, INTERNAL, Task
from .._errors import Error
from .._ids import ServiceId, device_identities
from .._runtime._batch_policy import Limits
from .._runtime._batching import Batching
from .._runtime._runner import CLOSING, DRAINING
from ..wire._codec import ServiceCopy, pack
from ..wire._exceptions import load_outcome
from ..wire._packets import Packet
from ..wire._payload import Payload
from ._entry import RemoteEntry
from ._marks import CLIENT_ROWS, Marks, RemoteCall, Terms
from ._protocol import MOST_BATCHED_FUNCTIONS, Op, State
from ._session import ChildSession
from ._supervisor import Supervisor
from ._window import Request, Window, quiet_task, remote

# What one client may have in the broker, and so ahead of another client's call of equal priority.
_MOST_CALLS, _MOST_BATCHES = 4, 2


def address_of(service_id: ServiceId) -> str:
    """The same in each process that means this service, however it names the class or the GPU."""
    service, device = service_id.service_type, service_id.device_id
    file = getattr(sys.modules.get(service.__module__), "__file__", None)
    source = os.path.realpath(file or service.__module__)
    key = source, service.__qualname__, service_id.name, device_identities[0](device)
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]


class BrokerLink:
    """The socket on which the broker greeted this client. Either end closes it by ending."""

    def __init__(self, stream: socket.socket) -> None:
        self.pid, self.is_known_ended = _background.credentials(stream)[0], False
        self.stream = stream

    def fileno(self) -> int:
        return self.stream.fileno()

    def has_ended(self, timeout: float | None = 0) -> bool:
        if not self.is_known_ended:
            (poller := select.poll()).register(self.stream, select.POLLRDHUP)
            self.is_known_ended = bool(poller.poll(None if timeout is None else timeout * 1000))
        return self.is_known_ended

    def stop(self) -> str:
        self.is_known_ended = True
        with self.stream, contextlib.suppress(OSError):
            self.stream.shutdown(socket.SHUT_RDWR)  # A fork may have a copy.
        return "has ended"


@attrs.frozen
class Dialer:
    """Stands for a `Starter`: it finds the broker, or starts one."""

    address: str
    what: str

    def start(self, descriptors: Sequence[int], is_wanted: Callable[[], bool]) -> BrokerLink:
        root = os.environ.get("GPUACTORS_SERVICES") or f"/tmp/gpuactors-{os.geteuid()}"
        try:
            if os.path.islink(root) and os.lstat(root).st_uid != os.geteuid():
                raise _background.Unreachable(f"{root} belongs to another user")
            stream = _background.connect(
                _background.private_folder(f"{_background.private_folder(root)}/{self.address}"),
                f"{__package__}._broker:main",
                what=self.what,
                variables={**os.environ, "PYTHONPATH": ":".join(map(os.path.abspath, sys.path))},
                remedy="close its other clients, or give this one another name",
            )
        except _background.Unreachable as error:
            raise Error(str(error)) from None
        with contextlib.suppress(ConnectionError):  # The supervisor will find it lost.
            socket.send_fds(stream, [b"."], descriptors[:1], socket.MSG_NOSIGNAL)
        return BrokerLink(stream)

    def close(self) -> None:
        pass


class ClientWindow(Window):
    """The broker keeps calls in order and lets urgent ones pass, so nothing is recalled."""

    def __init__(self, entry: RemoteEntry, size: float, keep: Callable[[Task, int], None]) -> None:
        super().__init__(entry, math.inf, keep)
        self._most_calls = min(size, _MOST_CALLS)

    def wants_more(self) -> bool:
        if self.unsent:
            return self._is_passed(self.unsent[0])
        return (least := self._mailbox.next_priority()) is None or self._has_room(least)

    def _has_room(self, priority: float) -> bool:
        ahead = [one for one in self._busy.values() if one.priority >= priority]
        return sum(map(self._share_of, ahead)) < 1

    def _share_of(self, request: Request) -> float:
        if (batching := request.tasks[0].batching) is None:
            return 1 / self._most_calls
        max_size, _, max_cost = batching.limits
        cost = sum(task.cost for task in request.tasks) if max_cost < math.inf else 0
        return max(len(request.tasks) / max_size, min(cost / max_cost, 1)) / _MOST_BATCHES

    def wants_batch(self) -> bool:
        if self.unsent:
            return super().wants_batch()
        return self._has_room(self._entry.runner.batches.top_priority)

    def is_clear(self) -> bool:
        return not self.unsent

    def recall(self, priority: float) -> None:
        pass

    def overdue(self, now: float) -> None:
        self.check_at = math.inf

    def _pack(self, request: Request, items: list[tuple[int, Any]]) -> Payload:
        first = request.tasks[0]
        limits = first.batching and _limits_of[first.batching]
        calls = [
            (
                row,
                one if type(one) is bytes else one.bare(),
                task.priority if task.is_ranked else None,
                task.cost,
            )
            for (row, one), task in zip(items, request.tasks, strict=True)
        ]
        run_limit = request.call.terms.run_limit
        # The broker cannot tell whether two clients' casts are alike.
        group = first.group, first.cast and (os.getpid(), id(first.cast))
        return pack((request.name, run_limit, limits, group, calls), "a call")

    def lose_child(
        self, late: Request | None, error_for: Callable[[Request], BaseException]
    ) -> None:
        """The service's process outlives its broker by a moment, and must start nothing more."""
        for task in (task for request in self.sent.values() for task in request.tasks):
            if (row := remote(task).row) is not None:
                row.cancel()
        super().lose_child(late, error_for)


_limits_of = weakref.WeakKeyDictionary[Batching, Any]()


@functools.lru_cache(MOST_BATCHED_FUNCTIONS)
def _without_wait(batching: Batching, method: str | None) -> Batching:
    max_size, _, max_cost = limits = batching.limits
    at_once = attrs.evolve(batching, limits=Limits(min(max_size, CLIENT_ROWS // 4), 0, max_cost))
    # Only a method of the service is sure to be the same function in every client.
    _limits_of[at_once] = method or os.urandom(8).hex(), *limits
    return at_once


class ClientSupervisor(Supervisor):
    """It follows the broker's `State`, and keeps what another broker would need."""

    _pid: int | None = None
    _brokers_restarts = 0

    @property
    def pid(self) -> int | None:
        return self._pid if self.is_serving else None

    def close(self, runs_close: bool, terms: Terms) -> None:
        self.hurry(terms)
        super().close(runs_close, terms)

    def hurry(self, terms: Terms) -> None:
        """Let no batch of this client's wait to fill."""
        if self._has_work():
            self._window.add([quiet_task(self._entry, call := RemoteCall(), Op.FLUSH, terms, "")])
            call.add_done_callback(Call.exception)

    def _has_work(self) -> bool:
        """A cancelled call is answered only in its turn, which a close need not wait for."""
        requests = *self._window.unsent, *self._window.sent.values()
        return any(not task.call._done() for request in requests for task in request.tasks)

    def _adopt(self, session: ChildSession) -> None:
        self.direct.begin = lambda _: None  # Its packets would lack what the broker needs.
        self._brokers_restarts = 0
        super()._adopt(session)

    def _take_notice(self, session: ChildSession, packet: Packet) -> None:
        if packet.op != Op.STATE:
            super()._take_notice(session, packet)
            return
        state: State = packet.payload().load()
        self.restarts += state.restarts - self._brokers_restarts
        self._pid, self._brokers_restarts = state.pid, state.restarts
        if not session.is_built:
            self._window.marks = Marks(state.marks).borrow(state.rows)
        if self.setup is not None and state.setup is not None:
            self.setup = state.setup
        session.is_built, session.utilities = True, state.utilities
        cause = None if state.cause is None else load_outcome(state.cause, "the service")[1]
        self._note_built(session, cause)
        if cause is not None:
            self._tell_of_fault(cause, self.restarts - (state.why_over is None))
        if state.why_over is not None:
            self.why_over, self._most_restarts = state.why_over, 0
            self._entry.state.advance(CLOSING)


class ClientEntry(RemoteEntry):
    window_type, supervisor_type = ClientWindow, ClientSupervisor

    def known_args(self) -> tuple[Payload, ...]:
        """Those that the service was first built with, and those of its latest replacement."""
        setup = self._supervisor.setup
        return setup.sharing.known_args if setup and setup.sharing else ()

    def replace_with(self, copy: ServiceCopy) -> Call[None]:
        payload = pack((copy.change, copy.args), "a replacement")
        task = quiet_task(self, RemoteCall(), Op.REPLACE, Terms(), "replace", payload, CALL)
        self._copy = self._latest_copy = copy  # It packs calls that any instance can load.
        self.post(task.call, task, task.sender, bounded=False)
        return task.call

    def begin_exit(self) -> None:
        supervisor: Any = self._supervisor
        task = Task(functools.partial(supervisor.hurry, self._terms), role=INTERNAL)
        task.entry = self
        self.runner.post(task.call, task, self.state, DRAINING, False)
        super().begin_exit()

    def _copy_task(self, task: Task) -> None:
        if task.batching is not None and not isinstance(task.call, RemoteCall):
            method = self._copy and self._copy._methods.get(task.fn)
            # It waits in the broker, for all clients.
            task.batching = _without_wait(task.batching, method)
        super()._copy_task(task)
