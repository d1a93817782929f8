import threading

import pytest

import gpuactors as ga
from support import PATIENCE


class Gate:
    """A job that says when it has started, and ends when it is let go."""

    def __init__(self):
        self._arrivals = threading.Semaphore(0)
        self._open = threading.Event()

    def __call__(self, gpu, value=None):
        self._arrivals.release()
        assert self._open.wait(PATIENCE)
        return value

    def reached(self, times=1):
        assert all(self._arrivals.acquire(timeout=PATIENCE) for _ in range(times))

    def open(self):
        self._open.set()


@pytest.fixture
def make():
    """Makes pools of that many host devices, or of the named ones, and closes them."""
    pools = []

    def make(devices, **options):
        if isinstance(devices, int):
            devices = [f"host:{i}" for i in range(devices)]
        pools.append(ga.Pool(devices, **options))
        return pools[-1]

    yield make
    for pool in pools:
        pool.close(PATIENCE, cancel=True)


@pytest.fixture
def gate(make):
    gate = Gate()
    yield gate
    gate.open()
