"""A pool's isolation: checking what is asked of it, and choosing its executors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import attrs

from ...actors import DeviceId, wire
from ...actors.lowlevel import seconds, whole_number
from ...actors.processes import make_template, module_names
from ...actors.remote import prepare_for_children
from ..gpu._devices import job_devices
from ._executors._base import DeviceConfig, Executor, find_devices
from ._spec import JobOptions

if TYPE_CHECKING:
    from ._executors._cluster import Cluster


@attrs.define
class Isolation:
    """It has an executor for each device; or none, and a `cluster` in which to find them."""

    kind: type[Executor]
    config: DeviceConfig  # Its service is the one that every device has. `replace` changes it.
    executors: list[Executor]
    cluster: Cluster | None = None

    @property
    def place(self) -> str:
        return "on Dask" if self.cluster else f"of {', '.join(one.name for one in self.executors)}"

    @property
    def summary(self) -> str:
        names = self.cluster.names if self.cluster else [e.name for e in self.executors]
        service = [self.config.service.__name__] if self.config.service else []
        return ", ".join([*names, self.kind.summary, *service])

    @property
    def most_devices(self) -> float:
        """That one job could have."""
        return self.cluster.most_devices if self.cluster else len(self.executors)

    def check(self, options: JobOptions) -> None:
        """Raise if no job could ever run with these."""
        if options.run_limit is not None and not self.kind.kills:
            raise ValueError(
                'run_limit needs isolation="process" or "job", because a thread cannot be killed, '
                "here or on Dask. To only stop waiting, use options(timeout=) and cancel()."
            )
        if (gpus := options.gpus) is None:
            return
        self.require_fresh("gpus")
        if gpus > 1 and options.device is not None:
            raise ValueError(f"a job with gpus={gpus} cannot be confined to {options.device}")
        if gpus > (count := self.most_devices):
            whose = "the largest worker" if self.cluster else f"the pool {self.place}"
            raise ValueError(f"gpus={gpus} is more than the {count} devices of {whose}")

    def require_fresh(self, what: str) -> None:
        if not self.kind.is_fresh:
            raise ValueError(
                f'{what} needs isolation="job", where each job has processes and GPUs of its own. '
                "For that on Dask, pass the client as cluster=."
            )


def choose_isolation(
    isolation: Any, devices: Any, config: DeviceConfig, preload: Iterable[str] | None, client: Any
) -> Isolation:
    is_dask, service = hasattr(isolation, "scheduler_info"), config.service
    if not is_dask and isolation not in ("thread", "process", "job"):
        raise ValueError(
            f'isolation is "thread", "process", "job" or a distributed.Client, not {isolation!r}'
        )
    if client is not None and not hasattr(client, "scheduler_info"):
        raise TypeError(f"cluster is a distributed.Client, not {client!r}")
    if client is not None and isolation != "job":
        raise ValueError(
            'cluster needs isolation="job". To run functions in the workers\' own processes, '
            "pass the client as isolation instead."
        )
    if config.start_limit is not None and isolation not in ("process", "job"):
        raise ValueError(
            'start_limit needs isolation="process" or "job": a constructor on a thread or on a '
            "Dask worker cannot be killed. Leave it out, or use processes."
        )
    if (modules := module_names(preload)) and isolation not in ("process", "job"):
        raise ValueError(
            'preload needs isolation="process" or "job", whose workers this pool starts. '
            "On threads import the modules yourself, and on Dask use its own preload."
        )
    if service is not None and isolation == "job":
        raise ValueError(
            'a service outlives its jobs, and with isolation="job" nothing does. '
            'Use isolation="process", or build it in the job.'
        )
    several = isinstance(devices, Iterable) and not isinstance(devices, str)
    if not (named := list(devices) if several else [devices]):
        raise ValueError('a pool needs a device. Name one, or pass "all" for every GPU.')
    # Each kind is imported only if it is used: most bring in NumPy, which commands do without.
    if is_dask:
        from ._executors._dask import DaskExecutor, WorkerCluster

        return Isolation(DaskExecutor, config, [], WorkerCluster(isolation, named, config))
    if client is not None:
        from ._cluster._executor import RemoteExecutor
        from ._cluster._jobs import JobCluster

        return Isolation(RemoteExecutor, config, [], JobCluster(client, named, config, modules))
    found = find_devices(named, job_devices) if isolation == "job" else find_devices(named)
    if isolation != "thread":
        prepare_for_children("ga.Pool(...)")
        if service is not None:
            config = attrs.evolve(config, copy=wire.ServiceCopy(service, config.args), args=())
        if modules or isolation == "job":
            template = make_template(modules, _modules_of_workers(found), config.start_limit)
            config = attrs.evolve(config, template=template, width=len(found) * config.slots)
    kind: type[Executor]
    if isolation == "thread":
        from ._executors._thread import ThreadExecutor as kind
    elif isolation == "process":
        from ._executors._process import ProcessExecutor as kind
    else:
        from ._executors._fresh import FreshExecutor as kind
    return Isolation(kind, config, [kind(device, config) for device in found])


def checked_config(service: Any, args: Any, slots: Any, start_limit: Any) -> DeviceConfig:
    if not isinstance(service, type | None):
        raise TypeError(f"service is a class, which is built on each device, not {service!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a tuple, not {args!r}. For one argument, write args=(x,).")
    if args and service is None:
        raise TypeError("args go to a service's constructor. Name the service too.")
    return DeviceConfig(
        service=service,
        args=tuple(args),
        slots=whole_number("jobs_per_device", slots, 1),
        start_limit=None if start_limit is None else seconds("start_limit", start_limit),
    )


def _modules_of_workers(devices: list[DeviceId]) -> list[str]:
    """What each worker would otherwise import for itself. None of it starts CUDA."""
    services, modules = "gpuactors.services", []
    if any(device.backend == "host" for device in devices):
        modules += [f"{services}.host._device"]
    if any(device.backend != "host" for device in devices):
        modules += [f"{services}.cuda._device", "cuda.bindings.driver"]
    return [f"{services}.pool._fresh._rank", *modules]
