"""In a child: building the service, and running the requests of a connection on it.

A request is loaded only when its turn has come, on the thread that runs it. So one request at a
time is in the service's mailbox, and the rest wait in the socket.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import socket
import time
import traceback
from collections.abc import Callable
from types import FunctionType, GeneratorType
from typing import Any

from gpuactors._native import await_readable

from .._core import _notifier
from .._core._call import Call
from .._core._functions import check_result, nothing
from .._core._inspection import name_of
from .._core._stepper import End, Recipe, Stepper
from .._core._task import CALL, INTERNAL, Task, TaskPlace
from .._core._waits import ThreadState, this_thread
from .._errors import WorkerLostError
from .._handle import DeviceHandle
from .._lifecycle._exit import end_process
from .._runtime._entry import ServiceEntry
from .._runtime._runner import ACCEPTED, DRAINING
from ..wire._codec import find_script_classes, load_call, load_service
from ..wire._descriptors import Descriptor
from ..wire._exceptions import pack_outcome
from ..wire._logs import forward_logs
from ..wire._packets import Packet, Receiver, receive_payload
from ..wire._payload import NONE, Payload
from ..wire._pickler import classes_apart
from ._answers import MarkedCall, Reply, Responder
from ._marks import LOADING, Marks
from ._protocol import Op, Setup, WithCast, served

# How long the runner waits for the next request itself, which saves waking two threads.
_LINGER_MS = 1
_MOST_STEPS, _STEPS_NANOS = 32, 1_000_000  # In one request.
_NOT_FOR_THE_RUNNER = Op.EXCLUSIVE, Op.CLOSE


def main(connection_fd: int, marks_fd: int) -> None:
    with socket.socket(fileno=connection_fd) as connection:
        responder = Responder(connection, Marks(Descriptor(marks_fd)))
        try:
            service = Service((receive_payload(connection) or end_process(1)).load(), responder)
        except BaseException as error:
            responder.send(Op.LOST, pack_outcome("the constructor", None, error))
            return
        utilities = service.handle.utilities
        responder.send(Op.BUILT, pack_outcome("its utilities()", utilities, None, NONE))
        Connection(service, responder).serve()


class Service(TaskPlace):
    """The built service. As a `TaskPlace` it is its plain threads', which get the bare instance."""

    def __init__(self, setup: Setup, parent: Responder) -> None:
        forward_logs(lambda record: parent.send(Op.LOG, record), setup.logs)
        find_script_classes()
        service, args = load_service(setup.service, is_shared=setup.sharing is not None)
        self.wrap, self.is_first_class = setup.wrap, setup.is_first_class
        self.handle: DeviceHandle[Any] = setup.build(service, setup.device, args)
        assert isinstance(self.handle._target, ServiceEntry)
        self.entry = parent.entry = self.handle._target
        served.append(self.entry)
        self.handle.on_fault(lambda _: parent.die_if_faulted())
        self.is_plain = setup.threads > 0
        # A lone one is the thread that reads the socket, which saves a wake-up.
        self.threads = [_start_plain_thread(n) for n in range(setup.threads) if setup.threads > 1]

    def __str__(self) -> str:
        return str(self.entry)

    def invoke(self, task: Task) -> tuple[Any, None]:
        return task.fn(self.entry.instance, *task.args, **task.kwargs), None


def _start_plain_thread(index: int) -> queue.SimpleQueue[Callable[[], None]]:
    work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def run() -> None:
        with classes_apart():
            while True:
                work.get()()

    _notifier.start_thread(run, f"job thread {index}")
    return work


class _ServedTask(Task):
    __slots__ = ()
    reaches_flush = False

    def checked(self, value: object) -> object:
        if type(value) is not GeneratorType:
            check_result(value)
        return value

    def raised(self, error: BaseException, me: ThreadState) -> bool:
        self.fail(error)  # No thread here is a user's, for Ctrl-C to unwind.
        return False


class _Steps(_ServedTask):
    """Each item but the last is sent before the next step, which may hang or crash."""

    __slots__ = ()

    def perform(self, me: ThreadState, observed: bool = True) -> tuple[Any, Call[Any] | None]:
        call: Any = self.call
        until = self.sent_at + _STEPS_NANOS
        for _ in range(_MOST_STEPS - 1):
            item, device_work = super().perform(me, observed)
            is_ready = device_work is None or device_work._succeeded
            if (
                not is_ready
                or type(item) is End
                or call._cancel_requested
                or time.monotonic_ns() > until
            ):
                return item, device_work
            call.reply.send_item(item)
            del item
        return super().perform(me, observed)


class _Turn(Task):
    """A request's place in the service's mailbox. Its own calls run inside no other."""

    __slots__ = ()

    def perform(self, me: ThreadState, observed: bool = True) -> tuple[None, None]:
        self.fn(*self.args)
        return None, None

    def checked(self, value: object) -> None:
        pass


class Connection:
    """One thread reads its socket at a time: the one in `serve`, or the service's runner."""

    def __init__(self, service: Service, responder: Responder) -> None:
        self._service, self._entry, self._responder = service, service.entry, responder
        self._place: TaskPlace = service if service.is_plain else service.entry
        self._marks, self._fd = responder.marks, responder.connection.fileno()
        self._receiver = Receiver(responder.connection)
        self._next: Packet | None = None  # Read ahead by the runner.
        responder.has_next = self._has_next
        # From the runner, when it stops reading: any packet that it has read and cannot run.
        self._handed_back: queue.SimpleQueue[Packet | None] = queue.SimpleQueue()
        # By key: the stepper, its name, and the classes that the parent keeps for it.
        self._generators: dict[int, tuple[Stepper, str, Payload]] = {}
        self._entry.closed.add_done_callback(self._tell_of_close)

    def serve(self) -> None:
        """Until the parent closes the service."""
        threads, packet = self._service.threads, self._receive()
        while packet.op != Op.CLOSE:
            runner_reads = False
            if packet.op == Op.EXCLUSIVE:  # It may need another runner than the service's.
                self._run(packet)
            elif threads:
                threads[packet.numbers[2]].put(functools.partial(self._run, packet))
            elif self._service.is_plain:
                self._run(packet)
            else:
                runner_reads = self._post(packet)
            del packet  # Its descriptors.
            packet = (self._handed_back.get() if runner_reads else None) or self._receive()
        self._run(packet)

    def _receive(self) -> Packet:
        return self._receiver.receive() or end_process(1)

    def _has_next(self) -> bool:
        if self._next is None:
            try:
                self._next = self._receiver.receive(False) or end_process(1)
            except BlockingIOError:
                return False
        return True

    def _tell_of_close(self, _: object) -> None:
        with contextlib.suppress(OSError):  # The parent's own close ends the connection.
            self._responder.send(Op.CLOSING)

    def _post(self, packet: Packet) -> bool:
        """Queue a request for the runner, or fail it if the service takes no more."""
        entry = self._entry
        turn = _Turn(Connection._take_turn, (self, [packet]), None, INTERNAL)
        turn.entry, turn.is_ranked = entry, True
        if entry.runner.post(turn.call, turn, entry.state, DRAINING, False) == ACCEPTED:
            return True
        self._responder.die_if_faulted()
        refusal = pack_outcome("a call", None, entry.refusal())
        self._responder.send(Op.OUTCOME, refusal, packet.serial, (-1, -1, 0, 0))
        return False

    def _take_turn(self, holder: list[Packet]) -> None:
        """Run requests for as long as the runner has nothing else to do."""
        entry, responder, packet = self._entry, self._responder, holder.pop()
        waiting = entry.runner.mailbox.size
        while True:
            self._run(packet)
            del packet  # Its descriptors.
            # Only in its mailbox's `take` does the runner see to other messages and to device work.
            is_idle = not responder.issued and not waiting()
            if self._next is None and (not is_idle or await_readable(self._fd, _LINGER_MS)):
                self._has_next()
            if self._next is None or self._next.op in _NOT_FOR_THE_RUNNER:
                break
            packet, self._next = self._next, None
            if not is_idle or waiting() or entry.state.phase > DRAINING:
                if not self._post(packet):
                    self._handed_back.put(None)
                return
        following, self._next = self._next, None
        self._handed_back.put(following)

    def _run(self, packet: Packet) -> None:
        try:
            reply = Reply(self._responder, packet.serial, packet.op)
            row, epoch, _, key = packet.numbers
            if epoch != self._marks.epoch[0] and packet.op != Op.CLOSE:
                reply.finish()
            elif packet.op == Op.BATCH:
                self._run_batch(packet, reply)
            else:
                self._run_call(packet, reply.add_call(row), key)
        except BaseException:  # The library's own failure. The parent must not wait for an answer.
            traceback.print_exc()
            end_process(1)

    def _run_call(self, packet: Packet, call: MarkedCall, key: int) -> None:
        op = packet.op
        if (task := self._load(call, op, packet.payload, key)) is None:
            pass
        elif task.role is INTERNAL:
            self._run_here(task.fn, call)
        else:
            task.run(this_thread())
            if type(call._value) is GeneratorType and op == Op.CALL:
                stepper = Stepper(call._value, task.context.copy())
                self._generators[packet.serial] = stepper, call.name, call.reply_to
                call.reply.send_kept()
                return
        call.reply.finish()

    def _run_here(self, fn: Callable[[], object], call: MarkedCall) -> None:
        if call._start():
            try:
                call._resolve(fn())
            except BaseException as error:
                call._fail(error)

    def _run_batch(self, packet: Packet, reply: Reply) -> None:
        tasks = []
        for row, item in packet.payload().load():
            load = functools.partial(Payload.of, item)
            if (task := self._load(reply.add_call(row), Op.CALL, load, 0)) is not None:
                tasks.append(task)
        self._entry.run_gathered(tasks, is_checked=self._service.is_first_class)
        reply.finish()

    def _load(
        self, call: MarkedCall, op: int, payload: Callable[[], Payload], key: int
    ) -> Task | None:
        """None if the call is cancelled, or has failed for what it brought."""
        if self._marks.cancelled[call.row]:
            return None
        self._marks.started[call.row] = LOADING
        try:
            task = self._task_for(call, op, payload(), key)
        except BaseException as error:
            call._fail(error)
            return None
        finally:
            self._marks.started[call.row] = 0
        task.call, task.entry, task.name = call, self._place, call.name
        return task

    def _task_for(self, call: MarkedCall, op: int, payload: Payload, key: int) -> Task:
        if op in (Op.STEP, Op.STEPS, Op.STOP):
            return self._step(call, op, key, payload.load() if op == Op.STOP else None)
        if op == Op.FLUSH:
            return _ServedTask(nothing, role=INTERNAL)
        if op == Op.CLOSE:
            handle = self._service.handle
            close = (
                handle.close if payload.load() else functools.partial(handle.close_at_exit, False)
            )
            return _ServedTask(close, role=INTERNAL)
        loaded: Any
        loaded, args, kwargs = load_call(payload)
        fn, cast = loaded if type(loaded) is WithCast else (loaded, None)
        call.name = fn.__qualname__ if type(fn) is FunctionType else name_of(fn)
        if payload.classes:
            call.reply_to = Payload(b"", classes=payload.classes)
        if op == Op.BEGIN:
            self._generators[key] = Stepper(), call.name, call.reply_to
            return self._step(call, op, key, Recipe(fn, args, kwargs, cast))
        if op == Op.EXCLUSIVE:
            exclusive = functools.partial(self._service.handle.exclusive, fn, *args, **kwargs)
            return _ServedTask(exclusive, role=INTERNAL)
        if (wrap := self._service.wrap) is not None:
            return _ServedTask(wrap, (fn, args, kwargs))
        return _ServedTask(fn, args, kwargs, CALL, False, cast)

    def _step(self, call: MarkedCall, op: int, key: int, argument: object) -> Task:
        """A generator's next step, or its close."""
        if key not in self._generators:
            if op != Op.STOP:
                raise WorkerLostError("the generator was lost with its process, between two items")
            return _ServedTask(nothing, role=INTERNAL)
        stepper, call.name, call.reply_to = self._generators[key]
        if op == Op.STOP:
            del self._generators[key]
        kind = _Steps if op == Op.STEPS else _ServedTask
        task = kind(stepper.close if op == Op.STOP else stepper.step, (argument,))
        task.context = stepper.context
        return task
