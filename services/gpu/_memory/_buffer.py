"""Device memory with a shape and a dtype."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gpuactors._native import View

from ....actors import Call, DeviceId, LaunchError, OutOfMemoryError
from ....actors.lowlevel import wait
from .._context._overdraft import current_overdraft
from .._context._refusals import ErrorCode, about, releasing, shown
from .._context._work import ALLOCATE, MODULE, OVERWRITE, OWNED, READ, TOUCH, Work
from . import _copies, _export
from ._dtypes import DType, as_dtype, name_of, number_of

if TYPE_CHECKING:
    from .._context._context import DeviceContext
    from ._foreign import ForeignSource

_LARGEST = 2**62


class Buffer(View):
    """A contiguous array on one device, from `gpu.upload`, `gpu.empty` or `gpu.zeros`.

    Any thread may use it; work on it happens in the order it was sent. Its memory is released
    once it and its views are dropped or freed, and the device is done with it.
    """

    __slots__ = ("__weakref__", "_context", "_dtype", "_loan", "_origin", "_shape")
    _context: DeviceContext
    _shape: tuple[int, ...]
    _dtype: DType
    _origin: ForeignSource | None
    _loan: object

    def __init__(self) -> None:
        raise TypeError("a Buffer comes from gpu.upload, gpu.empty or gpu.zeros")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def device_id(self) -> DeviceId:
        return self._context.device_id

    @property
    @releasing
    def address(self) -> int:
        """Its device address, for a `RawPointer` or a struct. Waits if it is not allocated yet."""
        self._check_own("address")
        if not self._base:
            work = Work(self._context)
            work.add(TOUCH, (self, READ))
            self._context.send(work).result()
        return self._base + self._offset

    # Work.

    @releasing
    def download(self, out: NDArray[Any] | None = None) -> Call[NDArray[Any]]:
        """Copy to a new array, or to `out`, after every write accepted before this call.

        Giving up the wait does not stop the copy: leave `out` alone until the call ends.
        """
        self._check_own("download")
        if out is None:
            out = np.empty(self._shape, self._dtype)
        else:
            _copies.check_out(self, out)
        call: Call[NDArray[Any]] | None = self._context.client.download(self, out)
        if call is None:
            work = Work(self._context)
            _copies.add_download(work, self, out)
            call = self._context.send(work)
        call._value = out
        return call

    @releasing
    def write(self, array: ArrayLike, *, borrow: bool = False) -> Call[None]:
        """Copy an array of the same dtype and shape in. Returns once the array has been read.

        With `borrow` it returns at once, and the array must not change until the call ends.
        """
        self._check_own("write")
        return self._send_upload(Work(self._context), _copies.source_for(self, array), borrow)

    @releasing
    def fill(self, value: object) -> Call[None]:
        """Set every element."""
        self._check_own("fill")
        work = Work(self._context)
        _copies.add_fill(work, self, _copies.pattern_of(self._dtype, value))
        return self._context.send(work)

    @releasing
    def copy_to(self, target: Buffer) -> Call[None]:
        """Copy to a buffer of the same dtype and shape, on any device. They may overlap.

        To another device, it first waits for this one's earlier writes to the source.
        """
        self._check_copy(target)
        if target._context is not self._context:
            from ._peers import CopyBetween

            return CopyBetween(self, target).deliver()
        work = Work(self._context)
        _copies.add_copy(work, self, target)
        return self._context.send(work)

    def free(self) -> None:
        """Give up the memory of this buffer and all its views, without waiting.

        Work already sent still has it. Later uses raise LaunchError. Repeating it is harmless.
        """
        if self._kind == MODULE:
            raise TypeError("a module's variable cannot be freed. It goes with its module.")
        self._free()

    # Views of the same memory.

    def view(self, dtype: DTypeLike) -> Buffer:
        """The same bytes as another dtype. The last axis changes if the sizes differ."""
        dtype = as_dtype(dtype)
        if dtype.itemsize == self._dtype.itemsize:
            return self._part(0, self._shape, dtype)
        *outer, last = self._shape or (1,)
        count, rest = divmod(last * self._dtype.itemsize, dtype.itemsize)
        if rest:
            raise ValueError(f"a row of {self!r} is not a whole number of {name_of(dtype)}")
        return self._part(0, (*outer, count), dtype)

    def reshape(self, *shape: int | Sequence[int]) -> Buffer:
        """The same elements in another shape. One size may be -1."""
        stand_in = np.broadcast_to(np.uint8(0), self.size)
        return self._part(0, stand_in.reshape(*shape).shape, self._dtype)  # type: ignore[arg-type]

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> Buffer:
        """A contiguous part: integers for the leading axes, then one slice with no step."""
        start, shape, rest = 0, self._shape, list(key) if isinstance(key, tuple) else [key]
        while rest and shape and isinstance(index := rest[0], numbers.Integral):
            if isinstance(index, bool):
                break  # To NumPy it is a mask.
            if not -shape[0] <= int(index) < shape[0]:
                raise IndexError(f"index {index} is outside an axis of {shape[0]}")
            start += int(index) % shape[0] * math.prod(shape[1:])
            shape, rest = shape[1:], rest[1:]
        spans = [range(n)[s] for n, s in zip(shape, rest, strict=False) if isinstance(s, slice)]
        if len(spans) != len(rest):
            raise IndexError(f"{key!r} is not integers and slices for a shape of {self._shape}")
        if spans:
            first, *inner = spans
            if (first.step != 1 and len(first) > 1) or inner != list(
                map(range, shape[1 : len(spans)])
            ):
                raise ValueError(f"{key!r} is not contiguous, and a Buffer must be")
            start += max(first.start, 0) * math.prod(shape[1:])
            shape = len(first), *shape[1:]
        return self._part(start * self._dtype.itemsize, shape, self._dtype)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a Buffer with no axes has no length")
        return self._shape[0]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        state = ", freed" if self._freed else ""
        return f"<Buffer {name_of(self._dtype)}{list(self._shape)} on {self.device_id}{state}>"

    # Other libraries.

    __dlpack__ = _export.to_dlpack
    __cuda_array_interface__ = property(_export.to_interface)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._context.backend.dlpack_device

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{self!r} is device memory. Use buffer.download().result().")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled or copied. Use download, copy_to or ga.share.")

    # For the rest of the package.

    @classmethod
    def _of(
        cls,
        context: DeviceContext,
        shape: tuple[int, ...],
        dtype: DType,
        kind: int = OWNED,
        address: int = 0,
        keep: object = None,
    ) -> Buffer:
        if (nbytes := math.prod(shape) * dtype.itemsize) > _LARGEST:
            raise OutOfMemoryError(f"{context.device_id} has no room for {nbytes} bytes")
        buffer = cls.__new__(cls)
        View.__init__(buffer, context.client, kind, address, nbytes, number_of(dtype), keep)
        buffer._context, buffer._origin = context, None
        buffer._shape, buffer._dtype = shape, dtype
        return buffer

    def _like(self) -> Buffer:
        return allocate(self._context, self._shape, self._dtype)

    def _part(self, start: int, shape: tuple[int, ...], dtype: DType) -> Buffer:
        part = Buffer.__new__(Buffer)
        View.__init__(part, self, start, math.prod(shape) * dtype.itemsize, number_of(dtype))
        part._context, part._origin = self._context, self._origin
        part._shape, part._dtype = shape, dtype
        return part

    def _send_upload(self, work: Work, source: NDArray[Any], borrow: bool) -> Call[None]:
        _copies.add_upload(work, self, source)
        if borrow or not work.borrows:
            return self._context.send(work)
        overdraft = current_overdraft()
        if overdraft and not self._context.is_idle and overdraft.has_room_for_a_copy():
            # Waiting for the work ahead of it would stop an event loop.
            del work.steps[-1], work.keep[-1]
            _copies.add_upload(work, self, source.copy())
            overdraft.add_copy(call := self._context.send(work), source.nbytes)
        else:
            wait(call := self._context.send(work), None)
        return call

    def _aliases(self, other: Buffer) -> bool:
        if not (self._nbytes and other._nbytes):
            return False
        if self._origin is None and other._origin is None:
            return self._overlaps(other)
        mine, theirs = self._base + self._offset, other._base + other._offset
        return mine < theirs + other._nbytes and theirs < mine + self._nbytes

    def _check_usable(self, context: DeviceContext) -> None:
        if self._context is not context:
            same = self.device_id == context.device_id
            raise ErrorCode.OTHER_DEVICE(
                f"is a buffer from before {context.device_id} was closed. Make a new one."
                if same
                else f"is a buffer on {self.device_id}, not {context.device_id}. Use copy_to."
            )
        if self._freed:
            raise ErrorCode.FREED(f"is {self!r}. Free a buffer only after its last use.")

    def _check_own(self, verb: str) -> None:
        try:
            self._check_usable(self._context)
        except LaunchError as error:
            raise about(f"{verb}: this", error) from None

    def _check_copy(self, target: Buffer) -> None:
        if not isinstance(target, Buffer):
            raise ErrorCode.NOT_A_BUFFER(
                f"copy: the target is {shown(target)}, not a Buffer. For an array, use download."
            )
        self._check_own("copy")
        target._check_own("copy")
        _copies.check_match("copy", "the target", target, self)


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    # Asking an abstract class is slow, so the usual types come first.
    is_sequence = type(shape) is tuple or (type(shape) is not int and isinstance(shape, Sequence))
    sizes = tuple(map(operator.index, shape if is_sequence else (shape,)))  # type: ignore[arg-type]
    if sizes and min(sizes) < 0:
        raise ValueError(f"a shape has no negative sizes, and this is {shape}")
    return sizes


def allocate(
    context: DeviceContext, shape: tuple[int, ...], dtype: DType, zeroed: bool = False
) -> Buffer:
    buffer = Buffer._of(context, shape, dtype)
    context.client.allocate(buffer, zeroed)
    return buffer


def upload(context: DeviceContext, source: NDArray[Any], borrow: bool) -> Buffer:
    buffer, work = Buffer._of(context, source.shape, source.dtype), Work(context)
    work.add(ALLOCATE, (buffer, OVERWRITE))
    buffer._send_upload(work, source, borrow)
    return buffer
