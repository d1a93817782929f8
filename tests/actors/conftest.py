import concurrent.futures
import contextlib
import threading

import pytest

import gpuactors as ga
from gpuactors._native import NativeError
from support import PATIENCE


class Ledger(ga.DeviceService):
    def __init__(self, device_id):
        self.entries = []
        self.closes = []

    def utilities(self):
        return self  # So that a test can look inside without queueing.

    def close(self):
        self.closes.append(list(self.entries))


@pytest.fixture
def ledger():
    """A service class with the lists `entries` and `closes`."""
    return Ledger


@pytest.fixture
def handle(kind):
    return ga.DeviceHandle(Ledger, "test:0", kind=kind)


@pytest.fixture
def channel():
    return ga.DeviceHandle(Ledger, "test:0", kind="channel")


@pytest.fixture
def background():
    """Run a function on a thread of its own, and return a future of it."""

    def start(fn, *args, **kwargs):
        future = concurrent.futures.Future()

        def run():
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    return start


@pytest.fixture
def busy(background):
    """Keep a service in the middle of another thread's call for the length of a block."""

    @contextlib.contextmanager
    def occupy(handle):
        entered, leave = threading.Event(), threading.Event()

        def occupier(_):
            entered.set()
            assert leave.wait(PATIENCE)

        future = background(handle.submit_blocking, occupier)
        assert entered.wait(PATIENCE)
        try:
            yield future
        finally:
            leave.set()
            future.exception(PATIENCE)

    return occupy


@pytest.fixture
def fault():
    """Fault a handle's device, as a backend does."""

    def ring(handle):
        failure = NativeError("DeviceFaultError", ["the device faulted", "a trap", "kernel"])
        handle._target.device.fault_call._reject(failure)

    return ring
