"""Compiles CUDA C++ for the CPU, through the disk cache."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

from gpuactors.actors import CompileError

from ..gpu._cache import cached, fingerprint
from ..gpu._headers import header_candidates, readable_include_dirs
from ..gpu._signature import Image
from ..gpu._source import Source
from ._toolchain import Toolchain, find_compiler, find_toolchain

__all__ = ["compile_source", "find_compiler"]

_HERE = Path(__file__).parent
_INCLUDE_DIRS = (_HERE / "include", _HERE.parent / "gpu" / "include")


def compile_source(source: Source) -> Image:
    """A shared object for this machine, from the disk cache if it is there. Raises CompileError."""
    toolchain = find_toolchain()
    key = ["host", _own_code(), toolchain.identity, source.key()]
    return cached(key, lambda: _build(source, toolchain))


@functools.cache
def _own_code() -> str:
    return fingerprint(sorted([*_HERE.glob("*.py"), *_INCLUDE_DIRS[0].rglob("*")]))


def _build(source: Source, toolchain: Toolchain) -> tuple[Image, Iterable[Path]]:
    import tempfile

    from ._builds import Build  # It imports pyelftools, which a cache hit does not need.

    try:
        with (
            tempfile.TemporaryDirectory(prefix="gpuactors-") as folder,
            readable_include_dirs(source) as include_dirs,
        ):
            image = Build(source, toolchain, Path(folder), (*include_dirs, *_INCLUDE_DIRS)).run()
    except OSError as error:
        raise CompileError(
            f"Cannot write the files for compiling {source.name}: {error}. "
            "Set TMPDIR to a writable folder with free space."
        ) from error
    return image, header_candidates(source)
