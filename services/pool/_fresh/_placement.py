"""What a job's processes are told of their devices and of each other."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence

from ....actors import DeviceId
from ...cuda._usage import visible_name
from ...gpu._devices import DeviceInfo

_LOOPBACK = "127.0.0.1"
_ports: dict[int, object] = {}  # Promised to jobs, which may not have bound them yet.


class Placement:
    """A job's devices, by rank."""

    def __init__(self, devices: Sequence[DeviceInfo]) -> None:
        self.devices = devices
        self.names = tuple(str(device.id) for device in devices)
        self._cards = [visible_name(one.uuid, one.name) if one.uuid else None for one in devices]
        self._visible = list(dict.fromkeys(filter(None, self._cards)))

    def __str__(self) -> str:
        return ", ".join(self.names)

    def inner_device(self, rank: int) -> DeviceId:
        """A rank's device as the job's processes know it, who see no other job's GPUs."""
        if (card := self._cards[rank]) is None:
            return self.devices[rank].id
        return DeviceId("cuda", self._visible.index(card))

    def variables(self, rank: int = 0, port: int | None = None) -> dict[str, str]:
        """With a port, these include what torchrun sets."""
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(self._visible),
            "GPUACTORS_DEVICE": str(self.inner_device(rank)),
        }
        if port is not None:
            variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(len(self.devices)))
            variables |= {"GROUP_RANK": "0", "MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(port)}
            # Every rank is on this machine, so their sockets need face no network.
            for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
                variables[name] = os.environ.get(name, "lo")
        return variables


def reserve_port() -> int:
    """A port that is free now, and that no other job of this process has been given."""
    while True:
        with socket.socket() as probe:
            probe.bind((_LOOPBACK, 0))
            port: int = probe.getsockname()[1]
        if _ports.setdefault(port, mine := object()) is mine:
            return port


def release_port(port: int) -> None:
    del _ports[port]
