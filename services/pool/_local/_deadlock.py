"""Whether a queued job could never start, because the jobs in its way are waiting for the pool.

Any one worker could run it, so it is stuck only if all are. That is found by assuming that every
waiting worker is stuck, and freeing those whose wait does not lead to another until none is left.
"""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from ....actors import DeadlockError
from ....actors.lowlevel import ThreadState, blockers, this_thread

if TYPE_CHECKING:
    from .._job import Job
    from ._dispatcher import LocalDispatcher


class _Search(threading.local):
    def __init__(self) -> None:
        self.stuck: dict[LocalDispatcher, set[ThreadState]] = {}
        # The last search that found no cycle: its pool's id, the job's devices, and until when it
        # answers for other jobs. A wait may lead to any number, and a search is as long as a graph.
        self.cleared: tuple[int, object, float] = 0, None, 0.0


_search = _Search()


def holders(dispatcher: LocalDispatcher, job: Job) -> list[ThreadState | None]:
    """The threads that the job cannot end without. It takes no lock, and errs towards none."""
    if not job.waits_for:
        return [worker.thread_state for worker in dispatcher.workers if worker.job is job]
    if (assumed := _search.stuck.get(dispatcher)) is not None:
        return _in_the_way(dispatcher, job, assumed)
    start, devices = time.monotonic(), tuple(map(id, job.waits_for))
    if _search.cleared[:2] == (id(dispatcher), devices) and start < _search.cleared[2]:
        return []
    before = _snapshot(dispatcher)
    stuck = {
        thread_state
        for thread_state, running, call in before
        if thread_state and running and call is not None
    }
    me = this_thread()
    stuck.add(me)  # It asks because it waits, even if an event loop hides that.
    if not dispatcher.is_settled() or not _in_the_way(dispatcher, job, stuck):
        return []
    try:
        _search.stuck[dispatcher] = stuck
        while freed := [
            thread_state for thread_state in stuck - {me} if not _waits_for_any(thread_state, stuck)
        ]:
            stuck.difference_update(freed)
        found = _in_the_way(dispatcher, job, stuck)
        mine = any(
            thread_state is me or (thread_state and _waits_for_any(thread_state, {me}))
            for thread_state in found
        )
    finally:
        _search.stuck.pop(dispatcher, None)
    if not found and not _search.stuck:
        now = time.monotonic()
        _search.cleared = id(dispatcher), devices, now + (now - start)
    if not dispatcher.is_settled() or _snapshot(dispatcher) != before:
        return []
    if mine and not _search.stuck:  # Or it rests on what another pool's search has only assumed.
        me.waiting = None  # So that the others see that it is about to move.
        raise DeadlockError(
            f"a job of {dispatcher} waits for {job}, which cannot start because the jobs in its way "
            "are all waiting too. Pass its Call to spawn as an argument instead of waiting for "
            "it, or raise jobs_per_device."
        )
    return found


def _snapshot(dispatcher: LocalDispatcher) -> list[tuple[ThreadState | None, Job | None, object]]:
    return [
        (w.thread_state, w.job, w.thread_state.waiting if w.thread_state else None)
        for w in dispatcher.workers
    ]


def _in_the_way(
    dispatcher: LocalDispatcher, job: Job, stuck: set[ThreadState]
) -> list[ThreadState | None]:
    """The workers that keep the job out, if they are all stuck."""
    devices = job.waits_for
    if any(not device.ready or device.rests_until for device in devices):
        return []
    # With a slot free, it is memory or another job's claim that keeps it out. Any end may help.
    anywhere = any(device.free_slots for device in devices)
    busy = [
        w.thread_state for w in dispatcher.workers if w.job and (anywhere or w.device in devices)
    ]
    return busy if all(thread_state in stuck for thread_state in busy) else []


def _waits_for_any(start: ThreadState, stuck: set[ThreadState]) -> bool:
    seen, heads = {start}, [start]
    while heads:
        call = heads.pop().waiting
        for thread_state in () if call is None else blockers(call):
            if thread_state in stuck:
                return True
            if thread_state not in seen:
                seen.add(thread_state)
                heads.append(thread_state)
    return False
