"""A service with runner="own" holds up no other, and the device's rules still cover it."""

import asyncio
import threading

import pytest

import gpuactors as ga
from support import PATIENCE, held, in_threads, run_python, until


@pytest.fixture
def own(ledger):
    return ga.DeviceHandle(ledger, "test:0", name="own", runner="own")


@pytest.fixture
def other(ledger):
    return ga.DeviceHandle(ledger, "test:0", name="other", runner="own")


@pytest.fixture
def handles(own, other, channel):
    return {"own": own, "other": other, "shared": channel}


PAIRS = pytest.mark.parametrize(
    ("first", "second"), [("own", "shared"), ("shared", "own"), ("own", "other")]
)


def thread_of(_):
    return threading.current_thread()


def add(service, entry):
    service.entries.append(entry)


@PAIRS
def test_a_stuck_call_holds_up_no_other_runner(handles, first, second):
    with held(handles[first]):
        assert handles[second].spawn(thread_of).result(PATIENCE).is_alive()
        handles[second].flush_queue(PATIENCE)


def test_a_constructor_neither_waits_for_other_services_nor_delays_them(channel, background):
    entered, leave = threading.Event(), threading.Event()

    class Slow(ga.DeviceService):
        def __init__(self, device_id):
            entered.set()
            assert leave.wait(PATIENCE)

    with held(channel):
        building = background(ga.DeviceHandle, Slow, "test:0", runner="own")
        assert entered.wait(PATIENCE)
    channel.flush_queue(PATIENCE)
    leave.set()
    building.result(PATIENCE)


def test_its_overload_and_its_limits_are_its_own(ledger, channel):
    small = ga.DeviceHandle(
        ledger, "test:0", name="a", runner="own", max_pending=1, on_full="raise"
    )
    with held(small), held(channel):
        small.submit(add, 1)
        with pytest.raises(ga.OverloadedError, match="Ledger a has 1 messages"):
            small.submit(add, 2)
        for n in range(3):
            channel.submit(add, n)
        assert (small.stats().pending, channel.stats().pending) == (1, 3)
    ga.DeviceHandle(ledger, "test:0", name="a", max_pending=1)
    with pytest.raises(ValueError, match="already has max_pending=1"):
        ga.DeviceHandle(ledger, "test:0", name="a", max_pending=2)


def test_the_first_handle_fixes_the_runner(ledger, own, channel):
    again = ga.DeviceHandle(ledger, "test:0", name="own")
    assert again.submit_blocking(thread_of) is own.submit_blocking(thread_of)
    with pytest.raises(ValueError, match="already has runner='own'"):
        ga.DeviceHandle(ledger, "test:0", name="own", runner="shared")
    with pytest.raises(ValueError, match="already has runner='shared'"):
        ga.DeviceHandle(ledger, "test:0", runner="own")


def test_bad_choices_are_refused(ledger):
    with pytest.raises(ValueError, match="runner is one of"):
        ga.DeviceHandle(ledger, "test:0", runner="mine")
    with pytest.raises(ValueError, match='needs kind="channel"'):
        ga.DeviceHandle(ledger, "test:0", runner="own", kind="mutex")
    ga.DeviceHandle(ledger, "test:0", kind="reentrant")
    with pytest.raises(ValueError, match='needs kind="channel"'):
        ga.DeviceHandle.insert([], "test:0", runner="own")
    with pytest.raises(ValueError, match="serves the whole device"):
        ga.DeviceHandle(ga.GpuServer, "host:0", runner="own")


def test_its_thread_ends_with_it(own, channel):
    thread = own.submit_blocking(thread_of)
    own.close(PATIENCE)
    thread.join(PATIENCE)
    assert not thread.is_alive()
    assert channel.exclusive(int) == 0


@PAIRS
def test_a_cycle_between_runners_is_a_deadlock(handles, first, second):
    a, b = handles[first], handles[second]
    with pytest.raises(ga.DeadlockError):
        a.submit_blocking(lambda _: b.submit_blocking(lambda _: a.submit_blocking(str)))


def test_it_may_not_wait_for_an_upstream_service(own):
    class Loader(ga.DeviceService):
        stage = ga.Stage.UPSTREAM

    loader = ga.DeviceHandle(Loader, "test:0", runner="own")
    assert loader.submit_blocking(lambda _: own.submit_blocking(lambda _: 1)) == 1
    assert loader.submit_blocking(lambda _: loader.exclusive(int)) == 0
    with pytest.raises(ga.DeadlockError, match="upstream"):
        own.submit_blocking(lambda _: loader.submit_blocking(str))


def test_a_fault_fails_its_calls_and_a_waiting_exclusive(own, channel, fault, background):
    with held(own):
        call = own.spawn(str)
        exclusive = background(channel.exclusive, int)
        until(lambda: own.stats().pending == 2)
        fault(channel)
        assert isinstance(call.exception(PATIENCE), ga.DeviceFaultError)
        assert isinstance(exclusive.exception(PATIENCE), ga.DeviceFaultError)
    own.close(PATIENCE)
    assert len(own.utilities.closes) == 1


def test_the_exit_runs_its_calls_and_closes_it():
    program = """
        import time, gpuactors as ga
        class Late(ga.DeviceService):
            def close(self):
                print("closed")
        handle = ga.DeviceHandle(Late, "test:0", runner="own")
        handle.submit(lambda _: time.sleep(0.05))
        handle.submit(lambda _: print("ran"))
    """
    assert run_python(program).stdout.split() == ["ran", "closed"]


@PAIRS
def test_exclusive_follows_earlier_calls_and_holds_off_later_ones(
    handles, first, second, background
):
    busy, log, sent = handles[first], [], []

    def alone():
        sent.append(background(busy.spawn, lambda _: log.append("later")).result(PATIENCE))
        with pytest.raises(TimeoutError):
            background(sent[0].result, 0.02).result(PATIENCE)
        log.append("exclusive")

    with held(busy):
        busy.submit(lambda _: log.append("earlier"))
        exclusive = background(handles[second].exclusive, alone)
        until(lambda: busy.stats().pending == 2)
    exclusive.result(PATIENCE)
    sent[0].result(PATIENCE)
    assert log == ["earlier", "exclusive", "later"]


@pytest.mark.parametrize("sender", ["outside", "own", "shared"])
def test_calls_inside_exclusive_run_at_once_on_their_own_threads(handles, ledger, sender):
    own, other, shared = handles.values()
    threads = [handle.submit_blocking(thread_of) for handle in (own, other, shared)]

    def nested(service):
        inner = other.submit_blocking(lambda s: [thread_of(s), shared.submit_blocking(thread_of)])
        return [thread_of(service), *inner]

    def alone():
        assert own.submit_blocking(nested) == threads
        assert other.spawn(str).done()
        assert own.submit_blocking(lambda _: other.exclusive(int)) == 0
        assert list(other.iterate(lambda _: iter(range(9)))) == [*range(9)]
        with other.iterate(lambda _: (n for n in range(9))) as items:
            assert next(items) == 0
        own.flush_queue()
        new = ga.DeviceHandle(ledger, "test:0", name="new", runner="own")
        assert new.submit_blocking(thread_of) not in threads
        return "done"

    if sender == "outside":
        assert own.exclusive(alone) == "done"
    else:
        assert handles[sender].spawn(lambda _: own.exclusive(alone)).result(PATIENCE) == "done"


def test_a_service_that_starts_during_exclusive_is_held_off(ledger, channel, background):
    def alone():
        building = background(ga.DeviceHandle, ledger, "test:0", name="new", runner="own")
        with pytest.raises(TimeoutError):
            building.result(0.05)
        return building

    channel.exclusive(alone).result(PATIENCE)


def test_an_accepted_exclusive_runs_though_its_service_has_closed(own, channel, background):
    with held(channel):
        exclusive = background(own.exclusive, int)
        until(lambda: channel.stats().pending == 1)
        own.close(PATIENCE)
    assert exclusive.result(PATIENCE) == 0


def in_a_loop(handle):
    return asyncio.run(handle.run(lambda _: 1))


@PAIRS
@pytest.mark.parametrize("ask", [lambda handle: handle.submit_blocking(lambda _: 1), in_a_loop])
def test_an_earlier_call_may_use_a_runner_that_has_stopped_for_exclusive(
    handles, first, second, ask, background
):
    a, b = handles[first], handles[second]
    with held(a):
        calls = [a.spawn(lambda _: ask(b)) for _ in range(3)]
        exclusive = background(b.exclusive, lambda: [call.done() for call in calls])
        until(lambda: a.stats().pending == 4)
    assert exclusive.result(PATIENCE) == [True] * 3


def test_an_exclusive_that_an_own_call_waits_for_from_afar_is_a_deadlock(own, ledger):
    far = ga.DeviceHandle(ledger, "test:1")
    call = own.spawn(lambda _: far.submit_blocking(lambda _: own.exclusive(int)))
    assert isinstance(call.exception(PATIENCE), ga.DeadlockError)
    assert own.exclusive(int) == 0


@pytest.mark.parametrize("waiter", ["shared", "other"])
def test_a_wait_for_a_runner_that_is_waiting_for_its_exclusive_is_a_deadlock(handles, waiter):
    own, both_running = handles["own"], threading.Barrier(2, timeout=PATIENCE)

    def send_exclusive(_):
        both_running.wait()
        own.exclusive(int)

    def call_own(_):
        both_running.wait()
        own.submit_blocking(str)

    calls = own.spawn(send_exclusive), handles[waiter].spawn(call_own)
    assert {type(call.exception(PATIENCE)) for call in calls} == {ga.DeadlockError, type(None)}
    assert own.exclusive(int) == 0


def test_an_inline_exclusive_that_waits_from_afar_for_a_held_runner_is_a_deadlock(
    own, channel, ledger
):
    far = ga.DeviceHandle(ledger, "test:1")
    call = channel.spawn(
        lambda _: channel.exclusive(far.submit_blocking, lambda _: own.submit_blocking(str))
    )
    assert isinstance(call.exception(PATIENCE), ga.DeadlockError)
    assert own.exclusive(int) == 0


def test_no_call_runs_beside_an_exclusive_under_load(handles):
    own, other, shared = handles.values()
    running, overlaps = set(), []

    def work(service, then=None):
        running.add(service)
        if then is not None:
            then.submit_blocking(work)
        running.discard(service)

    def alone():
        overlaps.extend(running)
        other.submit_blocking(str)
        overlaps.extend(running)

    jobs = [
        lambda: own.submit_blocking(work, shared),
        lambda: other.submit_blocking(work, own),
        lambda: shared.submit_blocking(work),
        lambda: own.exclusive(alone),
        lambda: shared.exclusive(alone),
        lambda: other.submit_blocking(lambda _: other.exclusive(alone)),
    ]
    in_threads(len(jobs), lambda index: [jobs[index]() for _ in range(100)])
    assert not overlaps


def test_its_commands_go_on_while_the_shared_runner_is_busy_or_in_exclusive(gpu):
    class Filler(ga.GpuService):
        def fill(self, value):
            x = self.gpu.empty(1 << 10, "int32")
            x.fill(value)
            return int(x.download().result(PATIENCE)[-1])

    with held(gpu.handle):
        own = ga.DeviceHandle(Filler, gpu.device_id, runner="own")
        assert own.spawn(Filler.fill, 1).result(PATIENCE) == 1
    assert own.exclusive(own.submit_blocking, Filler.fill, 2) == 2
    assert own.submit_blocking(lambda _: own.exclusive(own.submit_blocking, Filler.fill, 3)) == 3
    assert own.stats().peak_bytes >= 4 << 10


@pytest.mark.parametrize("sender", ["shared", "other"])
@pytest.mark.parametrize(("on_full", "accepted"), [("raise", 2), ("wait", 10)])
def test_its_devices_services_are_refused_when_it_is_full_but_never_wait(
    handles, ledger, sender, on_full, accepted
):
    limits = {"max_pending": 2, "on_full": on_full}
    receiver = ga.DeviceHandle(ledger, "test:0", name="small", runner="own", **limits)
    with held(receiver):
        flood = handles[sender].spawn(lambda _: [receiver.submit(add, n) for n in range(10)])
        assert isinstance(flood.exception(), ga.OverloadedError) == (on_full == "raise")
    receiver.flush_queue()
    assert receiver.utilities.entries == list(range(accepted))
