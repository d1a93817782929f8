"""Checking a launch's arguments against its kernel's signature, and packing them.

These are the full rules. native/launcher.cpp packs the plain cases itself, and sends the rest here.
"""

from __future__ import annotations

import ctypes
import itertools
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import DTypeLike

from ...actors import LaunchError
from ..compiler._signature import CType, Parameter, Signature
from ._context._refusals import ErrorCode, about, shown
from ._context._work import READ, UPDATE
from ._memory import _dtypes, _foreign
from ._memory._buffer import Buffer
from ._memory._scalars import NUMBERS, pack_number

if TYPE_CHECKING:
    from ._context._context import DeviceContext

UNDECLARED = "?"
"""The type name of a parameter of loaded code, of which only the size is known."""

_VOID = CType("void", "void", 0, 1)
_ANY_POINTER = CType("void*", "pointer", 8, 8, _VOID)
_TILE_ALIGNMENT = 16
_CTYPES = (ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData)


def _address(value: int) -> int:
    if not 0 <= (address := operator.index(value)) < 2**64:
        raise ValueError(f"an address is from 0 to 2**64 - 1, not {address}")
    return address


@attrs.frozen
class RawPointer:
    """A device address to pass unchecked. Keeping that memory alive is up to you.

    The library cannot tell what such a launch touches, so it overlaps with no other work.
    """

    address: int = attrs.field(converter=_address, repr=hex)


@attrs.frozen(init=False)
class TileMem:
    """An argument for a `ga::Tile<T>` parameter: `n` elements of each block's shared memory."""

    dtype: np.dtype[Any]
    n: int

    def __init__(self, dtype: DTypeLike, n: int) -> None:
        if operator.index(n) < 0:
            raise ValueError(f"a tile has 0 or more elements, not {n}")
        self.__attrs_init__(_dtypes.as_dtype(dtype), operator.index(n))


def offsets_of(parameters: Sequence[Parameter]) -> list[int]:
    """Where each parameter starts among the packed arguments, and then where they end."""
    offsets, end = [], 0
    for parameter in parameters:
        offsets.append(_aligned(end, parameter.type.alignment))
        end = offsets[-1] + parameter.type.size
    return [*offsets, end]


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // max(alignment, 1)) * max(alignment, 1)


def subject(signature: Signature, index: int) -> str:
    name = signature.parameters[index].name
    return f"{signature}: argument {index + 1}" + (f", {name}," if name else "")


class Packer:
    """One launch's arguments. Without `checked`, only what cannot be packed at all is refused."""

    def __init__(
        self,
        context: DeviceContext,
        signature: Signature,
        offsets: Sequence[int],
        shared_bytes: int,
        checked: bool = True,
    ) -> None:
        self.params = bytearray(offsets[-1])
        self.uses: list[tuple[Buffer, int, int]] = []
        self.untracked = False
        self.shared_bytes = shared_bytes  # Tiles go after what the launch asked for itself.
        self._context, self._signature = context, signature
        self._offsets, self._checked = offsets, checked

    def pack_all(self, args: Sequence[object]) -> None:
        parameters = self._signature.parameters
        if len(args) != len(parameters):
            raise ErrorCode.COUNT(
                f"{self._signature} takes {len(parameters)} arguments, but was given {len(args)}. "
                "Pass one for each parameter; grid and block are keywords."
            )
        for index, value in enumerate(args):
            self.pack_one(index, value)
        if self._checked and any(parameter.restrict for parameter in parameters):
            self._check_restrict()

    def pack_one(self, index: int, value: object) -> None:
        try:
            self._pack(self._signature.parameters[index].type, value, self._offsets[index])
        except LaunchError as error:
            raise about(subject(self._signature, index), error) from error.__cause__

    def _put(self, at: int, data: bytes) -> None:
        self.params[at : at + len(data)] = data

    def _pack(self, ctype: CType, value: object, at: int) -> None:
        if ctype.category == "tile" or isinstance(value, TileMem):
            self._pack_tile(ctype, value, at)
        elif ctype.category == "pointer":
            self._pack_pointer(ctype, value, at)
        elif ctype.category in NUMBERS:
            self._put(at, pack_number(ctype, value))
        elif ctype.name.startswith(UNDECLARED):
            self._pack_undeclared(ctype, value, at)
        else:
            self._pack_aggregate(ctype, value, at)

    def _pack_pointer(self, ctype: CType, value: object, at: int) -> None:
        if value is None:
            return
        if not self._checked and isinstance(value, numbers.Integral):
            value = RawPointer(int(value))
        if isinstance(value, RawPointer):
            self._put(at, value.address.to_bytes(8, "little"))
            self.untracked = True
            return
        buffer = value if isinstance(value, Buffer) else _foreign.borrow(self._context, value)
        buffer._check_usable(self._context)
        element = ctype.element or _VOID
        if self._checked:
            check_pointee(ctype, buffer.dtype)
            if buffer._offset % max(element.alignment, 1):
                raise ErrorCode.MISALIGNED(
                    f"starts {buffer._offset % element.alignment} bytes past a multiple of "
                    f"{element.alignment}, the alignment of {element.name}. Slice it at one."
                )
            if buffer._origin is not None and buffer._origin.read_only and not ctype.const:
                raise ErrorCode.READ_ONLY(
                    f"is a read-only {buffer._origin.library} array, but {ctype.name} may write "
                    "it. Declare the parameter const, or pass a writable array."
                )
        self.uses.append((buffer, at, READ if ctype.const else UPDATE))
        self.untracked |= element.holds_pointers or element.category == "opaque"

    def _pack_tile(self, ctype: CType, value: object, at: int) -> None:
        element = ctype.element
        if ctype.category != "tile" or element is None:
            raise ErrorCode.TILE(
                f"is a TileMem, but is declared {ctype.name}. Declare it ga::Tile<T>."
            )
        if not isinstance(value, TileMem):
            raise ErrorCode.TILE(
                f"is {shown(value)}, but is declared {ctype.name}. "
                f'Pass TileMem("{_dtypes.wanted(element)}", n).'
            )
        nbytes = value.n * value.dtype.itemsize
        if self._checked and (not _dtypes.holds(element, value.dtype) or nbytes % element.size):
            raise ErrorCode.TILE(
                f"is a tile of {value.n} {_dtypes.name_of(value.dtype)}, but is declared "
                f"{ctype.name}. Make it whole elements of {_dtypes.wanted(element)}."
            )
        start = _aligned(self.shared_bytes, max(element.alignment, _TILE_ALIGNMENT))
        self.shared_bytes = start + nbytes
        if self.shared_bytes < 2**32:  # Otherwise the geometry's check refuses it.
            self._put(at, np.array([start, nbytes // element.size], np.uint32).tobytes())

    def _pack_aggregate(self, ctype: CType, value: object, at: int) -> None:
        if isinstance(value, complex):
            value = value.real, value.imag
        if ctype.category != "opaque" and (members := _members(ctype, value)) is not None:
            for name, offset, member, part in members:
                try:
                    self._pack(member, part, at + offset)
                except LaunchError as error:
                    raise about(f"in member {name},", error) from error.__cause__
            return
        layout, data = _layout_and_bytes(value)
        if data is None:
            raise ErrorCode.VALUE(
                f"is {shown(value)}, but is declared {ctype.name}. Pass a tuple of its "
                f"{ctype.count or len(ctype.fields)} members, a NumPy record or a ctypes value."
            )
        unlike = layout is not None and self._checked and not _dtypes.same_layout(ctype, layout)
        if len(data) != ctype.size or unlike:
            raise ErrorCode.DTYPE(
                f"is {len(data)} bytes of {getattr(layout, '__name__', layout)}, but {ctype.name} "
                f"is {ctype.size} bytes of {_dtypes.wanted(ctype)}. Give it that layout."
            )
        self._put(at, data)
        self.untracked |= ctype.holds_pointers or ctype.category == "opaque"

    def _pack_undeclared(self, ctype: CType, value: object, at: int) -> None:
        if isinstance(value, int | float | complex) and not isinstance(value, np.generic):
            raise ErrorCode.SIGNATURE(
                f"is {shown(value)}, and only the parameter's size, {ctype.size} bytes, is known. "
                "Pass a NumPy scalar, or declare the parameters: module.kernel(name, signature)."
            )
        is_array = isinstance(value, np.ndarray) and value.ndim > 0
        layout, data = (None, None) if is_array else _layout_and_bytes(value)
        if (size := 8 if data is None else len(data)) != ctype.size:
            raise ErrorCode.SIGNATURE(
                f"is {shown(value)}, of {size} bytes, but the kernel takes {ctype.size} there. "
                "Pass a value of that size."
            )
        if data is None:
            self._pack_pointer(_ANY_POINTER, value, at)
        else:
            self._put(at, data)
            is_float = isinstance(layout, np.dtype) and layout.kind in "fc"
            self.untracked |= size >= 8 and not is_float  # It may be an address.

    def _check_restrict(self) -> None:
        starts = {offset: index for index, offset in enumerate(self._offsets[:-1])}
        parameters = self._signature.parameters
        direct = [(starts[at], buffer, access) for buffer, at, access in self.uses if at in starts]
        for (i, a, use_a), (j, b, use_b) in itertools.combinations(direct, 2):
            restricted = parameters[i].restrict or parameters[j].restrict
            if restricted and UPDATE in (use_a, use_b) and a._aliases(b):
                raise ErrorCode.RESTRICT(
                    f"{subject(self._signature, j)} overlaps argument {i + 1}, "
                    f"{parameters[i].name}; one is written and one is __restrict__. "
                    "Pass separate memory, or drop __restrict__."
                )


def check_pointee(pointer: CType, dtype: np.dtype[Any]) -> None:
    element = pointer.element or _VOID
    if not _dtypes.holds(element, dtype):
        c_name = _dtypes.c_name_of(dtype)
        other = (
            f"declare the parameter {'const ' * pointer.const}{c_name}*" if c_name else "view it so"
        )
        raise ErrorCode.DTYPE(
            f"is a {_dtypes.name_of(dtype)} buffer. Upload it as {_dtypes.wanted(element)}, "
            f"or {other}."
        )


def _members(ctype: CType, value: object) -> list[tuple[str, int, CType, object]] | None:
    """A sequence or mapping, paired with the members that it is for. None for anything else."""
    if ctype.category == "array" and ctype.element is not None:
        slots = [(str(i), i * ctype.element.size, ctype.element) for i in range(ctype.count)]
    else:
        slots = [(field.name, field.offset, field.type) for field in ctype.fields]
    if isinstance(value, Mapping) and value.keys() == {name for name, _, _ in slots}:
        value = [value[name] for name, _, _ in slots]
    elif isinstance(value, np.ndarray) and value.ndim and value.dtype.fields is None:
        value = list(value)
    if not isinstance(value, tuple | list) or len(value) != len(slots):
        return None
    return [(*entry, part) for entry, part in zip(slots, value, strict=True)]


def _layout_and_bytes(value: object) -> tuple[np.dtype[Any] | type | None, bytes | None]:
    if isinstance(value, bytes):
        return None, value
    if isinstance(value, _CTYPES):
        return type(value), bytes(value)
    if isinstance(value, np.generic | np.ndarray) and value.size == 1 and not value.dtype.hasobject:
        return value.dtype, value.tobytes()
    return None, None
