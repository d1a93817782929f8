"""Helpers that several test files share."""

import functools
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KINDS = ["channel", "mutex", "reentrant"]
# How long a test waits for something that must happen. Only a failing test spends it.
PATIENCE = 60


@functools.cache
def gpu_count():
    import gpuactors as ga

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
