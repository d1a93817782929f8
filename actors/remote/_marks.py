"""Shared memory with a row for each call in the child: has it started, and is it cancelled?

Invariant: the child marks a row before it runs any of the call. So whenever and however the child
dies, the parent can tell the calls to fail from the calls to send again.

To start, the child writes its mark and then reads the parent's; to cancel, the parent does the
reverse. At least one of them sees the other, so a cancel that saw no start is final.
"""

from __future__ import annotations

import collections
import ctypes
import errno
import math
import mmap
import os
import time
from typing import Any, NamedTuple

import attrs

from gpuactors._native import CallBase, memory_fence, store_when_done

from .._core._call import Call
from ..wire._descriptors import Descriptor, shared_file
from ._protocol import Op

LOADING = -1
ROWS = 1 << 20  # Of the parent's. Only those that get used take memory.
CLIENT_ROWS = 1 << 14  # Of each of a broker's clients, which follow those.


class Marks:
    """The parent makes it, and each of its children opens its `file`.

    Attributes:
        epoch: One number. The child starts no request that was sent with another.
        finished: One time. Calls that had started by then have ended, with their device work.
        expires: For each row 0, or the `time.monotonic_ns()` from which it must not start.
        started: For each row 0, then LOADING, then the `time.monotonic_ns()` of its start.
    """

    def __init__(self, file: Descriptor | None = None, size: int = ROWS) -> None:
        if file is None:
            file = shared_file("marks")
            os.ftruncate(file.fd, 8 * (3 * size + 2))
        self.file = file
        words = memoryview(mmap.mmap(file.fd, 0)).cast("q")
        self.epoch, self.finished = words[:1], words[1:2]
        self.started, self.cancelled, self.expires = words[2::3], words[3::3], words[4::3]
        self._finished_address = ctypes.addressof(ctypes.c_char.from_buffer(self.finished))
        self.free_rows: list[int] = []
        self._fresh_rows = iter(range(ROWS))

    def borrow(self, rows: range) -> Marks:
        """In a broker's client: take only these rows, and leave the epoch to the broker."""
        self._fresh_rows, self.epoch = iter(rows), memoryview(bytearray(8)).cast("q")
        return self

    def take_row(self) -> int:
        """From any thread of the parent. Put it in `free_rows` afterwards."""
        try:
            row = self.free_rows.pop()
        except IndexError:
            if (row := next(self._fresh_rows, -1)) < 0:
                raise BlockingIOError(errno.EAGAIN, "every row of the marks is in use") from None
        self.started[row] = self.cancelled[row] = self.expires[row] = 0
        return row

    def take_rows(self, count: int) -> list[Row]:
        numbers: list[int] = []
        hold = RowHold(self, numbers)  # First, so that a shortage gives back those that were taken.
        numbers.extend(self.take_row() for _ in range(count))
        return [Row(self, number, hold) for number in numbers]

    def close(self) -> None:
        """Free its descriptors. A thread that is late with a cancel may still write to it."""
        unshared: Any = collections.defaultdict(int)
        self.epoch = self.finished = self.started = self.cancelled = self.expires = unshared
        del self.file

    def start(self, row: int) -> bool:
        """In the child: mark the call as started, and say whether it may."""
        if self.cancelled[row]:
            return False
        self.started[row] = time.monotonic_ns()
        memory_fence()
        if self.has_expired(row):  # After the mark: a parent that saw none read its clock earlier.
            self.started[row] = 0
            return False
        return not self.cancelled[row]

    def finish_with(self, call: CallBase, started_at: int) -> None:
        """In the child: set `finished` as that ends, even if a later call has the GIL by then."""
        store_when_done(call, self._finished_address, started_at)

    def has_expired(self, row: int) -> bool:
        return (expires := self.expires[row]) > 0 and time.monotonic_ns() >= expires


class RowHold:
    """The parent's hold on some rows, which are reused only once no thread has this object."""

    __slots__ = ("indices", "marks")

    def __init__(self, marks: Marks, indices: list[int]) -> None:
        self.marks, self.indices = marks, indices

    def __del__(self) -> None:
        self.marks.free_rows.extend(self.indices)


class Row(NamedTuple):
    """With no hold, it is a client's."""

    marks: Marks
    number: int
    hold: RowHold | None = None

    @property
    def started(self) -> int:
        return self.marks.started[self.number]

    def cancel(self) -> bool:
        """Ask the call to stop, and say whether it will never start."""
        self.marks.cancelled[self.number] = 1
        memory_fence()
        return self.started <= 0


@attrs.define
class Terms:
    """How a call runs in the child. A generator's steps share their call's.

    Attributes:
        is_total: Whether the limit covers all the steps together. They have `spent` so much.
        home: The `ChildSession` of the child that has the generator.
    """

    run_limit: float = math.inf
    thread: int = 0
    is_total: bool = False
    spent: float = 0.0
    home: Any = None


class RemoteCall(Call[Any]):
    """A call that runs in a child. Here it counts as unstarted until its answer, or a late cancel.

    Attributes:
        key: Its generator's, if it is a step or a close.
        row: While it is in the child.
        deaths: How many children died while loading it.
        next_step: The one that its request went on to run.
        lost: Whether it failed because its child was lost.
    """

    terms: Terms
    op, key, deaths = Op.CALL, 0, 0
    row: Row | None = None
    next_step: RemoteCall | None = None
    wants_cancel = lost = False

    def pass_on(self) -> RemoteCall:
        """Make the `next_step`, which takes over its row. Cancelling this reaches that."""
        step = RemoteCall(self._owner)
        step._start()
        step._name, step._place = self._name, self._place
        step.terms, step.op, step.key, step.row = self.terms, self.op, self.key, self.row
        self.next_step = step
        step.wants_cancel |= self.wants_cancel
        return step

    def _expire(self) -> bool:
        return ((row := self.row) is None or row.started <= 0) and super()._expire()

    def _cancel(self) -> bool:
        self.wants_cancel = True  # First: whoever gives it a row reads this afterwards.
        if (row := self.row) is not None and not row.cancel():
            self._start()
        if self.next_step is not None:
            self.next_step._cancel()
        return super()._cancel()
