"""Running a job to the end of its device work, wherever the device is open."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Generator
from types import GeneratorType
from typing import Any

from ...actors import DeviceHandle, DeviceId, Error, Stage
from ...actors.lowlevel import (
    BatchCall,
    End,
    ServiceEntry,
    add_note,
    check_result,
    text_of,
    this_thread,
)
from ..gpu import GpuService
from ..gpu._context._context import DeviceContext
from ..gpu._devices import dedicate_process, find_device
from ..gpu._gpu import open_to_lend
from ..gpu._job_scope import job_scope, release_unused_memory

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def run_fenced(
    entry: ServiceEntry,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    own: bool = False,
    alone: bool = False,
    scoped: bool = True,
) -> Any:
    """Call `fn`, then wait for the entry's device and raise what failed there.

    Args:
        own: Wait only for what this thread sent, and not for the jobs beside it.
        alone: No other job runs in this process.
        scoped: Make the GPU the frameworks' current one, and wait for their work too.
    """
    context = entry.device.background_work
    # A new thread is a daemon if its maker is, and the exit would kill one that was saving.
    thread: Any = threading.current_thread()
    is_daemon, thread._daemonic = thread._daemonic, False
    try:
        if scoped and isinstance(context, DeviceContext) and not context.is_host:
            with job_scope(context, alone):
                value = fn(*args, **kwargs)
        else:
            value = fn(*args, **kwargs)
        check_result(value)
    except BaseException as error:
        # Its memory is counted as free from now on, and its failures must not pass to the next job.
        if (failure := _fence(entry, own)) is not None and type(failure) is not type(error):
            add_note(
                error,
                f"Its device work failed too: {type(failure).__qualname__}: {text_of(failure)}",
            )
        raise
    finally:
        thread._daemonic = is_daemon
    if (failure := _fence(entry, own)) is not None:
        raise failure
    return value


def _fence(entry: ServiceEntry, own: bool) -> BaseException | None:
    context = entry.device.background_work  # The job may have been the first to open the device.
    if not isinstance(context, DeviceContext) or not context.needs_fence(own):
        return None  # A fence costs several times what the rest of a job does.
    try:
        return context.fence(own).exception()
    except Error as refusal:
        return refusal


def run_job(
    device_id: DeviceId, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a job that has its process to itself. A generator is returned as it is."""
    gpu = open_to_lend(device_id)
    return run_fenced(gpu._context.entry, fn, (gpu, *args), kwargs, alone=True)


# A pool's services.


def build_service(
    service: type,
    device_id: DeviceId,
    args: tuple[Any, ...],
    name: str | None = None,
    alone: bool = False,
) -> DeviceHandle[Any]:
    """Build it with the GPU current, and have each call, batch and step of it run as a job does."""
    scoped = not issubclass(service, GpuService)  # That orders the frameworks' work itself.
    build = functools.partial(DeviceHandle, service, device_id, args=args, name=name)
    visible, is_gpu = os.environ.get(_VISIBLE), device_id.backend != "host"
    handle = _build_on_gpu(build, service, device_id) if scoped and is_gpu else build()
    if is_gpu and os.environ.get(_VISIBLE) != visible:
        handle.close()
        raise ValueError(
            f"the constructor of {service.__qualname__} changed {_VISIBLE}, which does nothing "
            f'once CUDA has started. Remove that line: "cuda" already means {device_id} there.'
        )
    entry = handle._target
    assert isinstance(entry, ServiceEntry)

    def run_as_job(work: Callable[[], Any]) -> Any:
        if not scoped and (task := this_thread().task) and isinstance(task.call, BatchCall):
            return work()  # It ends with its device work anyway, and the next can start meanwhile.
        return run_fenced(entry, work, (), {}, alone=alone, scoped=scoped)

    entry.run_calls_inside(run_as_job)
    return handle


def _build_on_gpu(
    build: Callable[[], DeviceHandle[Any]], service: type, device_id: DeviceId
) -> DeviceHandle[Any]:
    gpu = open_to_lend(device_id)

    def scoped(_: object) -> DeviceHandle[Any]:
        with job_scope(gpu._context):
            return build()

    if getattr(service, "stage", None) is Stage.UPSTREAM:
        return scoped(None)  # The GPU's runner must not wait for that stage.
    return gpu.handle.submit_blocking(scoped)  # On the service's own runner, so it is built inline.


# In a process pool's child.


class PoolWorker:
    """The service of a child whose pool has none."""

    def __init__(self, device_id: DeviceId, alone: bool) -> None:
        self.gpu, self.alone = open_to_lend(device_id), alone
        self.entry = self.gpu._context.entry


def build_in_child(service: type, device_id: DeviceId, args: tuple[Any, ...]) -> DeviceHandle[Any]:
    dedicate_process(device_id)
    if service is PoolWorker:
        return DeviceHandle(service, device_id, args=args)
    return build_service(service, device_id, args, alone=True)


def run_on_worker(
    worker: PoolWorker, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    value = run_fenced(worker.entry, fn, (worker.gpu, *args), kwargs, alone=worker.alone)
    return _fenced_items(worker, value) if type(value) is GeneratorType else value


def _fenced_items(
    worker: PoolWorker, items: Generator[Any, None, Any]
) -> Generator[Any, None, Any]:
    run = functools.partial(run_fenced, worker.entry, kwargs={}, alone=worker.alone)
    try:
        while type(item := run(_advance, (items,))) is not End:
            yield item
            del item  # Its memory may be needed for the next.
        return item.value
    finally:
        run(items.close, ())


def _advance(items: Generator[Any, None, Any]) -> Any:
    try:
        return next(items)
    except StopIteration as end:
        return End(end.value)


def release_memory(held: object) -> None:
    """Runs ahead of a job that needs the memory. The child's own device is the default."""
    release_unused_memory(open_to_lend(find_device(None))._context)
