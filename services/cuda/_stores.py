"""Which pointers a kernel may store through, by following its registers in PTX.

The order of instructions is ignored, and a pointer that is saved to memory or passed to a function
counts as stored through. So this errs only towards too many. A store is known, not just possible,
where its address is the pointer plus an offset.
"""

from __future__ import annotations

import collections
import re

import attrs

from ..compiler._reach import reachable
from ..compiler._signature import CType, Signature

_LINE_NUMBER = re.compile(r"\.loc\s.*")  # The one directive in a body that has no semicolon.
# Any braces, labels and predicate; then the opcode, the first operand, and the others.
_INSTRUCTION = re.compile(
    r"(?:[\s{}]|[\w$]+\s*:(?!:)|@!?[\w%$]+)*+([a-z][\w.:]*)\s*(\{[^}]*\}|[^,]*)(.*)", re.DOTALL
)
_NAME = re.compile(r"(?<![\w.])[%$a-zA-Z_][\w$]*")
_PARAMETER = re.compile(r"\[[\w$]+_param_(\d+)(?:\+(\d+))?\]")
# What these give is data or a truth value, and no address that came from their operands.
_GIVES_DATA = re.compile(r"ldu?\..*(global|shared|const)|wmma\.load|tex|tld4|setp|.*prefetch")
# These give the address that they were given, perhaps with an offset added.
_KEEPS_ADDRESS = re.compile(r"(mov|cvta|add|mad|selp)\.")
_NEGATES = re.compile(r"(sub|neg|not)\.")
_STORES = re.compile(r"(st|atom|red|wmma\.store)\.(?!param)")
_ADDRESS = re.compile(r"\[([^]]*)")

_Origin = str | tuple[int, int]
"""A register, a symbol, or a parameter's index and an offset in it."""


def mark_stores(kernel: Signature, body: str) -> Signature:
    """Set each parameter's `may_write_const`, `only_read` and `used_as`, by `_ptx.bodies`."""
    (origins, bases, negated), parameters = _origins_of_stores(body), list(kernel.parameters)
    # In `out[end - p]`, `end` is added to the address without being its base.
    if any(isinstance(o, tuple) and parameters[o[0]].type.holds_pointers for o in negated):
        bases = set()
    places = [origin for origin in origins if isinstance(origin, tuple)]
    for index, parameter in enumerate(parameters):
        ctype, offsets = parameter.type, [offset for n, offset in places if n == index]
        if f"{kernel.symbol}_param_{index}" in origins:  # Its address, so any part of it.
            written, only_read = ctype.holds_const_pointers, False
        else:
            written = any(_is_const_pointer(ctype, offset) for offset in offsets)
            only_read = ctype.category == "pointer" and not (ctype.const or offsets)
            written |= only_read and f"{kernel.symbol}_param_{index}]" not in body
        for offset in offsets:
            if (index, offset) in bases:
                ctype = _without_const(ctype, offset)
        used_as = None if ctype == parameter.type else ctype
        parameters[index] = attrs.evolve(
            parameter, may_write_const=written, only_read=only_read, used_as=used_as
        )
    return attrs.evolve(kernel, parameters=tuple(parameters))


def _origins_of_stores(body: str) -> tuple[set[_Origin], ...]:
    """All that a store's address, a stored value or a call's argument may derive from.

    Then what a store's address is only offset from, and what a subtracted value is.
    """
    bases: dict[_Origin, list[_Origin]] = collections.defaultdict(list)
    addresses: set[_Origin] = set()
    negated: set[_Origin] = set()
    sources: dict[_Origin, list[_Origin]] = collections.defaultdict(list)
    found: set[_Origin] = set()
    for statement in _LINE_NUMBER.sub("", body).split(";"):
        if not (match := _INSTRUCTION.match(statement)) or _GIVES_DATA.match(opcode := match[1]):
            continue
        first, others = _NAME.findall(match[2]), _NAME.findall(match[3])
        if opcode.startswith("ld.param") and (place := _PARAMETER.search(match[3])):
            width = int(re.findall(r"\d+", opcode)[-1]) // 8
            for n, register in enumerate(first):
                origin = int(place[1]), int(place[2] or 0) + n * width
                sources[register].append(origin)
                bases[register].append(origin)
        elif opcode.startswith("cp."):
            found.update(first)
        elif opcode.startswith("call") or ("[" in statement and not opcode.startswith("ld")):
            found.update(first, others)
            if _STORES.match(opcode) and (address := _ADDRESS.search(statement)):
                addresses.update(_NAME.findall(address[1]))
        else:
            for register in first:
                sources[register] += others
                bases[register] += others if _KEEPS_ADDRESS.match(opcode) else ()
            negated.update(others[-1:] if _NEGATES.match(opcode) else ())
    return (
        reachable(found, sources),
        reachable(addresses, bases),
        reachable(negated, bases),
    )


def _without_const(ctype: CType, offset: int) -> CType:
    """With the pointer at this offset made writable, unless it is one of an array's."""
    if not (ctype.holds_const_pointers and 0 <= offset < ctype.size):
        return ctype
    fields = (attrs.evolve(f, type=_without_const(f.type, offset - f.offset)) for f in ctype.fields)
    return attrs.evolve(ctype, const=False, fields=tuple(fields))


def _is_const_pointer(ctype: CType, offset: int) -> bool:
    """Whether the byte at this offset belongs to one."""
    if not (ctype.holds_const_pointers and 0 <= offset < ctype.size):
        return False
    if ctype.category == "array" and ctype.element:
        return _is_const_pointer(ctype.element, offset % ctype.element.size)
    members = (_is_const_pointer(field.type, offset - field.offset) for field in ctype.fields)
    return ctype.category == "pointer" or any(members)
