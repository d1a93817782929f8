"""The base of users' services that drive a GPU, with this library or any other."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import attrs

from gpuactors._native import NativeError, Step

from ...actors import Call, DeviceFaultError, DeviceId, DeviceService, Error, Stage
from ...actors.lowlevel import text_of, this_thread
from ..frameworks._jax import jax_on
from ..frameworks._streams import StreamSwitch
from ._context._refusals import ErrorCode, shown
from ._context._work import READ, TOUCH, UNTIL_DONE, UNTIL_ISSUED, UPDATE
from ._devices import find_device
from ._gpu import Gpu, open, open_to_lend
from ._memory._buffer import Buffer
from ._memory._copies import check_writable

T = TypeVar("T")


@attrs.frozen
class Stream:
    """A CUDA stream that the library owns. `int(stream)` is its handle, for cuBLAS and the like."""

    _handle: int | None

    def __index__(self) -> int:
        if self._handle is None:
            raise TypeError(
                "a host device has no CUDA stream; there, other libraries' work is done on return"
            )
        return self._handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


class _CallScope:
    """What makes a service's stream the one for its calls' work."""

    __slots__ = ("__weakref__", "handle", "number", "stream", "switch")

    def __init__(self, gpu: Gpu) -> None:
        context = gpu._context
        runner = this_thread().runner
        reserved = getattr(runner, "choice", None) == "reserved"
        if reserved and not gpu.handle.utilities[1].reserve:
            raise ValueError(
                f'runner="reserved" needs multiprocessors, and {gpu.device_id} has none reserved. '
                "Give reserve=16, say, to supervise or to the device's first ga.open."
            )
        self.number, self.handle = context.open_service_stream(self, reserved)
        self.stream = Stream(self.handle if context.shares_streams else None)
        shares = context.shares_streams
        self.switch = StreamSwitch(context.ordinal, self.stream) if shares else None


class GpuService(DeviceService):
    """A service whose calls end when their GPU work does, while its runner goes on to the next.

    Its constructor, its calls and `close` run with its GPU as PyTorch's, CuPy's and JAX's default,
    and with `self.stream` as the current stream of the first two. Launches made from them go there
    too, if another library can reach their memory.
    """

    gpu: Gpu
    """The open device. It is set before `__init__` runs, as `stream` is."""
    stream: Stream
    _call_scope: _CallScope

    @contextlib.contextmanager
    def using(
        self, *, reads: Buffer | Iterable[Buffer] = (), writes: Buffer | Iterable[Buffer] = ()
    ) -> Iterator[None]:
        """Order work that another library puts on `self.stream` against other uses of buffers.

        If the block raises, readers of `writes` fail until those are wholly written again.
        """
        context = self.gpu._context
        uses = [(b, READ) for b in self._listed(reads)]
        uses += [(b, UPDATE) for b in self._listed(writes)]
        for buffer, access in uses:
            if access == UPDATE:
                check_writable("using", buffer)
        if not context.client.is_in_service():
            raise RuntimeError("using() works only inside one of the service's own calls")
        touch = functools.partial(
            context.client.send, [Step(context.client, TOUCH, uses)], on_service_stream=True
        )
        with context.excluding_others():  # Nobody else's command may come between the two.
            touch(until=UNTIL_ISSUED if context.shares_streams else UNTIL_DONE)
            try:
                yield
            except BaseException as error:
                touch()
                self._poison([use for use in uses if use[1] == UPDATE], error)
                raise
            touch()

    def _poison(self, writes: list[tuple[Buffer, int]], error: BaseException) -> None:
        text = (
            f"a call of {type(self).__name__} was writing this buffer, inside using(), when it "
            f"raised {type(error).__name__}: {text_of(error)}. Write or fill all of it again."
        )
        context = self.gpu._context
        with contextlib.suppress(Error):  # Nothing can read a buffer that is freed or closed.
            step = Step(context.client, TOUCH, writes, failure=NativeError("Error", [text]))
            context.client.send([step]).exception()  # The caller hears of the exception itself.

    def _listed(self, buffers: Buffer | Iterable[Buffer]) -> list[Buffer]:
        listed = [buffers] if isinstance(buffers, Buffer) else list(buffers)
        for buffer in listed:
            if not isinstance(buffer, Buffer):
                raise ErrorCode.NOT_A_BUFFER(
                    f"using: {shown(buffer)} is not a Buffer. Leave it out."
                )
            buffer._check_usable(self.gpu._context, "using: one of these")
        return listed

    @classmethod
    def _find_device(cls, device: Any) -> DeviceId:
        return find_device(device)

    @classmethod
    def _reserve(cls, device: DeviceId, count: int) -> None:
        open(device, reserve=count)

    @classmethod
    def _build(cls, device_id: DeviceId, args: tuple[Any, ...]) -> Self:
        service = cls.__new__(cls)
        service._adopt(device_id)
        _, built = service._invoke(lambda: cls.__init__(service, device_id, *args))
        if built is not None:
            built.result()
        return service

    def _adopt(self, device_id: DeviceId) -> None:
        if self.stage is not Stage.DOWNSTREAM:
            raise TypeError(f"{type(self).__name__} drives a GPU, so its stage must be DOWNSTREAM")
        gpu = open_to_lend(device_id)
        scope = _CallScope(gpu)
        # Not by assignment, which a frozen subclass would refuse.
        vars(self).update(gpu=gpu, stream=scope.stream, _call_scope=scope)

    def _invoke(self, work: Callable[[], T]) -> tuple[T, Call[Any] | None]:
        context, scope = self.gpu._context, self._call_scope
        client, began = context.client, time.monotonic_ns()
        switch = scope.switch if client.enter_service(scope.number, scope.handle) else None
        try:
            outer = None if switch is None else switch.enter()
            try:
                if switch is None:
                    value = work()
                else:
                    with jax_on(context.ordinal):
                        value = work()
                end = self._mark(began, work)  # First: the device works while the rest is done.
            finally:
                if switch is not None and outer is not None:
                    switch.leave(*outer)
            if client.has_failed(began):
                context.raise_refused(since=began)
            return value, end
        except Exception as error:
            # Another library reports a fault in words of its own, and may be the first to see it.
            with contextlib.suppress(Error):
                self._mark(began, work)
            if (fault := context.fault) and not isinstance(error, DeviceFaultError):
                raise fault from error
            raise
        finally:
            client.leave_service()

    def _await_work(self) -> None:
        is_in_call = "gpu" in vars(self) and self.gpu._context.client.is_in_service()
        if is_in_call and (work := self._mark(time.monotonic_ns(), None)) is not None:
            work.result()

    def _mark(self, began: int, keep: object) -> Call[None] | None:
        """A call that ends with the work of this one, and holds the arguments until then."""
        context = self.gpu._context
        if context.is_closed:
            # No work can be left to wait for; but if a fault lost it, the call shares that end.
            return context.entry.device.fault_call if context.fault else None
        call: Call[None] = context.client.end_service_call(began, keep)
        return call
