"""Writes the C++ that shows a module's kernels and variables to the runtime."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from gpuactors import _host

from ..compiler._names import opening_bracket, readable
from ..compiler._signature import Signature
from ._object_symbols import KernelSymbol, ObjectSymbols

TABLE_NAME = "<table of kernels>"


def module_table(
    found: ObjectSymbols,
    variables: Iterable[str],
    qualified: Mapping[str, str],
    declared: Iterable[Signature] = (),
) -> str:
    """To follow the source.

    An `extern "C"` symbol shows neither namespace nor parameters. `qualified` gives the first. The
    compiler deduces the second, except for the kernels in `declared`.
    """
    spelled = {k.symbol: f"({', '.join(p.type.name for p in k.parameters)})" for k in declared}
    kernel_rows = "".join(_kernel_row(kernel, qualified, spelled) for kernel in found.kernels)
    variable_rows = ""
    for symbol in variables:
        name = qualified.get(symbol) or readable(symbol)
        variable_rows += f'{{"{symbol}", __builtin_addressof(::{name}), sizeof(::{name})}},\n'
    return (
        f'#line 1 "{TABLE_NAME}"\n'
        f"static const ::ga::host::KernelEntry ga_kernels[] = {{\n{kernel_rows}{{}}}};\n"
        f"static const ::ga::host::VariableEntry ga_variables[] = {{\n{variable_rows}{{}}}};\n"
        'extern "C" __attribute__((visibility("default"), used))\n'
        "const ::ga::host::Module ga_module_v1 = {ga_kernels, ga_variables};\n"
        + _dynamic_shared(found.dynamic_shared)
    )


def _kernel_row(
    kernel: KernelSymbol, qualified: Mapping[str, str], spelled: Mapping[str, str]
) -> str:
    symbol = kernel.symbol
    if symbol.startswith("_Z"):
        name, parameters = _split(re.sub(r"\brestrict\b", "", readable(symbol)))
    else:
        name, parameters = qualified.get(symbol, symbol), spelled.get(symbol, "")
    select = f"static_cast<void (*){parameters}>" if parameters else "::ga::host::ga_kernel"
    entry = f"::ga::host::Entry<{select}(&::{name})>"
    threads = min(kernel.bound or _host.MAX_THREADS, _host.MAX_THREADS)
    return (
        f'{{"{symbol}", {entry}::ga_run, {entry}::ga_sizes, '
        f"{threads}, {kernel.static_shared_bytes}}},\n"
    )


def _split(declaration: str) -> tuple[str, str]:
    """The name and the parameter list of `void ns::scale<float>(float*, int)`."""
    opening, start, depth = opening_bracket(declaration), 0, 0
    for index in reversed(range(opening)):
        depth += {">": 1, "<": -1}.get(declaration[index], 0)
        if depth == 0 and declaration[index] == " ":
            start = index + 1
            break
    return declaration[start:opening], declaration[opening:]


def _dynamic_shared(symbols: tuple[str, ...]) -> str:
    """One thread-local area under every name. C++ cannot name an array declared in a function."""
    if not symbols:
        return ""
    lines = [
        '.pushsection .tbss,\\"awT\\",%nobits',
        ".balign 1024",
        *(f".type {symbol},%tls_object\\n{symbol}:" for symbol in symbols),
        f".zero {_host.MAX_SHARED_BYTES}",
        ".popsection",
    ]
    return '__asm__("' + "\\n".join(lines) + '");\n'
