"""A function as a job: one supervised child for each rank, which is never replaced."""

from __future__ import annotations

import functools
import signal
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from ....actors import Call, WorkerLostError
from ....actors.lowlevel import PickleMemo, add_note, is_instance, start_supervisor, tasks
from .. import _generators
from .._job import Job
from .._wrappers import MainThreadJob, PoolWorker
from ._placement import Placement, release_port, reserve_port
from ._run import POLL_SECONDS, STOP_GRACE, JobRun

if TYPE_CHECKING:
    from ....actors.lowlevel import ForkStarter, Supervisor, Template, TemplateChild

# After one rank fails the others are often stuck in a collective, and the caller is waiting.
_PEERS_GRACE = 0.5
# For a process whose function has ended to run its atexit handlers and exit.
_EXIT_PATIENCE = 10.0


class FunctionRun(JobRun):
    """A generator's steps are further attempts on the same run, and so in the same process."""

    def __init__(
        self, job: Job, placement: Placement, template: Template, start_limit: float | None
    ) -> None:
        super().__init__(job, placement, template)
        self._start_limit = start_limit
        self._starters: list[ForkStarter] = []
        self._ranks: list[Supervisor] = []
        self._calls: list[Call[Any]] = []  # What each rank is doing, or last did.
        self._port: int | None = None
        self._is_over = False

    def _children(self) -> Sequence[TemplateChild]:
        return [child for one in self._starters.copy() if (child := one.child) is not None]

    def _perform(self, task: tasks.Task, memo: PickleMemo | None) -> object:
        if self._is_over:
            return None  # This closes a generator, which went with its process.
        if not self._ranks:
            self._start(task)
        fn = MainThreadJob(task.fn, task.name, alone=True)
        self._calls = []
        try:
            for rank in self._ranks:
                self._calls.append(rank.spawn(fn, task.args, task.kwargs, memo=memo))
        except BaseException:
            if self._calls:
                self._stop(_PEERS_GRACE)
            raise
        values = self._gather(task)
        if self.job.options.gpus is None:
            return values[0]
        if any(type(value) is _generators.Kept for value in values):
            raise _generators.refusal(self.job.name, "a job with ranks")
        return values

    def _start(self, task: tasks.Task) -> None:
        placement = self.placement
        if self.job.options.gpus is not None:
            self._port = reserve_port()
        for rank in range(len(placement.devices)):
            starter = self.template.starter(placement.variables(rank, self._port), as_job=True)
            self._starters.append(starter)
            self._ranks.append(
                start_supervisor(
                    PoolWorker,
                    placement.inner_device(rank),
                    restarts=0,
                    threads=1,
                    owned=True,
                    start_limit=self._start_limit,
                    starter=starter,
                    known_as=placement.names[rank],
                )
            )
        self._calls = [rank.ready for rank in self._ranks]
        self._gather(task)
        if (reason := self._reason_not_to_start(task)) is not None:
            raise reason

    def _gather(self, task: tasks.Task) -> list[Any]:
        """Wait for every rank's call, or stop them all at the first failure."""
        while True:
            pending = [call for call in self._calls if not call._done()]
            for rank, call in enumerate(self._calls):
                if call._done() and call.exception() is not None:
                    self._fail(rank)
            if not pending:
                return [call.result() for call in self._calls]
            if pending[0]._wait(POLL_SECONDS) or (reason := self._reason_to_stop(task)) is None:
                continue
            # A generator that ends its step in time is closed as usual, and so runs its `finally`.
            is_closing = self.job.items is not None and not is_instance(reason, TimeoutError)
            if is_closing:
                self._wait_at_most(STOP_GRACE, lambda: self._calls[0]._wait(POLL_SECONDS))
            if not (is_closing and pending[0]._done()):
                self._stop(STOP_GRACE)
                raise reason

    def _fail(self, rank: int) -> NoReturn:
        if len(self._ranks) > 1:
            # The ranks beside one that dies may report their broken connections before its own
            # death is known.
            if not self._ranks[rank].lost(self._calls[rank]):
                rank = next((other for other in range(len(self._ranks)) if self._died(other)), rank)
            self._stop(_PEERS_GRACE)
        call, child = self._calls[rank], self._starters[rank].child
        error, device = call.exception(), self.placement.devices[rank].id
        assert error is not None
        which = f"rank {rank} of " if self.job.options.gpus is not None else ""
        if self._ranks[rank].lost(call) or call is self._ranks[rank].ready:
            self._is_over = True
            if self.signal == signal.SIGKILL:
                raise self._cancelled()
            if child is not None and type(error) is WorkerLostError:
                what = f"{which}{self.job.name} on {device}"
                raise WorkerLostError(f"the process of {what} {child.describe_end()}")
        if which:
            add_note(error, f"In {which}{self.job.name}, on {device}.")
        raise error

    def _died(self, rank: int) -> bool:
        call, child = self._calls[rank], self._starters[rank].child
        if call._done():
            return self._ranks[rank].lost(call)
        return child is not None and child.is_exiting()

    def _stop(self, grace: float) -> None:
        """SIGTERM to the ranks that are still at work, and SIGKILL to any that outlast `grace`."""
        for rank, starter, call in zip(self._ranks, self._starters, self._calls, strict=False):
            if starter.child is None:
                rank.kill()
            elif not call._done():
                if call is not rank.ready:
                    call.cancel()  # For `check_cancelled`, in a job that handles the signal.
                starter.child.terminate(grace)
        self._close_within(grace)

    def _close_within(self, seconds: float) -> bool:
        """Say whether every rank ended by itself."""
        self._is_over = True
        closing = [rank.begin_close() for rank in self._ranks]
        deadline = time.monotonic() + seconds
        for closed in closing:
            has_closed = functools.partial(closed._wait, POLL_SECONDS)
            self._wait_at_most(deadline - time.monotonic(), has_closed)
        in_time = all(closed._done() for closed in closing)
        for closed in [rank.kill() for rank in self._ranks]:
            closed._wait(None)
        for call in *closing, *self._calls:
            call.exception()  # Only the job's own failure is news.
        return in_time

    def _wait_at_most(self, seconds: float, has_ended: Callable[[], bool]) -> None:
        """`has_ended` waits a moment itself. SIGKILL cuts the time short."""
        deadline = time.monotonic() + seconds
        while self.signal != signal.SIGKILL and time.monotonic() < deadline and not has_ended():
            pass

    def finish(self) -> None:
        if not self._close_within(_EXIT_PATIENCE) and self.signal is None:
            self._warn(
                f"was killed {_EXIT_PATIENCE:g} s after its function ended, with a thread or an "
                "atexit handler still at work. Wait for that inside the function."
            )
        if self._port is not None:
            release_port(self._port)
