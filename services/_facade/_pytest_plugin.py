"""The fixture that pytest finds by this package's entry point."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

import pytest

import gpuactors

_SHUTDOWN_SECONDS = 30
_indices = itertools.count(1000)  # Clear of the devices that the code under test may name.


@pytest.fixture
def fresh_gpu() -> Iterator[gpuactors.Gpu]:
    """A host device of this test's own; or, if GPUACTORS_DEVICE is set, that device opened anew.

    It is shut down afterwards.
    """
    from gpuactors.services.gpu._devices import find_device

    device = find_device(os.environ.get("GPUACTORS_DEVICE") or f"host:{next(_indices)}")
    gpuactors.shutdown(device, _SHUTDOWN_SECONDS)
    yield gpuactors.open(device)
    gpuactors.shutdown(device, _SHUTDOWN_SECONDS)
