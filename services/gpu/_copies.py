"""The steps that move data, with their checks. Each adds to a command that is being built."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gpuactors.actors import LaunchError

from ._dtypes import DType, as_dtype, name_of, number_type
from ._refusals import Code, about, shown
from ._scalars import pack_number
from ._work import COPY, DOWNLOAD, FILL, OVERWRITE, READ, UPLOAD, Work

if TYPE_CHECKING:
    from ._buffer import Buffer


def host_array(array: ArrayLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """The data as the device needs it: contiguous, and in this machine's byte order."""
    if isinstance(array, bytes | bytearray):
        array = np.frombuffer(array, np.uint8)
    found = np.asarray(array) if dtype is None else np.asarray(array, as_dtype(dtype))
    return np.asarray(found, as_dtype(found.dtype), order="C")


def from_list(values: Sequence[Any], dtype: DType, subject: str) -> NDArray[Any]:
    """An array of that dtype, if that loses only precision; otherwise of the values' own."""
    source = np.asarray(values)
    if not source.size:
        return host_array(source, dtype)
    if dtype.kind in "iu":
        if source.dtype.kind in "fO":  # Also what NumPy makes of integers from 2**63 up.
            exact = np.asarray(values, object)
            whole = all(isinstance(value, numbers.Integral) for value in exact.flat)
            source = exact if whole else host_array(source)
        fits = source.dtype.kind in "biuO"
    else:
        fits = np.can_cast(source.dtype, dtype, "same_kind")
    if not fits:
        return host_array(source)
    if dtype.kind in "iuf":
        bounded = source[np.isfinite(source)] if source.dtype.kind == "f" else source
        for extreme in (bounded.min(), bounded.max()) if bounded.size else ():
            pattern_of(dtype, extreme, subject)
    return host_array(source, dtype)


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
        raise Code.DTYPE(
            f"{verb}: {what} is {name_of(other.dtype)}, but the buffer is {name_of(buffer.dtype)}. "
            "Convert one, or view it as the other."
        )
    is_flat = min(len(other.shape), len(buffer.shape)) <= 1
    if other.shape != buffer.shape and not (is_flat and other.size == buffer.size):
        raise Code.SHAPE(
            f"{verb}: {what} has shape {other.shape}, but the buffer has {buffer.shape}. "
            "Slice or reshape one to match."
        )


def check_out(buffer: Buffer, out: NDArray[Any]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"download: out is {shown(out)}. Pass a NumPy array, or leave it out.")
    check_match("download", "out", out, buffer)
    if not out.flags.c_contiguous:
        raise Code.STRIDED("download: out is strided. Pass a C-contiguous array.")
    if not out.flags.writeable:
        raise Code.READ_ONLY("download: out is read-only. Pass a writable array.")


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
            data = np.array(value, dtype).reshape(()).tobytes()
        except (TypeError, ValueError, OverflowError) as error:
            raise Code.VALUE(f"{subject} is {shown(value)}. Pass one {dtype}.") from error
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
