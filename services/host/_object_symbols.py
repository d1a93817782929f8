"""Reads what a source defines from its unoptimised object file.

Each function and variable has a section of its own there. ga_host.h marks kernels and constants
with an alignment, and relocations show which shared memory a kernel can reach.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Mapping
from typing import Any

import attrs
from elftools.elf.elffile import ELFFile

from ..compiler._reach import reachable

MARK = 8192  # More than any source aligns to by itself.
ALIAS_PREFIX = "ga_instance_"

_WRITABLE = 1
_RUNTIME_VARIABLES = ("_ZL9threadIdx", "_ZL8blockIdx", "_ZL8blockDim", "_ZL7gridDim", "_ZN2ga4host")
_GUARD = "_ZGV"
_ACTIVE_MASK = "_Z12__activemaskv"


@attrs.frozen
class KernelSymbol:
    """`bound` is its `__launch_bounds__`, or 0."""

    symbol: str
    bound: int
    static_shared_bytes: int


@attrs.frozen
class ObjectSymbols:
    """All by symbol.

    Attributes:
        variables: Those that are not const, functions' static variables included; with whether
            kernels may write each.
        dynamic_shared: The `extern __shared__` arrays.
        aliases: What each variable named with `ALIAS_PREFIX` points to.
    """

    kernels: tuple[KernelSymbol, ...]
    variables: dict[str, bool]
    uses_active_mask: bool
    dynamic_shared: tuple[str, ...]
    aliases: dict[str, str]


def read_symbols(object_file: bytes, bounds: Mapping[str, int]) -> ObjectSymbols:
    """`bounds` has the launch bounds, by symbol, that the object file does not show."""
    file = ELFFile(io.BytesIO(object_file))
    sections = list(file.iter_sections())
    symbols = list(next(s for s in sections if s["sh_type"] == "SHT_SYMTAB").iter_symbols())
    uses = {
        section["sh_info"]: {
            symbols[info >> 32]["st_shndx"]
            for _, info, _ in struct.iter_unpack("=QQq", section.data())
        }
        for section in sections
        if section["sh_type"] == "SHT_RELA" and not section.name.startswith(".rela.debug")
    }
    no_op_bytes = 1 if file["e_machine"] == "EM_X86_64" else 4

    kernels, dynamic_shared, aliases = [], [], {}
    variables: dict[str, bool] = {}
    shared: dict[int, int] = {}
    defined: dict[int, str] = {}
    for symbol in symbols:
        kind, place = symbol["st_info"]["type"], symbol["st_shndx"]
        if kind == "STT_TLS" and place == "SHN_UNDEF":
            dynamic_shared.append(symbol.name)
        if not isinstance(place, int) or not symbol["st_size"]:
            continue
        section = sections[place]
        marked = section["sh_addralign"] == MARK
        defined[place] = symbol.name
        if symbol.name.startswith(ALIAS_PREFIX):
            aliases[symbol.name] = place
        elif kind == "STT_FUNC" and marked:
            kernels.append(symbol)
        elif kind == "STT_TLS" and not symbol.name.startswith((*_RUNTIME_VARIABLES, _GUARD)):
            shared[place] = symbol["st_size"]
        elif kind == "STT_OBJECT" and _is_writable(section):
            variables[symbol.name] = not marked

    return ObjectSymbols(
        tuple(
            KernelSymbol(
                kernel.name,
                bounds.get(kernel.name, kernel["st_value"] // no_op_bytes),
                sum(shared.get(place, 0) for place in reachable([kernel["st_shndx"]], uses)),
            )
            for kernel in sorted(kernels, key=lambda kernel: kernel["st_shndx"])
        ),
        variables,
        _ACTIVE_MASK in defined.values(),
        tuple(dynamic_shared),
        {
            alias: defined[target]
            for alias, place in aliases.items()
            for target in uses.get(place, ())
            if target in defined
        },
    )


def _is_writable(section: Any) -> bool:
    return bool(section["sh_flags"] & _WRITABLE) and not section.name.startswith(".data.rel.ro")
