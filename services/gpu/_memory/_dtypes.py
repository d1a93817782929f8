"""How NumPy's and ctypes' types correspond to C++ types."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import numbers
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuactors._native import DataType, set_known

from ...compiler._signature import MAX_DEPTH, Category, CType
from ...frameworks._tensors import is_torch

DType = np.dtype[Any]
Leaf = tuple[int, str, int]  # Offset, category and size of one number inside a value.

STORED_BFLOAT16: DType = np.dtype([("bfloat16", "u2")])
"""What bfloat16 arrays that were saved from the first release have in its place."""

_CATEGORIES: dict[str, Category] = {"b": "bool", "i": "int", "u": "uint", "f": "float"}
_KINDS = {category: kind for kind, category in _CATEGORIES.items()}
_C_NAMES = {
    **{"bool": "bool", "int8": "signed char", "uint8": "unsigned char", "int16": "short"},
    **{"uint16": "unsigned short", "int32": "int", "uint32": "unsigned", "int64": "long long"},
    **{"uint64": "unsigned long long", "float16": "__half", "bfloat16": "__nv_bfloat16"},
    **{"float32": "float", "float64": "double", "complex64": "float2", "complex128": "double2"},
}
# NumPy visits every member, at every level, to hash, compare or print a record.
_MAX_MEMBERS = 65_536
CATEGORIES = (*typing.get_args(Category), "undeclared")
"""In the order of native/numbers.h."""
_FLOAT8 = "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"
DLPACK_KINDS = {
    **{"i": 0, "u": 1, "f": 2, "bfloat16": 4, "c": 5, "b": 6},
    **{f"float8_{name}": code for code, name in enumerate(_FLOAT8, 7)},
}
"""DLPack's codes, by NumPy's kind or by ml_dtypes' name."""
_data_types: dict[object, DataType] = {}
_numbers: dict[DType, int] = {}
_next_number = itertools.count()


def as_dtype(dtype: DTypeLike) -> DType:
    """A dtype that a buffer can have."""
    if dtype is None:
        raise TypeError('a dtype is needed, such as "float32"')
    if is_torch(dtype, "dtype"):
        dtype = str(dtype).removeprefix("torch.")
    try:
        found = np.dtype(dtype)
    except TypeError:
        import ml_dtypes  # noqa: F401  It teaches NumPy more names, and takes long to import.

        found = np.dtype(dtype)
    if found.fields is not None:
        _check_depth(found)
        if found == STORED_BFLOAT16:
            return as_dtype("bfloat16")
    if found.hasobject or not found.itemsize or found.subdtype:
        raise TypeError(f"a buffer cannot hold {found}. Use numbers, or records of numbers.")
    return found if found.isnative else found.newbyteorder("=")


def _check_depth(record: DType) -> None:
    level = [record]
    for _ in range(MAX_DEPTH + 1):
        members = (field[0].base for dtype in level for field in (dtype.fields or {}).values())
        if not (level := list({id(member): member for member in members}.values())):
            return
    raise TypeError(
        f"a buffer cannot hold records nested more than {MAX_DEPTH} levels deep. Flatten the dtype."
    )


def data_type(dtype_like: DTypeLike) -> DataType:
    """A dtype as native code knows it, which asks here for each name that it has not met."""
    dtype = as_dtype(dtype_like)
    number = _numbers.get(dtype)
    number = _numbers.setdefault(dtype, next(_next_number)) if number is None else number
    element = number_type(dtype)
    made = DataType(
        dtype, number, dtype.itemsize, CATEGORIES.index(element.category if element else "void")
    )
    # Records that are equal may still differ, in their alignment or titles.
    if (
        dtype.names is None
        and dtype.metadata is None
        and (isinstance(dtype_like, str | type | np.dtype) or is_torch(dtype_like, "dtype"))
    ):
        _data_types.setdefault(dtype_like, made)
        _data_types.setdefault(dtype, made)  # As an array that is written to it will name it.
    return made


def dlpack_dtype(code: int, bits: int) -> DType:
    kind = next((kind for kind, known in DLPACK_KINDS.items() if known == code), "V")
    if len(kind) > 1:
        return as_dtype(kind)
    try:
        return np.dtype(f"{kind}{max(bits // 8, 1)}")
    except TypeError:  # Such as a 32-bit complex. Only its size can be checked.
        return np.dtype(f"V{bits // 8}")


def kind_of(dtype: DType) -> str:
    """As `dtype.kind`, which does not tell for ml_dtypes' numbers."""
    if dtype.isbuiltin != 2:
        return dtype.kind
    kinds = {"int": "i", "uint": "u", "float": "f", "bfloat": "f"}
    return next((kind for stem, kind in kinds.items() if dtype.name.startswith(stem)), "V")


@functools.lru_cache  # Naming a dtype costs NumPy more than the rest of a fill.
def number_type(dtype: DType) -> CType | None:
    """The type that one element is packed as, if it is a plain number."""
    name = str(dtype)
    category: Category | None = "bfloat" if name == "bfloat16" else None
    if dtype.isbuiltin != 2:
        category = _CATEGORIES.get(dtype.kind, category)
    return CType(name, category, dtype.itemsize, 1) if category and dtype.itemsize <= 8 else None


def c_name_of(dtype: DType) -> str | None:
    return _C_NAMES.get(str(dtype))


@functools.lru_cache(maxsize=1024)
def dtype_of(ctype: CType) -> DType | None:
    """The dtype with the same layout, or None. For an array, that of one element."""
    element = ctype.element
    if ctype.category in _KINDS and ctype.size <= 8:
        return np.dtype(f"{_KINDS[ctype.category]}{ctype.size}")
    if ctype.category == "bfloat":
        return as_dtype("bfloat16")
    if ctype.category == "pointer":
        return np.dtype("uint64")
    if ctype.category == "array" and element is not None:
        return dtype_of(element)
    if ctype.member_count > _MAX_MEMBERS:
        return None
    formats = [dtype_of(field.type) for field in ctype.fields]
    if not formats or any(format is None for format in formats):
        return None
    layout: Any = {
        "names": [field.name or f"f{index}" for index, field in enumerate(ctype.fields)],
        "formats": [
            (f, shape_of(field.type)) for f, field in zip(formats, ctype.fields, strict=True)
        ],
        "offsets": [field.offset for field in ctype.fields],
        "itemsize": ctype.size,
    }
    try:
        record: DType = np.dtype(layout)
    except ValueError:  # A base's member and the struct's own may share a name.
        return None
    return record


def overlap(members: Iterable[tuple[int, int]]) -> bool:
    """Whether members with these offsets and sizes share bytes, as a union's do."""
    return any(a + size > b for (a, size), (b, _) in itertools.pairwise(sorted(members)))


def is_union(ctype: CType) -> bool:
    return overlap((field.offset, field.type.size) for field in ctype.fields)


def shape_of(ctype: CType) -> tuple[int, ...]:
    if ctype.category == "array" and ctype.element is not None:
        return ctype.count, *shape_of(ctype.element)
    return ()


def wanted(ctype: CType) -> str:
    """The dtype that a C++ type asks for, in words."""
    dtype = dtype_of(ctype.element if ctype.category == "struct" and ctype.element else ctype)
    return f"{ctype.size}-byte records" if dtype is None else str(dtype)


@functools.lru_cache(maxsize=4096)
def holds(ctype: CType, dtype: DType) -> bool:
    """Whether memory of this dtype may be read as elements of that C++ type."""
    if ctype.category == "void" or not ctype.size:
        return True
    if ctype.category in ("array", "struct") and ctype.element and holds(ctype.element, dtype):
        return True  # A float4* or float(*)[4] over plain floats.
    return same_layout(ctype, dtype)


def same_layout(ctype: CType, layout: DType | type) -> bool:
    """Whether a dtype or a ctypes type has the same numbers in the same places."""
    size = layout.itemsize if isinstance(layout, np.dtype) else ctypes.sizeof(layout)
    if size != ctype.size:
        return False
    if isinstance(layout, np.dtype):
        if (
            ctype.category == "struct"
            and (derived := dtype_of(ctype)) is not None
            and layout == derived
        ):
            return True  # Without listing the elements of its arrays.
        given = set(_dtype_leaves(layout, 0))
    else:
        given = set(_ctypes_leaves(layout, 0, set()))
    if _is_reordered(ctype, layout, set()):
        return False
    leaves = set(_c_leaves(ctype, 0, set()))
    if any(category == "opaque" for _, category, _ in leaves):
        return True
    # An address or a plain char is as good signed as unsigned.
    loose = {(offset, width) for offset, category, width in leaves if category == "bits"}
    given = {(o, "bits" if (o, w) in loose and c in ("int", "uint") else c, w) for o, c, w in given}
    has_union = len({offset for offset, _, _ in leaves}) < len(leaves)
    return given == leaves or (has_union and given <= leaves)


def _is_reordered(ctype: CType, layout: Any, seen: set[tuple[CType, int]]) -> bool:
    """Whether it has, at any depth, the same members in another order."""
    while ctype.category == "array" and ctype.element is not None:
        ctype = ctype.element
    if isinstance(layout, np.dtype):
        members = {name: field[:2] for name, field in (layout.base.fields or {}).items()}
    else:
        while issubclass(layout, ctypes.Array):
            layout = layout._type_
        fields = getattr(layout, "_fields_", ())
        members = {name: (kind, getattr(layout, name).offset) for name, kind, *_ in fields}
    if (ctype, id(layout)) in seen or {field.name for field in ctype.fields} != members.keys():
        return False
    seen.add((ctype, id(layout)))
    return any(
        field.offset != members[field.name][1]
        or _is_reordered(field.type, members[field.name][0], seen)
        for field in ctype.fields
    )


def _c_leaves(ctype: CType, start: int, seen: set[tuple[CType, int]]) -> Iterator[Leaf]:
    """`seen` has the records visited, by offset: nested unions reach one by many paths."""
    if ctype.category == "array" and ctype.element is not None:
        for index in range(ctype.count):
            yield from _c_leaves(ctype.element, start + index * ctype.element.size, seen)
    elif ctype.category == "struct":
        if (ctype, start) in seen:
            return
        seen.add((ctype, start))
        for field in ctype.fields:
            yield from _c_leaves(field.type, start + field.offset, seen)
    else:
        loose = ctype.category == "pointer" or ctype.name.removeprefix("const ") == "char"
        yield start, "bits" if loose else ctype.category, ctype.size


def _dtype_leaves(dtype: DType, start: int) -> Iterator[Leaf]:
    if dtype.isbuiltin == 2 and dtype.name == "bfloat16":
        yield start, "bfloat", 2
    elif dtype.fields is not None:
        for field in dtype.fields.values():
            yield from _dtype_leaves(field[0], start + field[1])
    elif dtype.subdtype is not None:
        base, shape = dtype.subdtype
        for index in range(math.prod(shape)):
            yield from _dtype_leaves(base, start + index * base.itemsize)
    elif dtype.kind == "c":
        yield from _dtype_leaves(np.dtype((np.empty(0, dtype).real.dtype, 2)), start)
    elif dtype.kind == "S":
        yield from ((start + index, "int", 1) for index in range(dtype.itemsize))
    else:
        known = dtype.isnative and dtype.kind in _CATEGORIES and dtype.isbuiltin != 2
        yield start, _CATEGORIES[dtype.kind] if known else dtype.str, dtype.itemsize


def _ctypes_leaves(kind: Any, start: int, seen: set[tuple[type, int]]) -> Iterator[Leaf]:
    if issubclass(kind, ctypes.Structure | ctypes.Union):
        if (kind, start) in seen:
            return
        seen.add((kind, start))
        for base in reversed(kind.__mro__):
            for name, member, *_ in vars(base).get("_fields_", ()):
                yield from _ctypes_leaves(member, start + getattr(kind, name).offset, seen)
    elif issubclass(kind, ctypes.Array):
        element: Any = kind._type_
        for index in range(kind._length_):
            yield from _ctypes_leaves(element, start + index * ctypes.sizeof(element), seen)
    elif issubclass(kind, ctypes._Pointer | ctypes.c_void_p | ctypes.c_char_p):
        yield start, "uint", ctypes.sizeof(kind)
    else:
        yield from _dtype_leaves(np.dtype(kind), start)


set_known(
    ndarray=np.ndarray,
    numpy_scalar=np.generic,
    numpy_integer=np.integer,
    numpy_floating=np.floating,
    numpy_bool=np.bool_,
    ctypes_number=ctypes._SimpleCData,
    ctypes_data=ctypes.Structure.__base__,
    integral=numbers.Integral,
    real=numbers.Real,
    mapping=Mapping,
    data_types=_data_types,
    find_data_type=data_type,
    find_dlpack_type=lambda code, bits: data_type(dlpack_dtype(code, bits)),
)
