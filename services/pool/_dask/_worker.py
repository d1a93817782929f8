"""What a Dask worker runs for a pool.

Jobs and results cross as bytes. So Dask takes no argument for a key or a task of its own, and a
value that cannot be pickled fails only its job.
"""

from __future__ import annotations

import asyncio
import pickle
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from ....actors.lowlevel import (
    add_note,
    as_call_failure,
    detach,
    dump_error,
    load_error,
    tasks,
    text_of,
)
from .. import _generators
from .._executors import FINISHED, AttemptResult, error_of, find_devices, is_out_of_memory
from .._lasting_executors import ThreadExecutor

_CAUSE = vars(BaseException)["__cause__"]  # The exception's class may override the attribute.


@attrs.frozen
class Reply:
    worker: str
    identity: str  # Unlike its address, this is new when the worker is replaced.
    seconds: float
    result: AttemptResult
    value: bytes | None
    error: bytes | None
    fault: bytes | None  # What has put the worker's device out of use.

    def unpack(self, job: object) -> tuple[Any, BaseException | None, BaseException | None]:
        try:
            value = None if self.value is None else pickle.loads(self.value)
        except BaseException as failure:
            add_note(failure, f"while reading the outcome of {job} from {self.worker}")
            return None, detach(as_call_failure(failure)), None
        error, fault = (
            None if part is None else load_error(part) for part in (self.error, self.fault)
        )
        if error is not None:
            add_note(error, f"On the Dask worker {self.worker}:\n{text_of(_CAUSE.__get__(error))}")
        return value, error, fault


class _WorkerDevice:
    """One pool's device on one worker, opened by whoever needs it first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.executor: ThreadExecutor | None = None


# By pool and worker: one process may hold several workers.
_devices: dict[tuple[str, str], _WorkerDevice] = {}


def pack(value: object, what: object, to: str) -> bytes:
    import cloudpickle

    try:
        packed: bytes = cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise TypeError(f"{what} cannot be sent to {to}: {text_of(error)}") from error
    return packed


async def prepare(token: str, recipe: bytes, dask_worker: Any) -> bytes | None:
    return await _in_thread(lambda: _executor(token, recipe, dask_worker.id))


async def release(token: str, dask_worker: Any) -> bytes | None:
    device = _devices.pop((token, dask_worker.id), None)
    if device is None or device.executor is None:
        return None
    return await _in_thread(device.executor.close)


def identify(dask_worker: Any) -> str:
    return str(dask_worker.id)


def raise_first(answers: Iterable[bytes | BaseException | None]) -> None:
    """On the client: raise the first failure that `prepare` or `release` has answered with."""
    for answer in answers:
        if answer is not None:
            raise load_error(answer) if isinstance(answer, bytes) else answer


async def _in_thread(action: Callable[[], object]) -> bytes | None:
    return await asyncio.to_thread(lambda: _pack_error(error_of(action)))


def attempt(token: str, recipe: bytes, job: bytes) -> Reply:
    from distributed import get_worker

    worker, start = get_worker(), time.monotonic()
    packed = fault = None
    result = FINISHED
    try:
        executor = _executor(token, recipe, worker.id)
        task = tasks.Task(*pickle.loads(job))
        name, start = task.name, time.monotonic()
        if executor.ran_out_of_memory:
            executor.ran_out_of_memory = False
            executor.release_memory(name, None, 0)
        value, error, result = executor.attempt(task, 0, None, None)
        if type(value) is _generators.Kept:
            _generators.close(None, value.key)
            error = _generators.refusal(name, "Dask")
        elif error is None:
            packed = pack(value, f"the result of {name}", "the client")
        else:
            fault = executor.fault()
            if is_out_of_memory(error):
                executor.ran_out_of_memory = True
    except BaseException as failure:
        error = failure
    seconds, errors = time.monotonic() - start, (_pack_error(error), _pack_error(fault))
    return Reply(worker.address, str(worker.id), seconds, result, packed, *errors)


def _executor(token: str, recipe: bytes, worker: str) -> ThreadExecutor:
    device = _devices.setdefault((token, worker), _WorkerDevice())
    with device.lock:
        if device.executor is None:
            name, config = pickle.loads(recipe)
            executor = ThreadExecutor(find_devices([name])[0], config)
            executor.open()
            device.executor = executor
        return device.executor


def _pack_error(error: BaseException | None) -> bytes | None:
    return None if error is None else dump_error(detach(as_call_failure(error)), "on a Dask worker")
