"""Compiles CUDA C++ for the CPU, through the disk cache."""

from __future__ import annotations

import os
from pathlib import Path

import attrs

from ...actors import CompileError
from ..compiler._cache import Built, cached, fingerprint
from ..compiler._diagnosis import lacks_implied_names
from ..compiler._headers import header_candidates, with_readable_headers
from ..compiler._process import HEADER_VARIABLES, build_folder, headers_in_rule
from ..compiler._signature import Image
from ..compiler._source import Source
from ._toolchain import Toolchain, find_toolchain

_HERE = Path(__file__).parent


def compile_source(source: Source) -> Image:
    """A shared object for this machine, from the disk cache if it is there. Raises CompileError."""
    toolchain = find_toolchain()
    key = ["host", fingerprint(_HERE), toolchain.identity, source.key()]
    key += [os.environ.get(name, "") for name in HEADER_VARIABLES]
    return cached(key, lambda: _build(source, toolchain))


def _build(source: Source, toolchain: Toolchain) -> Built:
    from ._builds import Build  # It imports pyelftools, which a cache hit does not need.

    try:
        with build_folder(source) as folder, with_readable_headers(source) as readable:
            image = Build(readable, toolchain, folder).run()
            headers = headers_in_rule(folder / "first.d")
    except CompileError as error:
        if source.implied or not lacks_implied_names(error.log):
            raise
        return _build(attrs.evolve(source, implied=True), toolchain)
    return image, [*header_candidates(source), *headers]
