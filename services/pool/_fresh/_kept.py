"""An attempt at a program that outlives this process, and that can be suspended.

A suspended program leaves the pool, as if it had been interrupted. It comes back as a job that is
under way, just as one does whose earlier pool has died.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ....actors import CancelledError, WorkerLostError
from ....actors.processes import Environment, adopt, shortage_behind
from .._spec import Keeping
from ._run import CommandRun

if TYPE_CHECKING:
    from ....actors.processes import Child
    from .._suspension import Suspension

_RESUME_PAUSE = 1.0


def is_running(keeping: Keeping) -> bool:
    """Whether the program of an attempt that no pool has is still there."""
    try:
        child = adopt(keeping.tag, keeping.record)
    except Exception as error:  # Usually why it could not start, which its next run reports.
        return shortage_behind(error) is not None  # Then nothing is known, so it must be spared.
    has_ended = child.is_known_ended
    child.leave()
    return not has_ended


def remove_records(keeping: Keeping) -> None:
    for suffix in "", ".stopping", ".suspension":
        with contextlib.suppress(OSError):
            os.unlink(keeping.record + suffix)


class KeptRun(CommandRun):
    """`claim` is the descriptors of the job's claim, which last as long as the program does."""

    def __init__(self, *args: Any, keeping: Keeping, claim: Sequence[int], **options: Any) -> None:
        super().__init__(*args, **options)
        self._keeping, self._claim = keeping, claim

    @property
    def _stop_marker(self) -> str:
        return f"{self._keeping.record}.stopping"

    def kill(self) -> None:
        """A pool that fails or closes leaves the program to the next."""

    def _is_cancelled(self) -> bool:
        return self._keeping.wish == "cancel"

    def _check_start(self) -> bool:
        """Left before its id is known, it would be kept for the next process, and run on."""
        self._check_limits()
        return True

    def _record_stop(self) -> bool:
        """The next process must not signal again, since that often means "quit now"."""
        has_begun = os.path.exists(self._stop_marker)
        with contextlib.suppress(OSError):  # First, or one that saves and exits may pass for done.
            Path(self._stop_marker).touch()
        return has_begun

    def _spawn(self, argv: Sequence[str], place: Environment, outputs: Sequence[int]) -> Child:
        keeping = self._keeping
        return self._template.keep(
            argv,
            place,
            outputs[0],
            keeping.tag,
            keeping.record,
            keeping.umask,
            keeping.limits,
            self._claim,
        )

    def _start(self) -> None:
        keeping = self._keeping
        if keeping.is_under_way:
            self._adopt()
            return
        try:
            super()._start()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # For its log or its record.
                keeping.lacked_room = self.interrupted = True
            raise

    def _adopt(self) -> None:
        keeping = self._keeping
        was_suspended, keeping.is_suspended = keeping.is_suspended, False
        self._children.append(child := adopt(keeping.tag, keeping.record))
        if child.is_known_ended:
            with contextlib.suppress(OSError):
                keeping.ended = os.stat(keeping.record).st_mtime
        if child.is_known_ended and child.status is None:
            self.interrupted = True
            raise WorkerLostError("the machine went down, or the job's template process was killed")
        # One that has ended, and that nothing had asked to stop, has its own outcome.
        if (is_stopping := os.path.exists(self._stop_marker)) or not child.is_known_ended:
            until = keeping.ended or time.time()
            self._time_left -= keeping.seconds + max(until - keeping.since, 0)
        if self._claim:
            child.hold(self._claim)
        # A stop holds shells still, and resuming would let them go on to their next commands.
        if not is_stopping and (keeping.suspended_bytes is not None or keeping.wish == "cancel"):
            self._resume(was_suspended)

    def _resume(self, was_suspended: bool) -> None:
        keeping = self._keeping
        if was_suspended and keeping.cards:  # It has no turn, so it has come only to be ended.
            self._is_killed = True  # With its GPU memory on the host, it could save nothing.
        while self._children[0].pids() and not self._is_killed and keeping.wish != "suspend":
            if (suspension := self._suspension()).resume():
                break
            keeping.obstacle = suspension.obstacle
            self._is_killed = keeping.wish == "cancel"
            time.sleep(_RESUME_PAUSE)
        keeping.obstacle = ""

    def _attend(self) -> None:
        super()._attend()
        keeping = self._keeping
        if keeping.wish != "suspend":
            return
        from .._suspension import NotSuspendable

        try:
            if self._is_stopping or not self._children[0].pids():
                raise NotSuspendable("it is ending")
            keeping.suspended_bytes = self._suspension().suspend()
        except NotSuspendable as error:
            keeping.on_refusal(str(error))
            return
        self._children[0].hold(())
        self._children[0].leave()
        keeping.is_suspended = self.interrupted = True
        raise CancelledError(f"{self} was suspended")

    def _suspension(self) -> Suspension:
        from .._suspension import Suspension  # It brings in the driver's bindings.

        keeping, pid = self._keeping, self._children[0].pid
        return Suspension(f"{keeping.record}.suspension", pid, keeping.tag, keeping.cards)
