"""Helpers that several test files share."""

import contextlib
import functools
import gc
import os
import re
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpuactors as ga
from gpuactors.actors._core import _notifier
from gpuactors.services.pool._spec import JobSpec, Program, current_environment

ROOT = Path(__file__).resolve().parent.parent
KINDS = ["channel", "mutex", "reentrant"]
# How long a test waits for something that must happen. Only a failing test spends it.
PATIENCE = 60
# The GPU of the `device` fixture. Where a second is sure to be there, it shows what takes GPU 0.
GPU = os.environ.get("GPUACTORS_TEST_GPU", "cuda:0")


@functools.cache
def gpu_count():
    return len(ga.devices())


def python_command(code, *args):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, env=None, status=0):
    """Run a program in a new interpreter, and check its exit status unless that is None."""
    done = subprocess.run(
        python_command(code, *args),
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def until(condition):
    """Wait for something that offers no gate to wait on."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.001)
    return value


def free_unused():
    """Before objects are counted. The notifier may still have references to drop."""
    _notifier.catch_up(PATIENCE)
    gc.collect()


def finish_drops():
    """Free-threaded Python leaves an object for the thread that made it to free, when it wakes."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        gc.collect()


@contextlib.contextmanager
def held(handle):
    """Keep a channel handle's runner busy, so that what is sent meanwhile stays queued."""
    entered, release = threading.Event(), threading.Event()
    call = handle.spawn(lambda _: (entered.set(), release.wait(PATIENCE)))
    assert entered.wait(PATIENCE)
    try:
        yield
    finally:
        release.set()
        call.exception(PATIENCE)


def submit(control, argv, *, number, listener, log=None, env=None):
    """Send a program through a `JobControl`, with its pool's options."""
    name, words = f"job {number}", tuple(map(os.fsdecode, argv))
    spec = JobSpec(
        name=name,
        number=number,
        work=Program(name=name, argv=words, log=log and str(log), variables=env or {}),
        options=control.pool._sender.options,
        environment=current_environment(),
    )
    control.send(job := control.job(spec, listener))
    return job.call


def in_threads(count, fn):
    """Run `fn(index)` on that many threads at once, and return the results."""
    with ThreadPoolExecutor(count) as pool:
        start = threading.Barrier(count)
        return list(pool.map(lambda index: (start.wait(PATIENCE), fn(index))[1], range(count)))


@contextlib.contextmanager
def refused(code, *words):
    """Expect a LaunchError with this code, whose message has all of these words."""
    with pytest.raises(ga.LaunchError) as caught:
        yield
    assert caught.value.code == code, caught.value
    for word in (f"[{code}]", *words):
        assert word in str(caught.value)


@contextlib.contextmanager
def dask_cluster(workers, threads_per_worker=1, **options):
    """A client of a real cluster of worker processes, on loopback."""
    distributed = pytest.importorskip("distributed")
    import dask

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        # This long after a worker dies, the cluster closes its nanny for good if no replacement is
        # up at that instant. With the default of 15 s, the timer of one test's kill can meet the
        # restart after a later test's.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        # It walks running threads' frames, which crashes free-threaded Python.
        dask.config.set({"distributed.worker.profile.enabled": False}),
        distributed.LocalCluster(
            host="127.0.0.1",
            dashboard_address=None,
            # Without a dashboard the scheduler still serves HTTP, by default on port 8787.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            n_workers=workers,
            threads_per_worker=threads_per_worker,
            **options,
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


def assert_page_runs(code, folder):
    """Run the code of a manual's page on a host device, under pytest if it defines tests."""
    script = folder / "page.py"
    script.write_text(code)
    has_tests = re.search("^def test_", code, re.M)
    pytest_options = ["-m", "pytest", "-q", "-p", "no:cacheprovider"] if has_tests else []
    done = subprocess.run(
        [sys.executable, *pytest_options, script],
        cwd=folder,
        env={**os.environ, "GPUACTORS_DEVICE": "host:0"},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
