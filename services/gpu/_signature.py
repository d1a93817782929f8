"""What the compiler says of a module: its kernels, their parameters and its variables."""

from __future__ import annotations

from typing import Literal

import attrs

Category = Literal[
    "void", "bool", "int", "uint", "float", "bfloat", "pointer", "array", "struct", "tile", "opaque"
]


@attrs.frozen
class CType:
    """A C++ type, with typedefs resolved. An enum is its integer, and `__half` a 2-byte float.

    Attributes:
        name: As a programmer would write it, without top-level qualifiers: `const float*`.
        element: What a pointer points to, or what an array or `ga::Tile` holds. A vector type such
            as `float4` is a struct that also has `element` and `count`.
        fields: A struct's members, those of its bases included. A union's overlap.
        const: Whether a pointer's or a tile's element is const.

    An `opaque` type has a size and nothing else that can be checked: a struct with bit fields, or
    one that is only declared (size 0).
    """

    name: str
    category: Category
    size: int
    alignment: int
    element: CType | None = None
    count: int = 0
    fields: tuple[Field, ...] = ()
    const: bool = False

    @property
    def holds_pointers(self) -> bool:
        """Whether a value of this type can lead a kernel to other memory."""
        if self.category == "array" and self.element is not None:
            return self.element.holds_pointers
        return self.category == "pointer" or any(f.type.holds_pointers for f in self.fields)


@attrs.frozen
class Field:
    name: str
    offset: int
    type: CType


@attrs.frozen
class Parameter:
    """`name` is empty if the source gives none."""

    name: str
    type: CType
    restrict: bool = False

    def __str__(self) -> str:
        words = (self.type.name, "__restrict__" if self.restrict else "", self.name)
        return " ".join(word for word in words if word)


@attrs.frozen
class Signature:
    """A kernel. `name` is qualified, as in `ns::scale<float>`; `symbol` is what a module loads."""

    name: str
    symbol: str
    parameters: tuple[Parameter, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"


@attrs.frozen
class Variable:
    """A `__device__` or `__constant__` variable at namespace scope."""

    name: str
    symbol: str
    type: CType


@attrs.frozen
class Image:
    """Compiled code, ready to load on the backend that made it.

    Attributes:
        aliases: The symbol of each `instantiate` expression, keyed as the user wrote it.
        writes_globals: Whether kernels may write memory of the module itself, by a `__device__`
            variable or a function's static one. If so, its launches never overlap.
    """

    code: bytes = attrs.field(repr=False)
    kernels: tuple[Signature, ...]
    variables: tuple[Variable, ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()
    writes_globals: bool = False
