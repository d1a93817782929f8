"""Awaiting a call from trio or asyncio.

Each event loop gets one descriptor, which whoever settles a call writes to without the GIL. No
other thread ever touches the loop, so a loop that ends with calls pending harms nothing.
"""

from __future__ import annotations

import itertools
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import sniffio

from gpuactors._native import CallBase, Waker

from ._waits import refuse_cycle, this_thread

if TYPE_CHECKING:
    import asyncio


class _LoopWaiters:
    """One loop's sleeping tasks. Only the loop's thread uses it.

    A sleeper is a future in asyncio, and an event in trio. `wake` resumes one.
    """

    def __init__(self, wake: Callable[[Any], None]) -> None:
        self.waker = Waker()
        self.open = True
        self._wake = wake
        # A call is watched once, however often waits for it are cancelled. Holding it here keeps
        # its id, which is the token, from being reused.
        self._sleepers: dict[int, tuple[CallBase, dict[object, None]]] = {}

    def add(self, call: CallBase, sleeper: object) -> None:
        if (token := id(call)) in self._sleepers:
            self._sleepers[token][1][sleeper] = None
        else:
            self.waker.watch(call, token)
            self._sleepers[token] = call, {sleeper: None}

    def remove(self, call: CallBase, sleeper: object) -> None:
        if entry := self._sleepers.get(id(call)):
            entry[1].pop(sleeper, None)

    def wake_sleepers(self, token: int) -> None:
        # Ctrl-C in the middle of `add` leaves a token that stands for nothing.
        if (entry := self._sleepers.get(token)) and entry[0]._done():
            for sleeper in self._sleepers.pop(token)[1]:
                self._wake(sleeper)

    def close(self) -> None:
        self.open = False
        self.waker.close()
        while self._sleepers:
            for sleeper in self._sleepers.popitem()[1][1]:
                self._wake(sleeper)


class _AsyncioWaiters(_LoopWaiters):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        import asyncio

        super().__init__(_resolve)
        self.loop, self.running_loop = loop, asyncio.get_running_loop
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._tokens = itertools.count(1, 2)  # Odd, so never a call's id.
        loop.add_reader(self.waker.fileno(), self.dispatch)

    def future_of(self, call: CallBase) -> asyncio.Future[None]:
        """All that a wait needs, for a call that an outside thread awaits once and for ever.

        A server does this for every request.
        """
        token = next(self._tokens)
        woken = self._futures[token] = self.loop.create_future()
        self.waker.watch(call, token)
        return woken

    def dispatch(self) -> None:
        futures = self._futures
        for token in self.waker.take():
            if (woken := futures.pop(token, None)) is None:
                self.wake_sleepers(token)
            elif not woken.done():
                woken.set_result(None)


W = TypeVar("W", bound=_LoopWaiters)


class _ThreadLoops(threading.local):
    """The loop alone keeps its waiters alive, so the descriptor goes when the loop does."""

    def __init__(self) -> None:
        self.waiters: dict[int, weakref.ref[Any]] = {}
        self.latest: Callable[[], _AsyncioWaiters | None] = lambda: None


_local = _ThreadLoops()
os.register_at_fork(after_in_child=lambda: _ThreadLoops.__init__(_local))


def _waiters_of(loop: object, attach: Callable[[Any], W]) -> W:
    by_loop, key = _local.waiters, id(loop)
    known = by_loop.get(key)
    waiters: W | None = known() if known else None
    if waiters is None or not waiters.open:
        waiters = attach(loop)
        by_loop[key] = weakref.ref(waiters, lambda _: by_loop.pop(key, None))
    return waiters


def _attach_to_trio(token: object) -> _LoopWaiters:
    import trio

    waiters = _LoopWaiters(trio.Event.set)
    trio.lowlevel.spawn_system_task(_serve_trio, waiters, name="gpuactors")
    return waiters


def asyncio_waiters() -> _AsyncioWaiters | None:
    """Those of the running loop, or None in trio."""
    if sniffio.thread_local.name == "trio":
        return None
    waiters = _local.latest()
    if waiters is None or waiters.loop is not waiters.running_loop():
        import asyncio

        waiters = _waiters_of(asyncio.get_running_loop(), _AsyncioWaiters)
        _local.latest = weakref.ref(waiters)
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
    me.awaiting.append(call)
    try:
        while True:
            rest = refuse_cycle(call)
            await sleep(call, min(left, rest))
            left -= rest
            if call._done() or left <= 0:
                return call._done()
    finally:
        me.awaiting.remove(call)


async def stop_if_cancelled() -> None:
    """Trio starts nothing inside a scope that is already cancelled."""
    if _in_trio():
        import trio

        await trio.lowlevel.checkpoint_if_cancelled()


def task_id() -> int:
    """Tells the running task from the others that are alive."""
    if _in_trio():
        return id(sys.modules["trio"].lowlevel.current_task())
    return id(sys.modules["asyncio"].current_task())


def _in_trio() -> bool:
    """Otherwise it is asyncio, or asking asyncio for its loop will raise."""
    return sniffio.thread_local.name == "trio"


async def _wait_in_asyncio(call: CallBase, timeout: float | None) -> None:
    import asyncio

    if call._may_be_brief:
        await asyncio.sleep(0)
        if call._linger():
            return
    loop = asyncio.get_running_loop()
    waiters = _waiters_of(loop, _AsyncioWaiters)
    woken = loop.create_future()
    timer = None if timeout is None else loop.call_later(timeout, _resolve, woken)
    try:
        waiters.add(call, woken)
        await woken
    finally:
        waiters.remove(call, woken)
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
        waiters = _waiters_of(trio.lowlevel.current_trio_token(), _attach_to_trio)
        woken = trio.Event()
        try:
            waiters.add(call, woken)
            await woken.wait()
        finally:
            waiters.remove(call, woken)


async def _serve_trio(waiters: _LoopWaiters) -> None:
    import trio

    try:
        while True:
            await trio.lowlevel.wait_readable(waiters.waker.fileno())
            for token in waiters.waker.take():
                waiters.wake_sleepers(token)
    finally:
        trio.lowlevel.notify_closing(waiters.waker.fileno())
        waiters.close()
