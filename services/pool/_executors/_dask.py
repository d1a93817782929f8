"""Jobs on a Dask cluster, each of whose workers is one of the pool's devices.

A job goes straight to its worker, by `Client.run`. As a Dask task it would cost several times as
much, and would run again, unasked, if its worker were lost.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import uuid
from collections.abc import Callable
from typing import Any

import attrs

from gpuactors._native import CallBase

from ....actors import CancelledError, ClosedError, WorkerLostError
from ....actors.lowlevel import add_note
from ....actors.wire import load_error, load_outcome, pack
from ...gpu._devices import find_device
from .._job import Job
from . import _dask_worker
from ._base import CRASHED, FINISHED, NOT_BEGUN, Attempt, DeviceConfig, Executor
from ._cluster import PATIENCE, REFRESH_SECONDS, Cluster


class WorkerCluster(Cluster):
    def __init__(self, client: Any, devices: list[Any], config: DeviceConfig) -> None:
        super().__init__(client, devices)
        if len(devices) != 1:
            raise ValueError(
                f"on Dask, name the one device that each worker is to open, not {devices!r}. "
                "Start a worker for each GPU, as dask-cuda does."
            )
        if config.slots != 1:
            raise ValueError(
                "jobs_per_device does not carry over to Dask: a worker runs a job on each of its "
                "threads. Set threads_per_worker instead."
            )
        self.token = uuid.uuid4().hex
        # What a string or None names depends on the machine, so each worker resolves those.
        device = devices[0] if isinstance(devices[0], str | None) else find_device(devices[0])
        recipe = device, config.service, config.args
        self.recipe = pickle.dumps(pack(recipe, "the service, or one of its args,"))
        self._config = attrs.evolve(config, args=())
        self._executors: dict[str, DaskExecutor] = {}

    def refresh(self, out_of_use: list[str], is_wanted: bool) -> list[Executor]:
        client, known = self.client, self._executors
        try:
            threads = self._list_workers(is_wanted)
            # A new worker may have the address of an old one.
            if asked := [name for name in out_of_use if name in threads and name in known]:
                options = {"workers": asked, "on_error": "ignore", "callback_timeout": PATIENCE}
                for name, is_same in client.run(_dask_worker.knows, self.token, **options).items():
                    if not is_same:
                        known[name].leave()
        except Exception:  # The client may be closing. The next refresh will tell.
            return []
        for name in known.keys() - threads.keys():
            known.pop(name).leave()
        new = {
            name: DaskExecutor(self, name, attrs.evolve(self._config, slots=count))
            for name, count in threads.items()
            if name not in known or known[name].has_left
        }
        known.update(new)
        return list(new.values())


class DaskExecutor(Executor):
    summary = "on Dask"
    iterates = False

    def __init__(self, cluster: WorkerCluster, address: str, config: DeviceConfig) -> None:
        super().__init__(address, config)
        self._cluster, self._client = cluster, cluster.client

    def open(self) -> None:
        if isinstance(answer := self._ask(_dask_worker.prepare, self._cluster.recipe), int):
            self.memory = answer
        else:
            raise (load_error(answer) if isinstance(answer, bytes) else self._lost("its start"))

    def attempt(self, job: Job, slot: int) -> Attempt:
        key = f"{job.name}-{uuid.uuid4().hex}"
        request = key, pickle.dumps(job.payload), self._must_release_memory(job)
        reply = self._ask(_dask_worker.attempt, *request, job=job)
        if not isinstance(reply, _dask_worker.JobReply):
            if not job.call._cancel_requested:
                return None, self._lost(job), reply
            return None, CancelledError(f"{job} was cancelled: it was asked to stop"), FINISHED
        if reply.fault is not None:
            self._reason = load_error(reply.fault)
        value, error = load_outcome(pickle.loads(reply.outcome), job.name)
        if error is not None:
            with contextlib.suppress(Exception):  # The user's exception may refuse to be read.
                add_note(error, f"On the Dask worker {self.name}:\n{error.__cause__}")
        return value, error, reply.result

    def close(self) -> None:
        # A worker that cannot be reached has nothing left to close.
        if isinstance(answer := self._ask(_dask_worker.release), bytes):
            raise load_error(answer)

    def leave(self) -> None:
        self._reason = self._reason or self._loss("the pool")
        self.has_left = True

    def _lost(self, what: object) -> BaseException:
        self.leave()
        return self._loss(what)

    def _loss(self, what: object) -> BaseException:
        if self._cluster.is_closed:
            return ClosedError(f"the Dask client closed before {what} had ended")
        return WorkerLostError(f"the Dask worker {self.name} left before {what} had ended")

    def _ask(self, fn: Callable[..., Any], *args: Any, job: Job | None = None) -> Any:
        """The worker's answer. Without one, CRASHED; or NOT_BEGUN if it cannot have been asked."""
        if self.has_left or (future := self._send(fn, *args)) is None:
            return NOT_BEGUN
        ended, stand_in = CallBase(), None
        future.add_done_callback(lambda _: ended._settle(None, None))
        if job is not None:
            job.on_cancel(lambda: ended._settle(None, None))
        while not ended._wait(REFRESH_SECONDS) and not (self.has_left or self._cluster.is_closed):
            if job is not None and stand_in is None:
                # So that Dask shows a long job, and does not take its worker for an idle one.
                at = {"key": args[0], "workers": [self.name]}
                with contextlib.suppress(Exception):  # The client may be closing.
                    stand_in = self._client.submit(_dask_worker.stand_in, args[0].encode(), **at)
        return future.result() if future.done() and not future.cancelled() else CRASHED

    def _send(self, fn: Callable[..., Any], *args: Any) -> Any:
        client, name = self._client, self.name

        async def run() -> object:
            try:
                if not await client.nthreads(workers=[name], asynchronous=True):
                    return NOT_BEGUN
                answers = await client.run(fn, self._cluster.token, *args, workers=[name])
            except Exception as error:
                if isinstance(error, OSError) or self._cluster.is_closed:
                    return CRASHED
                raise
            return answers[name]

        if not self._cluster.is_closed:
            with contextlib.suppress(RuntimeError):  # The client's loop has closed.
                return asyncio.run_coroutine_threadsafe(run(), client.loop.asyncio_loop)
        return None
