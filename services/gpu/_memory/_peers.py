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
from .._context._work import OVERWRITE, UPLOAD, Work, freed
from . import _copies


def copy_between(source: View, target: View, after: Sequence[Sent] = ()) -> Call[None]:
    giver: DeviceContext = source._context
    taker: DeviceContext = target._context
    if _are_peers(giver, taker):
        call: Call[None] | None = giver.client.copy_to_peer(source, target, after)
        if call is None:
            raise freed()
        return call
    first, second = Work(giver.client), Work(taker.client)
    second.keep.append(array := _copies.add_download(first, source, None))
    second.add(UPLOAD, (target, OVERWRITE), count=source._nbytes, host=array, stages=False)
    return taker.send(second, after=[(giver.client, giver.send(first, after=after, for_peer=True))])


def _are_peers(giver: DeviceContext, taker: DeviceContext) -> bool:
    if (direct := giver.peers.get(taker.serial)) is None:
        setting = os.environ.get("GPUACTORS_PEER_COPIES", "").strip().lower()
        direct = setting not in ("0", "no", "off", "false") and giver.backend.share_with(
            taker.backend
        )
        giver.peers[taker.serial] = direct
    return direct
