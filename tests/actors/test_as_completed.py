import asyncio
import gc
import itertools
import threading
import time
import weakref

import pytest
import trio

import gpuactors as ga
from gpuactors.actors._core import _as_completed
from support import PATIENCE, finish_drops, free_unused, held, in_threads, until


@pytest.fixture
def gated(ledger):
    """Three calls on three devices, each of which ends when its gate is set."""
    gates = [threading.Event() for _ in range(3)]
    handles = [ga.DeviceHandle(ledger, f"gated:{n}") for n in range(3)]
    yield (
        gates,
        [h.spawn(lambda _, g: g.wait(PATIENCE), g) for h, g in zip(handles, gates, strict=True)],
    )
    for gate in gates:
        gate.set()


def test_calls_come_once_each_as_they_end(gated):
    gates, calls = gated
    gates[2].set()
    calls[2].result(PATIENCE)
    completions = ga.as_completed(call for call in calls * 2)
    for n in 2, 0, 1:
        gates[n].set()
        assert next(completions) is calls[n]
    assert list(completions) == list(ga.as_completed([])) == []


@pytest.mark.parametrize(
    "run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"]
)
def test_it_can_be_read_in_an_event_loop(gated, run):
    gates, calls = gated

    async def main():
        order, seen = [0, 2, 1], []
        gates[order.pop()].set()
        async for call in ga.as_completed(calls):
            seen.append(calls.index(call))
            if order:
                gates[order.pop()].set()
        return seen

    assert run(main) == [1, 2, 0]


def test_a_time_out_or_a_cancelled_read_loses_nothing(gated):
    gates, calls = gated
    completions = ga.as_completed(calls, timeout=0)
    with pytest.raises(TimeoutError, match="3 of 3 calls"):
        next(completions)
    patient = ga.as_completed(calls)

    async def give_up():
        with trio.move_on_after(0.001):
            await anext(patient)

    trio.run(give_up)
    for gate in gates:
        gate.set()
    assert set(patient) == set(calls)


def test_several_readers_share_the_calls(channel):
    completions = ga.as_completed(channel.spawn(lambda _, n: n, n) for n in range(300))
    parts = in_threads(3, lambda _: [call.result() for call in completions])
    assert sorted(n for part in parts for n in part) == [*range(300)]


def test_it_lets_go_of_a_call_that_it_has_given(channel, gated):
    completions = ga.as_completed([channel.spawn(str), *gated[1]])
    given = weakref.ref(next(completions))
    until(lambda: (gc.collect(), finish_drops(), given())[2] is None)


def test_inside_a_call_it_does_not_search_every_pending_call_for_each(channel, monkeypatch):
    worker, looks = ga.DeviceHandle(ga.DeviceService, "test:1"), []
    monkeypatch.setattr(_as_completed, "_QUIET_SECONDS_PER_CALL", PATIENCE)
    monkeypatch.setattr(_as_completed, "blockers", lambda call: looks.append(call) or [])

    def gather(_):
        calls = [worker.spawn(lambda _: time.sleep(0.0005)) for _ in range(300)]
        return len([*itertools.islice(ga.as_completed(calls), 200)])

    assert (channel.submit_blocking(gather), looks) == (200, [])


def test_a_deadlock_among_many_calls_is_still_found(channel):
    def inside(_):
        next(ga.as_completed([channel.spawn(str) for _ in range(100)]))

    assert isinstance(channel.spawn(inside).exception(PATIENCE), ga.DeadlockError)


def test_a_wait_that_no_call_can_end_is_a_deadlock(channel, gated):
    gates, calls = gated

    def inside(_):
        completions = ga.as_completed([channel.spawn(str), calls[1]])
        threading.Timer(0.01, gates[1].set).start()
        assert next(completions) is calls[1]
        with pytest.raises(ga.DeadlockError):
            next(completions)

    gates[0].set()
    channel.spawn(inside).result(PATIENCE)


def test_bad_input_is_refused(channel):
    with pytest.raises(TypeError, match="takes Calls"):
        ga.as_completed([1])
    with held(channel), pytest.raises(ValueError, match="timeout"):
        ga.as_completed([channel.spawn(str)], timeout=-1)


def test_polling_keeps_nothing_of_earlier_polls(gated):
    _, calls = gated

    def poll(times):
        for _ in range(times):
            with pytest.raises(TimeoutError):
                next(ga.as_completed(calls, timeout=0))
        free_unused()
        return len(gc.get_objects())

    before = poll(10)
    assert poll(1000) - before < 100


def test_calls_that_have_ended_do_not_time_out_behind_a_slow_callback(gated):
    (gates, calls), leave = gated, threading.Event()
    calls[0].add_done_callback(lambda _: leave.wait(PATIENCE))
    completions = ga.as_completed(calls, timeout=0)
    for gate, call in zip(gates, calls, strict=True):
        gate.set()
        call.result()
    try:
        assert list(completions) == calls
    finally:
        leave.set()
