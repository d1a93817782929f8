import contextlib
import os
import socket
import subprocess
import sys

import pytest

import gpuactors as ga
from support import PATIENCE, dask_cluster, until

HOST = socket.gethostname()


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.foreign_threads)


class Cluster:
    """A scheduler in this process, and workers that are processes of their own, on loopback."""

    def __init__(self, client, stack):
        self.client, self.address, self._stack = client, client.scheduler.address, stack
        self.workers = {}

    def add(self, *names, env=None, before=""):
        """Start workers, whose jobs find their worker's name in $WORKER. `before` runs in each."""
        for name in names:
            program = f"{before}\nfrom distributed.cli.dask_worker import main; main()"
            argv = [sys.executable, "-c", program, self.address, "--name", name, "--no-nanny"]
            argv += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--nthreads", "1"]
            variables = {**os.environ, "WORKER": name, "DASK_LOGGING__DISTRIBUTED": "warning"}
            worker = subprocess.Popen(argv, env=variables | (env or {}), cwd="/")
            self.workers[name] = self._stack.enter_context(worker)
            self._stack.callback(worker.kill)
        until(lambda: set(names) <= self.names())

    def names(self):
        return {one["name"] for one in self.client.scheduler_info()["workers"].values()}

    def device(self, worker, name="host:0"):
        return f"{HOST}-{worker}/{name}"


@contextlib.contextmanager
def new_cluster():
    with dask_cluster(0) as client, contextlib.ExitStack() as stack:
        yield Cluster(client, stack)


@pytest.fixture
def cluster():
    """With no worker yet."""
    with new_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def pair():
    """With the workers a and b, which no test may harm."""
    with new_cluster() as cluster:
        cluster.add("a", "b")
        yield cluster


@pytest.fixture
def make():
    """Makes job pools on a cluster, and closes them."""
    with contextlib.ExitStack() as stack:

        def make(cluster, devices=("host:0", "host:1"), **options):
            pool = ga.Pool(devices, isolation="job", cluster=cluster.client, **options)
            stack.callback(pool.close, PATIENCE, cancel=True)
            return pool

        yield make


@pytest.fixture
def start_run():
    """Starts `gpuactors run --json` in a process of its own, and kills it after the test."""
    with contextlib.ExitStack() as stack:

        def start_run(*words, **options):
            argv = [sys.executable, "-m", "gpuactors", "run", "--json", *words]
            process = stack.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE, **options))
            stack.callback(process.kill)
            return process

        yield start_run


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
