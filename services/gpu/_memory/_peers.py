"""Copies between devices.

The source's device takes a snapshot in its own order, and the target's device copies that in its
own. The second half waits for the first, in a stream or in its engine's queue, and the first waits
for nothing on the target's side: so two devices copying to each other cannot deadlock.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from gpuactors._native import View

from ....actors import Call
from .._context._context import DeviceContext, Sent
from .._context._work import COPY, OVERWRITE, READ, REMOTE_READ, UPLOAD, Work
from . import _copies


def copy_between(source: View, target: View, after: Sequence[Sent] = ()) -> Call[None]:
    giver: DeviceContext = source._context
    taker: DeviceContext = target._context
    first, second, nbytes = Work(giver.client), Work(taker.client), source._nbytes
    if direct := _are_peers(giver, taker):
        snapshot = _copies.add_buffer(first, source._shape, source._dtype)
        first.add(COPY, (snapshot, OVERWRITE), (source, READ), count=nbytes)
        second.add(COPY, (target, OVERWRITE), (snapshot, REMOTE_READ), count=nbytes)
    else:
        array = _copies.add_download(first, source, None)
        second.add(UPLOAD, (target, OVERWRITE), count=nbytes, host=array, stages=False)
        second.keep.append(array)
    by_event = direct and giver.shares_streams and taker.shares_streams
    taken = giver.send(first, after=after, for_peer=True, lends_event=by_event)
    return taker.send(second, after=[(giver, taken)])


def _are_peers(giver: DeviceContext, taker: DeviceContext) -> bool:
    if os.environ.get("GPUACTORS_PEER_COPIES", "").strip().lower() in ("0", "no", "off", "false"):
        return False
    if taker.backend not in giver.peers and giver.backend.share_with(taker.backend):
        giver.peers.add(taker.backend)
    return taker.backend in giver.peers
