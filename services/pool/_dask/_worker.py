"""What a Dask worker runs for a pool.

Jobs and results cross as bytes. So Dask takes no argument for a key or a task of its own, and a
value that cannot be pickled fails only its job.
"""

from __future__ import annotations

import asyncio
import pickle
import threading
import time
import weakref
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
from ...gpu._job_scope import is_out_of_memory
from .. import _generators
from .._local._executors import Fate, ThreadSite, choose

_CAUSE = vars(BaseException)["__cause__"]  # The exception's class may override the attribute.


@attrs.frozen
class Reply:
    worker: str
    identity: str  # Unlike its address, this is new when the worker is replaced.
    seconds: float
    fate: Fate
    value: bytes | None
    error: bytes | None
    fault: bytes | None  # What has put the worker's device out of use.

    def unpack(self, job: object) -> tuple[Any, BaseException | None, BaseException | None]:
        try:
            value = None if self.value is None else pickle.loads(self.value)
        except BaseException as setback:
            add_note(setback, f"while reading the outcome of {job} from {self.worker}")
            return None, detach(as_call_failure(setback)), None
        error, fault = (
            None if part is None else load_error(part) for part in (self.error, self.fault)
        )
        if error is not None:
            add_note(error, f"On the Dask worker {self.worker}:\n{text_of(_CAUSE.__get__(error))}")
        return value, error, fault


class _Lodging:
    """One pool's device on one worker, opened by whoever needs it first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.site: ThreadSite | None = None


# By pool and worker: one process may hold several workers.
_lodgings: dict[tuple[str, str], _Lodging] = {}
_ran_out: weakref.WeakSet[ThreadSite] = weakref.WeakSet()  # Where the last job ran out of memory.


def pack(value: object, what: object, to: str) -> bytes:
    import cloudpickle

    try:
        packed: bytes = cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise TypeError(f"{what} cannot be sent to {to}: {text_of(error)}") from error
    return packed


async def prepare(token: str, recipe: bytes, dask_worker: Any) -> bytes | None:
    return await asyncio.to_thread(_failure_of, lambda: _site(token, recipe, dask_worker.id))


async def release(token: str, dask_worker: Any) -> bytes | None:
    lodging = _lodgings.pop((token, dask_worker.id), None)
    if lodging is None or lodging.site is None:
        return None
    return await asyncio.to_thread(_failure_of, lodging.site.close)


def identify(dask_worker: Any) -> str:
    return str(dask_worker.id)


def raise_first(answers: Iterable[bytes | BaseException | None]) -> None:
    """On the client: raise the first failure that `prepare` or `release` has answered with."""
    for answer in answers:
        if answer is not None:
            raise load_error(answer) if isinstance(answer, bytes) else answer


def _failure_of(action: Callable[[], object]) -> bytes | None:
    try:
        action()
    except BaseException as error:  # SystemExit would end the worker.
        return _pack_error(error)
    return None


def attempt(token: str, recipe: bytes, job: bytes) -> Reply:
    from distributed import get_worker

    worker, start = get_worker(), time.monotonic()
    packed = fault = None
    fate = Fate.OWN
    try:
        site = _site(token, recipe, worker.id)
        task = tasks.Task(*pickle.loads(job))
        name, start = task.name, time.monotonic()
        if site in _ran_out:
            _ran_out.discard(site)
            site.release_memory(name, None, 0)
        value, error, fate = site.attempt(task)
        if type(value) is _generators.Kept:
            _generators.close(None, value.key)
            error = _generators.refusal(name, "Dask")
        elif error is None:
            packed = pack(value, f"the result of {name}", "the client")
        else:
            fault = site.broken()
            if is_out_of_memory(error):
                _ran_out.add(site)
    except BaseException as setback:
        error = setback
    seconds = time.monotonic() - start
    return Reply(
        worker.address,
        str(worker.id),
        seconds,
        fate,
        packed,
        _pack_error(error),
        _pack_error(fault),
    )


def _site(token: str, recipe: bytes, worker: str) -> ThreadSite:
    lodging = _lodgings.setdefault((token, worker), _Lodging())
    with lodging.lock:
        if lodging.site is None:
            device, service, args = pickle.loads(recipe)
            site = ThreadSite(choose([device])[0], 1, service, args)
            site.open()
            lodging.site = site
        return lodging.site


def _pack_error(error: BaseException | None) -> bytes | None:
    return None if error is None else dump_error(detach(as_call_failure(error)), "on a Dask worker")
