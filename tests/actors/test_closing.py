import threading

import pytest

import gpuactors as ga
from support import PATIENCE, until


def add(service, entry):
    service.entries.append(entry)


def test_close_runs_earlier_calls_refuses_later_ones_and_closes_once(handle, busy, background):
    with busy(handle):
        earlier = background(handle.submit_blocking, add, 1)
        until(lambda: handle.stats().pending)
        closers = [background(handle.close) for _ in range(3)]
        until(lambda: handle.stats().health == "closing")
        for send in handle.submit, handle.spawn, handle.submit_blocking, handle.exclusive:
            with pytest.raises(ga.ClosedError, match="Ledger on test:0"):
                send(add, 2)
    for future in earlier, *closers:
        future.result(PATIENCE)
    handle.close()
    assert handle.utilities.closes == [[1]]


def test_close_leaves_other_services_open_and_a_new_handle_starts_afresh(handle, ledger):
    other = ga.DeviceHandle(ledger, "test:0", name="other")
    handle.close()
    other.submit_blocking(add, 1)
    assert ga.DeviceHandle(ledger, "test:0").utilities is not handle.utilities
    with pytest.raises(ga.ClosedError):
        handle.flush_queue()


def test_a_close_that_times_out_still_happens_before_the_next_instance(handle, ledger, busy):
    with busy(handle), pytest.raises(TimeoutError):
        handle.close(0.01)
    ga.DeviceHandle(ledger, "test:0")
    assert handle.utilities.closes == [[]]


def test_a_service_may_close_itself_from_a_call(handle):
    handle.submit_blocking(lambda service: (handle.close(), add(service, "last")))
    assert until(lambda: handle.utilities.closes) == [["last"]]


def test_what_the_last_call_queues_for_its_own_service_runs_before_the_close(channel, busy):
    with busy(channel):
        channel.submit(lambda _: channel.submit(add, "follow-up"))
        with pytest.raises(TimeoutError):
            channel.close(0)
    channel.close()
    assert channel.utilities.closes == [["follow-up"]]


def test_with_closes_only_a_service_that_the_handle_created(kind, ledger):
    with ga.DeviceHandle(ledger, "test:0", kind=kind) as creator:
        with ga.DeviceHandle(ledger, "test:0") as guest:
            guest.submit(add, 1)
        creator.submit(add, 2)
    assert creator.utilities.closes == [[1, 2]]


class BadCloser:
    def __init__(self, device_id):
        pass

    def close(self):
        raise OSError("disk full")


def test_a_failing_close_is_raised_by_close_and_logged_by_shutdown(kind, caplog):
    with pytest.raises(OSError, match="disk full"):
        ga.DeviceHandle(BadCloser, "test:0", kind=kind).close()
    ga.DeviceHandle(BadCloser, "test:0")
    ga.shutdown()
    assert caplog.messages == ["closing BadCloser on test:0 failed"]


def test_shutdown_closes_upstream_first_then_the_newest_and_joins_its_threads(kind):
    order, threads = [], set(threading.enumerate())

    class Down(ga.DeviceService):
        def __init__(self, device_id, label):
            self.label = label

        def close(self):
            order.append(self.label)

    class Up(Down):
        stage = ga.Stage.UPSTREAM

    for cls, label in (Down, "d1"), (Up, "u1"), (Down, "d2"), (Up, "u2"), (Down, "d3"):
        ga.DeviceHandle(cls, "test:0", args=(label,), name=label, kind=kind)
    ga.shutdown()
    assert order == ["u2", "u1", "d3", "d2", "d1"]
    assert set(threading.enumerate()) <= threads


def test_shutdown_of_one_device_leaves_the_others(handle, kind, ledger):
    other = ga.DeviceHandle(ledger, "test:1", kind=kind)
    ga.shutdown("test:0")
    other.submit_blocking(add, 1)
    with pytest.raises(ga.ClosedError):
        handle.submit(add, 1)
    ga.DeviceHandle(ledger, "test:0").submit_blocking(add, 1)


def test_a_drain_refuses_outsiders_but_lets_accepted_calls_finish_their_work(
    handle, kind, ledger, background
):
    newer = ga.DeviceHandle(ledger, "test:0", name="newer")
    elsewhere = ga.DeviceHandle(ledger, "test:1", kind=kind)
    entered, leave = threading.Event(), threading.Event()

    def accepted(_):
        entered.set()
        assert leave.wait(PATIENCE)
        newer.submit(add, "near")
        elsewhere.submit(add, "far")

    running = background(handle.submit_blocking, accepted)
    assert entered.wait(PATIENCE)
    draining = background(ga.shutdown)
    until(lambda: elsewhere.stats().health == "closing")
    with pytest.raises(ga.ClosedError):
        newer.submit(add, "outsider")
    leave.set()
    running.result(PATIENCE)
    draining.result(PATIENCE)
    assert (newer.utilities.closes, elsewhere.utilities.closes) == ([["near"]], [["far"]])


def test_a_shutdown_that_times_out_fails_every_wait_and_names_the_stuck_call(
    handle, kind, ledger, busy, background
):
    healthy = ga.DeviceHandle(ledger, "test:1", kind=kind)
    with busy(handle):
        waiting = background(handle.submit_blocking, add, 1)
        until(lambda: handle.stats().pending)
        with pytest.raises(TimeoutError, match=r"Ledger on test:0: running \S*occupier"):
            ga.shutdown(timeout=1.5)
        assert isinstance(waiting.exception(PATIENCE), ga.ClosedError)
        assert healthy.utilities.closes == [[]]
        ga.DeviceHandle(ledger, "test:0").submit_blocking(add, 1)
    assert until(lambda: handle.utilities.closes) == [[]]


def test_shutdown_from_a_call_on_that_device_is_refused(handle):
    with pytest.raises(ga.DeadlockError, match="shutdown"):
        handle.submit_blocking(lambda _: ga.shutdown())
    assert handle.stats().health == "healthy"


def test_another_devices_slow_callback_does_not_hold_up_a_shutdown(channel, ledger, busy):
    other = ga.DeviceHandle(ledger, "test:1")
    leave = threading.Event()
    with busy(other):
        call = other.spawn(add, 1)
        call.add_done_callback(lambda _: leave.wait(PATIENCE))
    call.result()
    ga.shutdown("test:0")
    leave.set()
    assert channel.utilities.closes == [[]]


def test_racing_opens_closes_and_shutdowns_close_every_instance_once(kind, ledger, background):
    made, accepted = [], []

    class Tracked(ledger):
        def __init__(self, device_id):
            super().__init__(device_id)
            made.append(self)

    def churn(worker):
        for n in range(40):
            handle = ga.DeviceHandle(Tracked, "test:0", args=(), kind=kind)
            try:
                handle.submit(add, (worker, n))
                accepted.append((worker, n))
            except ga.ClosedError:
                pass
            handle.close() if (worker + n) % 3 == 0 else ga.shutdown("test:0")

    for future in [background(churn, worker) for worker in range(5)]:
        future.result(PATIENCE)
    ga.shutdown()
    assert {len(service.closes) for service in made} == {1}
    assert sorted(entry for service in made for entry in service.closes[0]) == sorted(accepted)
