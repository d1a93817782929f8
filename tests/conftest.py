import atexit
import contextlib
import gc
import os
import signal
import tempfile
import threading

import pytest

import gpuactors as ga
from common_kernels import Kernels
from support import GPU, KINDS, PATIENCE, gpu_count, until

pytest_plugins = ["queue_commands", "simulated.plugin"]

RAISED = pytest.StashKey[bool]()

# `make coverage` measures pytest's workers, and not the many processes that their tests start.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.pop("COVERAGE_PROCESS_START", None)

# Tests that run side by side use the same cards, and must not wait for each other or for a user.
os.environ["GPUACTORS_CLAIMS"] = f"tests in process {os.getpid()}"

# Nor may they find each other's connected services, or a user's.
_services = tempfile.TemporaryDirectory(prefix="gpuactors-tests-")
os.environ["GPUACTORS_SERVICES"] = _services.name
os.environ["GPUACTORS_QUEUE"] = os.path.join(_services.name, "queue")
atexit.register(_services.cleanup)

# nohup and a shell's `&` leave these ignored, and the processes that tests signal would inherit
# that. A handler is not inherited, so one that does nothing keeps the effect to this process.
for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("no NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    if call.excinfo:
        item.stash[RAISED] = True
    return (yield)


def descriptors():
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((fd, os.readlink(f"/proc/self/fd/{fd}")))
    return found


@pytest.fixture(autouse=True)
def nothing_left_behind(request, checked_machines):
    """Shut every device down, and fail a test that leaves a thread or a descriptor."""
    threads, before = set(threading.enumerate()), descriptors()
    yield
    ga.shutdown(timeout=PATIENCE)
    if is_foreign := any(map(request.node.get_closest_marker, ("frameworks", "foreign_threads"))):
        threads |= {t for t in threading.enumerate() if not t.name.startswith("gpuactors")}
    # Threads first: one that has been told to stop closes its descriptors as it ends.
    until(lambda: set(threading.enumerate()) <= threads)
    # A real driver keeps descriptors of its own.
    if not is_foreign and (checked_machines or not gpu_count()):
        if descriptors() - before:
            gc.collect()
        assert descriptors() - before == set()


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(params=["host:0", pytest.param(GPU, marks=pytest.mark.gpu)])
def device(request):
    """The name of a device of each backend."""
    return request.param


@contextlib.contextmanager
def opened(request, device):
    """An open device that must end the test with no buffer alive."""
    gpu = ga.open(device)
    yield gpu

    def all_freed():
        return not gpu.stats().live_bytes or (gc.collect() and False)

    # The traceback of a test that failed or skipped still holds its buffers.
    if RAISED not in request.node.stash and gpu.stats().health == "healthy":
        gpu.handle.exclusive(lambda: None)
        until(all_freed)


@pytest.fixture
def gpu(request, device):
    with opened(request, device) as gpu:
        yield gpu


@pytest.fixture
def host(request):
    with opened(request, "host:0") as gpu:
        yield gpu


@pytest.fixture
def kernels(gpu):
    return Kernels(gpu)
