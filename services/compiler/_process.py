"""Running a compiler that is a program of its own."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path


def run_compiler(
    command: Sequence[str], folder: Path | None, **variables: str
) -> subprocess.CompletedProcess[str]:
    """Its `stdout` has all of its messages, in English. Raises OSError if it cannot be started."""
    # A sanitizer preloaded into this process would slow the compiler, and fail it for its leaks.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return subprocess.run(
        command,
        cwd=folder,
        env=environment | {"LC_ALL": "C"} | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
