"""Fixtures for a queue of the test's own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gpuactors.services.cli._command import main
from gpuactors.services.queue._client import ask
from gpuactors.services.queue._store import Store
from support import until


class Commands:
    """A queue of the test's own. Commands run in this process, and the queue in its own."""

    def __init__(self, capfd):
        self._capfd = capfd
        self.folder = Path(os.environ["GPUACTORS_QUEUE"], os.uname().nodename)

    def __call__(self, *words, status=0):
        actual = main(list(map(str, words)))
        out, self.stderr = self._capfd.readouterr()
        assert actual == status, out + self.stderr
        return out

    def add(self, line, *options):
        return int(self("add", *options, "--shell", line))

    def hold(self, name, *options, then="true"):
        """Add a job that notes each start in NAME.starts, and ends once NAME.go exists."""
        line = f"echo $$ >> {name}.starts; until [ -e {name}.go ]; do sleep 0.01; done; {then}"
        return self.add(line, "--name", name, *options)

    def started(self, name):
        """Wait for such a job, and return its process."""
        path = Path(f"{name}.starts")
        return psutil.Process(int(until(lambda: path.exists() and path.read_text()).split()[-1]))

    def release(self, *names):
        for name in names:
            Path(f"{name}.go").touch()

    def jobs(self, field="outcome"):
        return [job[field] for job in json.loads(self("status", "--json"))]

    def until(self, *outcomes):
        until(lambda: self.jobs() == list(outcomes))

    def process(self):
        return psutil.Process(ask("status", most=0)["pid"])

    def kill(self):
        (process := self.process()).send_signal(signal.SIGKILL)
        self.until_gone(process)

    def until_gone(self, process):
        def is_gone():
            with contextlib.suppress(psutil.NoSuchProcess):
                return process.status() == psutil.STATUS_ZOMBIE
            return True

        until(is_gone)

    def popen(self, *words, **options):
        return subprocess.Popen([sys.executable, "-m", "gpuactors", *map(str, words)], **options)


@pytest.fixture
def unconfigured(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUACTORS_QUEUE", str(tmp_path / "queue"))
    yield (commands := Commands(capfd))
    commands("queue", "--pause")
    overview = ask("status", most=0)
    if numbers := [job["job"] for job in overview["jobs"]]:
        commands("cancel", *numbers)
        until(lambda: not ask("status", most=0)["jobs"])
    commands.kill()


@pytest.fixture
def queue(unconfigured):
    """On one host device. The setting is stored ahead, which spares a start of the process."""
    unconfigured.folder.mkdir(0o700, parents=True)
    with contextlib.closing(Store(unconfigured.folder)) as store, store.transaction(sync=False):
        store.set("devices", ["host:0"])
    return unconfigured
