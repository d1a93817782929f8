"""What a Dask worker runs for a pool.

Jobs and results cross as bytes. So Dask takes no argument for a key or a task of its own, and a
value that cannot be pickled fails only its job.
"""

from __future__ import annotations

import asyncio
import pickle
import threading
import time
import traceback
from typing import Any

import attrs

from gpuactors.actors._internal import add_note, tasks

from ._sites import Fate, ThreadSite, choose


@attrs.frozen
class Reply:
    worker: str
    seconds: float
    fate: Fate
    value: bytes | None
    error: bytes | None
    fault: bytes | None  # What has put the worker's device out of use.

    def unpack(self, job: object) -> tuple[Any, BaseException | None, BaseException | None]:
        try:
            parts = self.value, self.error, self.fault
            value, error, fault = (None if part is None else pickle.loads(part) for part in parts)
        except Exception as setback:
            add_note(setback, f"while reading the outcome of {job} from {self.worker}")
            return None, setback, None
        return value, error, fault


class _Lodging:
    """One pool's device on one worker, opened by whoever needs it first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.site: ThreadSite | None = None


# By pool and worker: one process may hold several workers.
_lodgings: dict[tuple[str, str], _Lodging] = {}


def pack(value: object, what: object, to: str) -> bytes:
    import cloudpickle

    try:
        packed: bytes = cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise TypeError(f"{what} cannot be sent to {to}: {error}") from error
    return packed


async def prepare(token: str, recipe: bytes, dask_worker: Any) -> None:
    await asyncio.to_thread(_site, token, recipe, dask_worker.address)


async def release(token: str, dask_worker: Any) -> None:
    lodging = _lodgings.pop((token, dask_worker.address), None)
    if lodging is not None and lodging.site is not None:
        await asyncio.to_thread(lodging.site.close)


def attempt(token: str, recipe: bytes, job: bytes) -> Reply:
    from distributed import get_worker

    worker, start = get_worker().address, time.monotonic()
    packed = fault = None
    fate = Fate.OWN
    try:
        site = _site(token, recipe, worker)
        task = tasks.Task(*pickle.loads(job))
        name, start = task.name, time.monotonic()
        value, error, fate = site.attempt(task, None, None)
        if error is None:
            packed = pack(value, f"the result of {name}", "the client")
        else:
            fault = site.broken()
    except Exception as setback:
        error = setback
    seconds = time.monotonic() - start
    return Reply(
        worker, seconds, fate, packed, _pack_error(error, worker), _pack_error(fault, None)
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


def _pack_error(error: BaseException | None, worker: str | None) -> bytes | None:
    if error is None:
        return None
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy: BaseException = pickle.loads(pack(error, "it", "the client"))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}, which cannot be pickled: {error}")
    if worker is not None:
        add_note(copy, f"On the Dask worker {worker}:\n{text}")
    return pack(copy, "an exception", "the client")
