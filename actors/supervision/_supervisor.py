"""What stands behind a supervised handle, as its callers' threads see it."""

from __future__ import annotations

import pickle
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

from gpuactors._native import CallBase

from .._core import _failures, _loops, _notifier
from .._core._call import Call, forked
from .._core._iteration import IterableCall, Iteration
from .._core._notifier import refuse_green_modules
from .._core._task import CALL, EXCLUSIVE, Task
from .._core._waits import this_thread, wait
from .._errors import ClosedError, DeviceFaultError, OverloadedError
from .._handle import DeviceHandle, handle_of
from .._ids import ServiceId
from .._lifecycle import _exit
from .._runtime._batching import batching_of
from .._target import HandleStats, Kind, Target
from . import _direct_reply
from ._codec import Codec, SentClass
from ._connection import Request
from ._exit_client import ExitClient
from ._items import IterableRequest, RemoteGenerator, StepsRequest
from ._memo import PickleMemo
from ._monitor import ChildMonitor, Settings, pack_start
from ._remote import unsendable
from ._shortage import FIRST_START_PATIENCE, outlast
from ._wire import Op


class Supervisor(Target):
    """Any thread may use it. The package's docstring lists what it offers beyond a handle.

    Only its users hold it, so that the service closes when they have all dropped it.
    """

    kind: Kind = "channel"

    def __init__(self, service_id: ServiceId, args: tuple[Any, ...], settings: Settings) -> None:
        self.service_id = service_id
        self._settings = settings
        self._utilities: dict[bytes, Any] = {}
        if not settings.owned:
            _exit.check_open(service_id)
        refuse_green_modules("a child process's monitor", "socket", "subprocess")
        outlast(lambda: self._start(args), settings.patience(FIRST_START_PATIENCE))

    def _start(self, args: tuple[Any, ...]) -> None:
        service_id, settings, me = self.service_id, self._settings, weakref.ref(self)
        dead_classes: list[SentClass] = []
        self._codec = Codec(dead_classes)
        try:
            start_payloads = pack_start(self._codec, service_id, args, settings)
        except Exception as error:
            raise unsendable(f"{service_id}, or one of its args,", error) from error
        self._codec.target = me
        self._monitor = ChildMonitor(service_id, settings, start_payloads, dead_classes, me)
        self._requests, self.ready = self._monitor.requests, self._monitor.ready
        del start_payloads
        try:
            ExitClient(service_id, self._monitor).start(settings.owned)
        except BaseException:
            self._monitor.kill()
            raise

    def _own_monitor(self) -> ChildMonitor:
        """Raises in a process that was forked from the one it belongs to."""
        if self._monitor.closed._inherited:
            raise forked(self)
        return self._monitor

    def __str__(self) -> str:
        return str(self.service_id)

    # For the library's own use.

    @property
    def handle(self) -> DeviceHandle[Any]:
        return handle_of(self, created=True)

    @property
    def restarts(self) -> int:
        return self._monitor.restarts

    @property
    def is_closed(self) -> bool:
        """Whether it refuses every thread's calls. Its health says "closing" earlier, at exit."""
        return self._monitor.closing

    def spawn(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        *,
        run_limit: float | None = None,
        memo: PickleMemo | None = None,
        thread: int | None = None,
    ) -> Call[Any]:
        make = Task if batching_of(fn) is None else self.handle._task  # Which checks the item.
        request = self._request_for(make(fn, args, kwargs or {}, CALL, False), memo, thread)
        request.sender = None  # No flush will come for its failure.
        if run_limit is not None:
            request.limit = run_limit
        if not self._went_direct(request, None):
            self._post(request, bounded=False)
        return request

    def lost(self, call: Call[Any]) -> bool:
        return isinstance(call, Request) and call.lost

    def serving(self) -> Call[Any]:
        return self._own_monitor().post_flush()

    def kill(self) -> Call[None]:
        return self._own_monitor().kill()

    # Sending.

    def send(self, task: Task, timeout: float | None) -> None:
        request = self._request_for(task)
        if task.blocking and self._went_direct(request, timeout):
            return
        self._post(request, bounded=not (task.sender.is_library_thread and _notifier.is_current()))
        if (admission := request.admission) is None:
            return
        try:
            wait(admission, timeout)
        finally:
            withdrawn = not admission._done() and request.cancel()
        if withdrawn:
            raise TimeoutError(self._no_room(request, timeout))

    def _no_room(self, request: Request, timeout: float | None) -> str:
        return f"{self} had no room for {request.name} within {timeout:g} s; nothing was sent"

    def _went_direct(self, request: Request, timeout: float | None) -> bool:
        """If the child is idle, send the request and wait a moment for its answer."""
        monitor, connection = self._monitor, self._monitor.connection
        if (
            connection is None
            or self._requests.open
            or request.op != Op.CALL
            or self._settings.threads > 1
        ):
            return False
        if timeout is not None and timeout < 2 * _direct_reply.PATIENCE:
            return False
        direct = connection.direct
        try:
            if not direct.attend(request):
                return False
            request.op = Op.DIRECT
            self._post(request, bounded=False)
            if (packet := direct.peek()) is not None and packet.serial == request.serial:
                if packet.op == Op.RESULT and request.row is not None:
                    self._requests.answer(request, packet)
                direct.discard()
        finally:
            direct.leave(request)
            if self._requests.open or monitor.closing:
                monitor.wake()
            del connection, direct  # A kept exception must hold no descriptor.
        return True

    async def run(self, task: Task, timeout: float | None) -> None:
        request = self._request_for(task)
        self._post(request, bounded=True)
        if not await _loops.wait(request, timeout):
            if request.awaits_room and request.cancel():
                raise TimeoutError(self._no_room(request, timeout))
            raise TimeoutError(f"{self} did not answer {request.name} within {timeout:g} s")

    def iterate(
        self,
        task: Task,
        timeout: float | None,
        *,
        run_limit: float | None = None,
        thread: int | None = None,
    ) -> Iteration[Any]:
        self._admit()
        try:
            payload = self._codec.pack((0, (task.fn, task.cast, task.args, task.kwargs, thread)))
        except Exception as error:
            raise unsendable(f"{task.name}, or one of its arguments,", error) from error
        task.forget()
        limit = self._settings.run_limit if run_limit is None else run_limit
        request = StepsRequest.of(Op.STEPS, payload, task.name, limit)
        request.begin()
        self._post(request, bounded=True)
        return Iteration(RemoteGenerator(self, request, payload.classes), timeout)

    def adopt(self, request: Request) -> Iteration[Any]:
        """An iterator over the generator that a request has returned in the child."""
        classes = () if request.payload is None else request.payload.classes
        return Iteration(RemoteGenerator(self, request, classes), request.timeout)

    def post_step(self, request: Request) -> None:
        """It takes no turn for room: an overload refuses new work, not half of it."""
        self._admit()
        self._post(request, bounded=False)

    def flush(self, timeout: float | None) -> None:
        self._admit()
        request = self._monitor.post_flush()
        if not wait(request, timeout):
            raise TimeoutError(f"{self} was not flushed within {timeout:g} s; its calls go on")
        request.result()

    def raise_unobserved(self) -> None:
        now = time.monotonic_ns()
        _failures.raise_first(*_failures.unobserved(this_thread(), self._requests, (), now))

    def _request_for(
        self, task: Task, memo: PickleMemo | None = None, thread: int | None = None
    ) -> Request:
        """Copy the task, and make the copy its call."""
        self._admit()
        codec, name = self._codec, task.name
        fn: object = task.fn
        if type(fn) is types.FunctionType:
            fn = codec.methods.get(fn, fn)
        batching = None if task.role is EXCLUSIVE else batching_of(task.fn)
        try:
            if batching is not None:
                op, payload = Op.BATCHED, codec.pack((codec.dumps((fn, task.cast)), task.args))
            else:
                op = Op.EXCLUSIVE if task.role is EXCLUSIVE else Op.CALL
                if memo is not None:
                    fn = codec.pickle_once(fn, (*task.args, task.kwargs), memo)
                payload = codec.pack((fn, task.cast, task.args, task.kwargs, thread))
        except Exception as error:
            raise unsendable(f"{name}, or one of its arguments,", error) from error
        kind = IterableRequest if type(task.call) is IterableCall else Request
        request = task.call = kind.of(op, payload, name, self._settings.run_limit)
        request.sender, request.site, request.timeout = task.sender, task.site, task.timeout
        request._name, request._place = name, self.service_id
        if batching is not None:
            request.gathers_for = batching.max_wait_nanos / 1e9
        task.forget()
        return request

    def _admit(self) -> None:
        """Raise unless this thread may send."""
        monitor = self._own_monitor()
        if monitor.exiting and (me := this_thread()).task is None and not me.is_library_thread:
            raise ClosedError(f"{self} is closed: the process is exiting.")
        monitor.status_table()

    def _post(self, request: Request, bounded: bool) -> None:
        """Accept a request, or raise. Past max_pending it gets an admission to wait for."""
        if bounded and self._requests.is_full(self._monitor.status_table()):
            if self._settings.on_full == "raise":
                request.payload = None
                raise OverloadedError(
                    f"{self} has {self._settings.max_pending} messages waiting. "
                    "Send less, or raise max_pending."
                )
            request.admission = CallBase()
        self._monitor.post(request)

    # Read without queueing.

    @property
    def utilities(self) -> Any:
        if isinstance(pickled := self._monitor.utilities, str):
            raise TypeError(f"{self} has no utilities here: {pickled}")
        if pickled not in (loaded := self._utilities):
            loaded = self._utilities = {pickled: pickle.loads(pickled)}
        return loaded[pickled]

    def on_fault(self, hook: Callable[[DeviceFaultError], object]) -> None:
        monitor = self._own_monitor()
        told: dict[int, object] = {}

        def once(fault: DeviceFaultError, child: int) -> None:
            if told.setdefault(child, mine := object()) is mine:
                hook(fault)

        monitor.fault_hooks.append(once)
        if (latest := monitor.last_fault) is not None and monitor.cause is latest[0]:
            monitor.ready.add_done_callback(lambda _: once(*latest))

    def stats(self) -> HandleStats:
        return self._own_monitor().stats()

    # Closing.

    def begin_close(self) -> Call[None]:
        return self._own_monitor().begin_close()

    def close_at_exit(self, enabled: bool) -> None:
        self._monitor.closes_at_exit = enabled

    def begin_exit(self) -> None:
        self._monitor.exiting = True
