"""The child: its main thread passes requests to an ordinary channel handle."""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib.machinery
import importlib.util
import io
import os
import pickle
import queue
import socket
import sys
import time
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from gpuactors._native import CallBase, await_readable

from .._core._call import Call
from .._core._failures import StoredError
from .._core._inspection import text_of
from .._core._task import CALL, EXCLUSIVE, INTERNAL, Task
from .._core._waits import this_thread
from .._handle import DeviceHandle
from .._ids import DeviceId
from .._runtime._batching import batching_of
from .._runtime._entry import ServiceEntry
from .._runtime._generators import ServiceGenerator
from .._runtime._runner import CLOSING
from . import _codec
from ._child_signals import follow_parent
from ._child_steps import Gone, KeptGenerator, Steps, Stop, returned_generator
from ._codec import Codec, unpack
from ._remote import pack_error, unsendable
from ._shortage import shortage_behind
from ._status import LOADING, RUNNING, WAITING, StatusTable
from ._wire import EMPTY, Descriptor, Op, Packet, Payload, receive

# How long the runner waits for the next direct call after answering one.
_LINGER_MS = 1


def main(connection_fd: int, direct_fd: int, status_fd: int) -> None:
    follow_parent()
    for fd in connection_fd, direct_fd, status_fd:
        os.set_inheritable(fd, False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # This process may be killed at any time.
    with (
        socket.socket(fileno=connection_fd) as connection,
        socket.socket(fileno=direct_fd) as direct,
    ):
        loop = ChildLoop(connection, direct, StatusTable(Descriptor(status_fd)))
        if loop.build():
            loop.serve()


class ChildLoop:
    """One thread reads the socket at a time: the main one, or the runner after a direct call."""

    def __init__(
        self, connection: socket.socket, direct: socket.socket, status_table: StatusTable
    ) -> None:
        self.status_table = status_table
        self.codec = Codec()
        self.unanswered: dict[int, Answer] = {}
        self.generators: dict[int, KeptGenerator] = {}
        self.direct = direct
        self.turns: queue.SimpleQueue[Packet | None] = queue.SimpleQueue()
        self._connection = connection
        self._pid = os.getpid()
        self._threads: list[ServiceEntry] = []
        self._latest: dict[int, int] = {}  # The last request seen on each row.

    def build(self) -> bool:
        setup, build = self._receive(), self._receive()
        try:
            sys.argv[:], files, threads = unpack(setup.parts())
            _ParentsModules(files).install()
            service, device, args, make = unpack(build.parts())
            self.codec.known = set(_take_arrived())
            self.handle: DeviceHandle[Any] = (
                make(service, device, args) if make else DeviceHandle(service, device, args=args)
            )
            self.entry = _entry_of(self.handle)
            for index in range(threads):
                thread = DeviceHandle(_CallThread, DeviceId("thread", index))
                self._threads.append(_entry_of(thread))
        except BaseException as error:
            lacking = shortage_behind(error)
            op = Op.ERROR if lacking is None else Op.SHORTAGE
            self.send(op, build.serial, lacking == "threads", pack_error(self.codec, error))
            return False
        _codec.served.append(self.handle)
        try:
            utilities: object = self.codec.dumps(self.handle.utilities)
        except BaseException as error:
            utilities = text_of(unsendable("what its utilities() returned", error))
        self.send(Op.RESULT, build.serial, 0, self.codec.pack(utilities))
        self.handle.on_fault(lambda _: self.die_of_fault())
        self.entry.closed.add_done_callback(lambda _: self.send(Op.CLOSING, 0, 0, EMPTY))
        return True

    def serve(self) -> None:
        this_thread().is_library_thread = True  # The parent has applied max_pending already.
        packet = self._receive()
        while packet.op != Op.CLOSE:
            lent = self._accept(packet)
            del packet
            packet = (self.turns.get() if lent else None) or self._receive()
        answer = Answer.to(packet, self)
        self.status_table.start(packet.extra)
        try:
            if unpack(packet.parts()):
                self.handle.close()
            else:
                self.handle.close_at_exit(False)
        except BaseException as error:
            answer.give(None, error)
        else:
            answer.give(None, None)

    def _receive(self) -> Packet:
        return receive(self._connection) or _exit_now()

    def linger(self) -> None:
        """On the runner: take the next direct call, or hand the socket back."""
        packet = None
        try:
            idle = not self.entry.runner.pending()
            if idle and await_readable(self._connection.fileno(), _LINGER_MS):
                packet = self._receive()
            if packet is not None and packet.op == Op.DIRECT:
                direct, packet = packet, None
                if self._accept(direct):
                    return
        except OSError:
            pass  # The main thread will meet it too.
        self.turns.put(packet)

    def _accept(self, packet: Packet) -> bool:
        """Queue a request, and say whether the turn to read has gone with it."""
        if packet.op == Op.FORGET:
            for number in unpack(packet.parts()):
                _codec.parent_classes.pop(number, None)
            return False
        # The parent sends again when it cancels, and whenever it is unsure that a packet went.
        if self._latest.get(packet.extra, 0) >= packet.serial:
            if (earlier := self.unanswered.get(packet.serial)) is not None:
                earlier.release_if_cancelled()
            return False
        self._latest[packet.extra] = packet.serial
        answer = Answer.to(packet, self)
        if self.status_table.cancelled[answer.row]:
            answer.drop()
            return False
        try:
            task: Task | None
            self.status_table.state[answer.row] = LOADING
            try:
                if is_step := packet.op in (Op.STEPS, Op.STOP):
                    task, thread = self._step_of(packet, answer), None
                else:
                    task, thread = _task_of(packet, answer)
            finally:
                self.status_table.state[answer.row] = WAITING
            if task is None:
                answer.give(Gone if packet.op == Op.STEPS else None, None)
                return False
            task.call = answer
            answer.name, answer.task = task.name, task
            if not is_step:
                answer.entry = self._place(task, thread)
            answer.entry.send(task, None)
        except BaseException as error:
            answer.give(None, error)
            return False
        return answer.is_direct

    def _step_of(self, packet: Packet, answer: Answer) -> Task | None:
        """The task that advances or closes a generator, unless that has gone."""
        _codec.arrived.clear()
        key, detail = unpack(packet.parts())
        if not key:
            key, (fn, cast, args, kwargs, thread) = packet.serial, detail
            recipe = Task(fn, args, kwargs)
            recipe.cast = cast
            generator = ServiceGenerator(self._place(recipe, thread), recipe)
            self.generators[key] = KeptGenerator(generator, _take_arrived())
        if (kept := self.generators.get(key)) is None:
            return None
        assert isinstance(kept.generator._entry, ServiceEntry)
        answer.entry, answer.classes = kept.generator._entry, kept.classes
        if packet.op == Op.STEPS:
            return Steps(key, kept.generator, answer)
        self.generators.pop(key, None)
        return Stop(kept.generator, detail)

    def _place(self, task: Task, thread: int | None) -> ServiceEntry:
        if not self._threads:
            return self.entry
        if task.role is not CALL:
            for each in self._threads:
                each.flush(None)
            return self.entry
        task.cast = functools.partial(_instance_of, self.entry, task.cast)
        if thread is not None or len(self._threads) == 1:
            return self._threads[thread or 0]
        busy = [answer.entry for answer in self.unanswered.copy().values()]
        return min(self._threads, key=busy.count)

    def send(
        self, op: int, serial: int, extra: int, payload: Payload, to: socket.socket | None = None
    ) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # A call forked, and its copy has returned.
        while True:
            try:
                payload.send(to or self._connection, op, serial, extra)
                return
            except OSError as error:
                if error.errno not in (errno.ETOOMANYREFS, errno.ENOBUFS):
                    _exit_now()  # The parent fails the call when it sees this process gone.
                time.sleep(0.01)

    def is_faulted(self) -> bool:
        fault_call = self.entry.device.fault_call
        return fault_call._done() and self.entry.device.fault is not None

    def die_of_fault(self, seen_as: BaseException | None = None) -> NoReturn:
        """Pass on the results that were won before the fault. The parent settles the rest."""
        try:
            for answer in self.unanswered.copy().values():
                if answer._done() and answer._failure is None and answer._error is None:
                    answer.give(answer._value, None)
            fault = self.entry.device.fault
            assert fault is not None
            fault.__cause__ = seen_as
            self.send(Op.FAULT, 0, 0, pack_error(self.codec, fault))
        finally:
            _exit_now()


class Answer(Call[Any]):
    """A call that keeps its row of the status table, and sends its answer to the parent."""

    __slots__ = (
        *("classes", "is_direct", "is_flush", "row", "name", "run", "serial", "loop", "entry"),
        "task",
    )
    classes: Collection[type]  # Those that the parent keeps until it has the answer.
    task: Task | None  # Until it starts.
    loop: ChildLoop
    entry: ServiceEntry
    serial: int
    row: int
    is_direct: bool
    is_flush: bool
    name: str
    run: int

    @classmethod
    def to(cls, packet: Packet, loop: ChildLoop) -> Answer:
        answer = cls()
        answer.loop, answer.entry, answer.name, answer.run = loop, loop.entry, "a call", 0
        answer.serial, answer.row = packet.serial, packet.extra
        answer.is_direct, answer.is_flush = packet.op == Op.DIRECT, packet.op == Op.FLUSH
        answer.classes, answer.task = (), None
        loop.unanswered[packet.serial] = answer
        return answer

    @property
    def _cancel_requested(self) -> bool:
        return bool(self.loop.status_table.cancelled[self.row])

    def _start(self) -> bool:
        loop, self.task = self.loop, None
        if loop.is_faulted() or not super()._start():
            return False  # The next child will run it.
        if self.is_flush or loop.status_table.start(self.row):
            return True
        self.drop()
        if self.is_direct:
            loop.turns.put(None)
        return False

    def drop(self) -> None:
        del self.loop.unanswered[self.serial]
        self._send(Op.DROPPED, EMPTY)

    def release_if_cancelled(self) -> None:
        """Let go of its arguments, long before its turn may come."""
        status_table, task = self.loop.status_table, self.task
        if (
            task is not None
            and status_table.cancelled[self.row]
            and status_table.state[self.row] < RUNNING
        ):
            task.args, task.kwargs = (), {}
            if batching_of(task.fn) is None:  # The runner finds a batch by its function.
                task.forget()

    def _settle(
        self, value: object, error: StoredError | None, wake_later: bool = False, /
    ) -> bool:
        # On the runner: that saves a hop, and copies the result before a later call changes it.
        self.run = self.entry.calls
        self.give(value, None if error is None else error.take())
        if self.is_direct:
            self.loop.linger()
        return super()._settle(None, None)

    def _follow(self, leader: CallBase, /) -> None:
        self.run = self.entry.calls
        super()._follow(leader)
        self._notify(lambda: self.give(self._value, self._verdict()))
        if self.is_direct:
            self.loop.turns.put(None)

    def give_item(self, item: object) -> None:
        try:
            payload = self.loop.codec.pack(item, self.classes)
        except BaseException as problem:
            raise unsendable(f"an item of {self.name}", problem) from problem
        self.loop.send(Op.ITEM, self.serial, 0, payload)

    def give(self, value: object, error: BaseException | None) -> None:
        loop = self.loop
        if error is not None and loop.is_faulted():
            loop.die_of_fault(error)
        if self.serial not in loop.unanswered:
            return
        op, payload = Op.RESULT, EMPTY
        try:
            if error is None and (generator := returned_generator(value)) is not None:
                op, loop.generators[self.serial] = Op.KEPT, KeptGenerator(generator, self.classes)
            elif error is None and value is not None:
                payload = loop.codec.pack(value, self.classes)
        except BaseException as problem:
            error = unsendable(f"the result of {self.name}", problem)
        if error is not None:
            op, payload = Op.ERROR, pack_error(loop.codec, error, self.classes)
        if loop.unanswered.pop(self.serial, None) is not None:
            loop.status_table.finish(self.row)
            self._send(op, payload)

    def _send(self, op: int, payload: Payload) -> None:
        loop = self.loop
        if loop.entry.state.phase >= CLOSING:
            loop.send(Op.CLOSING, 0, 0, EMPTY)  # Ahead of the answer, and on the same socket.
        elif self.is_direct and op == Op.RESULT and payload.is_inline:
            loop.send(op, self.serial, self.run, payload, loop.direct)
            return
        if self.is_direct:
            loop.send(Op.ELSEWHERE, self.serial, 0, EMPTY, loop.direct)
        loop.send(op, self.serial, self.run, payload)


def _task_of(packet: Packet, answer: Answer) -> tuple[Task, int | None]:
    """The task, and the thread that it asks for."""
    if packet.op == Op.FLUSH:
        return Task(lambda: None, role=INTERNAL, blocking=False), None
    _codec.arrived.clear()
    if packet.op == Op.BATCHED:
        pickled, args = unpack(packet.parts())
        answer.classes = _take_arrived()
        (fn, cast), kwargs, thread = _load_once(pickled), {}, None
    else:
        fn, cast, args, kwargs, thread = unpack(packet.parts())
        if type(fn) is bytes:
            fn = pickle.loads(fn)
        if _codec.arrived:
            answer.classes = _take_arrived()
    role = EXCLUSIVE if packet.op == Op.EXCLUSIVE else CALL
    task = Task(_codec.method(fn) if type(fn) is str else fn, args, kwargs, role, False)
    task.cast = cast
    return task, thread


def _take_arrived() -> list[type]:
    classes = _codec.arrived.copy()
    _codec.arrived.clear()
    return classes


# Calls gather into one batch only if their function and their cast are the same objects.
_load_once: Callable[[bytes], Any] = functools.lru_cache(64)(pickle.loads)


class _CallThread:
    """An empty service on a device of its own, for the sake of that device's runner."""

    def __init__(self, device_id: DeviceId) -> None:
        pass


def _entry_of(handle: DeviceHandle[Any]) -> ServiceEntry:
    assert isinstance(handle._target, ServiceEntry)
    return handle._target


def _instance_of(
    entry: ServiceEntry, cast: Callable[[Any], Any] | None, thread: _CallThread
) -> Any:
    return entry.instance if cast is None else cast(entry.instance)


class _ParentsModules:
    """The last resort of an import: the file that the parent loaded under that name."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def install(self) -> None:
        sys.meta_path.append(self)
        if "__mp_main__" in self._files:
            # The parent's script, as multiprocessing names it. Its import takes that name here too.
            importlib.import_module("multiprocessing")
            sys.modules.pop("__mp_main__", None)

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files:
            return None
        if (file := self._files[name]) is None:
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return importlib.util.spec_from_file_location(name, file)


def _exit_now() -> NoReturn:
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(1)
