"""Reading any library's array, by DLPack or the CUDA array interface, into one description."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

import numpy as np

from gpuactors import _native
from gpuactors._native import ForeignArray

from ..backend._protocol import CPU, CUDA, Backend
from ._streams import LEGACY_STREAM
from ._tensors import is_freed

PINNED, _MANAGED = 3, 13  # DLPack's device types.
_ANY_GPU = _NO_STREAM = -1
# As in native/source.h.
_OTHER_LIBRARY = 1
_WITH_CURRENT_STREAMS = {"torch": 2, "cupy": 3}


def is_in_device_memory(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        # If this fails, NumPy may still know a way, or will say why not.
        with contextlib.suppress(Exception):
            return int(array.__dlpack_device__()[0]) not in (CPU, PINNED)
    return hasattr(array, "__cuda_array_interface__")


def library_of(array: object) -> str:
    packages = [kind.__module__.partition(".")[0] for kind in type(array).__mro__]
    if "jax" in packages or "jaxlib" in packages:
        return "jax"
    return next((name for name in _WITH_CURRENT_STREAMS if name in packages), packages[0])


def contiguous(array: Any) -> Any:
    """The array, or if it is strided a dense copy, where its library is known to make one."""
    library = library_of(array)
    if library == "cupy" and not array.flags.c_contiguous:
        with array.device:
            return array.copy()
    is_plain = library == "torch" and array.layout is sys.modules["torch"].strided
    return array.detach().contiguous() if is_plain and not is_freed(array) else array


def read(array: Any, library: str, backend: Backend) -> tuple[ForeignArray, object] | None:
    """The array's description, and what keeps its memory. None if it has neither protocol.

    Raises BufferError, RuntimeError or ValueError if its library will not share it.
    """
    introduce(library)
    stream, read_only = None, library == "jax"
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        found, keep = _by_dlpack(array, library, backend)
    elif (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        found, keep = _by_interface(interface, backend), array
        stream, read_only = interface.get("stream"), bool(interface["data"][1])
    else:
        return None
    number = _WITH_CURRENT_STREAMS.get(library, _OTHER_LIBRARY)
    found.set_source(number, _native.portable_stream(stream), read_only)
    return found, keep


@functools.cache
def introduce(library: str) -> None:
    """Let native code read that library's plain arrays by itself from now on."""
    module: Any = sys.modules.get(library)
    if library == "cupy":
        _native.learn_cupy_arrays(module.ndarray)
    elif library == "torch":
        exchange = getattr(module.Tensor, "__dlpack_c_exchange_api__", None)  # From 2.10 on.
        if type(exchange).__name__ == "PyCapsule":
            _native.learn_versions(module._C._increment_version)
            _native.learn_tensors(module.Tensor, module.nn.Parameter, exchange)
        else:
            _native.learn_versions(_increment_version)


def _increment_version(tensors: tuple[Any]) -> None:
    """Before PyTorch 2.5, its own function takes one tensor, and none of inference mode."""
    if not tensors[0].is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensors[0])


def _by_dlpack(array: Any, library: str, backend: Backend) -> tuple[ForeignArray, object]:
    kind, index = map(int, array.__dlpack_device__())
    has_streams = backend.shares_streams and kind in (CUDA, _MANAGED)
    # A library whose current stream we read needs to order nothing itself.
    stream = _NO_STREAM if library in _WITH_CURRENT_STREAMS else LEGACY_STREAM
    options = {"stream": stream} if has_streams else {}
    with contextlib.ExitStack() as stack:
        if library == "torch":
            if array.is_neg():
                raise BufferError("its sign is not applied yet; call resolve_neg()")
            if is_freed(array := array.detach()):
                raise BufferError("its storage has been freed")
            if kind == CUDA:  # It is exported only while its GPU is the thread's current one.
                stack.enter_context(sys.modules["torch"].cuda.device(index))
        elif library == "jax" and not has_streams:
            array.block_until_ready()
        try:
            capsule = array.__dlpack__(max_version=(1, 0), copy=False, **options)
        except TypeError:  # From before DLPack 1.0.
            capsule = array.__dlpack__(**options)
    found, owner = ForeignArray.from_capsule(capsule)
    # DLPack gives all managed memory the index 0.
    found.device = _device_of(found.address, backend) if kind == _MANAGED else (kind, index)
    return found, (owner, array)


def _by_interface(interface: dict[str, Any], backend: Backend) -> ForeignArray:
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    address, dtype = interface["data"][0] or 0, np.dtype(interface["typestr"])
    if dtype.kind == "V" and "descr" in interface:
        dtype = np.dtype(interface["descr"])
    shape, strides = tuple(map(int, interface["shape"])), interface.get("strides") or None
    return ForeignArray.from_attributes(
        _device_of(address, backend), address, dtype, shape, strides
    )


def _device_of(address: int, backend: Backend) -> tuple[int, int]:
    return backend.device_of(address) if address else (CUDA, _ANY_GPU)
