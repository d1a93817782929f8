"""Jobs in a supervised child for each device, which lasts until it is lost."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from ....actors import Call, ClosedError
from ....actors.lowlevel import is_instance
from ....actors.remote import start_supervisor
from ....actors.wire import Payload, pack_call
from ...gpu._devices import device_info
from .._job import Batch, Job
from .._wrappers import PoolWorker, build_in_child, release_memory, run_on_worker
from ._base import CRASHED, FINISHED, NOT_BEGUN, TIMED_OUT, Attempt, DeviceConfig, Executor

if TYPE_CHECKING:
    from ....actors.remote import RemoteEntry

# Collecting garbage is not the job's own work, so it gets this much beyond the job's run limit.
_RELEASE_ALLOWANCE = 3.0


class ProcessExecutor(Executor):
    summary = "processes"
    kills = gathers = True
    _child: RemoteEntry | None = None
    _killed = _closing = False

    def open(self) -> None:
        config = self.config
        # A service is promised one call at a time. A bare job gets a thread, off the runner.
        child = self._child = start_supervisor(
            config.copy or PoolWorker,
            self.device_id,
            () if config.copy else (config.slots == 1,),
            restarts=None,
            threads=None if config.copy else config.slots,
            owned=True,
            start_limit=config.start_limit,
            build=build_in_child,
            wrap=None if config.copy else run_on_worker,
            starter=None if config.template is None else config.template.starter(),
        )
        if self._closing:
            child.begin_exit()
        if self._killed:
            child.kill()
        self.memory = device_info(self.device_id).memory
        child.ready.result()

    def attempt(self, job: Job, slot: int) -> Attempt:
        assert job.payload is not None
        if (loss := self._release_memory(job, slot)) is not None:
            return loss
        return self._run(job, job.payload, slot, job.options.run_limit, job.expires_at)

    def start_batch(self, batch: Batch, jobs: list[Job], slot: int) -> list[Call[Any]]:
        assert self._child is not None
        self._release_memory(batch, slot)  # If that loses the child, the next runs the batch.
        items = [(job.payload, job.expires_at) for job in jobs if job.payload is not None]
        calls, returned = self._child.send_packed_batch(items, batch.name, batch.options.run_limit)
        return self._await_return(jobs, calls, returned)

    def outcome(self, job: Job, call: Call[Any]) -> Attempt:
        assert self._child is not None
        _, error, _ = attempt = super().outcome(job, call)
        if error is None:
            return attempt
        if self._child.lost(call):
            return None, error, TIMED_OUT if is_instance(error, TimeoutError) else CRASHED
        return None, error, NOT_BEGUN if self._has_closed(error) else FINISHED

    def replace(self, config: DeviceConfig) -> None:
        assert self._child is not None
        assert config.copy is not None
        whole = copy.copy(config.copy)
        whole.change = whole.blueprint  # It may be going back, or past a replacement that failed.
        self._child.replace_with(whole).result()
        self.config = config

    def _release_memory(self, job: Job, slot: int) -> Attempt | None:
        """Do so if the job needs it. Gives the attempt, if the child was lost meanwhile."""
        if not self._must_release_memory(job):
            return None
        release, limit = pack_call(release_memory, (), {}, job.name), job.options.run_limit
        attempt = self._run(job, release, slot, limit and limit + _RELEASE_ALLOWANCE)
        # After a mere failure, the job may fit all the same.
        return None if attempt[2] is FINISHED else attempt

    def _run(
        self, job: Job, payload: Payload, slot: int, limit: float | None, expires_at: int = 0
    ) -> Attempt:
        assert self._child is not None
        try:
            call = self._child.spawn_packed(
                payload, job.name, run_limit=limit, thread=slot, expires_at=expires_at
            )
        except ClosedError as refusal:
            return None, refusal, NOT_BEGUN if self._has_closed(refusal) else FINISHED
        return self._follow(job, call)

    def _has_closed(self, error: BaseException) -> bool:
        assert self._child is not None
        # A job may raise ClosedError itself, so ask whether the child really has closed.
        gone = is_instance(error, ClosedError) and self._child.is_closed
        if gone and not self._killed:
            self._reason = error
        return gone

    def recover(self) -> None:
        assert self._child is not None
        if self._closing:
            return  # Asking would have the service rebuilt, perhaps only to be closed.
        try:
            self._child.serving().result()
        except Exception as error:
            self._has_closed(error)

    def expect_close(self) -> None:
        self._closing = True
        if self._child is not None:
            self._child.begin_exit()

    def restarts(self) -> int:
        return 0 if self._child is None else self._child.restarts

    def kill(self) -> None:
        self._killed = True
        if self._child is not None:
            self._child.kill()

    def close(self) -> None:
        if self._child is not None:
            self._child.begin_close().result()
