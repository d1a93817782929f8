"""Copies between devices.

The source's device takes a snapshot in its own order, and the target's device copies that in its
own. The sender waits in between, so neither runner ever waits for the other: two devices copying
to each other cannot deadlock.
"""

from __future__ import annotations

import os

from gpuactors._native import Loan

from ....actors import Call
from .._context._work import ALLOCATE, FOREIGN, OVERWRITE, TOUCH, Work
from . import _copies
from ._buffer import Buffer


class CopyBetween:
    """Making one sends the first half. Once `taken` has ended, `deliver` sends the second."""

    def __init__(self, source: Buffer, target: Buffer, patient: bool = True) -> None:
        source._check_copy(target)
        target._context.check_open()
        self._target, self._snapshot, work = target, None, Work(source._context)
        if _are_peers(source, target):
            self._snapshot = Buffer._of(work.context, source.shape, source.dtype)
            work.add(ALLOCATE, (self._snapshot, OVERWRITE))
            _copies.add_copy(work, source, self._snapshot)
        else:
            self._array = _copies.add_download(work, source, None)
        self.taken: Call[None] = work.context.send(work, patient=patient)

    def deliver(self, patient: bool = True) -> Call[None]:
        target, snapshot, work = self._target, self._snapshot, Work(self._target._context)
        if self.taken.exception() is not None:
            # As on one device: what should have been written fails its readers with the same cause.
            work.add(TOUCH, (target, OVERWRITE), failure=self.taken._failure)
        elif snapshot is None:
            _copies.add_upload(work, target, self._array)
        else:
            loan = Loan(snapshot, [], snapshot)  # On loan, it outlasts a shutdown of its device.
            remote = Buffer._of(
                work.context, target.shape, target.dtype, FOREIGN, snapshot._base, loan
            )
            _copies.add_copy(work, remote, target)
        return work.context.send(work, patient=patient)


def _are_peers(source: Buffer, target: Buffer) -> bool:
    if os.environ.get("GPUACTORS_PEER_COPIES", "").strip().lower() in ("0", "no", "off", "false"):
        return False
    return source._context.backend.share_with(target._context.backend)
