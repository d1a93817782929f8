"""The two builds of a source.

The first is never run: it shows which kernels and variables there are, and their types. The second
is optimised, with each kernel inlined into its loop over threads.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from ...actors import CompileError
from ..compiler._dwarf import read_debug_info
from ..compiler._names import source_name
from ..compiler._process import run_compiler
from ..compiler._signature import Image
from ..compiler._source import Source, encode
from . import _stack, _stores
from ._clang import launch_bounds, suggested_names
from ._entries import TABLE_NAME, module_table
from ._forwarding_headers import write_forwarding_headers
from ._object_symbols import ALIAS_PREFIX, MARK, ObjectSymbols, read_symbols
from ._options import translate
from ._toolchain import REMEDY, Toolchain
from ._unsupported import advice

MAX_STATIC_SHARED_BYTES = 48 * 1024

_HERE = Path(__file__).parent
_OUR_HEADERS = (_HERE / "include", _HERE.parent / "compiler" / "include")
_COMMON = (
    *("-fPIC", "-pipe", "-Wno-narrowing", "-fdiagnostics-color=never"),
    *("-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-U_FORTIFY_SOURCE"),
    # Kernels pun types and overflow integers, and a GPU lets them. printf is ga_host.h's.
    *("-fno-strict-aliasing", "-fwrapv", "-fno-math-errno", "-fno-builtin-printf"),
)
_FIRST = (
    "-O0",
    *("-Wunused-variable", "-Wno-attributes"),  # Its warnings are the module's log.
    "-ffunction-sections",
    "-fdata-sections",
    "-DGA_FIRST_BUILD",
    f"-DGA_MARK={MARK}",
)
_FIRST_LINK = ("-shared", "-nostdlib", "-Wl,--noinhibit-exec,--defsym=__dso_handle=0")
_FINAL = ("-c", "-O2", "-fvisibility=hidden", *_stack.REPORT_FLAGS)
_FINAL_LINK = ("-shared", "-s", "-Wl,-z,defs,-Bsymbolic,--as-needed", *_stack.LINK_FLAGS)
_GCC = ("-fmax-errors=20", "-fno-extern-tls-init", "-fno-gnu-unique")
# Inlined into itself, a function with a frame that fits could get one that does not.
_GCC_FINAL = (
    "-fwhole-program",
    "--param=max-inline-recursive-depth=0",
    "--param=max-inline-recursive-depth-auto=0",
)
# `__activemask` tells branches apart by call stacks, which an optimiser would merge and split.
_WITH_CALL_PATHS = ("-O0", "-fno-omit-frame-pointer", "-DGA_CALL_PATHS")
_CLANG = ("-Wno-register", "-fstandalone-debug")


class Build:
    """One compile, in a `build_folder`."""

    def __init__(self, source: Source, toolchain: Toolchain, folder: Path) -> None:
        standard, preamble = translate(source)
        self._source = source
        self._toolchain = toolchain
        self._folder = folder
        self._flags = [
            f"-std={standard}",
            *_COMMON,
            *(_CLANG if toolchain.is_clang else _GCC),
            *(f"-I{path}" for path in source.include_dirs),
            *(f"-isystem{path}" for path in (*_OUR_HEADERS, "forwarding")),
        ]
        self._logs: dict[str, str] = {}  # By the file that the step wrote.
        implied = "#include <ga_implied.h>\n" if source.implied else ""
        # The spare line ends a stray backslash at the end of the source.
        self._text = (
            f'#include <ga_host.h>\n{implied}#line 1 "<options>"\n{preamble}'
            f'#line 1 "{source.name}"\n{source.text}\n'
        )
        write_forwarding_headers(folder / "forwarding")

    def run(self) -> Image:
        wanted = {f"{ALIAS_PREFIX}{n}": text for n, text in enumerate(self._source.instantiate)}
        found = self._find_symbols(wanted)
        info = read_debug_info(self._invoke([*_FIRST_LINK, "first.o"], "read_symbols.so"))
        kernels = tuple(info.kernel(kernel.symbol) for kernel in found.kernels)
        variables = tuple(
            attrs.evolve(variable, writable=writable)
            for symbol, writable in found.variables.items()
            if (variable := info.variable(symbol))
        )

        symbols, names = [variable.symbol for variable in variables], info.namespaced
        try:
            code = self._optimise(found, module_table(found, symbols, names))
        except CompileError as error:
            if TABLE_NAME not in error.log:
                raise
            # An `extern "C"` kernel shares its name with a function, or Clang hid its namespace.
            names |= suggested_names(error.log)
            code = self._optimise(found, module_table(found, symbols, names, kernels))
        log = self._logs["module.o"]
        kernels = tuple(_stores.mark_stores(kernels, self._source, log, self._folder))
        aliases = tuple((text, found.aliases[alias]) for alias, text in wanted.items())
        writes_globals = any(found.variables.values())
        return Image(code, kernels, variables, aliases, writes_globals, self._logs["first.o"])

    def _optimise(self, found: ObjectSymbols, table: str) -> bytes:
        flags: tuple[str, ...] = _FINAL if self._toolchain.is_clang else _FINAL + _GCC_FINAL
        flags += _stores.report_flags(self._toolchain)
        if found.uses_active_mask:
            flags += _WITH_CALL_PATHS
        try:
            self._compile(table, flags + _stack.CHECK_FLAGS, "module.o")
        except CompileError as error:
            if _stack.UNCHECKABLE not in error.log:
                raise
            self._compile(table, flags, "module.o")
        for report in self._folder.glob("*.su"):
            _stack.check_frames(report.read_text("utf-8", "replace"), self._source.name)
        # Linked separately: given -fsplit-stack, the compiler would link its own runtime for it.
        return self._invoke([*_FINAL_LINK, "module.o"], "module.so")

    def _find_symbols(self, wanted: Mapping[str, str]) -> ObjectSymbols:
        instances = "".join(
            f'#line {line} "<instantiate>"\nextern "C" {{ auto* {alias} = {expression}; }}\n'
            for line, (alias, expression) in enumerate(wanted.items(), 1)
        )
        object_file = self._compile(instances, ["-c", "-g", "-MD", *_FIRST], "first.o")
        bounds = {}
        if self._toolchain.is_clang:
            llvm_ir = self._compile(instances, ["-S", "-emit-llvm", *_FIRST], "first.ll")
            bounds = launch_bounds(llvm_ir.decode(errors="replace"))
        found = read_symbols(object_file, bounds)

        for kernel in found.kernels:
            if kernel.static_shared_bytes > MAX_STATIC_SHARED_BYTES:
                raise CompileError(
                    f"{source_name(kernel.symbol)} in {self._source.name} has "
                    f"{kernel.static_shared_bytes} bytes of __shared__ variables, and a GPU allows "
                    f"{MAX_STATIC_SHARED_BYTES}. Use `extern __shared__` or ga::Tile for more."
                )
        for alias, expression in wanted.items():
            if alias not in found.aliases:
                raise CompileError(
                    f"{expression!r} names nothing that {self._source.name} defines. Give "
                    "`instantiate` a template kernel with its arguments, such as 'scale<float>'."
                )
        return found

    def _compile(self, ending: str, flags: Sequence[str], output: str) -> bytes:
        (self._folder / "unit/unit.cpp").write_bytes(encode(self._text + ending))
        return self._invoke([*self._flags, *flags, "unit/unit.cpp"], output)

    def _invoke(self, arguments: Sequence[str], output: str) -> bytes:
        command = self._toolchain.command
        result = run_compiler([*command, *arguments, "-o", output], self._folder, REMEDY)
        log = result.stdout.strip()
        if result.returncode:
            log = log or f"{command[0]} ended with status {result.returncode}"
            raise CompileError(
                f"{self._source.name} did not compile for the host.{advice(log)}", log
            )
        if not (self._folder / output).exists():
            raise CompileError(f"{command[0]} wrote no output. Set CXX to g++ or clang++.")
        self._logs[output] = log
        return (self._folder / output).read_bytes()
