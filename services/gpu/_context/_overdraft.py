"""How far an event loop's task may send past a full mailbox.

Waiting for room would stop the whole loop, and a task that awaits its commands needs only a few
places. One that never awaits runs out, and then waits as a thread does.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ....actors import Call

_FEWEST_COMMANDS = 64
_MOST_COPIED_BYTES = 256 << 20


class Overdraft:
    """What one task has sent past the limit, until it ends."""

    def __init__(self) -> None:
        self._commands: dict[Call[Any], int] = {}
        self._copies: dict[Call[Any], int] = {}  # With the size of each.

    def takes_command(self, call: Call[Any], max_pending: int) -> bool:
        if len(self._commands) >= (limit := max(max_pending, _FEWEST_COMMANDS)):
            for ended in [old for old in self._commands.copy() if old.done()]:
                self._commands.pop(ended, None)  # Its callback may be behind a slow one.
        if has_room := len(self._commands) < limit:
            _keep_until_done(self._commands, call, 0)
        return has_room

    def has_room_for_a_copy(self) -> bool:
        """Whether an upload may copy its array, instead of waiting until the device has read it."""
        return sum(self._copies.copy().values()) < _MOST_COPIED_BYTES

    def add_copy(self, call: Call[Any], nbytes: int) -> None:
        _keep_until_done(self._copies, call, nbytes)


def _keep_until_done(calls: dict[Call[Any], int], call: Call[Any], nbytes: int) -> None:
    calls[call] = nbytes
    call.add_done_callback(lambda ended: calls.pop(ended, None))


_overdrafts: weakref.WeakKeyDictionary[object, Overdraft] = weakref.WeakKeyDictionary()


def current_overdraft() -> Overdraft | None:
    """That of the running task, or None outside an event loop."""
    task: object = None
    if (asyncio := sys.modules.get("asyncio.events")) and (loop := asyncio._get_running_loop()):
        task = sys.modules["asyncio"].current_task() or loop
    if (trio := getattr(sys.modules.get("trio"), "lowlevel", None)) and trio.in_trio_task():
        task = trio.current_task()
    return None if task is None else _overdrafts.setdefault(task, Overdraft())
