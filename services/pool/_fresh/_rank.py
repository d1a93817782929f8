"""In a job's process: loading its function, calling it on the main thread, and answering.

The parent sends the setup, the call, and then one message for each step of a generator. It hangs up
to cancel the job, and when the process may exit.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import select
import socket
import threading
from collections.abc import Callable, Generator
from types import GeneratorType
from typing import Any

from ....actors import Call, DeviceId
from ....actors.lowlevel import tasks, this_thread
from ....actors.wire import (
    Payload,
    find_script_classes,
    forward_logs,
    load_call,
    pack,
    pack_outcome,
    receive_payload,
    send_payload,
)
from ...frameworks._rendezvous import keep_store_on_loopback
from ...gpu._devices import dedicate_process
from ...gpu._gpu import open_to_lend
from .._wrappers import run_job

_connection: socket.socket  # Open to the end, for what threads and exit handlers log.


def main(fd: int) -> None:
    global _connection
    _connection = socket.socket(fileno=fd)
    if (setup := receive_payload(_connection)) and (work := receive_payload(_connection)):
        _Rank(setup, work).run()
        while receive_payload(_connection):  # Its peers may still need its sockets and memory.
            pass


def _send(kind: str, payload: Payload | None = None, has_failed: bool = False) -> None:
    send_payload(_connection, pack((kind, payload, has_failed), "an answer"))


class _CancelledByHangingUp(Call[Any]):
    """What `check_cancelled` looks at."""

    __slots__ = ()

    @property
    def _cancel_requested(self) -> bool:
        poller = select.poll()
        poller.register(_connection, select.POLLRDHUP)
        return bool(poller.poll(0))


class _Rank(tasks.TaskPlace):
    def __init__(self, setup: Payload, work: Payload) -> None:
        self._name, self._has_peers, self._preload, logs = setup.load()
        self._work, self._pid = work, os.getpid()
        self.device_id = DeviceId.parse(os.environ["GPUACTORS_DEVICE"])
        forward_logs(lambda record: _send("log", record), logs)

    def __str__(self) -> str:
        return f"a job on {self.device_id}"

    def run(self) -> None:
        value, error = None, None
        try:
            self._prepare()
            _send("started")
            value = self._call(*load_call(self._work))
            if type(value) is GeneratorType:
                value = self._step_through(value)
        except BaseException as failure:
            if os.getpid() != self._pid:
                raise  # This is a process that the job has forked.
            value, error = None, failure
        _send("ended", pack_outcome(self._name, value, error, self._work), error is not None)

    def _prepare(self) -> None:
        dedicate_process(self.device_id)
        find_script_classes()
        if self._has_peers:
            keep_store_on_loopback()
        for name in self._preload:
            importlib.import_module(name)
        open_to_lend(self.device_id)
        threading.excepthook = functools.partial(self._thread_failed, threading.excepthook)

    def _thread_failed(self, show: Callable[[Any], object], failure: Any) -> None:
        """A thread that the job waits for fails it, but only at the end, so that no work is cut."""
        show(failure)
        is_own = os.getpid() == self._pid and not threading.current_thread().daemon
        if is_own and not isinstance(failure.exc_value, SystemExit):
            outcome = pack_outcome(self._name, None, failure.exc_value, self._work)
            atexit.register(_send, "ended", outcome, True)

    def _call(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: type[Call[Any]] = _CancelledByHangingUp,
    ) -> Any:
        task = tasks.Task(fn, args, kwargs)
        task.name, task.call, task.entry = self._name, call(), self
        this_thread().task = task
        try:
            return self.invoke(task)[0]
        finally:
            this_thread().task = None

    def invoke(self, task: tasks.Task) -> tuple[Any, None]:
        return run_job(self.device_id, task.fn, task.args, task.kwargs), None

    def _step_through(self, items: Generator[Any, None, Any]) -> object:
        if self._has_peers:
            raise TypeError(f"{self._name} makes a generator, which a job with ranks cannot run")
        _send("generator")
        while receive_payload(_connection):
            has_ended, value = self._call(_advance, (items,), {})
            if has_ended:
                return value
            _send("item", pack_outcome(self._name, value, None, self._work))
        _send("closing")
        return self._call(lambda _: items.close(), (), {}, Call)  # Its `finally` is not cancelled.


def _advance(gpu: object, items: Generator[Any, None, Any]) -> tuple[bool, object]:
    try:
        return False, next(items)
    except StopIteration as end:
        return True, end.value
