"""A function that is pickled once, and sent with many calls."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any


class Snapshot:
    """It is loaded as the function itself, and afresh for each call.

    Attributes:
        parts: A pickle, then copies of its out-of-band buffers.
    """

    def __init__(self, name: str, parts: Sequence[Any]) -> None:
        self.__qualname__ = name
        self.parts = parts[0], *(pickle.PickleBuffer(bytearray(part)) for part in parts[1:])

    def __reduce__(self) -> Any:
        return unpack, (self.parts,)


def unpack(parts: Sequence[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])
