"""Jobs that wait for the Calls among their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...actors import Call
from ._job import Job


class Dependencies:
    """Used under the pool's lock. `ended(key)` is called on the notifier when a Call has ended.

    A Call is watched once, however many jobs wait for it, so a job that is cancelled leaves nothing
    behind. A Call may be of the user's subclass, so none of its public methods is used.
    """

    def __init__(self, ended: Callable[[int], None]) -> None:
        self._ended = ended
        # By the Call's id, which holding the Call keeps from being reused.
        self._watched: dict[int, tuple[Call[Any], dict[Job, None]]] = {}

    def add(self, job: Job, needs: list[Call[Any]]) -> bool:
        """Have the job wait for those that have not ended, and say whether there are any."""
        unmet = {id(need): need for need in needs if not Call.done(need)}
        for key, need in unmet.items():
            if key not in self._watched:
                self._watched[key] = need, {}
                need._notify(lambda key=key: self._ended(key))  # type: ignore[misc]
            self._watched[key][1][job] = None
        job.unmet = unmet
        return bool(unmet)

    def remove(self, job: Job) -> None:
        for key in job.unmet:
            del self._watched[key][1][job]
        job.unmet = {}

    def release(self, key: int) -> tuple[Call[Any], list[Job]]:
        """Forget a Call that has ended. Returns it, and the jobs that now wait for nothing."""
        need, jobs = self._watched.pop(key)
        for job in jobs:
            del job.unmet[key]
        return need, [job for job in jobs if not job.unmet]
