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
from ._work import FOREIGN, Work


def copy_across(source: Buffer, target: Buffer) -> Call[None]:
    target._link.check_open()
    if not _are_peers(source, target):
        return target.write(source.download().result().reshape(target.shape), borrow=True)
    snapshot = source._like()
    source.copy_to(snapshot).result()
    # On loan, the snapshot outlasts a shutdown of its own device.
    loan = Loan(snapshot, [], snapshot)
    remote = Buffer._of(target._link, target.shape, target.dtype, FOREIGN, snapshot.address, loan)
    work = Work(target._link)
    _copies.add_copy(work, remote, target)
    return target._link.send(work)


def _are_peers(source: Buffer, target: Buffer) -> bool:
    giver, taker = source._link, target._link
    if giver.ordinal is None or taker.ordinal is None:
        return giver.ordinal == taker.ordinal
    shared: bool = giver.backend.share_with(taker.backend)  # type: ignore[attr-defined]
    return shared
