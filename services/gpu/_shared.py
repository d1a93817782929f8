"""Snapshots of device memory that cross to other processes on this machine.

Invariant: the memory is written once, before its `Shared` exists. So holders need no ordering among
themselves, and none depends on another's life: the kernel counts descriptors and mappings.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NoReturn, Self

import numpy as np

from gpuactors._native import ForeignArray, view_protect

from ...actors import OutOfMemoryError
from ...actors.lowlevel import notifier
from ...actors.wire import Descriptor, register_reducer
from ..backend._protocol import CUDA, Mapping
from ..backend._shared_memory import HostMapping, create_host_memory
from ._context._context import DeviceContext
from ._context._refusals import ErrorCode, releasing, shown
from ._devices import cuda_ordinal, find_device
from ._gpu import Gpu, open_to_lend
from ._job_scope import release_unused_memory
from ._memory._buffer import Buffer
from ._memory._dtypes import DType
from ._memory._foreign import borrow
from ._memory._host_arrays import host_array

_MANAGED = 13  # DLPack's number for such memory.
_SUBJECT = "share: the argument"


class Shared:
    """A snapshot from `gpuactors.share`. Pass it to, or return it from, any worker on this machine.

    It outlives the process that made it. Its memory is freed once every process has dropped it and
    the buffers opened from it, or has ended. Holding it does not start CUDA.
    """

    __slots__ = ("__weakref__", "_card", "_descriptor", "_dtype", "_maker", "_shape")
    _descriptor: Descriptor
    _card: str | None  # None if it is in host memory.
    _maker: str  # Where to ask for a copy on the host.
    _shape: tuple[int, ...]
    _dtype: DType

    def __init__(self) -> None:
        raise TypeError("a Shared comes from gpuactors.share")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def open(self, gpu: Gpu) -> Buffer:
        """A read-only buffer of it: the same memory on the same card, and a copy on another."""
        if not isinstance(gpu, Gpu):
            raise TypeError(f"open needs a Gpu, such as a service's self.gpu, not {shown(gpu)}")
        context = gpu._context
        context.check_open()
        mapping = context.backend.map_shared(self._descriptor, self.nbytes, self._card)
        if mapping is not None:
            mapped = _over(context, mapping, self._shape, self._dtype)
            if self._card == context.backend.card:
                return _read_only(mapped)
            mapped.copy_to(copy := gpu.empty(self._shape, self._dtype)).result()
            # Peer access may have changed meanwhile, and with it whether such a copy arrives.
            if context.backend.map_shared(self._descriptor, self.nbytes, self._card) is not None:
                return _read_only(copy)
        if self._card is None:
            memory = HostMapping(self._descriptor, self.nbytes, writable=False).array
            return _read_only(gpu.upload(np.ndarray(self._shape, self._dtype, memory), borrow=True))
        from ..cuda._snapshot_downloads import download

        on_host = download(self._descriptor, self.nbytes, self._card, self._maker)
        return Shared._join(on_host, None, "", self._shape, self._dtype).open(gpu)

    def __repr__(self) -> str:
        return f"<Shared {self._dtype}{list(self._shape)} on {self._card or 'the host'}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} can only be an argument, a result or an item of a supervised service or a "
            "pool on this machine. For Dask, a file or anywhere else, open it and download it."
        )

    def _reduce_for_children(self) -> Any:
        return Shared._join, (self._descriptor, self._card, self._maker, self._shape, self._dtype)

    @classmethod
    def _join(cls, descriptor: Descriptor, *details: Any) -> Shared:
        shared = cls.__new__(cls)
        shared._descriptor = descriptor
        shared._card, shared._maker, shared._shape, shared._dtype = details
        return shared


register_reducer(__name__, "Shared", Shared._reduce_for_children)


@releasing
def share(array: object) -> Shared:
    """Snapshot a Buffer, or another library's contiguous array, for other processes to open.

    It waits for earlier work on the array and for the copy, so the array may change afterwards.
    The array's device is opened if it is not open.
    """
    if isinstance(array, Shared):
        return array
    if isinstance(array, np.ndarray):
        return _share_on_host(host_array(array))
    source = array if isinstance(array, Buffer) else borrow(_context_for(array), array, _SUBJECT)
    source._check_usable(source._context, _SUBJECT)
    context = source._context
    context.check_open()
    try:
        made = context.backend.create_shared(source.nbytes)
    except OutOfMemoryError:
        release_unused_memory(context)
        made = context.backend.create_shared(source.nbytes)
    if made is None:
        _say_it_goes_through_the_host(context.label)
        return _share_on_host(source)
    descriptor, mapping, maker = made
    source.copy_to(_over(context, mapping, source.shape, source.dtype)).result()
    return Shared._join(descriptor, context.backend.card, maker, source.shape, source.dtype)


def _context_for(array: Any) -> DeviceContext:
    """The open device that another library's array is on. An empty one may be on none."""
    from ..cuda._driver import ordinal_of

    if hasattr(array, "__dlpack_device__"):
        kind, index = map(int, array.__dlpack_device__())
        if kind not in (CUDA, _MANAGED):
            return open_to_lend(find_device("host"))._context
        ordinal: int | None = index
        if kind == _MANAGED:  # DLPack gives all such memory the index 0.
            ordinal = ordinal_of(
                ForeignArray.from_capsule(array.__dlpack__(stream=None))[0].address
            )
    elif (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        ordinal = ordinal_of(interface["data"][0] or 0)
    else:
        raise ErrorCode.NOT_A_BUFFER(
            f"{_SUBJECT} is {shown(array)}. "
            "Pass a Buffer, or an array of PyTorch, CuPy, JAX or NumPy."
        )
    own = find_device("cuda")  # It may be a share of a GPU.
    is_own = ordinal is None or ordinal == cuda_ordinal(own)
    return open_to_lend(own if is_own else find_device(ordinal))._context


def _share_on_host(source: Buffer | np.ndarray[Any, Any]) -> Shared:
    descriptor, mapping = create_host_memory(source.nbytes)
    target: np.ndarray[Any, Any] = np.ndarray(source.shape, source.dtype, mapping.array)
    if isinstance(source, Buffer):
        source.download(target).result()
    else:
        np.copyto(target, source)
    return Shared._join(descriptor, None, "", source.shape, source.dtype)


@functools.cache
def _say_it_goes_through_the_host(device: str) -> None:
    notifier.log.warning(
        "other processes cannot map the memory of %s, so ga.share goes through the host", device
    )


def _over(context: DeviceContext, mapping: Mapping, shape: tuple[int, ...], dtype: DType) -> Buffer:
    """A buffer that keeps the mapping until the last work on it has ended."""
    buffer: Buffer = context.wrap(shape, dtype, mapping.address, mapping)
    return buffer


def _read_only(buffer: Buffer) -> Buffer:
    view_protect(buffer)
    return buffer
