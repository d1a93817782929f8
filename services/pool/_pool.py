"""The pool, as its users see it."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    Protocol,
    Self,
    TypeVar,
    overload,
)

import attrs

from gpuactors._native import batching_of

from ...actors import Call, DeadlockError, Iteration
from ...actors.lowlevel import (
    OnFull,
    Time,
    asyncio_waiters,
    check_timeout,
    closing,
    override_of,
    seconds,
    size,
    stop_if_cancelled,
    this_thread,
    wait,
    wait_async,
    whole_number,
)
from ._dispatcher import Dispatcher
from ._isolation import checked_config, choose_isolation
from ._replacing import replace
from ._results import JobFailure, Results
from ._room import room_for
from ._sender import Sender
from ._spec import JobOptions, PathName, checked_program
from ._stats import DeviceReport, PoolStats

if TYPE_CHECKING:
    from concurrent.futures import Executor
    from subprocess import CompletedProcess

    import typing_extensions

    from ..gpu import Gpu
    from ..gpu._devices import DeviceName

    S = typing_extensions.TypeVar("S", default=Gpu)  # What a job gets first.
else:
    S = TypeVar("S")
T = TypeVar("T")
V = TypeVar("V")


class DaskClient(Protocol):
    """A `distributed.Client`, named so that type checking does not need Dask."""

    def scheduler_info(self, *args: Any, **kwargs: Any) -> Any: ...


class Pool(Generic[S]):
    """Runs `job(gpu, *args)` on whichever device is free. Any threads and tasks may share it.

    Making one waits until every device is ready, and raises if one cannot be.

    Args:
        devices: "all" for every GPU, or one device, or several, each as `open` takes it.
        service: A class to build once per device, as `service(device_id, *args)`. Jobs then get
            that instance instead of a `Gpu`, one job at a time. It is closed with the pool.
        isolation: "thread", "process" for a child process per device, "job" for a new process for
            every job, or a `distributed.Client`.
        cluster: With "job", a `distributed.Client` whose workers run the jobs, each on those of
            its machine's devices that `devices` names.
        retries: How often to run a failed job again, on another device if there is one.
        jobs_per_device: How many jobs a device is given at once.
        run_limit: The default of that option; see `options`.
        start_limit: Seconds for a worker process to start and build its service, after which it is
            killed. Only process and job isolation can do that.
        preload: Modules to import once, in a process from which the workers are then forked. They
            must not start CUDA.
        max_pending: The most jobs to hold beyond those that can run at once. No limit by default.
        on_full: Past that, `spawn` and `command` "wait" for room, or "raise" OverloadedError.
        name: What messages and metrics call it.
    """

    _dispatcher: Dispatcher
    _sender: Sender
    _root: Pool[S] | None = None  # The pool that this is a view of, kept from being dropped.

    def __init__(
        self,
        devices: DeviceName | Iterable[DeviceName] = "all",
        *,
        service: type[S] | None = None,
        args: tuple[Any, ...] = (),
        isolation: Literal["thread", "process", "job"] | DaskClient = "thread",
        cluster: DaskClient | None = None,
        retries: int = 0,
        jobs_per_device: int = 1,
        run_limit: float | str | None = None,
        start_limit: float | str | None = None,
        preload: Iterable[str] | None = None,
        max_pending: int | None = None,
        on_full: OnFull = "wait",
        name: str | None = None,
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name is a string, not {name!r}")
        retries, room = whole_number("retries", retries, 0), room_for(max_pending, on_full)
        options = JobOptions(run_limit=run_limit)
        config = checked_config(service, args, jobs_per_device, start_limit)
        chosen = choose_isolation(isolation, devices, config, preload, cluster)
        chosen.check(options)
        self._dispatcher = Dispatcher(chosen, retries, room, name)
        self._sender = Sender(self._dispatcher, options)
        self._dispatcher.start()

    # Jobs.

    def spawn(self, fn: Callable[Concatenate[S, ...], T], /, *a: Any, **k: Any) -> Call[T]:
        """Queue `fn(gpu, *a, **k)`. Its Call ends when the job's device work has.

        It blocks only for room under `max_pending`. An argument that is a Call is waited for and
        replaced with its result; if it fails, so does the job, with the same exception. If `fn`
        makes a generator, the Call's result is an iterator, as from `iterate`. What goes to another
        process is copied before this returns.

        With several jobs to a device, a job on a thread ends with the device work that its own
        thread sent. In a process or on a service, it also waits for its neighbours' earlier work.
        """
        return self._sender.spawn(fn, a, k, True, self)

    def iterate(
        self, fn: Callable[Concatenate[S, ...], Iterator[T]], /, *a: Any, **k: Any
    ) -> Iteration[T]:
        """The items of the generator `fn(gpu, *a, **k)`, for `for` or `async for`. Never blocks.

        It is one job, which keeps its slot until it ends, and is not retried once it has yielded.
        In another process it runs a few items ahead. Closing, cancelling or dropping the iterator
        runs the generator's `finally` on its worker. On a service each step is one call, and other
        jobs may run between steps. Waiting for the reader counts against no `run_limit`.
        """
        return self._sender.iterate(fn, a, k, self)

    def command(
        self,
        argv: Iterable[PathName],
        *,
        log: PathName | None = None,
        env: Mapping[str, str | None] | None = None,
        cwd: PathName | None = None,
    ) -> Call[CompletedProcess[bytes]]:
        """Queue a program, with no shell. It needs `isolation="job"`, and sees only its own GPUs.

        A status other than 0 fails the Call with `subprocess.CalledProcessError`.

        Args:
            log: A file to which its output and errors are appended. By default it has ours.
            env: Variables to add to its environment. None as a value removes one.
            cwd: Its working directory.
        """
        return self._sender.command(checked_program(argv, log, env), cwd)

    async def run(self, fn: Callable[Concatenate[S, ...], T], /, *a: Any, **k: Any) -> T:
        """`await spawn(...)`, except that cancelling the wait cancels the job."""
        if (waiters := asyncio_waiters()) is None:
            await stop_if_cancelled()
        call: Call[T] = self._sender.spawn(fn, a, k, False, self)
        del fn, a, k  # A kept exception holds this frame, and must not hold device memory.
        timeout, ended = self._sender.options.timeout, True
        try:
            if waiters is not None and timeout is None and this_thread().is_outside:
                await waiters.future_of(call)
            else:
                ended = await wait_async(call, timeout)
        except BaseException:
            call.cancel()
            raise
        if not ended:
            raise TimeoutError(f"{call._describe()} did not end within {timeout:g} s; it goes on")
        return call.result()

    @overload
    def map(
        self,
        fn: Callable[[S, V], T],
        items: Iterable[V] | AsyncIterable[V],
        /,
        *,
        ordered: bool = True,
        ahead: int | None = None,
        progress: bool | str = False,
        return_failures: Literal[False] = False,
    ) -> Results[T]: ...

    @overload
    def map(
        self,
        fn: Callable[[S, V], T],
        items: Iterable[V] | AsyncIterable[V],
        /,
        *,
        ordered: bool = True,
        ahead: int | None = None,
        progress: bool | str = False,
        return_failures: bool,
    ) -> Results[T | JobFailure]: ...

    def map(
        self,
        fn: Callable[[S, V], T],
        items: Iterable[V] | AsyncIterable[V],
        /,
        *,
        ordered: bool = True,
        ahead: int | None = None,
        progress: bool | str = False,
        return_failures: bool = False,
    ) -> Results[T | JobFailure]:
        """Stream `fn(gpu, item)` for each item, to `for` or `async for`. Nothing runs until then.

        Args:
            ordered: False yields results as they finish.
            ahead: The most items to have read and not yet yielded. By default, 32 for each job
                that can run at once, or two batches for each device.
            progress: True, or a label, shows a progress bar.
            return_failures: Yield a `JobFailure` for a job that fails, instead of raising.
        """
        return Results(
            self._dispatcher,
            self._sender.mapper(fn, self),
            items,
            ordered=ordered,
            ahead=None if ahead is None else whole_number("ahead", ahead, 1),
            batching=batching_of(override_of(fn, self._dispatcher.config.service or object)),
            progress=progress,
            return_failures=return_failures,
            timeout=self._sender.options.timeout,
        )

    def broadcast(
        self, fn: Callable[Concatenate[S, ...], T], /, *a: Any, **k: Any
    ) -> Call[dict[str, T]]:
        """Queue `fn(gpu, *a, **k)` once on each device in use, for a result by device name.

        The Call ends when all have. If any failed, it fails with an `ExceptionGroup`.
        """
        return self._sender.broadcast(fn, a, k)

    def executor(self) -> Executor:
        """A `concurrent.futures.Executor` whose functions are jobs here, and take no `gpu`.

        Its `shutdown` waits for its own jobs, and leaves the pool open.
        """
        from ._futures import PoolExecutor

        self._dispatcher.check_process()
        return PoolExecutor(self.spawn)

    def replace(
        self, service: type | None = None, args: tuple[Any, ...] | None = None
    ) -> Call[None]:
        """On one device after another: build a new service, switch, and let the old one finish.

        What is left out stays as it is. No job fails, and restarts build the new one. If a build
        fails, the devices that have switched go back.
        """
        return replace(self._dispatcher, service, args)

    def options(
        self,
        *,
        timeout: Time = ...,
        priority: float | None = None,
        device: DeviceName = None,
        run_limit: Time = ...,
        memory: int | str | None = None,
        gpus: int | None = None,
        retries: int | None = None,
        grace: float | str | None = None,
        expires_in: Time = ...,
    ) -> Pool[S]:
        """The same pool, whose jobs have these options. Those left out stay as they are.

        Sizes and times may also be written as "10G" and "12h".

        Args:
            timeout: Seconds after which a wait for room, for `run` or for the next item gives up;
                or None. A job that was already accepted goes on.
            priority: Higher starts first. The default is 0.
            device: The only device that may run them.
            run_limit: Seconds after which a job is killed, and fails with TimeoutError; or None.
                Only process and job isolation can do that.
            memory: Bytes of its device's memory to set aside for each job while it runs.
                OutOfMemoryError is raised here if no device has that many.
            gpus: How many devices each job has, with `isolation="job"`. A function runs once on
                each, with the variables that torchrun sets, and its result is a list by rank.
            retries: In place of the pool's.
            grace: With `isolation="job"`, the seconds that a job has between being asked to stop
                and being killed. The default is 30.
            expires_in: A job that has not started this long after it was sent never does, and
                fails with TimeoutError; or None.
        """
        dispatcher = self._dispatcher
        dispatcher.check_process()
        changes: dict[str, Any] = {
            "expires_in": expires_in,
            "priority": ... if priority is None else priority,
            "device": ... if device is None else dispatcher.devices.name_of(device, dispatcher),
            "memory": ... if memory is None else size("memory", memory),
            "gpus": ... if gpus is None else whole_number("gpus", gpus, 1),
            "retries": ... if retries is None else whole_number("retries", retries, 0),
            "grace": ... if grace is None else seconds("grace", grace, zero=True),
        }
        options = self._sender.options.changed(timeout=timeout, run_limit=run_limit, **changes)
        dispatcher.isolation.check(options)
        if options.memory:
            dispatcher.devices.check_memory(options)
            dispatcher.devices.watch_others()
        view = object.__new__(type(self))
        view._root = self._root or self
        view._dispatcher, view._sender = dispatcher, Sender(dispatcher, options)
        return view

    # Read without queueing.

    @property
    def name(self) -> str | None:
        """The `name` that the pool was given."""
        return self._dispatcher.name

    @property
    def devices(self) -> list[str]:
        """The names of the devices that are still in use."""
        return [name for name, device in self.report().items() if device.reason is None]

    def report(self) -> dict[str, DeviceReport]:
        """Each device's health, jobs, failures, restarts and busy time. It works after a close."""
        return self._dispatcher.report()

    def stats(self) -> PoolStats:
        """The pool's health, queue depth, running jobs, and wait and run times."""
        return self._dispatcher.stats()

    # Closing.

    def close(self, timeout: float | None = None, *, cancel: bool = False) -> None:
        """Refuse new jobs, wait for the accepted ones, then close the services and workers.

        `cancel=True` first cancels them all. Ctrl-C does that too, and kills worker processes:
        with `isolation="job"`, after their `grace` or at a second Ctrl-C.
        From inside one of the pool's jobs it returns at once, and the pool closes afterwards.
        """
        timeout = check_timeout(timeout)
        dispatcher = self._dispatcher
        dispatcher.check_process()
        try:
            self._begin_close(cancel)
            with closing():
                closed = wait(dispatcher.closed, timeout)
        except DeadlockError:
            return
        except BaseException:
            dispatcher.interrupt(may_wait=True)
            raise
        if not closed:
            raise TimeoutError(f"{dispatcher} has not closed yet; it will when its jobs have ended")
        dispatcher.join(0)
        dispatcher.closed.result()

    async def aclose(self, *, cancel: bool = False) -> None:
        """The async `close`. Cancelling it acts as Ctrl-C does."""
        dispatcher = self._dispatcher
        dispatcher.check_process()
        try:
            self._begin_close(cancel)
            with closing(is_async=True):
                await wait_async(dispatcher.closed)
        except DeadlockError:
            return
        except BaseException:
            dispatcher.interrupt(may_wait=False)
            raise
        dispatcher.closed.result()

    def _begin_close(self, cancel: bool) -> None:
        self._dispatcher.begin_close(cancel)
        # Waiting inside a service's call could fail its job: that job's worker may find the cycle.
        if self._dispatcher.devices.is_inside_service():
            raise DeadlockError("a service cannot wait for the close of its own pool")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._dispatcher.closed._inherited:
            return
        if _interrupts(error):
            self._dispatcher.interrupt(may_wait=True)
        else:
            self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if _interrupts(error):
            self._dispatcher.interrupt(may_wait=False)
        else:
            await self.aclose()

    def __del__(self) -> None:
        if self._root is None and hasattr(self, "_dispatcher"):
            self._dispatcher.begin_close()

    def __repr__(self) -> str:
        if self._dispatcher.closed._inherited:
            return f"<Pool {self._dispatcher.isolation.summary}, of the parent process>"
        stats, plain = self.stats(), attrs.asdict(JobOptions())
        options = "".join(
            f", {name}={value!r}".removesuffix(".0")
            for name, value in attrs.asdict(self._sender.options).items()
            if value != plain[name]
        )
        return (
            f"<Pool {self._dispatcher.isolation.summary}{options}: {stats.health}, "
            f"{len(stats.running)} running, {stats.pending} pending, {stats.jobs} ended>"
        )

    def __reduce__(self) -> Any:
        pool = self._dispatcher
        raise TypeError(f"{pool} belongs to this process, and cannot be sent to another")


def _interrupts(error: BaseException | None) -> bool:
    """Whether it is Ctrl-C or a cancellation, which do not want the accepted jobs finished."""
    return error is not None and not isinstance(error, Exception | SystemExit | GeneratorExit)
