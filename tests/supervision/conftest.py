import contextlib
import os

import pytest

import gpuactors as ga
from support import until


class Gate:
    """Holds a call in a child until the test opens it. Files carry it across."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder

    def hold(self):
        """A function to send. It returns the id of the process that ran it."""
        folder = self.folder

        def held(service):
            (folder / "reached").touch()
            until(lambda: (folder / "open").exists() or ga.check_cancelled())
            return os.getpid()

        return held

    def wait(self):
        until((self.folder / "reached").exists)

    def open(self):
        (self.folder / "open").touch()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def supervised():
    """`ga.supervise`, with every child gone by the end of the test."""
    with contextlib.ExitStack() as stack:

        def start(service, device="host:0", *args, **options):
            handle = ga.supervise(service, device, *args, **options)
            stack.callback(lambda: handle._target.kill().result())
            return handle

        yield start
