"""Awaiting a call from trio or asyncio.

Each event loop gets one descriptor, which whoever settles a call writes to without the GIL. No
other thread ever touches the loop, so a loop that ends with calls pending harms nothing.
"""

from __future__ import annotations

import functools
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpuactors._native import CallBase, Waker

from ._waits import refuse_cycle, this_thread

if TYPE_CHECKING:
    import asyncio


class _LoopWaiters:
    """One loop's sleeping tasks. Only the loop's thread uses it."""

    def __init__(self) -> None:
        self.waker = Waker()
        self.open = True
        # A call is watched once, however often waits for it are cancelled. Holding it here keeps
        # its id, which is the token, from being reused.
        self._sleepers: dict[int, tuple[CallBase, dict[Callable[[], None], None]]] = {}

    def add(self, call: CallBase, wake: Callable[[], None]) -> None:
        if id(call) not in self._sleepers:
            self.waker.watch(call, id(call))
            self._sleepers[id(call)] = call, {}
        self._sleepers[id(call)][1][wake] = None

    def remove(self, call: CallBase, wake: Callable[[], None]) -> None:
        if entry := self._sleepers.get(id(call)):
            entry[1].pop(wake, None)

    def dispatch(self) -> None:
        for token in self.waker.take():
            # Ctrl-C in the middle of `add` leaves a token that stands for nothing.
            if (entry := self._sleepers.get(token)) and entry[0]._done():
                for wake in self._sleepers.pop(token)[1]:
                    wake()

    def close(self) -> None:
        self.open = False
        self.waker.close()
        while self._sleepers:
            for wake in self._sleepers.popitem()[1][1]:
                wake()


_local = threading.local()
os.register_at_fork(after_in_child=lambda: _local.__dict__.clear())


def _waiters_of(loop: object, attach: Callable[[_LoopWaiters], object]) -> _LoopWaiters:
    # The loop alone keeps its switchboard alive, so the descriptor goes when the loop does.
    boards: dict[int, weakref.ref[_LoopWaiters]] = _local.__dict__.setdefault("boards", {})
    known = boards.get(id(loop))
    board = known() if known else None
    if board is None or not board.open:
        board = _LoopWaiters()
        attach(board)
        key = id(loop)
        boards[key] = weakref.ref(board, lambda _: boards.pop(key, None))
    return board


async def wait(call: CallBase, timeout: float | None = None) -> bool:
    """Wait until the call ends, and say whether it did. Always lets other tasks run.

    A small kernel ends in about the time that their turn takes, and in less than the loop takes
    to sleep and wake. So a device command is looked at again before the loop may sleep.
    """
    me, sleep = this_thread(), _wait_in_trio if _in_trio() else _wait_in_asyncio
    if me.is_outside:
        await sleep(call, timeout)  # Nobody can be waiting for this thread.
        return call._done()
    left = math.inf if timeout is None else timeout
    while True:
        rest = refuse_cycle(call)
        await sleep(call, min(left, rest))
        left -= rest
        if call._done() or left <= 0:
            return call._done()


async def stop_if_cancelled() -> None:
    """Trio starts nothing inside a scope that is already cancelled."""
    if _in_trio():
        import trio

        await trio.lowlevel.checkpoint_if_cancelled()


def _in_trio() -> bool:
    import sniffio

    return sniffio.current_async_library() == "trio"


async def _wait_in_asyncio(call: CallBase, timeout: float | None) -> None:
    import asyncio

    if call._may_be_brief:
        await asyncio.sleep(0)
        if call._linger():
            return
    loop = asyncio.get_running_loop()
    board = _waiters_of(loop, lambda new: loop.add_reader(new.waker.fileno(), new.dispatch))
    woken = loop.create_future()
    wake = functools.partial(_resolve, woken)
    timer = None if timeout is None else loop.call_later(timeout, wake)
    try:
        board.add(call, wake)
        await woken
    finally:
        board.remove(call, wake)
        if timer is not None:
            timer.cancel()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def _wait_in_trio(call: CallBase, timeout: float | None) -> None:
    import trio

    if timeout is not None:
        with trio.move_on_after(timeout):
            await _wait_in_trio(call, None)
        return
    if call._may_be_brief:
        await trio.lowlevel.checkpoint()
        call._linger()
    while not call._done():
        board = _waiters_of(
            trio.lowlevel.current_trio_token(),
            lambda new: trio.lowlevel.spawn_system_task(_serve_trio, new, name="gpuactors"),
        )
        wake = functools.partial(trio.lowlevel.reschedule, trio.lowlevel.current_task())

        def abort(_: Any, board: _LoopWaiters = board, wake: Any = wake) -> trio.lowlevel.Abort:
            board.remove(call, wake)
            return trio.lowlevel.Abort.SUCCEEDED

        try:
            board.add(call, wake)
            await trio.lowlevel.wait_task_rescheduled(abort)
        finally:
            board.remove(call, wake)  # After a KeyboardInterrupt between the two lines above.


async def _serve_trio(board: _LoopWaiters) -> None:
    import trio

    try:
        while True:
            await trio.lowlevel.wait_readable(board.waker.fileno())
            board.dispatch()
    finally:
        trio.lowlevel.notify_closing(board.waker.fileno())
        board.close()
