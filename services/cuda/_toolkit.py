"""Finds NVRTC and the CUDA headers that go with it. Needs no GPU and no driver."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...actors import CompileError

INSTALL_HINT = (
    "Install it with `pip install 'gpuactors[cu13]'`, or `gpuactors[cu12]` for a driver older "
    "than 580."
)


@functools.cache
def load_nvrtc() -> Any:
    """The `cuda.bindings.nvrtc` module, with its library loaded."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise CompileError(
            f"NVRTC, the CUDA compiler library, could not be loaded. {INSTALL_HINT}", str(error)
        ) from error
    return nvrtc


def nvrtc_version() -> tuple[int, int]:
    """Raises CompileError if there is no NVRTC."""
    _, major, minor = load_nvrtc().nvrtcVersion()
    return major, minor


def identity() -> list[str]:
    """Strings that change when the compiler or its headers do, even by a patch release."""
    files = [_library()]
    for folder in header_dirs():
        files += [folder, folder / "cuda_runtime_api.h", folder / "cuda/std/version"]
    found = ((file, file.stat()) for file in files if file and file.exists())
    return [str(nvrtc_version()), *(f"{f} {s.st_size} {s.st_mtime_ns}" for f, s in found)]


@functools.cache
def _library() -> Path | None:
    load_nvrtc()
    from cuda import pathfinder

    path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    return Path(path).resolve() if path else None


@functools.cache
def header_dirs() -> tuple[Path, ...]:
    """The folders of CUDA's own headers, in search order. Raises CompileError without NVRTC."""
    major, minor = nvrtc_version()
    folders = [*dict.fromkeys(path.resolve() for path in _candidates() if os.path.isdir(path))]

    def distance(folder: Path) -> tuple[bool, int]:
        # CCCL's own wheel has no runtime version, and suits any release.
        version = _runtime_version(folder) or (major, minor)
        return version[0] != major, abs(version[1] - minor)

    folders.sort(key=distance)
    # Another major release is a last resort, and is never mixed with the right one.
    folders = [folder for folder in folders if not distance(folder)[0]] or folders
    folders = [path for folder in folders for path in (folder, folder / "cccl")]
    # Wheels split the headers four ways, and a toolkit can supply a part that is not installed.
    chosen = (
        next((folder for folder in folders if os.path.isfile(folder / sample)), None)
        for sample in ("cuda_fp16.h", "cuda/std/version", "crt/mma.h", "curand_kernel.h")
    )
    return (*dict.fromkeys(filter(None, chosen)),)


def _candidates() -> Iterator[Path]:
    from cuda import pathfinder

    if library := _library():
        root = library.parent.parent
        yield root / "include"
        for wheel in ("cuda_runtime", "cuda_cccl", "cuda_nvcc", "curand"):  # CUDA 12's layout.
            yield root.parent / wheel / "include"
    for name in ("cudart", "cccl", "curand"):
        if found := pathfinder.find_nvidia_header_directory(name):
            yield Path(found).parent if Path(found).name == "cccl" else Path(found)
    # pathfinder gives only its first find, which may belong to another release.
    for home in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if home:
            yield Path(home, "include")


def _runtime_version(folder: Path) -> tuple[int, int] | None:
    try:
        text = (folder / "cuda_runtime_api.h").read_bytes()
    except OSError:
        return None
    match = re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", text)
    return (int(match[1]) // 1000, int(match[1]) % 1000 // 10) if match else None
