"""Device services and the handles that reach them. Nothing here knows of CUDA or NumPy."""

from ._batching import batched
from ._call import Call
from ._drain import shutdown
from ._errors import (
    CancelledError,
    ClosedError,
    CompileError,
    DeadlockError,
    DeviceFaultError,
    DeviceNotFoundError,
    Error,
    LaunchError,
    OutOfMemoryError,
    OverloadedError,
    ReentrancyError,
    ServiceExistsError,
    WorkerLostError,
)
from ._handle import DeviceHandle
from ._ids import DeviceId, ServiceId
from ._join import join_all
from ._service import DeviceService, Stage
from ._signals import drain_on_signals
from ._target import HandleStats
from ._task import check_cancelled
from .supervision import supervise

__all__ = [
    "Call",
    "CancelledError",
    "ClosedError",
    "CompileError",
    "DeadlockError",
    "DeviceFaultError",
    "DeviceHandle",
    "DeviceId",
    "DeviceNotFoundError",
    "DeviceService",
    "Error",
    "HandleStats",
    "LaunchError",
    "OutOfMemoryError",
    "OverloadedError",
    "ReentrancyError",
    "ServiceExistsError",
    "ServiceId",
    "Stage",
    "WorkerLostError",
    "batched",
    "check_cancelled",
    "drain_on_signals",
    "join_all",
    "shutdown",
    "supervise",
]
