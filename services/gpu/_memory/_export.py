"""Lending a buffer to another library."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpuactors._native import Loan, dlpack_offer

from ....actors.lowlevel import notifier
from .._context import _frameworks
from .._context._frameworks import LEGACY_STREAM
from .._context._work import MODULE, TOUCH, UPDATE, freed, make_step
from ._dtypes import name_of

if TYPE_CHECKING:
    from ...backend._protocol import Backend
    from ._buffer import Buffer

# DLPack's numbers for NumPy's kinds of dtype.
KINDS = {"i": 0, "u": 1, "f": 2, "bfloat16": 4, "c": 5, "b": 6}


class _LoanBesideJax:
    """JAX may let go of an array while its work on it is still queued."""

    def __init__(self, loan: Loan, backend: Backend) -> None:
        self._end = lambda loan=loan: _frameworks.follow_jax(backend)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Not from here: JAX drops arrays while it holds locks of its own.
        if not is_finalizing() and notifier.is_serving():
            notifier.defer(self._end)


def to_dlpack(
    self: Buffer,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Share the memory, once `stream` waits for earlier work (on the host, after it)."""
    device, dtype = self._context.backend.dlpack_device, self.dtype
    if copy or (dl_device is not None and tuple(dl_device) != device):
        raise BufferError("a Buffer is shared where it is, never copied. Use download or copy_to.")
    if (code := KINDS.get(name_of(dtype) if dtype.isbuiltin == 2 else dtype.kind)) is None:
        raise BufferError(f"DLPack has no type for {dtype}. Export a view of another dtype.")
    loan = _lend(self, [] if stream == -1 else [_frameworks.portable(stream)])
    address = self._base + self._offset
    offer = dlpack_offer(loan, address, self.shape, code, 8 * dtype.itemsize, *device)
    return offer.__dlpack__(max_version=max_version)


def to_interface(buffer: Buffer) -> dict[str, Any]:
    if not buffer._context.shares_streams:
        raise AttributeError("a host buffer has no __cuda_array_interface__. Use DLPack.")
    # This protocol has no release: its consumer keeps the Buffer, so the Buffer keeps the loan.
    buffer._loan = _lend(buffer, [LEGACY_STREAM])
    return {
        "version": 3,
        "shape": buffer.shape,
        "typestr": buffer.dtype.str,
        "descr": buffer.dtype.descr,
        "data": (buffer._base + buffer._offset if buffer.size else 0, False),
        "strides": None,
        "stream": LEGACY_STREAM,
    }


def _lend(buffer: Buffer, asked: list[int]) -> object:
    """Return once the consumer's streams wait for all earlier work on the buffer."""
    if buffer._kind == MODULE:
        raise BufferError("a module's variable cannot be shared. Use copy_to, and share the copy.")
    context = buffer._context
    # The consumer's own handle may be gone by the time it lets go; these are known to last.
    lasting = _frameworks.current_streams(context.ordinal) if context.shares_streams else {}
    streams = list({*asked, *lasting}) if context.shares_streams else []
    beside_jax = context.shares_streams and "jax" in sys.modules
    if beside_jax:
        lasting.setdefault(LEGACY_STREAM, None)
    try:
        loan = Loan(buffer, list(lasting), lasting)
    except KeyError:
        raise freed() from None
    step = make_step(context, TOUCH, [(buffer, -1, UPDATE)])
    context.hand_over(
        [step], streams, keep=lasting, until_done=not (asked and context.shares_streams)
    )
    return _LoanBesideJax(loan, context.backend) if beside_jax else loan
