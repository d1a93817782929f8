"""Memory stays flat, and long chains need no recursion."""

import contextlib
import gc
import logging
import sys
import threading

import pytest

import gpuactors as ga
from gpuactors.actors._core._notifier import MOST_UNWRITTEN
from support import PATIENCE, free_unused, held, until

STEPS = 100_000
REPEATS = 3000


def blocks():
    free_unused()
    return sys.getallocatedblocks()


def nothing(_):
    pass


@pytest.fixture
def small(ledger, kind):
    return ga.DeviceHandle(ledger, "test:0", kind=kind, max_pending=2)


SENDS = {
    "submit": lambda handle: handle.submit(nothing),
    "submit_blocking": lambda handle: handle.submit_blocking(nothing),
    "exclusive": lambda handle: handle.exclusive(int),
    "flush_queue": lambda handle: handle.flush_queue(),
    "iterate": lambda handle: next(handle.iterate(lambda _: (yield))),
    "close": lambda handle: handle.close(),
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
def test_sends_that_time_out_leave_nothing_behind(small, busy, send):
    def repeat(times):
        for _ in range(times):
            with contextlib.suppress(TimeoutError):
                send(small.options(timeout=0))
        return blocks()

    with busy(small):
        before = repeat(100)
        assert repeat(REPEATS) - before < REPEATS // 2


@pytest.mark.parametrize(
    "send",
    [lambda handle: handle.run(nothing), lambda handle: anext(handle.iterate(lambda _: (yield)))],
    ids=["run", "iterate"],
)
async def test_async_sends_that_time_out_leave_nothing_behind(small, busy, send):
    async def repeat(times):
        for _ in range(times):
            with contextlib.suppress(TimeoutError):
                await send(small.options(timeout=0))
        return blocks()

    with busy(small):
        before = await repeat(100)
        assert await repeat(REPEATS) - before < REPEATS // 2


def test_failures_that_outrun_the_log_are_counted_and_not_kept(handle, monkeypatch):
    written, unstuck = [], threading.Event()

    def emit(record):
        unstuck.wait(PATIENCE)
        written.append(record.getMessage())

    logger, handler = logging.getLogger("gpuactors"), logging.Handler()
    handler.emit = emit
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "propagate", False)

    def fail(times):
        for _ in range(times):
            handle.submit(lambda _: 1 / 0)
        handle.submit_blocking(nothing)
        gc.collect()  # The notifier is stuck in the handler, so it cannot be waited for.
        return sys.getallocatedblocks()

    try:
        before = fail(2 * MOST_UNWRITTEN)
        assert fail(REPEATS) - before < REPEATS // 2
    finally:
        unstuck.set()
    until(lambda: written and "dropped" in written[-1])
    assert len(written) - 1 + int(written[-1].split()[0]) == 2 * MOST_UNWRITTEN + REPEATS


@pytest.mark.parametrize("fails", [False, True])
def test_a_call_waits_on_a_long_chain_of_joins(channel, ledger, fails):
    waiter = ga.DeviceHandle(ledger, "test:1")
    with held(channel):
        last = channel.spawn(lambda _: 1 / (not fails))
        for _ in range(STEPS):
            last = ga.join_all([last])
        with pytest.raises(TimeoutError, match="join_all"):
            waiter.submit_blocking(lambda _: last.result(0.001))
    assert (waiter.submit_blocking(lambda _: last.exception()) is not None) == fails


def test_a_deadlock_is_found_through_joins_with_very_many_paths(channel):
    def wait_for_own_queue(_):
        pair = [channel.spawn(nothing)] * 2
        for _ in range(100):
            pair = [ga.join_all(pair), ga.join_all(pair)]
        pair[0].result(PATIENCE)

    with pytest.raises(ga.DeadlockError):
        channel.submit_blocking(wait_for_own_queue)
