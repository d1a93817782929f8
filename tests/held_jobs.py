"""Jobs that stay until they are let go, and that notice a second run of themselves."""

import contextlib
from pathlib import Path

import psutil

from support import until


def line(name):
    """It notes its worker and process in NAME.starts, and ends once NAME.go exists."""
    wait = f"until [ -e {name}.go ]; do sleep 0.02; done"
    lock = f"exec 9> {name}.lock; flock -n 9 || touch twice-at-once"
    return f"{lock}; echo $WORKER $$ >> {name}.starts; echo begun; {wait}; touch {name}.done"


def argv(name):
    return ["bash", "-c", line(name)]


def starts(name):
    path = Path(f"{name}.starts")
    return [text.split() for text in path.read_text().splitlines()] if path.exists() else []


def started(name, times=1):
    """Wait for that start, and return its worker and its process's id."""
    worker, pid = until(lambda: starts(name)[times - 1 :])[0]
    return worker, int(pid)


def release(*names):
    for name in names:
        Path(f"{name}.go").touch()


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True
