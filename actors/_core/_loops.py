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
    # The loop alone keeps its waiters alive, so the descriptor goes when the loop does.
    by_loop: dict[int, weakref.ref[_LoopWaiters]] = _local.__dict__.setdefault("by_loop", {})
    known = by_loop.get(id(loop))
    waiters = known() if known else None
    if waiters is None or not waiters.open:
        waiters = _LoopWaiters()
        attach(waiters)
        key = id(loop)
        by_loop[key] = weakref.ref(waiters, lambda _: by_loop.pop(key, None))
    return waiters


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
    waiters = _waiters_of(loop, lambda new: loop.add_reader(new.waker.fileno(), new.dispatch))
    woken = loop.create_future()
    wake = functools.partial(_resolve, woken)
    timer = None if timeout is None else loop.call_later(timeout, wake)
    try:
        waiters.add(call, wake)
        await woken
    finally:
        waiters.remove(call, wake)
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
        waiters = _waiters_of(
            trio.lowlevel.current_trio_token(),
            lambda new: trio.lowlevel.spawn_system_task(_serve_trio, new, name="gpuactors"),
        )
        wake = functools.partial(trio.lowlevel.reschedule, trio.lowlevel.current_task())

        def abort(_: Any, waiters: _LoopWaiters = waiters, wake: Any = wake) -> trio.lowlevel.Abort:
            waiters.remove(call, wake)
            return trio.lowlevel.Abort.SUCCEEDED

        try:
            waiters.add(call, wake)
            await trio.lowlevel.wait_task_rescheduled(abort)
        finally:
            waiters.remove(call, wake)  # After a KeyboardInterrupt between the two lines above.


async def _serve_trio(waiters: _LoopWaiters) -> None:
    import trio

    try:
        while True:
            await trio.lowlevel.wait_readable(waiters.waker.fileno())
            waiters.dispatch()
    finally:
        trio.lowlevel.notify_closing(waiters.waker.fileno())
        waiters.close()
