"""Compiles CUDA C++ for a GPU. Needs NVRTC or nvcc, but no GPU and no driver."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse
from pathlib import Path

import attrs

from ...actors import CompileError
from ..compiler._cache import Built, cached, fingerprint
from ..compiler._diagnosis import lacks_implied_names
from ..compiler._headers import header_candidates, possible_headers, with_readable_headers
from ..compiler._signature import Image
from ..compiler._source import Source
from ._describe import ATTEMPTS, DebugBuild, debug_build, describe
from ._nvcc import find_nvcc
from ._nvrtc import SHIMS, run_nvrtc
from ._target import ARCH_OPTION, choose_target
from ._toolkit import header_dirs, identity
from ._unit import Compiler, Output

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
# The GPU at hand decides the architecture, whatever list a build script had.
_OTHER_ARCHS = re.compile(r"--?(?:gencode|generate-code)[= ].*|--?arch=(?:native|all|all-major)")
_REAL_ONLY = re.compile(
    r"-G|--device-debug|-lineinfo|--generate-line-info|--?dopt.*|-w|--disable-warnings"
    r"|--?Ofc.*|--Ofast-compile.*"
)


def compile_source(source: Source, arch: int) -> Image:
    """An optimised cubin for `sm_<arch>`, from the disk cache if it is there.

    An `-arch` among the options wins, if that GPU can run it: `sm_90a`, or `compute_80`, which
    gives PTX for a newer GPU. Raises CompileError.
    """
    key = ["cuda", str(arch), fingerprint(SHIMS.parent), source.key()]
    if source.compiler == "nvcc":
        nvcc = find_nvcc()
        return cached(
            [*key, *nvcc.identity()], lambda: _compile(nvcc, source, arch, _nvcc_options, ())
        )
    return cached([*key, *identity()], lambda: _with_nvrtc(source, arch))


def _nvcc_options(given: Iterable[str]) -> list[str]:
    return [
        one for one in given if not (_RELOCATABLE.fullmatch(one) or _OTHER_ARCHS.fullmatch(one))
    ]


def _nvrtc_options(given: Iterable[str]) -> list[str]:
    kept = "--device-int128", *filterfalse(_IMPLIED.fullmatch, given)
    return [_REFUSE_UNDEFINED if _RELOCATABLE.fullmatch(one) else one for one in kept]


def _with_nvrtc(source: Source, arch: int) -> Built:
    try:
        return _compile(run_nvrtc, source, arch, _nvrtc_options, (*header_dirs(), SHIMS))
    except CompileError as error:
        if not source.implied and lacks_implied_names(error.log):
            source = attrs.evolve(source, implied=True)
        elif _DEFAULT_DEVICE not in source.options and _UNMARKED.search(error.log):
            # Not from the start: it also turns every header's constants into device variables.
            source = attrs.evolve(source, options=(*source.options, _DEFAULT_DEVICE))
        else:
            raise
    return _with_nvrtc(source, arch)


def _compile(
    compiler: Compiler,
    source: Source,
    arch: int,
    translate: Callable[[Iterable[str]], list[str]],
    system: Sequence[Path],
) -> Built:
    """The image, and the headers that it depends on. `system` has the last folders to search."""
    target, is_ptx = choose_target(source, arch)
    with with_readable_headers(source) as readable:
        options = [
            *filterfalse(ARCH_OPTION.fullmatch, translate(readable.options)),
            *(f"-I{folder}" for folder in (*readable.include_dirs, *system)),
        ]
        virtual = [f"-arch=compute_{target}", *filterfalse(_REAL_ONLY.fullmatch, options)]
        # Even for PTX a cubin is made, so that what ptxas refuses is refused now.
        real, debug = _build_both(compiler, readable, [f"-arch=sm_{target}", *options], virtual)
        image = describe(readable, real, debug)
    if is_ptx:
        image = attrs.evolve(image, code=real.ptx.encode())
    if not real.headers:
        return image, possible_headers(source)
    # The clean copies of headers are gone by now, and their originals are among the candidates.
    return image, [*header_candidates(source), *filter(Path.exists, real.headers)]


def _build_both(
    compiler: Compiler, source: Source, options: Sequence[str], virtual: Sequence[str]
) -> tuple[Output, DebugBuild]:
    early: list[DebugBuild] = []

    def attempt() -> None:
        with contextlib.suppress(CompileError):
            early.append(debug_build(compiler, source, virtual, ATTEMPTS[:1]))

    # Not a daemon: NVRTC must not be running when the process tears its libraries down.
    thread = threading.Thread(target=attempt, name="gpuactors-describe", daemon=False)
    with contextlib.suppress(RuntimeError):  # No thread starts while the interpreter exits.
        thread.start()
    try:
        real = compiler(source, options)
    finally:
        if thread.ident is not None:
            thread.join()
    if not real.cubin:
        raise CompileError(
            f"NVRTC made no cubin with the options {list(source.options)}. Remove any that ask for "
            "intermediate code, such as -dlto."
        )
    untried = ATTEMPTS if thread.ident is None else ATTEMPTS[1:]
    return real, early[0] if early else debug_build(compiler, source, virtual, untried)
