"""Other libraries' arrays as kernel arguments, with no copy."""

from __future__ import annotations

import contextlib
import math
import numbers
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from gpuactors._native import dlpack_accept

from ...backend._protocol import CPU, CUDA
from .._context._frameworks import LEGACY_STREAM, portable, torch_device
from .._context._refusals import ErrorCode, shown
from .._context._work import FOREIGN
from ._buffer import Buffer
from ._dtypes import DType, as_dtype
from ._export import KINDS

if TYPE_CHECKING:
    from .._context._context import DeviceContext

_SAME_MEMORY = {3: CPU, 13: CUDA}  # Pinned and managed memory.
_NO_STREAM = -1
_WITH_CURRENT_STREAMS = ("torch", "cupy")


@attrs.frozen
class ForeignSource:
    """Whose array a borrowed buffer is. `stream` serves if its library has no current one."""

    library: str
    read_only: bool
    stream: int = LEGACY_STREAM

    @property
    def follows_streams(self) -> bool:
        """Whether making a stream wait is enough to keep its owner from a stale read."""
        return self.read_only or self.library in _WITH_CURRENT_STREAMS


def borrow(context: DeviceContext, array: Any) -> Buffer:
    """A buffer over the array's memory, which keeps the array alive while work uses it."""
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
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return _by_dlpack(context, array, library)
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        return _by_interface(context, array, interface, library)
    raise ErrorCode.NOT_A_BUFFER(
        f"is {shown(array)}, not a Buffer or a device array. Pass gpu.upload(array)."
    )


def _library_of(array: object) -> str:
    packages = [kind.__module__.partition(".")[0] for kind in type(array).__mro__]
    if "jax" in packages or "jaxlib" in packages:
        return "jax"
    return next((name for name in _WITH_CURRENT_STREAMS if name in packages), packages[0])


def _by_dlpack(context: DeviceContext, array: Any, library: str) -> Buffer:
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
        owner, address, count, code, bits, contiguous, read_only = dlpack_accept(capsule)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ErrorCode.NOT_A_BUFFER(
            f"is a {library} array that cannot be shared: {error}. Pass a plain, dense one."
        ) from error
    _check_contiguous(contiguous, library)
    origin = ForeignSource(library, read_only or library == "jax")
    return _wrap(context, origin, address, count, _dtype_of(code, bits), (owner, array))


def _by_interface(
    context: DeviceContext, array: object, interface: dict[str, Any], library: str
) -> Buffer:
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
    origin = ForeignSource(library, bool(read_only), portable(interface.get("stream")))
    return _wrap(context, origin, address, math.prod(shape), dtype, array)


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


def _dtype_of(code: int, bits: int) -> DType:
    kind = next((kind for kind, known in KINDS.items() if known == code), "V")
    if kind == "bfloat16":
        return as_dtype(kind)
    try:
        return np.dtype(f"{kind}{max(bits // 8, 1)}")
    except TypeError:  # Such as a 32-bit complex. Only its size can be checked.
        return np.dtype(f"V{bits // 8}")


def _wrap(
    context: DeviceContext,
    origin: ForeignSource,
    address: int,
    count: int,
    dtype: DType,
    keep: object,
) -> Buffer:
    buffer = Buffer._of(context, (count,), dtype, FOREIGN, address, keep)
    buffer._origin = origin
    return buffer
