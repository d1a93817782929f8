"""The streams, devices and caches of PyTorch, CuPy and JAX. None is ever imported from here."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ...backend._protocol import Backend
    from .._memory._buffer import Buffer

LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2

Streams = dict[int, object]
"""Stream handles, each with whatever keeps it alive."""


def portable(stream: int | None) -> int:
    """A handle that means the same on any thread.

    A thread's own default stream has none, but it is ordered against the legacy one.
    """
    return LEGACY_STREAM if stream in (None, 0, _PER_THREAD_STREAM) else int(stream or 0)


def _loaded(name: str, needs: str) -> Any:
    """The module, if someone has finished importing it."""
    module = sys.modules.get(name)
    importing = getattr(getattr(module, "__spec__", None), "_initializing", False)
    return module if hasattr(module, needs) and not importing else None


def current_stream(library: str, ordinal: int) -> Streams:
    """This thread's current stream in that library; nothing if it is not in use."""
    if library == "torch" and (torch := _loaded("torch", "cuda")) and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(ordinal)
        return {portable(stream.cuda_stream): stream}
    if library == "cupy" and (cupy := _loaded("cupy", "cuda")):
        stream = cupy.cuda.get_current_stream(ordinal)
        return {portable(stream.ptr): stream}
    return {}


def current_streams(ordinal: int) -> Streams:
    """Where this thread may use a buffer that it has exported."""
    streams = current_stream("torch", ordinal) | current_stream("cupy", ordinal)
    return streams if streams and not uses_jax() else {LEGACY_STREAM: None, **streams}


def uses_jax() -> bool:
    """Whether JAX has started. Asking it anything else would start it, and take most of the GPU."""
    bridge = _loaded("jax._src.xla_bridge", "backends_are_initialized")
    return bridge is not None and bool(bridge.backends_are_initialized())


def follow_jax(backend: Backend) -> None:
    """Make the legacy stream wait for JAX's unfinished work on the device; on the host, wait here.

    JAX does not show its streams. But any work that can matter leads to an array that is alive.
    """
    if not uses_jax():
        return
    jax = sys.modules["jax"]
    for array in jax.live_arrays(None if backend.shares_streams else "cpu"):
        with contextlib.suppress(RuntimeError):  # It was donated or failed, which JAX reports.
            if array.is_ready():
                continue
            if backend.shares_streams and len(array.devices()) == 1:
                with contextlib.suppress(RuntimeError, TypeError, BufferError):  # An odd dtype.
                    array.__dlpack__(stream=LEGACY_STREAM)
                    continue
            array.block_until_ready()


def any_in_use() -> bool:
    torch = _loaded("torch", "cuda")
    return bool((torch and torch.cuda.is_initialized()) or _loaded("cupy", "cuda") or uses_jax())


def jax_default_device(ordinal: int) -> AbstractContextManager[object]:
    """JAX alone does not take its device from CUDA's current context."""
    if (jax := _loaded("jax", "default_device")) and (ordinal or uses_jax()):
        for device in jax.local_devices():
            if device.platform == "gpu" and device.local_hardware_id == ordinal:
                chosen: AbstractContextManager[object] = jax.default_device(device)
                return chosen
    return contextlib.nullcontext()


def torch_device(ordinal: int) -> AbstractContextManager[object]:
    """PyTorch exports a tensor only while the tensor's GPU is the thread's current one."""
    chosen: AbstractContextManager[object] = sys.modules["torch"].cuda.device(ordinal)
    return chosen


def empty_caches() -> None:
    """Give the driver back the memory that PyTorch and CuPy keep for reuse."""
    if (torch := _loaded("torch", "cuda")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if cupy := _loaded("cupy", "cuda"):
        cupy.get_default_memory_pool().free_all_blocks()


def streams_for(backend: Backend, buffers: Iterable[Buffer]) -> Streams:
    """The streams that work on these shared buffers must follow, and then hold back."""
    streams: Streams = {}
    if backend.shares_streams:
        ordinal = backend.dlpack_device[1]
        for origin in {buffer._origin for buffer in buffers}:
            if origin is None:
                streams |= current_streams(ordinal)
            else:
                streams |= current_stream(origin.library, ordinal) or {origin.stream: None}
    return streams


def make_current(stack: contextlib.ExitStack[Any], ordinal: int, stream: Any) -> None:
    """Set both libraries' current device and stream until the stack closes.

    The device's context must be current already: then neither library touches device 0.
    """
    if (torch := _loaded("torch", "cuda")) and _has_cuda(torch):
        stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(int(stream), ordinal)))
    if cupy := _loaded("cupy", "cuda"):
        wrap = getattr(cupy.cuda.Stream, "from_external", None)
        stack.enter_context(
            wrap(stream) if wrap else cupy.cuda.ExternalStream(int(stream), ordinal)
        )


@functools.cache
def _has_cuda(torch: Any) -> bool:
    return bool(torch.cuda.is_available())
