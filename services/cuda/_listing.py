"""Listing the GPUs without initialising CUDA here, which would spoil a later fork."""

from __future__ import annotations

import functools
import json
import os
import uuid
from typing import Any

from ...actors import DeviceNotFoundError
from ..backend._protocol import visible_devices
from ..backend._subprocess import run_in_child
from ._driver import bindings, has_driver, initialise, ok

_TIMEOUT = 120  # Seconds. A driver's first start on a large machine can take most of a minute.


def list_gpus() -> list[dict[str, Any]]:
    """The name, UUID and memory of each GPU, by ordinal. Empty without a driver that works."""
    if not has_driver():
        return []
    if int(bindings().cuDeviceGetCount()[0]) == 0:  # Someone has initialised it already.
        return ask_driver()
    # The CUDA_ variables are only the cache's key, so that a change in one asks the driver again.
    return _ask_child(tuple(sorted(kv for kv in os.environ.items() if kv[0].startswith("CUDA_"))))


def ask_driver() -> list[dict[str, Any]]:
    try:
        cu = initialise()
    except DeviceNotFoundError:
        return []
    # Only the second version tells MIG instances apart. cuda-bindings 13 gives it the plain name.
    get_uuid = getattr(cu, "cuDeviceGetUuid_v2", None) or cu.cuDeviceGetUuid
    found = []
    for ordinal in range(ok(cu.cuDeviceGetCount())):
        device = ok(cu.cuDeviceGet(ordinal))
        found.append(
            {
                "name": ok(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode().strip(),
                "uuid": str(uuid.UUID(bytes=bytes(ok(get_uuid(device)).bytes))),
                "memory": ok(cu.cuDeviceTotalMem(device)),
            }
        )
    return found


def _print_gpus() -> None:
    print(json.dumps(ask_driver()))


@functools.cache
def _ask_child(_settings: object) -> list[dict[str, Any]]:
    try:
        output = run_in_child(_print_gpus, timeout=_TIMEOUT)
        found: list[dict[str, Any]] = json.loads(output.splitlines()[-1])
    except (ChildProcessError, ValueError, IndexError) as error:
        raise DeviceNotFoundError(
            f"the process that asks the driver for its GPUs failed, and {visible_devices()}. "
            f"Check nvidia-smi.\n{error}"
        ) from error
    return found
