"""In the broker: a client's requests become tasks of the one entry, and their outcomes go back.

Neither is loaded here. A call keeps the row of the marks that its client gave it, so the client and
the service's process see each other's starts and cancels directly.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import math
import queue
import socket
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import attrs

from .._core import _notifier
from .._core._call import Call
from .._core._functions import nothing
from .._core._task import Task
from .._errors import OverloadedError
from .._runtime._batch_policy import Limits
from .._runtime._batching import Batching
from .._runtime._runner import ACCEPTED, OPEN, Runner
from ..wire._codec import Blueprint, pack
from ..wire._exceptions import pack_outcome
from ..wire._packets import Packet, send_payload
from ..wire._payload import NONE, Payload
from ._entry import RemoteEntry
from ._marks import CLIENT_ROWS, ROWS, Marks, RemoteCall, Row, Terms
from ._protocol import MOST_BATCHED_FUNCTIONS, Op, State
from ._window import Window, quiet_task

_UNCOUNTED = -1, -1, 0, 0
_MOST_UNSENT_LOGS = 1000
_MOST_CLIENTS = 1024


@attrs.define(eq=False)
class RelayedGenerator:
    """A client's generator. In the entry's `feeds`, it keeps a replaced instance alive."""

    key: int
    terms: Terms
    closed: Call[None] = attrs.field(factory=Call)

    def is_being_read(self) -> bool:
        return False  # Its client's own close waits for that.

    def finish(self) -> None:
        pass


class RelayedCall(RemoteCall):
    """Its result is an outcome, or a `RelayedGenerator`.

    Attributes:
        serial: Its request's, and `stream_key` its generator's, in the client.
        numbers: Those of the child's answer.
    """

    relay: Relay  # So that its rows are not another client's until the child has done with them.
    serial: int
    index: int
    stream_key = 0
    numbers: Sequence[int] = _UNCOUNTED

    @property
    def wants_cancel(self) -> bool:
        return bool(self.relay.entry.marks.cancelled[self.index])

    @wants_cancel.setter
    def wants_cancel(self, _: bool) -> None:
        self.relay.entry.marks.cancelled[self.index] = 1

    @property
    def _cancel_requested(self) -> bool:
        return self.wants_cancel


class RelayWindow(Window):
    rows = ROWS + _MOST_CLIENTS * CLIENT_ROWS
    _numbers: Sequence[int] = _UNCOUNTED

    def answer(self, packet: Packet) -> None:
        self._numbers = packet.numbers
        super().answer(packet)

    def _take_rows(self, tasks: list[Task]) -> list[Row]:
        if not isinstance(tasks[0].call, RelayedCall):
            return super()._take_rows(tasks)
        rows = [Row(self.marks, task.call.index) for task in tasks]  # type: ignore[attr-defined]
        for row in rows:
            self.marks.started[row.number] = 0
        return rows

    def end(self, task: Task, outcome: Payload | bytes) -> None:
        if isinstance(call := task.call, RelayedCall):
            call.numbers = self._numbers
            self.successes += 1
            self._release(task).forget()
            call._resolve(Payload.of(outcome))
        else:
            super().end(task, outcome)


class SharedEntry(RemoteEntry):
    """The broker's. Its mailbox is where the clients' calls meet."""

    window_type = RelayWindow

    def __init__(self, *args: Any, **options: Any) -> None:
        self.relays: dict[Relay, None] = {}
        self._free_rows = collections.deque(range(ROWS, RelayWindow.rows, CLIENT_ROWS))
        self._publishing = threading.Lock()
        super().__init__(*args, **options)
        self.marks = Marks(self._window.marks.file)  # Clients may outlast the window's.
        self._supervisor.on_change = self.publish

    def take_rows(self, relay: Relay) -> range:
        if not self._free_rows:
            raise OverloadedError(f"{self} has {_MOST_CLIENTS} handles already. Share one.")
        weakref.finalize(relay, self._free_rows.append, first := self._free_rows.popleft())
        return range(first, first + CLIENT_ROWS)

    def publish(self, newcomer: Relay | None = None) -> None:
        """Send the state to all the clients, or add one and send it to that."""
        with self._publishing:
            now = self._supervisor
            cause = None if now.cause is None else pack_outcome("the service", None, now.cause)
            why_over = now.why_over or ("is closed." if self.is_closed else None)
            shared = now.setup, now.utilities, now.pid, now.restarts, cause, why_over
            for relay in self.relays.copy() if newcomer is None else [newcomer]:
                relay.notify(Op.STATE, pack(State(self.marks.file, relay.rows, *shared), "state"))
            if newcomer is not None:
                self.relays[newcomer] = None

    @property
    def is_serving(self) -> bool:
        return self._supervisor.is_serving

    def take_args(self, args: Payload) -> None:
        """On the runner, at a switch."""
        setup = self._supervisor.setup
        if setup is not None and (sharing := setup.sharing) is not None:
            sharing = sharing._replace(known_args=(sharing.known_args[0], args))
            self._supervisor.setup = setup._replace(sharing=sharing)

    def post_all(self, tasks: list[Task]) -> None:
        """The runner is told once, so that it finds a batch's items together."""
        for task in tasks:
            if Runner.post(self.runner, task.call, task, self.state, OPEN, False) != ACCEPTED:
                task.call._fail(self.refusal())
        self._supervisor.note_mail(max(t.priority if t.is_ranked else -math.inf for t in tasks))

    def new_stream(self, key: int | None, terms: Terms) -> RelayedGenerator:
        stream: Any = RelayedGenerator(key or next(self._window.serials), terms)
        self.feeds[stream] = None
        return stream  # type: ignore[no-any-return]

    def _keep(self, task: Task, key: int) -> None:
        terms = copy.copy(task.call.terms)  # type: ignore[attr-defined]
        terms.home = self._supervisor.session
        task.forget()
        task.call._resolve(self.new_stream(key, terms))


@functools.lru_cache(MOST_BATCHED_FUNCTIONS)
def _batching(name: str, max_size: int, max_wait_nanos: int, max_cost: float) -> Batching:
    """One for all the clients' calls of that method."""
    return Batching(Limits(max_size, max_wait_nanos, max_cost))


class Relay:
    """One client. A thread of its own sends its answers, so its stall holds up no other."""

    def __init__(self, entry: SharedEntry, connection: socket.socket) -> None:
        self.entry, self._connection = entry, connection
        self.rows = entry.take_rows(self)
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._unanswered: dict[int, set[RelayedCall]] = {}  # By serial.
        self._streams: dict[int, RelayedGenerator] = {}
        self._counted: Sequence[int] = ()
        self._has_left = False
        _notifier.start_thread(self._write, "answers")
        entry.publish(self)

    def notify(self, op: int, payload: Payload, serial: int = 0) -> None:
        if op != Op.LOG or self._outbox.qsize() < _MOST_UNSENT_LOGS:
            self._outbox.put((payload, op, serial))

    def take(self, packet: Packet) -> None:
        op, serial, key = packet.op, packet.serial, packet.numbers[3]
        if op == Op.STOP and not self.entry.is_serving:  # The next child may take long to start.
            self._stop_streams([key])
            self.notify(Op.OUTCOME, pack_outcome("a close", None), serial)
            return
        try:
            name, run_limit, limits, group, items = packet.payload().load()
        except OSError as error:
            self.notify(Op.OUTCOME, pack_outcome("a call", None, error), serial)
            return
        terms, batching = Terms(run_limit), limits and _batching(*limits)
        if op == Op.BEGIN:
            self._streams[key] = self.entry.new_stream(None, terms)
        stream, tasks = self._streams.get(key), []
        op = {Op.BATCH: Op.CALL, Op.STEPS: Op.STEP}.get(op, op)
        calls = self._unanswered[serial] = set()
        for index, item, priority, cost in items:
            calls.add(call := RelayedCall())
            call.relay, call.serial, call.index = self, serial, index
            if stream is not None:
                call.key, call.stream_key, terms = stream.key, key, stream.terms
            tasks.append(task := quiet_task(self.entry, call, op, terms, name, Payload.of(item)))
            task.priority, task.is_ranked = priority or 0, priority is not None
            task.batching, task.group, task.cost = batching, (group, run_limit), cost
            call._notify(functools.partial(self._outbox.put, call))
        if op == Op.REPLACE:
            self._replace(call, *tasks[0].args[0].load())
        else:
            self.entry.post_all(tasks)

    def _replace(self, call: RelayedCall, change: Blueprint, args: Payload) -> None:
        self.notify(Op.ISSUED, NONE, call.serial)
        if self.entry.marks.start(call.index):
            switch = functools.partial(self.entry.take_args, args) if change.args else nothing
            self.entry.begin_replacement(call, change, switch)
        else:
            call._cancel()

    def leave(self) -> None:
        """Cancel its calls, and close its generators."""
        self._has_left = True
        self.entry.relays.pop(self, None)
        for calls in self._unanswered.copy().values():
            for call in calls.copy():
                call._cancel()
        self._stop_streams(list(self._streams))
        self._outbox.put(None)

    def _stop_streams(self, keys: list[int]) -> None:
        for key in keys:
            if (stream := self._streams.pop(key, None)) is not None:
                call, why = RemoteCall(), pack(False, "a close")
                task = quiet_task(self.entry, call, Op.STOP, stream.terms, "closing a stream", why)
                call.key, task.is_ranked = stream.key, True
                call._notify(functools.partial(self._forget, stream))
                self.entry.post_all([task])

    def _forget(self, stream: Any) -> None:
        self.entry.feeds.pop(stream, None)

    # On its own thread.

    def _write(self) -> None:
        while not self._has_left or self._unanswered:
            ended: list[RelayedCall] = []
            first = self._outbox.get()  # The rest of its batch has come by the time that it wakes.
            for item in first, *[self._outbox.get() for _ in range(self._outbox.qsize())]:
                is_call = type(item) is RelayedCall
                if ended and not (is_call and _share_answer(ended[0], item)):
                    self._answer(ended)
                    ended = []
                if is_call:
                    ended.append(item)
                elif item is not None:
                    self._send(*item)
            if ended:
                self._answer(ended)

    def _answer(self, calls: list[RelayedCall]) -> None:
        first, left = calls[0], self._unanswered[calls[0].serial]
        left.difference_update(calls)
        if not left:
            del self._unanswered[first.serial]
        if first.op == Op.STOP or (first.op == Op.BEGIN and first._never_started()):
            self._forget(self._streams.pop(first.stream_key, None))
        # The client counts a batch once, though several of its requests may have shared it.
        numbers = _UNCOUNTED if first.numbers is self._counted else first.numbers
        self._counted = first.numbers
        if type(first._value) is RelayedGenerator:
            self._streams[first.serial] = first._value
            self._send(NONE, Op.KEPT, first.serial, numbers)
        else:
            rows = [(c.index, _outcome_of(c).bare()) for c in calls if not c._never_started()]
            self._send(pack(rows, "rows"), Op.SOME_ROWS if left else Op.ROWS, first.serial, numbers)
        if self._has_left:
            self._stop_streams(list(self._streams))

    def _send(self, payload: Payload, op: int, serial: int, numbers: Any = _UNCOUNTED) -> None:
        try:
            send_payload(self._connection, payload, op, serial, numbers)
        except OSError:  # It must not wait for this answer, so it is to find its broker lost.
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)


def _share_answer(one: RelayedCall, other: RelayedCall) -> bool:
    return one.serial == other.serial and one.numbers is other.numbers


def _outcome_of(call: RelayedCall) -> Payload:
    is_packed = type(call._value) is Payload
    return call._value if is_packed else pack_outcome("a call", None, call._verdict())
