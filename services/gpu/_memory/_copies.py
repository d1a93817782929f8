"""The steps that move data, with their checks. Each adds to a command that is being built."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ....actors import LaunchError
from .._context._refusals import ErrorCode, about, shown
from .._context._work import COPY, DOWNLOAD, FILL, OVERWRITE, READ, UPLOAD, Work
from ._conversion import convert, from_list, host_array, of_objects
from ._dtypes import DType, name_of, number_type
from ._scalars import pack_number

if TYPE_CHECKING:
    from ._buffer import Buffer


def source_for(buffer: Buffer, array: ArrayLike) -> NDArray[Any]:
    """An array to write to the buffer."""
    if isinstance(array, list | tuple):
        source = from_list(array, buffer.dtype, "write: a value in the list")
    else:
        source = host_array(array)
    check_match("write", "the array", source, buffer)
    return source


def check_match(verb: str, what: str, other: NDArray[Any] | Buffer, buffer: Buffer) -> None:
    if other.dtype != buffer.dtype:
        raise ErrorCode.DTYPE(
            f"{verb}: {what} is {name_of(other.dtype)}, but the buffer is {name_of(buffer.dtype)}. "
            "Convert one, or view it as the other."
        )
    is_flat = min(len(other.shape), len(buffer.shape)) <= 1
    if other.shape != buffer.shape and not (is_flat and other.size == buffer.size):
        raise ErrorCode.SHAPE(
            f"{verb}: {what} has shape {other.shape}, but the buffer has {buffer.shape}. "
            "Slice or reshape one to match."
        )


def check_out(buffer: Buffer, out: NDArray[Any]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"download: out is {shown(out)}. Pass a NumPy array, or leave it out.")
    check_match("download", "out", out, buffer)
    if not out.flags.c_contiguous:
        raise ErrorCode.STRIDED("download: out is strided. Pass a C-contiguous array.")
    if not out.flags.writeable:
        raise ErrorCode.READ_ONLY("download: out is read-only. Pass a writable array.")


def pattern_of(dtype: DType, value: object, subject: str = "fill: the value") -> bytes:
    """The shortest bytes that repeat to fill a buffer with the value."""
    if (ctype := number_type(dtype)) is not None:
        try:
            data = pack_number(ctype, value)
        except LaunchError as error:
            raise about(subject, error) from None
    elif isinstance(value, numbers.Integral) and value == 0:
        return b"\0"
    else:
        try:
            if dtype.names and isinstance(value, numbers.Number):
                value = np.array(value, of_objects(dtype))  # The same in every member.
            data = convert(value, dtype, subject, truncates=False).reshape(()).tobytes()
        except LaunchError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise ErrorCode.VALUE(f"{subject} is {shown(value)}. Pass one {dtype}.") from error
    return next((data[:n] for n in (1, 2, 4) if data[:n] * (len(data) // n) == data), data)


def add_upload(work: Work, buffer: Buffer, source: NDArray[Any]) -> None:
    step = work.add(UPLOAD, (buffer, OVERWRITE), count=source.nbytes, host=source)
    if not step.staged:
        work.keep.append(source)
        work.borrows = True


def add_download(work: Work, buffer: Buffer, out: NDArray[Any] | None) -> NDArray[Any]:
    out = np.empty(buffer.shape, buffer.dtype) if out is None else out
    work.add(DOWNLOAD, (buffer, READ), count=buffer.nbytes, host=out)
    work.keep.append(out)
    return out


def add_fill(work: Work, buffer: Buffer, pattern: bytes) -> None:
    work.add(FILL, (buffer, OVERWRITE), count=buffer.nbytes, params=pattern)


def add_copy(work: Work, source: Buffer, target: Buffer) -> None:
    if source._aliases(target):
        # Devices copy in no particular order, so go by way of other memory.
        between = source._like()
        add_copy(work, source, between)
        source = between
    work.add(COPY, (target, OVERWRITE), (source, READ), count=source.nbytes)
