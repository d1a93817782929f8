"""The few requests that have left the mailbox and have no answer yet.

The child holds more than the one that it runs, so that it need not wait for its next. Those that
have not started can be *recalled*, so an urgent call still passes them.
"""

from __future__ import annotations

import bisect
import errno
import itertools
import math
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

from gpuactors._native import CallBase

from .._core import _timings
from .._core._clock import running_time
from .._core._feed import Continued
from .._core._functions import nothing
from .._core._task import INTERNAL, Role, Task
from .._errors import CancelledError, WorkerLostError
from .._runtime._batch_policy import MOST_PASSES
from .._runtime._entry import ServiceEntry
from ..wire._codec import pack
from ..wire._exceptions import load_outcome, summary_of
from ..wire._packets import Packet, send_payload
from ..wire._payload import NONE, Payload
from ._marks import LOADING, ROWS, Marks, RemoteCall, Row, RowHold, Terms
from ._protocol import Op

# The child's socket is full, or the child has gone and its loss is about to be seen.
_TRY_LATER = errno.EAGAIN, errno.ETOOMANYREFS, errno.ENOBUFS, errno.EPIPE, errno.ECONNRESET
# However small its limit, a call whose turn has come gets this long to be loaded and start.
_LEAST_TIME_TO_START = 1.0
_SHORTEST_UNCHECKED = 0.005


class Request:
    """A call or a batch. Each task's one argument is its payload, and its call a `RemoteCall`.

    Attributes:
        priority: Infinite for one that nothing may pass.
        passes: How many later batches have gone ahead of it.
        sent_at: When it went to the child, and `began` when it started, on the limits' clock.
    """

    returned: CallBase | None = None

    def __init__(self, tasks: list[Task], serial: int, is_batch: bool) -> None:
        first = tasks[0]
        self.call = remote(first)  # A batch's calls have one limit.
        self.tasks, self.serial, self.name = tasks, serial, first.name
        self.op = Op.BATCH if is_batch else self.call.op
        self.priority = first.priority if first.is_ranked else math.inf
        self.sent_at = self.began = 0.0
        self.is_awaited, self.passes = first.blocking, 0

    def __lt__(self, other: Request) -> bool:
        return (-self.priority, self.serial) < (-other.priority, other.serial)

    def started(self) -> int:
        """When the child started it, or 0."""
        for task in self.tasks:
            if (row := remote(task).row) is not None and (started := row.started) > 0:
                return started
        return 0


def remote(task: Task) -> RemoteCall:
    return task.call  # type: ignore[return-value]


def _loss_of_generator(step: Request) -> BaseException | None:
    if (home := step.call.terms.home) is None or not home.is_stopped:
        return None
    if home.overran is step.call.terms:  # Its late step ended just before the kill.
        return TimeoutError(*home.loss.args)
    words = f"{step.name} was lost with its process, between two items: {summary_of(home.loss)}"
    return WorkerLostError(words)


class _QuietTask(Task):
    __slots__ = ()
    reaches_flush = False


def quiet_task(
    entry: ServiceEntry,
    call: RemoteCall,
    op: int,
    terms: Terms,
    name: str,
    payload: Payload = NONE,
    role: Role = INTERNAL,
) -> Task:
    """A request of the library's own. No flush will come for its failure."""
    task = _QuietTask(nothing, (payload,), None, role)
    task.call, task.entry, task.name = call, entry, name
    call.op, call.terms, call._name, call._place = op, terms, name, entry
    return task


class Window:
    """Only the entry's runner changes it, but for `recall` and the counts. Any thread may read it.

    Attributes:
        unsent: Waiting for the child, the next first.
        sent: In the child, by serial, the oldest first.
        lowest: No call in the child has a lower priority.
        check_at: No request can pass its limit before then.
        successes: How many calls have succeeded.
    """

    rows = ROWS

    def __init__(self, entry: ServiceEntry, size: float, keep: Callable[[Task, int], None]) -> None:
        """`keep` ends a call whose generator has stayed in the child, under that key."""
        self.marks = Marks(size=self.rows)
        self.serials = itertools.count(1)
        self.unsent: list[Request] = []
        self.sent: dict[int, Request] = {}
        self.lowest = self.check_at = math.inf
        self.successes, self.peak_bytes = 0, -1
        self._entry, self._size, self._keep = entry, size, keep
        self._mailbox = entry.runner.mailbox
        self._busy: dict[int, Request] = {}  # The sent ones whose functions have not returned.
        self._busy_batches = 0
        self._epoch = self._finished = 0  # As last read from the marks.
        self._answered_at: dict[int, float] = {}  # By thread.

    # From the mailbox to the child.

    def wants_more(self) -> bool:
        """Whether the mailbox's next task is to be taken now."""
        if self.unsent:
            return self._is_passed(self.unsent[0])
        return len(self._busy) < self._size and self._busy_batches < 2

    def can_wait_for_answer(self) -> bool:
        """Whether new mail may wait for the next answer, as it could not start before then.

        Waking for each call would take the GIL from a sender of many, once for each.
        """
        return bool(self._busy) and not self._busy_batches and self._size < math.inf

    def is_awaited(self) -> bool:
        """Whether there is one request, and its sender has nothing to do but wait for it."""
        return len(self.sent) == 1 and next(iter(self.sent.values())).is_awaited

    def wants_batch(self) -> bool:
        """Whether the next batch should go. While another runs, one that is not full may fill."""
        batches = self._entry.runner.batches
        if self.unsent:
            return batches.top_priority > self.unsent[0].priority
        return self._busy_batches <= bool(batches.full) or batches.top_priority > self.lowest

    def is_clear(self) -> bool:
        """Whether every function so far has returned."""
        return not self.unsent and not self._busy

    def add(
        self, tasks: list[Task], is_batch: bool = False, returned: CallBase | None = None
    ) -> None:
        """`returned` is to end once the function has, or the last task has ended."""
        request = Request(tasks, next(self.serials), is_batch)
        if returned is not None:
            request.returned = returned
            returned._follow(tasks[-1].call)
        if is_batch and self.unsent:
            self._age_batches(request.priority)
        bisect.insort(self.unsent, request)
        if self._busy:
            self.recall(request.priority)

    def _age_batches(self, priority: float) -> None:
        """A stream of urgent batches must not recall the others for ever."""
        for waiting in self.unsent:
            if waiting.op == Op.BATCH and waiting.priority < priority:
                waiting.passes += 1
                if waiting.passes >= MOST_PASSES:
                    waiting.priority = priority
        self.unsent.sort()

    def recall(self, priority: float) -> None:
        """From any thread: have the child give back what a call of that priority may pass."""
        if priority > self.lowest and self._busy:
            self.marks.epoch[0] = next(self.serials)

    def send_waiting(
        self, route: Callable[[Request], socket.socket | None], lets_pass: bool
    ) -> None:
        """`lets_pass` says that the mailbox's next task may be taken ahead of these."""
        while self.unsent:
            request = self.unsent[0]
            if not self._busy:
                self._epoch, self.lowest = self.marks.epoch[0], math.inf
            elif self._epoch != self.marks.epoch[0]:
                return  # Until the recalled ones are back, this might pass its equals.
            # Written first, so an urgent call's sender either recalls this one or is seen here.
            self.lowest = min(self.lowest, request.priority)
            if (lets_pass and self._is_passed(request)) or (connection := route(request)) is None:
                return
            try:
                if request.op in (Op.STEP, Op.STEPS) and (loss := _loss_of_generator(request)):
                    self._fail(request.tasks[0], loss)
                else:
                    self._send(connection, request)
            except (OSError, MemoryError) as error:
                for task in request.tasks:
                    remote(task).row = None
                if getattr(error, "errno", None) in _TRY_LATER:
                    return
                for task in request.tasks:
                    self._fail(task, error)
            del self.unsent[0]

    def _is_passed(self, request: Request) -> bool:
        waiting = self._mailbox.next_priority()
        return waiting is not None and waiting > request.priority

    def _send(self, connection: socket.socket, request: Request) -> None:
        items, tasks, marks = [], [], self.marks
        for task, row in zip(request.tasks, self._take_rows(request.tasks), strict=True):
            call: RemoteCall = task.call  # type: ignore[assignment]
            args, call.row = task.args, row  # The sender of a cancelled one empties these.
            if task.expires_at:
                marks.expires[row.number] = task.expires_at
            if call.wants_cancel or call._done():
                self._cancel(task)
            elif marks.expires[number := row.number] and marks.has_expired(number):
                call.row = None
                # A broker gives it back to its client, whose `expires_in` it is.
                task.expire() if task.expires_at else self._cancel(task)
            else:
                tasks.append(task)
                items.append((number, args[0]))
        request.tasks = tasks
        if not tasks:
            return
        numbers = items[0][0], self._epoch, request.call.terms.thread, request.call.key
        payload = self._pack(request, items)
        send_payload(connection, payload, request.op, request.serial, numbers, False)
        self._note_sent(request)

    def _take_rows(self, tasks: list[Task]) -> list[Row]:
        return self.marks.take_rows(len(tasks))

    def _pack(self, request: Request, items: list[tuple[int, Any]]) -> Payload:
        """`items` are its tasks' rows and payloads, which in a batch may be bare."""
        if request.op != Op.BATCH:
            return items[0][1]  # type: ignore[no-any-return]
        return pack(
            [one if type(one[1]) is bytes else (one[0], one[1].bare()) for one in items], "a batch"
        )

    def adopt(self, task: Task, serial: int, row: int) -> None:
        """Follow a call that its caller has sent, while the window was empty."""
        call = remote(task)
        call.row = Row(self.marks, row, RowHold(self.marks, [row]))
        if call.wants_cancel:
            call.row.cancel()
        self._epoch, self.lowest = self.marks.epoch[0], task.priority
        self._note_sent(Request([task], serial, is_batch=False))

    def _note_sent(self, request: Request) -> None:
        self.sent[request.serial] = self._busy[request.serial] = request
        self._busy_batches += request.op == Op.BATCH
        if (limit := request.call.terms.run_limit) < math.inf:
            request.sent_at, request.began = running_time(), 0.0
            self.check_at = min(self.check_at, request.sent_at + limit)

    # Answers.

    def answer(self, packet: Packet) -> None:
        op, request = packet.op, self.sent.get(packet.serial)
        if request is None:
            return  # An ISSUED, which a dying child's last answers have passed.
        if op != Op.SOME_ROWS and op != Op.ITEM:
            self._note_return(request)
            if op == Op.ISSUED:
                if request.returned is not None:
                    request.returned._settle(None, None)
                return
            del self.sent[packet.serial]
        self._count(request, packet)
        try:
            if op == Op.OUTCOME:
                outcome = packet.payload()
                for task in request.tasks:
                    self.end(task, outcome)
            elif op == Op.ITEM:
                self._end_step(request, packet.payload())
            elif op == Op.KEPT:
                self._keep(self._release(request.tasks[0]), request.serial)
            else:
                self._end_rows(request, dict(packet.payload().load()), is_last=op == Op.ROWS)
        except OSError as error:  # Its descriptors were dropped.
            for task in request.tasks:
                self._fail(task, error)

    def _note_return(self, request: Request) -> None:
        """On a service's one runner, all that went before it have returned too."""
        while request.serial in self._busy:
            returned = next(iter(self._busy.values())) if self._size < math.inf else request
            del self._busy[returned.serial]
            self._busy_batches -= returned.op == Op.BATCH

    def _count(self, request: Request, packet: Packet) -> None:
        ran, peak, size, _ = packet.numbers
        terms = request.call.terms
        self.count(request.name, ran, peak, request.started() - request.tasks[0].sent_at)
        now = self._answered_at[terms.thread] = running_time() if self.sent or terms.is_total else 0
        if size:
            self._entry.count_batch(request.name, size)
        if terms.is_total and ran >= 0:  # The child's clock goes on while it is stopped.
            terms.spent += min(ran / 1e9, now - request.sent_at)

    def count(self, name: str, ran: int, peak_bytes: int, waited: int) -> None:
        if peak_bytes > self.peak_bytes:
            self.peak_bytes = peak_bytes
        if ran >= 0:
            self._entry.count_call(name, waited, ran)

    def _end_rows(
        self, request: Request, outcomes: dict[int, Payload | bytes], is_last: bool
    ) -> None:
        left = []
        for task in request.tasks:
            row = task.call.row  # type: ignore[attr-defined]
            if row is not None and (outcome := outcomes.get(row.number)) is not None:
                self.end(task, outcome)
            else:
                left.append(task)
        request.tasks = left
        if is_last:
            self._take_back(request)

    def _end_step(self, request: Request, outcome: Payload) -> None:
        step, (task,) = request.call, request.tasks
        value, error = load_outcome(outcome, task.name)
        task.call = request.call = step.pass_on()
        request.began = 0.0
        if error is None:
            step._resolve(Continued(value, request.call))
        else:
            self._entry.count_failure(task.name, False)
            step._fail(error)

    def end(self, task: Task, outcome: Payload | bytes) -> None:
        value, error = load_outcome(outcome, task.name)
        self._release(task)
        if error is not None:
            task.fail(error)
        else:
            self.successes += task.requests
            task.forget()
            # The runner is about to give up the GIL in the mailbox, so a sleeper is woken there.
            task.call._settle(value, None, not self.sent and not self.unsent)

    def _release(self, task: Task) -> Task:
        call: RemoteCall = task.call  # type: ignore[assignment]
        call._start()  # First, so that a cancel which finds no row cannot get in ahead.
        call.row = None
        self._entry.requests += task.requests
        if _timings.collectors and task.requests:
            self._entry.timings.of(task.name).requests += task.requests
        return task

    def _take_back(self, request: Request) -> None:
        """Its tasks have not started, and go again in their turn."""
        for task in request.tasks:
            remote(task).row = None
        if request.tasks:
            bisect.insort(self.unsent, request)

    def _cancel(self, task: Task) -> None:
        call = remote(task)
        call.row = None
        if not call._cancel():  # The child had marked it, and then saw the cancel.
            call._fail(CancelledError("the call was cancelled before it started"))
        task.forget()

    def _fail(self, task: Task, error: BaseException) -> None:
        if remote(task).row is not None:
            self._release(task)
        if not task.call._done():
            task.fail(error)

    # Limits and losses.

    def overdue(self, now: float) -> Request | None:
        """Each thread's oldest unfinished request is on the clock. Later ones wait their turn."""
        self.check_at, threads = math.inf, set()
        requests, finished = list(self.sent.values()), self.marks.finished[0]
        # The answer of one that has finished cannot leave while the next call has the GIL.
        while len(requests) > 1 and 0 < requests[0].started() <= finished:
            thread = requests.pop(0).call.terms.thread
            if finished != self._finished:
                self._finished, self._answered_at[thread] = finished, now
        for request in requests:
            terms = request.call.terms
            is_oldest = terms.thread not in threads
            threads.add(terms.thread)
            if (limit := terms.run_limit - terms.spent) == math.inf:
                continue
            due = now + max(limit, _SHORTEST_UNCHECKED)
            if is_oldest:
                turn = max(request.sent_at, self._answered_at.get(terms.thread, 0.0))
                if not request.began and (started := request.started()):
                    request.began = now - (time.monotonic_ns() - started) / 1e9
                if request.began:
                    due = max(turn, request.began) + limit
                else:
                    due = min(due, turn + max(limit, _LEAST_TIME_TO_START))
                if due <= now:
                    return request
            self.check_at = min(self.check_at, due)
        return None

    def lose_child(
        self, late: Request | None, error_for: Callable[[Request], BaseException]
    ) -> None:
        """Fail the calls that must not go to the next child, and take back the others."""
        for request in self._take_sent():
            tasks, request.tasks = request.tasks, []
            for task in tasks:
                call = remote(task)
                started = 0 if call.row is None else call.row.started
                # Once may be chance. A call whose loading kills must not take every restart.
                call.deaths += started == LOADING
                if started > 0 or call.deaths > 1 or request is late:
                    call.lost = True
                    self._fail(task, error_for(request))
                else:
                    request.tasks.append(task)
            self._take_back(request)

    def settle_without_child(self, flushes: bool) -> None:
        """End what needs no child, up to the first request that does."""
        while self.unsent:
            request = self.unsent[0]
            if request.op == Op.STOP or (flushes and request.op == Op.FLUSH):
                request.call._resolve(None)
            if not all(task.call._done() for task in request.tasks):
                return
            del self.unsent[0]

    def fail_all(self, error: Callable[[], BaseException]) -> None:
        """There will be no other child."""
        requests, self.unsent = [*self._take_sent(), *self.unsent], []
        for request in requests:
            if request.op == Op.STOP:
                request.call._resolve(None)
            for task in request.tasks:
                self._fail(task, error())

    def _take_sent(self) -> Iterable[Request]:
        requests, self.sent, self._busy = self.sent, {}, {}
        self._busy_batches, self.check_at = 0, math.inf
        return requests.values()

    # Statistics.

    def pending(self) -> int:
        requests = [*self.unsent.copy(), *self.sent.copy().values()]
        return sum(len(request.tasks) for request in requests if not request.started())

    def oldest_running(self) -> tuple[str | None, int]:
        for request in self.sent.copy().values():
            if started := request.started():
                return request.name, started
        return None, 0
