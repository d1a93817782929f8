"""The base class of services."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self, TypeVar

from ._core._call import Call
from ._ids import DeviceId, identify_device

T = TypeVar("T")


class Stage(enum.Enum):
    """Which of a device's two runners serves a service, on the channel kind."""

    UPSTREAM = "upstream"
    """Prepares work, and may wait for downstream services."""
    DOWNSTREAM = "downstream"
    """Drives the device, and never waits for upstream services."""


class DeviceService:
    """State that belongs to one device, and is used by one call at a time.

    The registry builds it as `Service(device_id, *args)`. Every method here is optional, and runs
    on the service's owner: its runner, or the thread that holds its lock.
    """

    stage: ClassVar[Stage] = Stage.DOWNSTREAM

    def __init__(self, device_id: DeviceId) -> None:
        pass

    def utilities(self) -> Any:
        """What any thread may use without queueing, as `handle.utilities`. Asked for once."""
        return None

    def around_call(self) -> AbstractContextManager[object]:
        """A context to run each call in, such as `torch.inference_mode()`."""
        return nullcontext()

    def close(self) -> None:
        """Release what the service holds. Runs once, after its last call."""

    # The rest is for the library's own services.

    _closes_last: ClassVar[bool] = False

    @classmethod
    def _find_device(cls, device: Any) -> DeviceId:
        return identify_device(device)

    @classmethod
    def _reserve(cls, device: DeviceId, count: int) -> None:
        """Keep so many of the device's processors for urgent work, before the service is built."""
        raise TypeError(f"reserve needs a GpuService, which {cls.__name__} is not. Leave it out.")

    @classmethod
    def _build(cls, device_id: DeviceId, args: tuple[Any, ...]) -> Self:
        return cls(device_id, *args)

    def _adopt(self, device_id: DeviceId) -> None:
        """Called instead of `_build` for an instance that was inserted."""

    def _invoke(self, work: Callable[[], T]) -> tuple[T, Call[Any] | None]:
        """Run a call or `close`. If a Call is returned too, the call ends when that does."""
        return work(), None

    def _await_work(self) -> None:
        """Inside a call: wait for the device work that it has begun so far."""
