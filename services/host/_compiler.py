"""Compiles CUDA C++ for the CPU.

The source is built twice. The first build is never run: it shows which kernels and variables there
are, and their types. The second is optimised, with each kernel inlined into its loop over threads.
"""

from __future__ import annotations

import functools
import json
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpuactors.actors import CompileError

from ..gpu._cache import cached, fingerprint
from ..gpu._headers import header_candidates, readable_include_dirs
from ..gpu._signature import Image
from ..gpu._source import STRING_NAME, Source
from ._options import translate
from ._toolchain import Toolchain, find_compiler, find_toolchain
from ._unsupported import missing_features

__all__ = ["compile_source", "find_compiler"]

MAX_STATIC_SHARED_BYTES = 48 * 1024

_HERE = Path(__file__).parent
_INCLUDE_DIRS = (_HERE / "include", _HERE.parent / "gpu" / "include")
_COMMON = (
    *("-fPIC", "-pipe", "-w", "-Wno-narrowing", "-fdiagnostics-color=never"),
    *("-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-U_FORTIFY_SOURCE"),
    # Kernels pun types and overflow integers, and a GPU lets them. printf is ga_host.h's.
    *("-fno-strict-aliasing", "-fwrapv", "-fno-math-errno", "-fno-builtin-printf"),
)
_SURVEY = ("-c", "-O0", "-g", "-ffunction-sections", "-fdata-sections", "-DGA_SURVEY")
_SURVEY_LINK = ("-shared", "-nostdlib", "-Wl,--noinhibit-exec")
_FINAL = ("-shared", "-O2", "-s", "-fvisibility=hidden", "-Wl,-z,defs,-Bsymbolic,--as-needed")
_GCC = ("-fmax-errors=20", "-fno-extern-tls-init", "-fno-gnu-unique")
_GCC_FINAL = ("-fwhole-program",)
_CLANG = ("-Wno-register", "-fstandalone-debug")


def compile_source(source: Source) -> Image:
    """A shared object for this machine, from the disk cache if it is there. Raises CompileError."""
    toolchain = find_toolchain()
    inputs = [source.options, [str(folder) for folder in source.include_dirs], source.instantiate]
    key = ["host", _own_code(), toolchain.identity, source.name, source.text, json.dumps(inputs)]
    return cached(key, lambda: _build(source, toolchain))


@functools.cache
def _own_code() -> str:
    return fingerprint(sorted([*_HERE.glob("*.py"), *_INCLUDE_DIRS[0].rglob("*")]))


def _build(source: Source, toolchain: Toolchain) -> tuple[Image, Iterable[Path]]:
    try:
        with (
            tempfile.TemporaryDirectory(prefix="gpuactors-") as folder,
            readable_include_dirs(source) as include_dirs,
        ):
            image = _Build(source, toolchain, Path(folder), include_dirs).run()
    except OSError as error:
        raise CompileError(
            f"Cannot write the files for compiling {source.name}: {error}. "
            "Set TMPDIR to a writable folder with free space."
        ) from error
    return image, header_candidates(source)


class _Build:
    def __init__(
        self, source: Source, toolchain: Toolchain, folder: Path, include_dirs: Sequence[Path]
    ) -> None:
        options = translate(source.options)
        self._source = source
        self._toolchain = toolchain
        self._folder = folder
        self._flags = [
            f"-std={options.standard}",
            *_COMMON,
            *(_CLANG if toolchain.is_clang else _GCC),
            *(f"-I{path}" for path in (*include_dirs, *_INCLUDE_DIRS)),
        ]
        # The spare line ends a stray backslash at the end of the source.
        self._text = (
            f'#include <ga_host.h>\n#line 1 "<options>"\n{options.preamble}'
            f'#line 1 "{source.name}"\n{source.text}\n'
        )
        (folder / "unit").mkdir()
        # The compiler quotes lines from the file that `#line` names.
        (folder / STRING_NAME).write_bytes(source.text.encode())

    def run(self) -> Image:
        # These import pyelftools, which a cache hit does not need.
        from ..gpu._dwarf import read_kernels, read_variables
        from ._entries import module_table
        from ._survey import ALIAS_PREFIX, MARK, namespaces, survey

        wanted = {f"{ALIAS_PREFIX}{n}": text for n, text in enumerate(self._source.instantiate)}
        instances = "".join(
            f'#line {line} "<instantiate>"\nextern "C" {{ auto* {alias} = {expression}; }}\n'
            for line, (alias, expression) in enumerate(wanted.items(), 1)
        )
        found = survey(self._compile(instances, [*_SURVEY, f"-DGA_MARK={MARK}"], "survey.o"))
        described = self._invoke([*_SURVEY_LINK, "survey.o"], "survey.so")
        kernels = read_kernels(described, [kernel.symbol for kernel in found.kernels])
        variables = read_variables(described, found.variables)

        for kernel, signature in zip(found.kernels, kernels, strict=True):
            if kernel.static_shared_bytes > MAX_STATIC_SHARED_BYTES:
                raise CompileError(
                    f"{signature.name} in {self._source.name} has {kernel.static_shared_bytes} "
                    f"bytes of __shared__ variables, and a GPU allows {MAX_STATIC_SHARED_BYTES}. "
                    "Use `extern __shared__` or ga::Tile for more."
                )
        for alias in wanted.keys() - found.aliases.keys():
            raise CompileError(
                f"{wanted[alias]!r} names nothing that {self._source.name} defines. "
                "Give `instantiate` a template kernel with its arguments, such as 'scale<float>'."
            )

        table = module_table(found, [v.symbol for v in variables], namespaces(described))
        flags = _FINAL if self._toolchain.is_clang else _FINAL + _GCC_FINAL
        return Image(
            self._compile(table, flags, "module.so"),
            kernels,
            variables,
            tuple((text, found.aliases[alias]) for alias, text in wanted.items()),
            found.writes_globals,
        )

    def _compile(self, ending: str, flags: Sequence[str], output: str) -> bytes:
        (self._folder / "unit/unit.cpp").write_bytes((self._text + ending).encode())
        return self._invoke([*self._flags, *flags, "unit/unit.cpp"], output)

    def _invoke(self, arguments: Sequence[str], output: str) -> bytes:
        log = self._toolchain.run([*arguments, "-o", output], self._folder)
        if log is None and (self._folder / output).exists():
            return (self._folder / output).read_bytes()
        if log is None:
            raise CompileError(
                f"{self._toolchain.command[0]} wrote no output. Set CXX to g++ or clang++."
            )
        message = f"{self._source.name} did not compile for the host."
        if features := missing_features(log):
            message += (
                f" Host devices lack {'; '.join(features)}. Run it on a GPU, or give it another "
                "path under `#ifdef GA_HOST`."
            )
        raise CompileError(message, log)
