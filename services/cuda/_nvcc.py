"""nvcc: finding it, and one run of it. Only the device code is built; host code is just parsed."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import attrs

from ...actors import CompileError
from ..compiler._process import HEADER_VARIABLES, build_folder, headers_in_rule, run_compiler
from ..compiler._source import Source, encode
from ._unit import PRELUDE, Output, translation_unit

INSTALL_NVCC = (
    "Install it with `pip install 'gpuactors[nvcc]'`, or set CUDA_HOME to a CUDA toolkit. It also "
    "needs g++."
)

_PROBE_HEADER = Path(__file__).resolve().parent / "include" / "ga_probe.h"
# These change what nvcc or its preprocessor does.
_VARIABLES = "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", *HEADER_VARIABLES
_INSTANCE = re.compile(r"^.*\bga_instance_(\d+) = (?:generic\()?([\w$]+)\)?;$", re.MULTILINE)
_MISSING = re.compile(r"fatal error: (\S+): No such file|fatal error: '(\S+)' file not found")


@attrs.frozen
class Nvcc:
    """`banner` is what `--version` prints."""

    path: str
    banner: str

    @property
    def release(self) -> tuple[int, int]:
        match = re.search(r"release (\d+)\.(\d+)", self.banner)
        return (int(match[1]), int(match[2])) if match else (0, 0)

    def identity(self) -> list[str]:
        """Its part of a cache key. The headers that a build read are checked one by one."""
        settings = [f"{name}={os.environ.get(name)}" for name in _VARIABLES]
        return [self.path, self.banner, str(shutil.which("gcc")), *settings]

    def __call__(self, source: Source, options: Sequence[str]) -> Output:
        """A `Compiler`. The first option is the `-arch`."""
        with build_folder(source) as folder:
            return self._build(source, options, folder)

    def _build(self, source: Source, options: Sequence[str], folder: Path) -> Output:
        text, options = translation_unit(source, options)
        # A variable that holds an instance's address shows its symbol in the PTX.
        instances = "".join(
            f'#line {n + 1} "<instantiate>"\n__device__ auto* ga_instance_{n} = {expression};\n'
            for n, expression in enumerate(source.instantiate)
        )
        unit = folder / "unit"
        (unit / "ga_unit.cu").write_bytes(encode(f"{text}\n{instances}"))
        # Copied, since the other headers in its folder would hide the system's.
        shutil.copy(_PROBE_HEADER, unit)

        def run(*arguments: str) -> str:
            result = _run([self.path, *options, *arguments], folder)
            if result.returncode:
                raise _failure(source, result.stdout)
            return result.stdout

        includes = "-Iunit", f"-I{PRELUDE.parent}"
        log = run(*includes, "-ptx", "-MD", "-MF", "read.d", "unit/ga_unit.cu", "-o", "kernel.ptx")
        ptx = (folder / "kernel.ptx").read_text("latin-1")
        symbols = dict(_INSTANCE.findall(ptx))
        lowered = tuple(symbols.get(str(n), "") for n in range(len(source.instantiate)))
        if not all(re.search(rf"\.entry {re.escape(symbol)}\s*\(", ptx) for symbol in lowered):
            raise _failure(source, "<instantiate>: error: not a kernel")
        ptx, cubin = _INSTANCE.sub("", ptx), b""
        if options[0].startswith("-arch=sm_"):
            (folder / "kernel.ptx").write_text(ptx, "latin-1")
            log += run("-cubin", "kernel.ptx", "-o", "kernel.cubin")
            cubin = (folder / "kernel.cubin").read_bytes()
        return Output(ptx, cubin, lowered, log.strip(), headers_in_rule(folder / "read.d"))


def find_nvcc() -> Nvcc:
    """From CUDA_HOME, CUDA_PATH, pip's package, PATH or /usr/local/cuda. Raises CompileError."""
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    folders = [f"{home}/bin" for home in (*homes, *_pip_packages())]
    search = os.pathsep.join([*folders, *os.get_exec_path(), "/usr/local/cuda/bin"])
    if (path := shutil.which("nvcc", path=search)) is None:
        raise CompileError(f"nvcc was not found. {INSTALL_NVCC}")
    # nvcc looks for its other parts beside the name that it was run by, even if that is a link.
    path = os.path.realpath(path) if os.path.realpath(path).endswith("/nvcc") else path
    return _identify(os.path.abspath(path), os.stat(path).st_mtime_ns)


@functools.cache
def _identify(path: str, modified: int) -> Nvcc:
    result = _run([path, "--version"], None)
    if result.returncode:
        raise CompileError(f"{path} does not work. {INSTALL_NVCC}", result.stdout)
    return Nvcc(path, result.stdout)


def _pip_packages() -> list[Path]:
    """Such as `nvidia/cu13` and `nvidia/cublas`."""
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    return [package for root in roots for package in sorted(Path(root).glob("*"))]


def _run(command: Sequence[str], folder: Path | None) -> subprocess.CompletedProcess[str]:
    # Searched after nvcc's own folders, for the libraries that its toolkit lacks.
    last = [
        str(path)
        for package in _pip_packages()
        for path in (package / "include", package / "include/cccl")
        if path.is_dir()
    ]
    headers = os.pathsep.join(filter(None, [os.environ.get("CPLUS_INCLUDE_PATH"), *last]))
    return run_compiler(command, folder, INSTALL_NVCC, CPLUS_INCLUDE_PATH=headers)


def _failure(source: Source, log: str) -> CompileError:
    message = f"{source.name} did not compile with nvcc."
    if missing := _MISSING.search(log):
        message += (
            f" {missing[1] or missing[2]} was not found. Add its folder to include_dirs, or "
            "install its library: the headers of pip's nvidia packages are searched too."
        )
    elif re.search("gcc: No such file|host compiler|unsupported GNU version", log):
        message += " nvcc needs a g++ that it supports. Install one, or name it with -ccbin."
    elif "<instantiate>" in log:
        message += f" Check that each of instantiate={list(source.instantiate)} names one kernel."
    elif re.search("requires separate compilation|Unresolved extern", log):
        message += (
            " A module is never linked, so its kernels cannot launch others, or call functions "
            "that another file defines."
        )
    return CompileError(message, log)
