"""A supervised service's entry. Calls wait in its mailbox, copied, and its runner forwards them.

So room, priority, cancelling, gathering batches and closing are those of any other service.
"""

from __future__ import annotations

import math
import types
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from gpuactors._native import CallBase, ServiceState

from .._core import _expiry, _notifier
from .._core._call import Call, forked
from .._core._checks import seconds, whole_number
from .._core._iterator import IterableCall, Iteration
from .._core._options import CallOptions
from .._core._task import CALL, EXCLUSIVE, Task, never_iterated
from .._core._waits import ThreadState, this_thread
from .._errors import ClosedError, DeviceFaultError
from .._handle import DeviceHandle, handle_of, identify
from .._ids import DeviceId
from .._lifecycle import _exit
from .._lifecycle._drain import Supervised
from .._registry import FixedOptions
from .._runtime._batching import Batching, keep_apart
from .._runtime._device import DEFAULT_MAX_PENDING, Device, OnFull
from .._runtime._runner import CLOSING, Runner
from .._target import HandleStats
from ..processes import make_template
from ..wire._codec import Blueprint, ServiceCopy, by_pickle, pack_call, pack_item
from ..wire._exceptions import caused_by, load_outcome
from ..wire._logs import log_settings
from ..wire._payload import Payload
from . import _build
from ._feed import RemoteFeed
from ._importing import prepare_for_children
from ._marks import RemoteCall, Terms
from ._protocol import Op, Setup, Sharing, WithCast, served
from ._replacement import Replacement
from ._session import Starts
from ._supervisor import Supervisor
from ._window import Window, quiet_task

# The child holds one request for each so many of max_pending, so that a small limit stays exact.
_PENDING_PER_SLOT, _MOST_SLOTS = 128, 32
# How long the exit waits for a killed child to be gone.
_KILL_PATIENCE = 1.0


class _IterableRemoteCall(RemoteCall, IterableCall):
    """The call of a wrapped generator function, which may or may not return a generator."""


class _Forwarder(Runner):
    """Its thread sleeps on the child's socket too, so each post must tell it."""

    note_mail: Callable[[float], None]

    def post(
        self,
        call: CallBase,
        task: Task | None,
        state: ServiceState,
        last_admitted_phase: int,
        bounded: bool,
    ) -> int | CallBase:
        try:
            return super().post(call, task, state, last_admitted_phase, bounded)
        finally:
            self.note_mail(-math.inf if task is None or not task.is_ranked else task.priority)


class _Handles(weakref.WeakSet[object]):
    """Wakes the runner whenever one is dropped."""

    wake: Callable[[], None]

    def add(self, handle: object) -> None:
        super().add(handle)
        weakref.finalize(handle, self.wake).atexit = False


class RemoteEntry(Supervised):
    """It is on a `Device` of its own, in no registry. The exit and `shutdown` see it as a client.

    Attributes:
        ready: Ends when the first child has built the service, or cannot.
    """

    can_kill = True
    window_type: type[Window] = Window
    supervisor_type: type[Supervisor] = Supervisor
    stand_in = staticmethod(by_pickle)

    def __init__(
        self,
        service: type | ServiceCopy,
        device: Any,
        args: tuple[Any, ...],
        *,
        restarts: int | None = 3,
        run_limit: float | None = None,
        max_pending: int | None = None,
        on_full: OnFull | None = None,
        start_limit: float | None = None,
        name: str | None = None,
        threads: int | None = None,
        owned: bool = False,
        build: Callable[[type, DeviceId, tuple[Any, ...]], DeviceHandle[Any]] = _build,
        wrap: Callable[..., Any] | None = None,
        starter: Starts | None = None,
        sharing: Sharing | None = None,
        setup: Setup | None = None,
    ) -> None:
        """Most arguments are those of `supervise`.

        Args:
            threads: Run calls on that many plain threads, so that they may wait for the device.
                Each gets the bare instance, which must be thread-safe, with no `around_call`.
            owned: The caller will close or kill it at exit, so the exit drain leaves it alone.
            build: Makes the service's handle in each child, in place of `DeviceHandle`.
            wrap: Each call runs as `wrap(service, fn, args, kwargs)`.
            starter: Starts each child. By default, that is a new interpreter.
            sharing: For a broker, if that is what `starter` starts.
            setup: In a broker, the one that its first client sent.
        """
        limit = FixedOptions(max_pending=max_pending, on_full=on_full).max_pending
        limit, threads = limit or DEFAULT_MAX_PENDING, threads or 0
        restarts = None if restarts is None else whole_number("restarts", restarts, 0)
        copy = service if isinstance(service, ServiceCopy) else ServiceCopy(service, args)
        service_id = identify(copy.service_type, device, name)
        device_id = service_id.device_id
        super().__init__(Device(device_id, "channel", limit, on_full or "wait"), service_id)
        self._copy: ServiceCopy | None = copy
        self._latest_copy: ServiceCopy | None = copy  # Its replacement may be under way.
        self._terms = Terms(_limit("run_limit", run_limit))
        self._loaded_utilities: tuple[object, Any] = None, None
        self._runs_close, self._has_threads = True, threads > 1
        runner = self.runner = _Forwarder(self.device, "", self._forward)
        self.device.runners[self], self.device.entries[service_id] = runner, self
        slots = min(max(limit // _PENDING_PER_SLOT, 1), _MOST_SLOTS)
        self._window = self.window_type(self, math.inf if threads else slots, self._keep)
        setup = setup or Setup(
            log_settings(), threads, device_id, copy.blueprint, build, wrap, sharing
        )
        supervisor = self._supervisor = self.supervisor_type(
            self,
            self._window,
            setup,
            starter or make_template(start_limit=start_limit).starter(),
            restarts,
            _limit("start_limit", start_limit),
        )
        self.ready, self.built = supervisor.ready, True
        self.instance = types.SimpleNamespace(close=self._close_child)  # Called in its turn.
        runner.name = str(self)
        runner.wants_batch = self._window.wants_batch
        runner.take, runner.note_mail = supervisor.take, supervisor.note_mail
        if not owned:
            copy.reducers[DeviceHandle] = self._reduce_handle
        try:
            if owned:
                _notifier.retain(self)
            else:
                _exit.register(self, self, is_supervised=True)
            runner.start()
        except BaseException:
            self.kill()
            raise

    def only_handle(self) -> DeviceHandle[Any]:
        """The service closes once this, its other views and its iterators have been dropped."""
        self.handles = _Handles()
        self.handles.wake = self._supervisor.wake
        handle = handle_of(self, created=True)
        self._supervisor.on_tick = self._close_if_dropped
        return handle

    def _reduce_handle(self, handle: DeviceHandle[Any]) -> Any:
        if handle._target is not self:
            return NotImplemented
        return _own_handle, (handle._cast, handle._options)

    def replace(self, service: type | None, args: tuple[Any, ...] | None) -> Call[None]:
        is_replacing = any(not one.call._done() for one in self._supervisor.replacements.copy())
        latest = self._latest_copy if is_replacing else self._copy  # Not one that has failed.
        if latest is None or not self.admits(this_thread()):
            raise self.refusal()
        prepare_for_children("replace")
        return self.replace_with(latest.replaced(service, args))

    def replace_with(self, copy: ServiceCopy) -> Call[None]:
        """Switch to what `replaced` made. Calls that were packed for the old one can still come."""

        def pack_for_it() -> None:
            self._copy = copy

        self._latest_copy = copy
        return self.begin_replacement(Call(self), copy.change, pack_for_it)

    def begin_replacement(
        self, call: Call[None], change: Blueprint, on_switch: Callable[[], None]
    ) -> Call[None]:
        marks, limit = self._window.marks, self._terms.run_limit
        return Replacement(self, self._supervisor, marks, change, limit, call, on_switch).begin()

    # For pools.

    @property
    def restarts(self) -> int:
        """Children replaced so far. It grows before their calls fail."""
        return self._supervisor.restarts

    @property
    def is_closed(self) -> bool:
        """Whether it refuses every thread's calls. Its health says "closing" earlier, at exit."""
        return self.state.phase >= CLOSING

    def spawn_packed(
        self,
        payload: Payload,
        name: str,
        *,
        run_limit: float | None = None,
        thread: int | None = None,
        expires_at: int = 0,
    ) -> Call[Any]:
        """Send what `pack_call` made, with no wait for room. `thread` says which runs it.

        It may wait a moment for the answer.
        It runs inside `wrap`. A generator's steps share the one `run_limit`.
        """
        call = RemoteCall()
        terms = Terms(run_limit or math.inf, thread or 0, is_total=True)
        task = quiet_task(self, call, Op.CALL, terms, name, payload, CALL)
        task.expires_at = expires_at
        if self._has_threads or not self._supervisor.direct.send(task):
            self.post(call, task, task.sender, bounded=False)
        return call

    def send_packed_batch(
        self, items: list[tuple[Payload, int]], name: str, run_limit: float | None
    ) -> tuple[list[Call[Any]], Call[Any]]:
        """Send a batch that was gathered elsewhere: each item's payload and `expires_at`.

        Gives their calls, and one that ends when the method has returned, or the last item has
        ended. If that fails before then, nothing will end the items.
        """
        terms, tasks = Terms(run_limit or math.inf), []
        for payload, expires_at in items:
            tasks.append(
                task := quiet_task(self, RemoteCall(), Op.CALL, terms, name, payload, CALL)
            )
            if expires_at:
                task.expires_at = expires_at
                _expiry.watch(task)
        whole = quiet_task(self, returned := RemoteCall(), Op.BATCH, terms, name)
        whole.args, whole.is_ranked = (tasks,), True
        try:
            self.post(returned, whole, whole.sender)
        except ClosedError as refusal:
            returned._fail(refusal)
        return [task.call for task in tasks], returned

    def lost(self, call: Call[Any]) -> bool:
        """Whether a call failed because its child was lost, and not by its own raise."""
        return isinstance(call, RemoteCall) and call.lost

    def serving(self) -> Call[Any]:
        """Ends when a child is serving, or none is needed any more."""
        return self._post_flush().call

    def kill(self, why: str = "is closed: it was killed.") -> Call[None]:
        """Kill the child and fail every call with ClosedError. Ends when the child has gone."""
        self._supervisor.why_killed = why
        closed = self.begin_close()
        self._supervisor.wake()
        return closed

    # Sending.

    def send(self, task: Task, timeout: float | None) -> None:
        if not self.offer(task) and (admission := self.post(task.call, task, task.sender)):
            self.await_room(admission, timeout, task.name)

    def offer(self, task: Task) -> bool:
        self._copy_task(task)
        supervisor = self._supervisor
        if task.expires_at:
            _expiry.watch(task)
        if task.waits_in_send:
            task.waits_in_send = False  # The runner may be asleep on the socket, and need telling.
            if supervisor.is_idle and supervisor.direct.send(task):
                return True
        try:
            return task.offer(self.runner, self.runner.mailbox, self.state)
        finally:
            supervisor.note_mail(task.priority)

    async def run(self, task: Task, timeout: float | None) -> None:
        self._copy_task(task)
        await super().run(task, timeout)

    def iterate(self, task: Task, timeout: float | None) -> Iteration[Any]:
        self._copy_task(task)
        return RemoteFeed(self, self._supervisor, self._window, task, None).begin(timeout)

    def flush(self, timeout: float | None) -> None:
        self.await_internal(self._post_flush(), timeout, "flush_queue")

    def send_command(self, call: Call[Any], inline: Callable[[Call[Any]], None]) -> None:
        raise TypeError(f"the device of {self} is in another process")

    def runs_inline(self, task: Task) -> bool:
        return False

    def refusal(self) -> BaseException:
        if (why := self._supervisor.why_over) is None or self.closed._inherited:
            return super().refusal()
        return caused_by(ClosedError(f"{self} {why}"), self._supervisor.cause)

    def _post_flush(self) -> Task:
        task = quiet_task(self, RemoteCall(), Op.FLUSH, self._terms, "flush_queue")
        self.post(task.call, task, task.sender)
        return task

    def _copy_task(self, task: Task) -> None:
        """Make its one argument its payload, and its call a `RemoteCall`, unless that is done."""
        if isinstance(local := task.call, RemoteCall):
            return
        if (copy := self._copy) is None:
            raise self.refusal()
        fn: Any = task.fn if task.cast is None else WithCast(task.fn, task.cast)
        packer = pack_call if task.batching is None else pack_item
        payload = packer(fn, task.args, task.kwargs, task.name, copy)
        call = _IterableRemoteCall() if type(local) is IterableCall else RemoteCall()
        call._name, call._place = task.name, self.service_id
        call.terms = self._terms if task.run_limit is None else Terms(task.run_limit)
        if task.batching is not None:
            limit = call.terms.run_limit
            keep_apart(task, None if limit == self._terms.run_limit else limit, copy.version)
        if task.role is EXCLUSIVE:
            call.op = Op.EXCLUSIVE
        task.forget()
        task.args, task.call, task.entry = (payload,), call, self

    # On the runner.

    def _forward(self, task: Task, me: ThreadState) -> None:
        if not task.is_ranked:  # It must pass no call, and a recall could let it.
            self._supervisor.serve_until(self._window.is_clear)
        if not isinstance(call := task.call, RemoteCall):
            task.run(me)
        elif call.op == Op.BATCH:
            self._window.add(task.args[0], True, call)
        else:
            self._window.add([task])

    def run_batch(self, tasks: list[Task], batching: Batching, me: ThreadState) -> None:
        self._window.add(tasks, is_batch=True)

    def _keep(self, task: Task, key: int) -> None:
        feed = RemoteFeed(self, self._supervisor, self._window, task, key)
        items: Iteration[Any] = Iteration(feed, task.timeout)
        if task.site is not None:
            task.fail(never_iterated(task.name))
        else:
            task.forget()
            task.call._settle(items, None)

    def _close_if_dropped(self) -> bool:
        """True if no handle is left, to wake the runner when it goes."""
        if not self.handles and not self.feeds:
            self.close_unasked()
        return not self.handles

    def close_unasked(self) -> None:
        """For the exit, or a dropped handle, which `close_at_exit(False)` covers as well."""
        if self.state.phase < CLOSING:
            self._runs_close = self.closes_at_exit
        self.begin_close()

    def _close_child(self) -> None:
        try:
            self._supervisor.close(self._runs_close, self._terms)
        finally:
            self._copy = self._latest_copy = None
            self.device.ended = True
            _exit.unregister(self)

    # Read without queueing.

    @property
    def utilities(self) -> Any:
        outcome, (loaded, value) = self._supervisor.utilities, self._loaded_utilities
        if outcome is not None and outcome is not loaded:
            value, error = load_outcome(outcome, "its utilities()")
            if error is not None:
                raise error
            self._loaded_utilities = outcome, value
        return value

    def on_fault(self, hook: Callable[[DeviceFaultError], object]) -> None:
        if self.closed._inherited:
            raise forked(self)
        self._supervisor.on_fault(hook)

    def pending(self) -> int:
        return self.runner.pending() + self._window.pending()

    def has_readers(self) -> bool:
        is_alive = self._supervisor.why_over is None and self._supervisor.why_killed is None
        return is_alive and super().has_readers()

    def _oldest_running(self) -> tuple[str | None, int]:
        return self._window.oldest_running()

    def stats(self) -> HandleStats:
        supervisor, stats, peak = self._supervisor, super().stats(), self._window.peak_bytes
        cause, health = supervisor.cause, stats.health
        if supervisor.why_over is not None:
            health = "closed"
        elif cause is not None and health == "healthy":
            health = "restarting"
        return attrs.evolve(
            stats,
            health=health,
            fault=cause if isinstance(cause, DeviceFaultError) else None,
            peak_bytes=None if peak < 0 else peak,
            restarts=supervisor.restarts,
            pid=supervisor.pid,
        )

    # For the exit and `shutdown`.

    def begin_exit(self) -> None:
        """Refuse outside threads, and replace a lost child only for a call."""
        why = "the process is exiting" if _exit.is_draining() else "its pool is closing"
        self.device.begin_drain(f"is closed: {why}.")
        self._supervisor.wake()

    def is_idle(self) -> bool:
        supervisor, window = self._supervisor, self._window
        is_answered = supervisor.is_idle or not (supervisor.is_serving or window.unsent)
        return is_answered and self.runner.idle_mark() >= 0 and not self.has_readers()

    def finish_exit(self, timeout: float) -> list[str]:
        self.close_unasked()
        return self.close_within(timeout, "the process is exiting")

    def close_within(self, timeout: float | None, occasion: str) -> list[str]:
        if self.begin_close()._wait(timeout):
            return []
        abandoned = self.describe_work()
        self.kill(f"was abandoned: {occasion}.")._wait(_KILL_PATIENCE)
        return [abandoned]


def _limit(name: str, value: float | None) -> float:
    return math.inf if value is None else seconds(name, value)


def _own_handle(cast: Callable[[Any], Any] | None, options: CallOptions) -> DeviceHandle[Any]:
    return handle_of(served[0], cast=cast, options=options)
