"""Listing the GPUs without initialising CUDA here, which would spoil a later fork."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import uuid
from typing import Any

from ...actors import DeviceNotFoundError
from ..backend._protocol import visible_devices
from ._driver import bindings, has_driver, initialise, ok

_PATIENCE = 120  # Seconds. A driver's first start on a large machine can take most of a minute.


def list_gpus() -> list[dict[str, Any]]:
    """The name, UUID and memory of each GPU, by ordinal. Empty without a driver that works."""
    if not has_driver():
        return []
    if int(bindings().cuDeviceGetCount()[0]) == 0:  # Someone has initialised it already.
        return ask_driver()
    # The driver alone interprets these. They are only a key, to ask again when they change.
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


@functools.cache
def _ask_child(_settings: object) -> list[dict[str, Any]]:
    program = (
        "import json, sys; sys.path[:] = sys.argv[1:]\n"
        f"from {__name__} import ask_driver; print(json.dumps(ask_driver()))"
    )
    try:
        answer = subprocess.run(
            [sys.executable, "-c", program, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PATIENCE,
            check=True,
        )
        found: list[dict[str, Any]] = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        said = getattr(error, "stderr", None) or error
        raise DeviceNotFoundError(
            f"the process that asks the driver for its GPUs failed, and {visible_devices()}. "
            f"Check nvidia-smi.\n{said}"
        ) from error
    return found
