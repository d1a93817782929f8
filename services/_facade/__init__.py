"""Drive GPUs safely and fast from Python threads and tasks.

Importing this starts no thread and loads no CUDA library.
"""

import importlib
import typing

from gpuactors.actors import (
    Call,
    CancelledError,
    ClosedError,
    CompileError,
    DeadlockError,
    DeviceFaultError,
    DeviceHandle,
    DeviceId,
    DeviceNotFoundError,
    DeviceService,
    Error,
    HandleStats,
    LaunchError,
    OutOfMemoryError,
    OverloadedError,
    ReentrancyError,
    ServiceExistsError,
    ServiceId,
    Stage,
    WorkerLostError,
    batched,
    check_cancelled,
    drain_on_signals,
    join_all,
    shutdown,
    supervise,
)
from gpuactors.actors._ids import device_finders as _device_finders

_device_finders.append(
    lambda device: importlib.import_module("gpuactors.services.gpu._devices").find_device(device)
)

if typing.TYPE_CHECKING:
    from gpuactors import ops
    from gpuactors.services.gpu import (
        Binding,
        Buffer,
        DeviceInfo,
        DispatchPlan,
        Gpu,
        GpuServer,
        GpuService,
        GpuStats,
        Kernel,
        LaunchBuilder,
        LaunchConfig,
        Module,
        Operation,
        PlanResult,
        RawPointer,
        TileMem,
        devices,
        open,
    )
    from gpuactors.services.pool import DeviceReport, JobFailure, Pool, PoolStats, Results
    from gpuactors.services.trace import trace
else:
    # Imported on first use: NumPy alone takes longer to import than all the rest.
    _LATER = {
        "services.gpu": [
            "Binding",
            "Buffer",
            "DeviceInfo",
            "DispatchPlan",
            "Gpu",
            "GpuServer",
            "GpuService",
            "GpuStats",
            "Kernel",
            "LaunchBuilder",
            "LaunchConfig",
            "Module",
            "Operation",
            "PlanResult",
            "RawPointer",
            "TileMem",
            "devices",
            "open",
        ],
        "services.pool": ["DeviceReport", "JobFailure", "Pool", "PoolStats", "Results"],
        "services.trace": ["trace"],
    }

    def __getattr__(name):
        if name == "ops":
            return importlib.import_module("gpuactors.ops")
        for module, names in _LATER.items():
            if name in names:
                value = globals()[name] = getattr(
                    importlib.import_module(f"gpuactors.{module}"), name
                )
                return value
        raise AttributeError(f"module 'gpuactors' has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "Binding",
    "Buffer",
    "Call",
    "CancelledError",
    "ClosedError",
    "CompileError",
    "DeadlockError",
    "DeviceFaultError",
    "DeviceHandle",
    "DeviceId",
    "DeviceInfo",
    "DeviceNotFoundError",
    "DeviceReport",
    "DeviceService",
    "DispatchPlan",
    "Error",
    "Gpu",
    "GpuServer",
    "GpuService",
    "GpuStats",
    "HandleStats",
    "JobFailure",
    "Kernel",
    "LaunchBuilder",
    "LaunchConfig",
    "LaunchError",
    "Module",
    "Operation",
    "OutOfMemoryError",
    "OverloadedError",
    "PlanResult",
    "Pool",
    "PoolStats",
    "RawPointer",
    "ReentrancyError",
    "Results",
    "ServiceExistsError",
    "ServiceId",
    "Stage",
    "TileMem",
    "WorkerLostError",
    "batched",
    "check_cancelled",
    "devices",
    "drain_on_signals",
    "join_all",
    "open",
    "ops",
    "shutdown",
    "supervise",
    "trace",
]
