"""Starting and stopping the child: a fresh interpreter that finds the modules its parent does."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import types

# The kernel kills the child, so it works even while the child is stuck holding the GIL. It does
# so when the *thread* that started the child ends, which is why only the keeper starts one.
_BOOT = """\
import sys
parent, *descriptors = map(int, sys.argv[1:5])
sys.path[:] = sys.argv[5:]
import ctypes, os
PR_SET_PDEATHSIG, SIGKILL = 1, 9
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(SIGKILL))
if os.getppid() == parent:
    from gpuactors.actors.supervision._child import main
    main(*descriptors)
"""


class Launcher:
    """This process's surroundings at one moment, which every child of a handle then gets."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._path = [entry for entry in sys.path if isinstance(entry, str)]
        self._folder: str | None = None
        with contextlib.suppress(FileNotFoundError):
            self._folder = os.getcwd()

    def start(self, link: int, express: int, ledger: int) -> subprocess.Popen[bytes]:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        numbers = map(str, (os.getpid(), link, express, ledger))
        return subprocess.Popen(
            [sys.executable, *flags, "-c", _BOOT, *numbers, *self._path],
            stdin=subprocess.DEVNULL,
            pass_fds=(link, express, ledger),
            env=self._environment,
            cwd=self._folder if self._folder and os.path.isdir(self._folder) else None,
            start_new_session=True,  # A terminal's Ctrl-C is for the parent to act on.
        )


def stop(child: subprocess.Popen[bytes]) -> None:
    """Kill it and whatever it started, which may be holding the device."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def describe_end(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def module_files() -> dict[str, str | None]:
    """Where modules were loaded from, for those that `sys.path` does not lead to.

    None marks a package with no file of its own.
    """
    files: dict[str, str | None] = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), types.ModuleType) and name != "__main__":
            names = object.__getattribute__(module, "__dict__")  # Wakes no lazy module.
            file = names.get("__file__")
            if isinstance(file, str) and file.endswith(".py") and names.get("__name__") == name:
                files[name] = file
    for name in list(files):
        while (name := name.rpartition(".")[0]) and name not in files:
            files[name] = None
    return files
