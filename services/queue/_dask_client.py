"""The Dask cluster of a run or a queue: reaching its scheduler, and checking its workers."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._input import BadInput

if TYPE_CHECKING:
    from ..pool._cluster._jobs import JobCluster
    from ._job_file import JobLine

_CONNECT_SECONDS = 10
_VARIABLE = re.compile(r"\$\{?(\w+)")
_SET_THERE = {"PWD", "OLDPWD", "SHLVL", "_", "CUDA_VISIBLE_DEVICES", "MASTER_PORT"}


def connect(scheduler: str) -> Any:
    """A client of the scheduler at that address, or in that file of Dask's. Raises BadInput."""
    try:
        import distributed
    except ImportError:
        raise BadInput("--scheduler needs Dask. Install gpuactors[dask].") from None
    # What matters of its messages is said in ours, and they would land in the live display.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        address = scheduler
        if ":" not in scheduler or os.path.isfile(scheduler):
            address = json.loads(Path(scheduler).read_bytes())["address"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BadInput(
            f"{scheduler} is neither an address, such as tcp://node1:8786, nor a file that "
            f"`dask scheduler --scheduler-file` wrote: {getattr(error, 'strerror', error)}."
        ) from None
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except Exception as error:
        reason = (str(error.__cause__ or "") or str(error)).rpartition(">: ")[2]
        raise BadInput(
            f"cannot reach a Dask scheduler at {address}: {reason}. "
            "Give the address that `dask scheduler` printed, and check the TLS settings."
        ) from None


def check_workers(cluster: JobCluster, lines: Iterable[JobLine]) -> list[str]:
    """For a run in the current folder: refuse it, or give notes on its lines."""
    try:
        cluster.require_folder(os.getcwd())
    except OSError as error:
        raise BadInput(error) from None
    only_here = os.environ.keys() - (cluster.variables or os.environ.keys()) - _SET_THERE
    for line in lines:
        for name in only_here.intersection(_VARIABLE.findall(line.text)):
            if f"{name}=" not in line.text:
                return [
                    f"line {line.position} uses ${name}, which is set here but not on every "
                    "worker. Jobs get their worker's variables, so write its value in the line."
                ]
    return []
