"""Which devices there are, and what each name for one means."""

from __future__ import annotations

import numbers
import os
import re
import sys
from typing import Any, Protocol, SupportsIndex

import attrs

from ...actors import DeviceId, DeviceNotFoundError
from ..backend._protocol import Backend, visible_devices

PARTITION = "green"
partitions: dict[DeviceId, tuple[int, int]] = {}
"""The ordinal and the green context behind each share of a GPU that a test has made."""

_UUID = re.compile(r"(?:(?:GPU|MIG)-([0-9a-f][0-9a-f-]*))|([0-9a-f]{8}-[0-9a-f-]{27})", re.I)


@attrs.frozen
class DeviceInfo:
    """A device. `memory` is its total, in bytes; `uuid` is None for a host device."""

    id: DeviceId
    name: str
    uuid: str | None
    memory: int


class TorchDevice(Protocol):
    """A `torch.device`, for type checkers that lack PyTorch."""

    @property
    def type(self) -> str: ...
    @property
    def index(self) -> int | None: ...


DeviceName = DeviceId | DeviceInfo | TorchDevice | str | SupportsIndex | None


def devices() -> list[DeviceInfo]:
    """The GPUs that the driver shows; none without a driver.

    It does not initialise CUDA in this process, so children forked afterwards can still use it.
    """
    from ..cuda._listing import list_gpus

    return [
        DeviceInfo(DeviceId("cuda", ordinal), gpu["name"], f"GPU-{gpu['uuid']}", gpu["memory"])
        for ordinal, gpu in enumerate(list_gpus())
    ]


def find_device(device: DeviceName) -> DeviceId:
    """The one id behind every name of a device. It need not exist, unless named by UUID."""
    if device is None:
        device = os.environ.get("GPUACTORS_DEVICE", "").strip() or "cuda:0"
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        device = str(int(device))
    elif isinstance(device, DeviceInfo):
        device = device.id
    elif isinstance(device, getattr(sys.modules.get("torch"), "device", ())):
        device = _torch_name(device)
    if isinstance(device, str):
        device = device.strip()
        if device == "auto":
            return next((gpu.id for gpu in devices()), DeviceId("host", 0))
        if match := _UUID.fullmatch(device):
            return _find_uuid(device, f"gpu-{match[1] or match[2]}".lower())
        if re.fullmatch("-?[0-9]+", device):
            device = f"cuda:{device}"
        elif device in ("cuda", "host"):
            device += ":0"
    found = DeviceId.parse(device)  # type: ignore[arg-type]
    if found.backend not in ("cuda", "host") and found not in partitions:
        raise DeviceNotFoundError(f'there is no device {found}. Use "cuda:N", "host:N" or "auto".')
    return found


def _torch_name(device: Any) -> str:
    if device.type == "cpu":
        return f"host:{device.index or 0}"
    cuda = sys.modules["torch"].cuda
    if device.type == "cuda" and device.index is None and cuda.is_initialized():
        return f"cuda:{cuda.current_device()}"  # Where PyTorch would put a tensor.
    return f"{device.type}:{device.index or 0}"


def _find_uuid(given: str, prefix: str) -> DeviceId:
    gpus = devices()
    matches = [gpu.id for gpu in gpus if gpu.uuid and gpu.uuid.lower().startswith(prefix)]
    if len(matches) != 1:
        known = ", ".join(f"{gpu.id} is {gpu.uuid}" for gpu in gpus) or "it shows none"
        raise DeviceNotFoundError(
            f"{given} matches {len(matches)} of the driver's GPUs: {known}. {visible_devices()}."
        )
    return matches[0]


def device_info(device: DeviceId) -> DeviceInfo:
    """Describe a device of any backend without opening it."""
    if device.backend == "host":
        host = open_backend(device)
        return DeviceInfo(device, host.name, None, host.memory)
    ordinal, gpus = cuda_ordinal(device), devices()
    if ordinal >= len(gpus):
        raise DeviceNotFoundError(
            f"there is no {device}: the driver shows {len(gpus)} GPUs, and {visible_devices()}. "
            'Use one that gpuactors.devices() lists, or "host:0" to run on the CPU.'
        )
    return attrs.evolve(gpus[ordinal], id=device)


def cuda_ordinal(device: DeviceId) -> int:
    """The GPU that a CUDA device, or a share of one, is on."""
    return partitions[device][0] if device in partitions else device.index


def open_backend(device: DeviceId) -> Backend:
    if device.backend == "host":
        from ..host._device import HostDevice

        return HostDevice(device.index)
    from ..cuda._device import CudaDevice

    return CudaDevice(*partitions.get(device, (device.index, 0)))
