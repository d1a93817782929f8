"""The `fresh_gpu` fixture."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from ...actors import shutdown

if TYPE_CHECKING:
    from ..gpu import Gpu

_SHUTDOWN_SECONDS = 30
_indices = itertools.count(1000)  # Clear of the devices that the code under test may name.


@pytest.fixture
def fresh_gpu() -> Iterator[Gpu]:
    """A host device of this test's own; or, if GPUACTORS_DEVICE is set, that device opened anew.

    It is shut down afterwards.
    """
    # Imported here, since every pytest run in the environment loads this module.
    from ..gpu import open
    from ..gpu._devices import find_device

    device = find_device(os.environ.get("GPUACTORS_DEVICE") or f"host:{next(_indices)}")
    shutdown(device, _SHUTDOWN_SECONDS)
    yield open(device)
    shutdown(device, _SHUTDOWN_SECONDS)
