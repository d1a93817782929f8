"""Running a compiler that is a program of its own."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...actors import CompileError
from ._source import STRING_NAME, Source, encode

HEADER_VARIABLES = "CPATH", "CPLUS_INCLUDE_PATH"


@contextlib.contextmanager
def build_folder(source: Source) -> Iterator[Path]:
    """A temporary folder to run a compiler in, with an empty `unit` for the files to compile."""
    import tempfile

    try:
        with tempfile.TemporaryDirectory(prefix="gpuactors-") as folder:
            Path(folder, "unit").mkdir()
            # The compiler quotes lines from the file that `#line` names.
            Path(folder, STRING_NAME).write_bytes(encode(source.text))
            yield Path(folder)
    except OSError as error:
        raise CompileError(
            f"Cannot write the files for compiling {source.name}: {error}. "
            "Set TMPDIR to a writable folder with free space."
        ) from error


def run_compiler(
    command: Sequence[str], folder: Path | None, remedy: str, **variables: str
) -> subprocess.CompletedProcess[str]:
    """Its `stdout` has all of its messages, in English. Raises CompileError if it cannot start."""
    # A sanitizer preloaded into this process would slow the compiler, and fail it for its leaks.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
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
    except OSError as error:
        raise CompileError(f"Cannot run {command[0]}: {error.strerror}. {remedy}") from error


def headers_in_rule(rule: Path) -> tuple[Path, ...]:
    """The files that `-MD` has listed, but for the temporary ones, whose paths are relative."""
    words = re.findall(r"(?:\\ |[^\s\\])+", os.fsdecode(rule.read_bytes()))
    return tuple(Path(word.replace("\\ ", " ")) for word in words if word.startswith("/"))
