"""The system's C++ compiler: finding it, telling versions apart and running it."""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil

import attrs

from ...actors import CompileError
from ..compiler._process import run_compiler

_NAMES = ("c++", "g++", "clang++")
REMEDY = (
    "Install g++ or clang++ (`apt install g++`, `dnf install gcc-c++`), or set CXX to the path of "
    "one."
)


@attrs.frozen
class Toolchain:
    """`command` is a program and any words that CXX puts after it, as in `ccache g++`."""

    command: tuple[str, ...]
    identity: str

    @property
    def is_clang(self) -> bool:
        return "clang" in self.identity.partition("\n")[0]

    @property
    def release(self) -> int:
        """The major version, or 0."""
        match = re.search(r"\) (\d+)\.\d", self.identity.partition("\n")[0])
        return int(match[1]) if match else 0


def find_toolchain() -> Toolchain:
    """The compiler that host devices use: CXX, else c++, g++ or clang++. Raises CompileError."""
    chosen = os.environ.get("CXX", "").strip()
    if not chosen:
        program, words = next(filter(None, map(shutil.which, _NAMES)), None), []
        if program is None:
            raise CompileError(f"Host devices need a C++ compiler, and none is on PATH. {REMEDY}")
    else:
        try:
            name, *words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError:
            name, words = chosen, []
        program = shutil.which(name)
        if program is None:
            raise CompileError(f"CXX is {chosen!r}, but there is no such C++ compiler. {REMEDY}")
    status = os.stat(program)
    return _identify((os.path.abspath(program), *words), status.st_mtime_ns, status.st_size)


@functools.cache
def _identify(command: tuple[str, ...], modified: int, size: int) -> Toolchain:
    result = run_compiler([*command, "--version"], None, REMEDY)
    if result.returncode != 0:
        raise CompileError(f"{command[0]} is not a working C++ compiler. {REMEDY}", result.stdout)
    return Toolchain(command, f"{result.stdout}\n{command} {modified} {size} {os.uname().machine}")
