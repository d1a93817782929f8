"""What all programs together are doing with a GPU, from NVML. This does not start CUDA."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from ...actors import Error

T = TypeVar("T")

# A container may hide other programs, but not their memory. A desktop's takes less than this.
_BUSY_SHARE = 0.1


class NvmlUnavailable(Error):
    """NVML cannot be used, or cannot describe this GPU."""


@attrs.frozen(kw_only=True)
class GpuUsage:
    """A GPU at one moment.

    Attributes:
        free: Bytes that no program holds.
        total: Bytes in all, with those that the driver keeps for itself.
        utilization: The percentage of recent time in which a kernel ran, if the GPU reports it.
        pids: The processes that have CUDA open on it. In a container, these may be the host's ids.
    """

    free: int
    total: int
    utilization: int | None
    pids: tuple[int, ...]

    @property
    def is_busy(self) -> bool:
        """Whether a process other than this one is using it."""
        if self.pids:
            return any(pid != os.getpid() for pid in self.pids)
        return self.total - self.free > _BUSY_SHARE * self.total


def visible_name(uuid: str, name: str) -> str:
    """What NVML and CUDA_VISIBLE_DEVICES call the device that has this UUID and product name."""
    return "MIG-" + uuid.removeprefix("GPU-") if "MIG" in name.split() else uuid


def gpu_usage(uuid: str, name: str = "") -> GpuUsage:
    """Ask about the GPU with that `DeviceInfo.uuid` and `name`, or raise NvmlUnavailable."""
    nvml = _started()
    try:
        handle = nvml.nvmlDeviceGetHandleByUUID(visible_name(uuid, name))
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        raise NvmlUnavailable(f"NVML cannot describe {uuid}: {error}") from error

    def if_reported(ask: Callable[[Any], T]) -> T | None:
        try:
            return ask(handle)
        except nvml.NVMLError:  # MIG instances and WSL lack some figures.
            return None

    rates = if_reported(nvml.nvmlDeviceGetUtilizationRates)
    processes = if_reported(nvml.nvmlDeviceGetComputeRunningProcesses) or ()
    return GpuUsage(
        free=memory.free,
        total=memory.total,
        utilization=None if rates is None else rates.gpu,
        pids=tuple(process.pid for process in processes),
    )


@functools.cache
def _started() -> Any:
    try:
        import pynvml
    except ImportError as error:
        raise NvmlUnavailable("NVML is missing: install nvidia-ml-py") from error
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NvmlUnavailable(f"NVML cannot start: {error}. Check nvidia-smi") from error
    return pynvml
