"""Copies between devices.

The source's device takes a snapshot in its own order, and the target's device copies that in its
own. The caller waits in between, so neither runner ever waits for the other: two devices copying
to each other cannot deadlock.
"""

from __future__ import annotations

from gpuactors._native import Loan
from gpuactors.actors import Call

from . import _copies
from ._buffer import Buffer
from ._work import FOREIGN, OVERWRITE, TOUCH, Work


def copy_across(source: Buffer, target: Buffer) -> Call[None]:
    target._link.check_open()
    work = Work(target._link)
    snapshot = source._like() if _are_peers(source, target) else None
    taken = source.download() if snapshot is None else source.copy_to(snapshot)
    if taken.exception() is not None:
        # As on one device: what should have been written fails its readers with the same cause.
        work.add(TOUCH, (target, OVERWRITE), failure=taken._failure)
    elif snapshot is None:
        _copies.add_upload(work, target, taken._value)
    else:
        loan = Loan(snapshot, [], snapshot)  # On loan, it outlasts a shutdown of its own device.
        remote = Buffer._of(work.link, target.shape, target.dtype, FOREIGN, snapshot.address, loan)
        _copies.add_copy(work, remote, target)
    return work.link.send(work)


def _are_peers(source: Buffer, target: Buffer) -> bool:
    giver, taker = source._link, target._link
    if giver.ordinal is None or taker.ordinal is None:
        return giver.ordinal == taker.ordinal
    shared: bool = giver.backend.share_with(taker.backend)  # type: ignore[attr-defined]
    return shared
