"""Running a job to the end of its device work, wherever the device is open."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpuactors.actors import DeviceId, Error
from gpuactors.actors._internal import Slot, add_note, check_result, this_party

from ..gpu._gpu import open_to_lend
from ..gpu._link import Link


def run_fenced(
    slot: Slot,
    fn: Callable[..., Any],
    held: object,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    own: bool = False,
) -> Any:
    """Call `fn(held, ...)`, then wait for the slot's device and raise what failed there.

    With `own`, wait only for what this thread sent, and not for the jobs beside it.
    """
    try:
        value = fn(held, *args, **kwargs)
        check_result(value)
    except BaseException as error:
        # Its memory is counted as free from now on, and its failures must not pass to the next job.
        if (failure := _fence(slot, own)) is not None and type(failure) is not type(error):
            add_note(error, f"Its device work failed too: {type(failure).__name__}: {failure}")
        raise
    if (failure := _fence(slot, own)) is not None:
        raise failure
    return value


def _fence(slot: Slot, own: bool) -> BaseException | None:
    # A fence costs several times what the rest of a job does.
    if not isinstance(link := slot.device.hardware, Link) or not link.needs_fence(own):
        return None
    try:
        return link.fence(own).exception()
    except Error as refusal:
        return refusal


class PoolWorker:
    """The service of a child whose pool has none."""

    def __init__(self, device_id: DeviceId) -> None:
        self.gpu = open_to_lend(device_id)


class _Wrapped:
    """A job's function, under its own name so that messages about it make sense."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self.fn = fn
        self.__qualname__ = name

    def __reduce__(self) -> Any:
        return type(self), (self.fn, self.__qualname__)  # Faster than the default.


class WorkerJob(_Wrapped):
    def __call__(self, worker: PoolWorker, /, *args: Any, **kwargs: Any) -> Any:
        return run_fenced(worker.gpu._link.slot, self.fn, worker.gpu, args, kwargs)


class ServiceJob(_Wrapped):
    def __call__(self, service: object, /, *args: Any, **kwargs: Any) -> Any:
        task = this_party().task
        assert task is not None
        return run_fenced(task.slot, self.fn, service, args, kwargs)
