"""Other libraries' arrays as kernel arguments, with no copy."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import sys
from typing import Any

import numpy as np

from gpuactors import _native

from ...backend._protocol import CPU, CUDA
from .._context._context import DeviceContext
from .._context._frameworks import LEGACY_STREAM, portable, torch_device
from .._context._refusals import ErrorCode, shown
from ._dtypes import dlpack_dtype

_SAME_MEMORY = {3: CPU, 13: CUDA}  # Pinned and managed memory.
_NO_STREAM = -1
# As in native/memory.h.
_OTHER_LIBRARY = 1
_WITH_CURRENT_STREAMS = {"torch": 2, "cupy": 3}


def is_on_a_device(array: Any) -> bool:
    """Whether it is another library's array, in memory that NumPy cannot read."""
    if isinstance(array, np.ndarray | list | tuple | _native.View):
        return False
    if hasattr(array, "__dlpack_device__"):
        with contextlib.suppress(
            Exception
        ):  # Then NumPy may still know a way, or will say why not.
            kind = int(array.__dlpack_device__()[0])
            return _SAME_MEMORY.get(kind, kind) != CPU
    return hasattr(array, "__cuda_array_interface__")


def is_shareable(array: object) -> bool:
    has_protocol = hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__")
    return has_protocol and not isinstance(array, np.ndarray | np.generic)


def borrow(context: DeviceContext, array: Any) -> Any:
    """A Buffer over the array's memory, which keeps the array alive while work uses it."""
    if isinstance(array, np.ndarray | np.generic):
        raise ErrorCode.NOT_A_BUFFER(
            f"is a NumPy array of {array.dtype} in host memory. Pass gpu.upload(array)."
        )
    if isinstance(array, numbers.Integral):
        raise ErrorCode.NOT_A_BUFFER(
            f"is the integer {array}, not a Buffer. For an address pass RawPointer({array}), "
            "and for null None."
        )
    library = _library_of(array)
    _introduce(library)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return _by_dlpack(context, array, library)
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        return _by_interface(context, array, interface, library)
    raise ErrorCode.NOT_A_BUFFER(
        f"is {shown(array)}, not a Buffer or a device array. Pass gpu.upload(array)."
    )


@functools.cache
def _introduce(library: str) -> None:
    """Let the native packer read that library's plain arrays by itself from now on."""
    module: Any = sys.modules.get(library)
    if library == "cupy":
        _native.learn_cupy_arrays(module.ndarray)
    elif library == "torch":
        exchange = getattr(module.Tensor, "__dlpack_c_exchange_api__", None)  # From 2.10 on.
        if type(exchange).__name__ == "PyCapsule":
            _native.learn_tensors(module.Tensor, module.nn.Parameter, exchange)


def _library_of(array: object) -> str:
    packages = [kind.__module__.partition(".")[0] for kind in type(array).__mro__]
    if "jax" in packages or "jaxlib" in packages:
        return "jax"
    return next((name for name in _WITH_CURRENT_STREAMS if name in packages), packages[0])


def _by_dlpack(context: DeviceContext, array: Any, library: str) -> Any:
    try:
        kind, index = map(int, array.__dlpack_device__())
        _check_place(context, library, _SAME_MEMORY.get(kind, kind), index)
        if library == "torch":
            if array.is_neg():
                raise BufferError("its sign is not applied yet; call resolve_neg()")
            array = array.detach()
        # A library whose current stream we read needs to order nothing itself.
        stream = _NO_STREAM if library in _WITH_CURRENT_STREAMS else LEGACY_STREAM
        options = {"stream": stream} if context.shares_streams else {}
        if library == "jax" and not context.shares_streams:
            array.block_until_ready()
        switches = library == "torch" and context.shares_streams
        with torch_device(index) if switches else contextlib.nullcontext():
            try:
                capsule = array.__dlpack__(max_version=(1, 0), copy=False, **options)
            except TypeError:  # From before DLPack 1.0.
                capsule = array.__dlpack__(**options)
        owner, address, shape, code, bits, contiguous, read_only = _native.dlpack_accept(capsule)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ErrorCode.NOT_A_BUFFER(
            f"is a {library} array that cannot be shared: {error}. Pass a plain, dense one."
        ) from error
    _check_contiguous(contiguous, library)
    if not address and 0 not in shape:
        raise ErrorCode.NOT_A_BUFFER(
            f"is a {library} array whose storage has been freed. Pass one that has memory."
        )
    buffer = context.wrap(tuple(shape), dlpack_dtype(code, bits), address, (owner, array))
    return _owned_by(library, buffer, LEGACY_STREAM, read_only or library == "jax")


def _by_interface(
    context: DeviceContext, array: object, interface: dict[str, Any], library: str
) -> Any:
    address, read_only = interface["data"]
    shape, dtype = interface["shape"], np.dtype(interface["typestr"])
    if dtype.kind == "V" and "descr" in interface:
        dtype = np.dtype(interface["descr"])
    if address or not context.shares_streams:
        _check_place(context, library, *context.backend.device_of(address))
    dense = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    steps = zip(shape, interface.get("strides") or dense, dense, strict=True)
    contiguous = 0 in shape or all(size == 1 or step == own for size, step, own in steps)
    _check_contiguous(contiguous and interface.get("mask") is None, library)
    buffer = context.wrap(tuple(map(int, shape)), dtype, address, array)
    return _owned_by(library, buffer, portable(interface.get("stream")), bool(read_only))


def _owned_by(library: str, buffer: Any, stream: int, read_only: bool) -> Any:
    _native.view_set_source(
        buffer, _WITH_CURRENT_STREAMS.get(library, _OTHER_LIBRARY), stream, read_only
    )
    buffer._library = library
    return buffer


def _check_place(context: DeviceContext, library: str, kind: int, index: int) -> None:
    if (kind, 0 if kind == CPU else index) != context.backend.dlpack_device:
        gpu = "a GPU" if context.is_host else f"cuda:{index}"
        place = {CPU: "the CPU", CUDA: gpu}.get(kind, "another device")
        raise ErrorCode.OTHER_DEVICE(
            f"is a {library} array on {place}, but the kernel is on {context.device_id}. "
            "Move it there first."
        )


def _check_contiguous(contiguous: bool, library: str) -> None:
    if not contiguous:
        raise ErrorCode.STRIDED(
            f"is a strided {library} array, and a kernel sees only an address. "
            "Pass a C-contiguous copy."
        )
