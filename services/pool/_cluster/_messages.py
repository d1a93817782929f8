"""What a pool and a worker's session tell each other. Both are of one release."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuactors._background import RELEASE

from ...gpu._devices import DeviceInfo
from .._executors._base import AttemptResult
from .._spec import JobSpec

THIS_RELEASE = "gpuactors {} on Python {}.{}".format(RELEASE, *sys.version_info)
OPERATION = "gpuactors"
"""The name of the worker's handler. By `Client.run`, each message would be a line in its log."""
_LARGEST_MESSAGE = 2 * 10**9  # Dask refuses bytes of 2 GiB.


class Greeting(NamedTuple):
    """Every release must keep the first field. The worker's `greet` gives a plain tuple."""

    release: str
    host: str
    name: str | None  # If the worker was given one.
    variables: Sequence[str]  # Their names.


class SessionSettings(NamedTuple):
    """Of a session. `patience` is how long its jobs may run with no word from the pool."""

    devices: list[Any]
    slots: int
    preload: list[str]
    start_limit: float | None
    folder: str | None
    patience: float


class Renewal(NamedTuple):
    """What a pool says twice a second.

    Attributes:
        since: The worker's time in the last answer that the pool has had. The lease runs from
            then, so the pool knows when it ends at the latest, however long a message takes.
        presence: The key of a value in Dask that lasts as long as the client's connection.
        is_wanted: Whether jobs are waiting.
        ended: The keys of attempts that may be forgotten.
    """

    since: float
    presence: str
    is_wanted: bool
    ended: list[int]
    has_offers: bool


SILENCE = 3.0
"""After this long with no word, the other side may be dead, frozen or cut off."""


class Offer(NamedTuple):
    """A device. Workers that offer the same `card` offer the same GPU."""

    info: DeviceInfo
    card: str | None


class Obstacle(NamedTuple):
    """What keeps a job off a device. `memory` is other programs', and `fault` a dumped error."""

    holder: str = ""
    is_busy: bool = False
    memory: int = 0
    fault: bytes | None = None


class AttemptWork(NamedTuple):
    """The spec has none of the pool's process's variables."""

    devices: tuple[str, ...]
    spec: JobSpec
    log_settings: object


class AttemptEnd(NamedTuple):
    """How an attempt ended. `outcome` is a pickle of its value and its dumped error."""

    result: AttemptResult
    status: int | None
    outcome: bytes


class AttemptProgress(NamedTuple):
    """What an attempt has done since it was last asked. `outputs` are as in `JobRelay`."""

    outputs: list[bytes]
    records: list[Any]
    end: AttemptEnd | None


def dumps(value: object, what: str) -> bytes:
    if len(data := pickle.dumps(value)) > _LARGEST_MESSAGE:
        raise ValueError(f"{what} is over 2 GB, which Dask cannot carry. Pass it in a file.")
    return data
