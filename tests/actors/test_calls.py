import concurrent.futures
import queue
import threading

import pytest

import gpuactors as ga
from support import PATIENCE, until


def echo(_, value):
    return value


def test_a_call_gives_its_result_to_any_number_of_waiters(channel, busy, background):
    with busy(channel):
        call = channel.spawn(echo, 5)
        waiters = [background(call.result) for _ in range(4)]
        for wait in call.result, call.exception:
            with pytest.raises(TimeoutError):
                wait(0.001)
        assert not call.done()
    assert [waiter.result(PATIENCE) for waiter in waiters] == [5] * 4
    assert (call.done(), call.exception(), call.cancel(), call.result()) == (True, None, False, 5)


def test_a_call_cancelled_before_it_starts_never_runs(channel, busy):
    with busy(channel):
        call = channel.spawn(lambda service: service.entries.append("ran"))
        assert call.cancel()
        assert call.cancel()
        with pytest.raises(ga.CancelledError):
            call.result(0)
    channel.flush_queue()
    assert channel.utilities.entries == []


def test_a_running_call_learns_of_a_cancel_from_check_cancelled(channel, caplog):
    started = threading.Event()

    def endless(_):
        started.set()
        until(ga.check_cancelled)

    ga.check_cancelled()  # Outside a call it does nothing.
    call = channel.spawn(endless)
    assert started.wait(PATIENCE)
    assert not call.cancel()
    channel.flush_queue()
    assert isinstance(call.exception(), ga.CancelledError)
    assert not caplog.records


def test_cancel_is_true_exactly_when_the_call_never_runs(channel):
    verdicts = []
    for n in range(2000):
        call = channel.spawn(lambda service, n: service.entries.append(n), n)
        if n % 2:
            call._wait(1e-6)
        verdicts.append(call.cancel())
    channel.flush_queue()
    assert channel.utilities.entries == [n for n, cancelled in enumerate(verdicts) if not cancelled]


def test_callbacks_run_in_order_off_the_runner_and_a_bad_one_is_logged(channel, busy, caplog):
    seen = []
    with busy(channel):
        call = channel.spawn(lambda _: threading.current_thread())
        call.add_done_callback(lambda _: seen.append(threading.current_thread()))
        call.add_done_callback(lambda _: 1 / 0)
        call.add_done_callback(seen.append)
    until(lambda: len(seen) == 2)
    assert seen[0] not in (call.result(), threading.current_thread())
    assert seen[1] is call
    assert caplog.messages == ["a done-callback failed"]


def test_a_callback_on_a_finished_call_runs_at_once(handle):
    call, seen = handle.spawn(echo, 1), []
    call.result()
    call.add_done_callback(seen.append)
    assert seen == [call]


def test_a_stuck_callback_does_not_hold_up_the_runner(channel, busy):
    leave = threading.Event()
    with busy(channel):
        channel.spawn(echo, 1).add_done_callback(lambda _: leave.wait(PATIENCE))
    assert channel.submit_blocking(echo, 2) == 2
    leave.set()


def test_as_future_carries_the_result_or_the_exception(handle):
    futures = [handle.spawn(echo, 1).as_future(), handle.spawn(lambda _: 1 / 0).as_future()]
    assert not concurrent.futures.wait(futures, PATIENCE).not_done
    assert futures[0].result() == 1
    assert isinstance(futures[1].exception(), ZeroDivisionError)


def test_a_cancel_passes_between_a_call_and_its_future(channel, busy):
    with busy(channel):
        calls = [channel.spawn(echo, n) for n in range(2)]
        futures = [call.as_future() for call in calls]
        assert calls[0].cancel()
        assert futures[1].cancel()
        assert not concurrent.futures.wait(futures, PATIENCE).not_done
        assert futures[0].cancelled()
        assert isinstance(calls[1].exception(0), ga.CancelledError)


def test_join_all_gives_the_results_in_order(handle, kind, ledger):
    handles = handle, ga.DeviceHandle(ledger, "test:1", kind=kind)
    assert ga.join_all(handles[n % 2].spawn(echo, n) for n in range(50)).result() == [*range(50)]
    assert ga.join_all([]).result(0) == []
    with pytest.raises(TypeError, match="takes Calls"):
        ga.join_all([1])


def test_join_all_waits_for_every_call_and_groups_the_failures(channel, busy, caplog):
    early = channel.spawn(lambda _: 1 / 0)
    with busy(channel):
        whole = ga.join_all([early, channel.spawn(echo, 1), channel.spawn(lambda _: [][0])])
        assert not whole.done()
    with pytest.raises(ExceptionGroup, match="2 of 3") as caught:
        whole.result()
    assert list(map(type, caught.value.exceptions)) == [ZeroDivisionError, IndexError]
    channel.flush_queue()
    assert not caplog.records


def test_a_futures_callback_can_wait_for_another_future(channel):
    gate, got = threading.Event(), queue.Queue()

    def then(_):
        good, bad = (
            channel.spawn(lambda _: 2).as_future(),
            channel.spawn(lambda _: 1 / 0).as_future(),
        )
        got.put((good.result(), type(bad.exception())))

    channel.spawn(lambda _: gate.wait(PATIENCE)).as_future().add_done_callback(then)
    gate.set()
    assert got.get(timeout=PATIENCE) == (2, ZeroDivisionError)
