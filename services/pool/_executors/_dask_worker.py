"""What a Dask worker runs for a pool. `token` names the pool; a process may hold several workers.

Jobs and results cross as bytes, so a value that cannot be pickled fails only its job.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from typing import Any, cast

import attrs

from ....actors.lowlevel import as_call_failure
from ....actors.wire import classes_apart, dump_error, load_call, pack_outcome
from .._generators import refusal
from .._job import Job
from .._spec import JobOptions
from ._base import FINISHED, NOT_BEGUN, YIELDS, AttemptResult, DeviceConfig, error_of, find_devices
from ._thread import ThreadExecutor

_executors: dict[tuple[str, str], ThreadExecutor | None] = {}  # None if it could not be opened.
_attempts: dict[str, asyncio.Event] = {}


@attrs.frozen
class JobReply:
    result: AttemptResult
    outcome: bytes
    fault: bytes | None  # What has put the worker's device out of use.


async def prepare(token: str, recipe: bytes, dask_worker: Any) -> int | bytes | None:
    """The device's memory, or the error from opening it."""
    key = token, dask_worker.id

    def open_device() -> None:
        name, service, args = pickle.loads(recipe).load()
        config = DeviceConfig(service=service, args=args, slots=dask_worker.state.nthreads)
        executor = ThreadExecutor(find_devices([name])[0], config)
        executor.open()
        _executors[key] = executor

    error = None
    if _executors.setdefault(key, None) is None:
        error = await asyncio.to_thread(error_of, open_device)
    return _dumped(error) if (executor := _executors.get(key)) is None else executor.memory


def knows(token: str, dask_worker: Any) -> bool:
    return (token, dask_worker.id) in _executors


async def attempt(
    token: str, key: str, data: bytes, releases_memory: bool, dask_worker: Any
) -> JobReply | AttemptResult:
    from distributed import utils, worker

    if (executor := _executors.get((token, dask_worker.id))) is None:
        return NOT_BEGUN  # This worker has taken the address of the one that the pool knew.
    executor.ran_out_of_memory |= releases_memory
    ended = _attempts[key] = asyncio.Event()

    def run() -> JobReply:
        # `get_worker` and `get_client` look in one of these places, depending on Dask's version.
        if (current := getattr(worker, "_worker_cvar", None)) is not None:
            current.set(dask_worker)
        with utils.set_thread_state(execution_state=dask_worker.execution_state, key=key):
            return _run(executor, data)

    try:
        return await asyncio.get_running_loop().run_in_executor(dask_worker.executor, run)
    finally:
        del _attempts[key]
        ended.set()


def _run(executor: ThreadExecutor, data: bytes) -> JobReply:
    payload, name, result = pickle.loads(data), "a job", FINISHED
    try:
        # The worker's other threads run other jobs. Those of a service need its own classes.
        with contextlib.nullcontext() if executor.config.service else classes_apart():
            name = (job := Job(cast(Any, None), JobOptions(), *load_call(payload))).name
        value, error, result = executor.attempt(job, 0)
        if result is YIELDS:
            value.close()
            error, result = refusal(name, "Dask"), FINISHED
    except BaseException as failure:
        value, error = None, as_call_failure(failure)
    try:
        outcome = pickle.dumps(pack_outcome(name, value, error, payload))
    except Exception as failure:  # It holds a descriptor, which cannot leave this machine.
        outcome = pickle.dumps(pack_outcome(name, None, failure))
    return JobReply(result, outcome, _dumped(executor.fault()))


async def stand_in(key: bytes) -> None:
    """A Dask task that lasts as long as the attempt. Dask would take a string for another task."""
    if (ended := _attempts.get(key.decode())) is not None:
        await ended.wait()


async def release(token: str, dask_worker: Any) -> bytes | None:
    executor = _executors.pop((token, dask_worker.id), None)
    return None if executor is None else _dumped(await asyncio.to_thread(error_of, executor.close))


def _dumped(error: BaseException | None) -> bytes | None:
    return None if error is None else dump_error(error, "on a Dask worker")
