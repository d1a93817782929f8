"""Compiles CUDA C++ for a GPU. Needs NVRTC, but no GPU and no driver."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs

from ...actors import CompileError
from ..compiler._cache import cached, fingerprint
from ..compiler._headers import header_candidates, readable_include_dirs
from ..compiler._signature import Image
from ..compiler._source import Source
from ._describe import DebugBuild, debug_build, describe
from ._nvrtc import SHIMS, Output, run_nvrtc
from ._target import ARCH_OPTION, choose_target
from ._toolkit import header_dirs, identity

# NVRTC always optimises, and refuses to be told to. `__int128` is always on, as it is in nvcc.
_IMPLIED = re.compile(r"-O[0-3]?|--?device-int128")
# A module is never linked to another, so it is built as a whole program whatever these ask. NVRTC
# would then take a variable that is only declared for a new one, with warning 20044.
_RELOCATABLE = re.compile(
    r"--?(?:(?:rdc|relocatable-device-code)[= ]+true|dc|device-c|ewp|extensible-whole-program)"
)
_REFUSE_UNDEFINED = "--diag-error=20044"
# NVRTC refuses a function or table with no `__device__`, unless told to assume one.
_DEFAULT_DEVICE = "-default-device"
_UNMARKED = re.compile(r"-default-device|undefined in device code")
_REAL_ONLY = re.compile(
    r"-G|--device-debug|-lineinfo|--generate-line-info|--?dopt.*|-w|--disable-warnings"
    r"|--?Ofc.*|--Ofast-compile.*"
)


def compile_source(source: Source, arch: int) -> Image:
    """An optimised cubin for `sm_<arch>`, from the disk cache if it is there.

    An `-arch` among the options wins, if that GPU can run it: `sm_90a`, or `compute_80`, which
    gives PTX for a newer GPU. Raises CompileError.
    """
    key = ["cuda", str(arch), fingerprint(SHIMS.parent), *identity(), source.key()]
    return cached(key, lambda: _build(source, arch))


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
    target = choose_target(source, arch)
    with readable_include_dirs(source) as folders:
        options = [
            "--device-int128",
            *(
                _REFUSE_UNDEFINED if _RELOCATABLE.fullmatch(option) else option
                for option in source.options
                if not ARCH_OPTION.fullmatch(option) and not _IMPLIED.fullmatch(option)
            ),
            *(f"-I{folder}" for folder in (*folders, *header_dirs(), SHIMS)),
        ]
        virtual = [
            f"-arch=compute_{target.name}",
            *(option for option in options if not _REAL_ONLY.fullmatch(option)),
        ]
        # Even for PTX a cubin is made, so that what ptxas refuses is refused now.
        real, debug = _build_both(source, [f"-arch=sm_{target.name}", *options], virtual)
        image = describe(source, real, debug)
    return attrs.evolve(image, code=real.ptx.encode()) if target.ptx else image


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
