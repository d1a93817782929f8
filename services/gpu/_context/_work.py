"""A command while it is being put together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpuactors._native import Step

from ._refusals import ErrorCode

if TYPE_CHECKING:
    from .._memory._buffer import Buffer
    from ._context import DeviceContext

# As in native/command.h and native/memory.h.
LAUNCH, LOOP, ALLOCATE, COPY, FILL, UPLOAD, DOWNLOAD, TOUCH, FREE, FENCE = range(10)
READ, UPDATE, OVERWRITE = range(3)
OWNED, MODULE, FOREIGN = range(3)

Uses = Sequence[tuple["Buffer", int, int]]


def make_step(context: DeviceContext, kind: int, uses: Uses, **details: Any) -> Step:
    try:
        return Step(context.client, kind, uses, **details)
    except KeyError:
        raise freed() from None


def freed() -> Exception:
    return ErrorCode.FREED(
        "a buffer that this uses has been freed. Free it only after its last use."
    )


class Work:
    """Steps for one device, to be sent as one command."""

    __slots__ = ("borrows", "buffers", "context", "keep", "replayed", "steps", "timed")

    def __init__(self, context: DeviceContext) -> None:
        self.context = context
        self.steps: list[Step] = []
        self.buffers: list[Buffer] = []  # Any of them may be shared with another library.
        self.keep: list[object] = []  # Alive until the device is done.
        self.borrows = False  # Whether it will read an array of the caller's.
        self.replayed = self.timed = False

    def add(self, kind: int, *uses: tuple[Buffer, int], **details: Any) -> Step:
        step = make_step(self.context, kind, [(buffer, -1, how) for buffer, how in uses], **details)
        self.steps.append(step)
        self.buffers += [buffer for buffer, _ in uses]
        return step
