"""The `gpuactors` command."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

import attrs

from ...actors import DeviceId, Error
from ..gpu._devices import device_info, devices

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gpuactors", description="Look at this machine's devices."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("devices", help="list the GPUs and the host device")
    listing.add_argument("--json", action="store_true", help="print JSON, with memory in bytes")
    commands.add_parser(
        "doctor",
        help="check the installation and run a kernel on each device",
        description="Check the installation, run a kernel on each device, and say how to fix what "
        "is missing. The status is 1 if a check fails. Having no GPU is not a failure.",
    )
    options = parser.parse_args(arguments)
    try:
        if options.command == "devices":
            return _list_devices(options.json)
        from ._doctor import doctor

        return doctor()
    except Error as error:
        print(f"gpuactors: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _list_devices(as_json: bool) -> int:
    gpus = devices()
    found = [*gpus, device_info(DeviceId("host", 0))]
    if as_json:
        print(json.dumps([attrs.asdict(d) | {"id": str(d.id)} for d in found], indent=2))
        return 0
    rows = [("DEVICE", "NAME", "MEMORY", "UUID")]
    rows += [(str(d.id), d.name, f"{d.memory / 2**30:.1f} GiB", d.uuid or "") for d in found]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if not gpus:
        print("No NVIDIA GPU was found. `gpuactors doctor` says why.", file=sys.stderr)
    return 0
