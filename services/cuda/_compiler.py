"""Compiles CUDA C++ for a GPU. Needs NVRTC, but no GPU and no driver."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs

from gpuactors.actors import CompileError

from ..gpu._cache import cached, fingerprint
from ..gpu._headers import header_candidates, readable_include_dirs
from ..gpu._signature import Image
from ..gpu._source import Source
from ._describe import DebugBuild, debug_build, describe
from ._nvrtc import SHIMS, Output, run_nvrtc
from ._ptx import may_write_globals
from ._toolkit import header_dirs, identity, install_hint, load_nvrtc, nvrtc_version

__all__ = ["compile_source", "header_dirs", "may_write_globals", "nvrtc_version"]

_ARCH = re.compile(r"(?:-arch|--gpu-architecture)[= ](?:sm|compute)_(\w+)")
# NVRTC always optimises, and refuses to be told to. `__int128` is always on, as it is in nvcc.
_IMPLIED = re.compile(r"-O[0-3]?|--?device-int128")
# NVRTC refuses a function or table with no `__device__`, unless told to assume one.
_DEFAULT_DEVICE = "-default-device"
_UNMARKED = re.compile(r"-default-device|undefined in device code")
_REAL_ONLY = re.compile(
    r"-G|--device-debug|-lineinfo|--generate-line-info|--?dopt.*|-w|--disable-warnings"
    r"|--?Ofc.*|--Ofast-compile.*"
)


def compile_source(source: Source, arch: int) -> Image:
    """An optimised cubin for `sm_<arch>`, from the disk cache if it is there.

    An `-arch` among the options wins, for targets such as `sm_90a`. Raises CompileError.
    """
    key = ["cuda", str(arch), _own_code(), *identity(), source.key()]
    return cached(key, lambda: _build(source, arch))


@functools.cache
def _own_code() -> str:
    modules = ("_compiler.py", "_describe.py", "_nvrtc.py", "_ptx.py")
    return fingerprint([*(SHIMS.parent / name for name in modules), *sorted(SHIMS.iterdir())])


def _build(source: Source, arch: int) -> tuple[Image, Iterable[Path]]:
    try:
        image = _compile(source, arch)
    except CompileError as error:
        if _DEFAULT_DEVICE in source.options or not _UNMARKED.search(error.log):
            raise
        # Not from the start, since it also turns every header's constants into device variables.
        image = _compile(attrs.evolve(source, options=(*source.options, _DEFAULT_DEVICE)), arch)
    return image, header_candidates(source)


def _compile(source: Source, arch: int) -> Image:
    target = _target(source, arch)
    with readable_include_dirs(source) as folders:
        options = [
            "--device-int128",
            *(o for o in source.options if not _ARCH.fullmatch(o) and not _IMPLIED.fullmatch(o)),
            *(f"-I{folder}" for folder in (*folders, *header_dirs(), SHIMS)),
        ]
        virtual = [f"-arch=compute_{target}", *(o for o in options if not _REAL_ONLY.fullmatch(o))]
        real, debug = _build_both(source, [f"-arch=sm_{target}", *options], virtual)
        return describe(source, real, debug)


def _target(source: Source, arch: int) -> str:
    if asked := [match[1] for match in map(_ARCH.fullmatch, source.options) if match]:
        return asked[-1]
    _, supported = load_nvrtc().nvrtcGetSupportedArchs()
    if arch not in supported:
        major, minor = nvrtc_version()
        remedy = (
            "Install `gpuactors[cu12]`, whose NVRTC knows older GPUs."
            if arch < min(supported)
            else f"It needs a newer NVRTC. {install_hint()}"
        )
        raise CompileError(f"NVRTC {major}.{minor} cannot compile for sm_{arch}. {remedy}")
    return str(arch)


def _build_both(
    source: Source, options: Sequence[str], virtual: Sequence[str]
) -> tuple[Output, DebugBuild]:
    early: list[DebugBuild | None] = []

    def attempt() -> None:
        early.append(debug_build(source, virtual, retry=False))

    # Not a daemon: NVRTC must not be running when the process tears its libraries down.
    thread = threading.Thread(target=attempt, name="gpuactors-describe", daemon=False)
    with contextlib.suppress(RuntimeError):  # No thread starts while the interpreter exits.
        thread.start()
    try:
        real = run_nvrtc(source, options)
    finally:
        if thread.ident is not None:
            thread.join()
    if not real.cubin:
        raise CompileError(
            f"NVRTC made no cubin with the options {list(source.options)}. Remove any that ask for "
            "intermediate code, such as -dlto."
        )
    if not early:
        attempt()
    debug = early[0] or debug_build(source, virtual, retry=True)
    assert debug is not None
    return real, debug
