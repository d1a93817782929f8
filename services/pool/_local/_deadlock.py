"""Whether a queued job could never start, because the jobs in its way are waiting for the pool.

Any one worker could run it, so it is stuck only if all are. That is found by assuming that every
waiting worker is stuck, and freeing those whose wait does not lead to another until none is left.
"""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from ....actors import DeadlockError
from ....actors.lowlevel import Party, blockers, this_party

if TYPE_CHECKING:
    from .._job import Job
    from ._dispatcher import LocalEngine


class _Search(threading.local):
    def __init__(self) -> None:
        self.stuck: dict[LocalEngine, set[Party]] = {}
        # The last search that found no cycle: its pool's id, the job's devices, and until when it
        # answers for other jobs. A wait may lead to any number, and a search is as long as a graph.
        self.cleared: tuple[int, object, float] = 0, None, 0.0


_search = _Search()


def holders(engine: LocalEngine, job: Job) -> list[Party | None]:
    """The threads that the job cannot end without. It takes no lock, and errs towards none."""
    if not job.waits_for:
        return [worker.party for worker in engine.workers if worker.job is job]
    if (assumed := _search.stuck.get(engine)) is not None:
        return _in_the_way(engine, job, assumed)
    start, places = time.monotonic(), tuple(map(id, job.waits_for))
    if _search.cleared[:2] == (id(engine), places) and start < _search.cleared[2]:
        return []
    before = _picture(engine)
    stuck = {party for party, running, call in before if party and running and call is not None}
    me = this_party()
    stuck.add(me)  # It asks because it waits, even if an event loop hides that.
    if not engine.is_settled() or not _in_the_way(engine, job, stuck):
        return []
    try:
        _search.stuck[engine] = stuck
        while freed := [party for party in stuck - {me} if not _waits_for_any(party, stuck)]:
            stuck.difference_update(freed)
        found = _in_the_way(engine, job, stuck)
        mine = any(party is me or (party and _waits_for_any(party, {me})) for party in found)
    finally:
        _search.stuck.pop(engine, None)
    if not found and not _search.stuck:
        now = time.monotonic()
        _search.cleared = id(engine), places, now + (now - start)
    if not engine.is_settled() or _picture(engine) != before:
        return []
    if mine and not _search.stuck:  # Or it rests on what another pool's search has only assumed.
        me.waiting = None  # So that the others see that it is about to move.
        raise DeadlockError(
            f"a job of {engine} waits for {job}, which cannot start because the jobs in its way "
            "are all waiting too. Pass its Call to spawn as an argument instead of waiting for "
            "it, or raise jobs_per_device."
        )
    return found


def _picture(engine: LocalEngine) -> list[tuple[Party | None, Job | None, object]]:
    return [(w.party, w.job, w.party.waiting if w.party else None) for w in engine.workers]


def _in_the_way(engine: LocalEngine, job: Job, stuck: set[Party]) -> list[Party | None]:
    """The workers that keep the job out, if they are all stuck."""
    places = job.waits_for
    if any(not place.ready or place.rests_until for place in places):
        return []
    # With a slot free, it is memory or another job's claim that keeps it out. Any end may help.
    anywhere = any(place.free_slots for place in places)
    busy = [w.party for w in engine.workers if w.job and (anywhere or w.station in places)]
    return busy if all(party in stuck for party in busy) else []


def _waits_for_any(start: Party, stuck: set[Party]) -> bool:
    seen, heads = {start}, [start]
    while heads:
        call = heads.pop().waiting
        for party in () if call is None else blockers(call):
            if party in stuck:
                return True
            if party not in seen:
                seen.add(party)
                heads.append(party)
    return False
