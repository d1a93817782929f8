"""What every kind of handle promises."""

import contextlib
import contextvars
import functools
import pickle
import threading

import pytest

import gpuactors as ga
from support import PATIENCE, until


def add(service, entry):
    service.entries.append(entry)
    return entry


def entries(service):
    return list(service.entries)


def test_one_threads_calls_run_in_the_order_sent(handle):
    for n in range(300):
        (handle.submit, handle.spawn, handle.submit_blocking)[n % 3](add, n)
    assert handle.submit_blocking(entries) == list(range(300))


def test_calls_from_many_threads_run_one_at_a_time(handle, background):
    inside = threading.Lock()

    def alone(service, entry):
        assert inside.acquire(blocking=False)
        threading.Event().wait(0)
        add(service, entry)
        inside.release()

    def send(sender):
        for n in range(200):
            handle.submit(alone, (sender, n))
        handle.flush_queue()

    for future in [background(send, sender) for sender in range(6)]:
        future.result(PATIENCE)
    seen = handle.submit_blocking(entries)
    for sender in range(6):
        assert [n for who, n in seen if who == sender] == list(range(200))


def test_submit_returns_nothing_and_needs_no_flush(handle):
    ran = threading.Event()
    assert handle.submit(lambda _: ran.set()) is None
    assert ran.wait(PATIENCE)


def test_every_keyword_goes_to_the_function(handle):
    keywords = {"fn": 1, "self": 2, "timeout": 3}
    assert handle.submit_blocking(lambda _, /, **k: k, **keywords) == keywords
    assert handle.spawn(lambda _, /, **k: k, **keywords).result() == keywords
    assert handle.exclusive(lambda **k: k, **keywords) == keywords


def test_only_the_channel_kind_runs_calls_on_another_thread(handle, kind):
    thread = handle.submit_blocking(lambda _: threading.current_thread())
    assert (thread is threading.current_thread()) == handle.is_blocking == (kind != "channel")


def test_a_channel_send_returns_at_once_and_a_locked_one_when_it_has_run(handle, busy, background):
    with busy(handle):
        sending = background(handle.spawn, add, 1)
        if handle.is_blocking:
            until(lambda: handle.stats().pending)
            assert not sending.done()
        else:
            assert not sending.result(PATIENCE).done()
    assert sending.result(PATIENCE).result(0 if handle.is_blocking else PATIENCE) == 1


def test_only_mutex_services_of_one_device_run_side_by_side(handle, kind, ledger, busy):
    other = ga.DeviceHandle(ledger, "test:0", name="other")
    with busy(handle):
        if kind == "mutex":
            assert other.submit_blocking(add, 1) == 1
        else:
            with pytest.raises(TimeoutError):
                other.options(timeout=0.02).submit_blocking(add, 1)


def test_a_busy_device_does_not_hold_up_another(handle, kind, ledger, busy):
    with busy(handle):
        assert ga.DeviceHandle(ledger, "test:1", kind=kind).submit_blocking(add, 1) == 1


def test_a_time_out_ends_the_wait_and_the_handle_works_afterwards(handle, busy):
    with busy(handle):
        for wait in (
            lambda: handle.options(timeout=0.01).submit_blocking(add, "sent"),
            lambda: handle.options(timeout=0.01).exclusive(list),
            lambda: handle.flush_queue(0.01),
        ):
            with pytest.raises(TimeoutError):
                wait()
    # A queued call goes on; a caller who gave up on the lock has sent nothing.
    assert handle.submit_blocking(entries) == ([] if handle.is_blocking else ["sent"])


def test_exclusive_comes_after_earlier_calls_and_holds_off_the_whole_device(
    handle, ledger, background
):
    other = ga.DeviceHandle(ledger, "test:0", name="other")
    handle.submit(add, "before")

    def alone():
        with pytest.raises(TimeoutError):
            background(other.options(timeout=0.02).submit_blocking, entries).result(PATIENCE)
        handle.submit(add, "inside")
        assert other.spawn(add, "other").done()
        return handle.exclusive(entries, handle.utilities)

    assert handle.exclusive(alone) == ["before", "inside"]


def test_exclusive_waits_for_a_running_call_of_another_service(handle, ledger, busy):
    other = ga.DeviceHandle(ledger, "test:0", name="other")
    with busy(other), pytest.raises(TimeoutError):
        handle.options(timeout=0.02).exclusive(list)


def test_flush_returns_once_earlier_calls_have_run(handle):
    for n in range(100):
        handle.submit(add, n)
    handle.flush_queue()
    assert len(handle.utilities.entries) == 100


def test_a_call_to_another_service_of_the_device_runs_inline(handle, ledger):
    other = ga.DeviceHandle(ledger, "test:0", name="other")

    def outer(_):
        other.submit(add, threading.current_thread())
        assert other.spawn(entries).done()
        return other.submit_blocking(entries) == [threading.current_thread()]

    assert handle.submit_blocking(outer)


@pytest.mark.parametrize("how", ["submit_blocking", "exclusive", "submit", "spawn"])
def test_a_call_to_its_own_service_goes_as_the_kind_says(handle, kind, how):
    def outer(service):
        getattr(handle, how)(lambda *_: add(service, "inner"))
        add(service, "outer")

    if kind == "mutex":
        with pytest.raises(ga.ReentrancyError, match="Ledger on test:0"):
            handle.submit_blocking(outer)
        assert handle.submit_blocking(entries) == []
    else:
        handle.submit_blocking(outer)
        queued = kind == "channel" and how in ("submit", "spawn")
        assert handle.submit_blocking(entries) == ["inner", "outer"][:: -1 if queued else 1]


def test_seen_as_reaches_the_same_instance_through_another_interface(handle):
    as_list = handle.seen_as(lambda service: service.entries)
    as_list.submit(list.append, 7)
    assert as_list.options(timeout=PATIENCE).seen_as(len).submit_blocking(str) == "1"
    assert handle.submit_blocking(entries) == [7]
    assert as_list.service_id == handle.service_id


def test_properties_and_stats_are_read_without_queueing(handle, ledger, busy, background):
    with busy(handle):
        waiting = background(handle.submit_blocking, add, 1)
        until(lambda: handle.stats().pending == 1)
        stats = handle.stats()
        assert (stats.health, stats.fault, stats.calls) == ("healthy", None, 0)
        assert stats.running.endswith("occupier")
        assert stats.running_for > 0
        assert isinstance(handle.utilities, ledger)
        assert handle.device_id == ga.DeviceId("test", 0)
        assert handle.service_id == ga.ServiceId(handle.device_id, ledger)
    waiting.result(PATIENCE)
    handle.spawn(lambda _: 1 / 0).exception()
    stats = handle.stats()
    assert (stats.calls, stats.failures, stats.pending, stats.running) == (3, 1, 0, None)
    assert min(stats.wait_time, stats.run_time) > 0
    handle.close()
    assert handle.stats().health == "closed"


def test_context_variables_travel_with_a_call_and_do_not_come_back(handle):
    request = contextvars.ContextVar("request")
    request.set("mine")
    assert handle.submit_blocking(lambda _: request.set("theirs").old_value) == "mine"
    assert handle.spawn(lambda _: request.get()).result() == "mine"
    assert handle.exclusive(request.get) == "mine"


def test_around_call_wraps_each_call_even_one_that_fails(kind, ledger):
    class Wrapped(ledger):
        @contextlib.contextmanager
        def around_call(self):
            add(self, "(")
            try:
                yield
            finally:
                add(self, ")")

    handle = ga.DeviceHandle(Wrapped, "test:0", kind=kind)
    handle.submit(add, "a")
    handle.seen_as(lambda service: service.entries).submit(list.append, "b")
    with pytest.raises(ZeroDivisionError):
        handle.submit_blocking(lambda _: 1 / 0)
    assert "".join(handle.utilities.entries) == "(a)(b)()"


async def coroutine_function(*_):
    pass


@pytest.mark.parametrize("fn", [coroutine_function, functools.partial(coroutine_function)])
def test_an_async_function_is_refused_at_the_calling_line(handle, fn):
    call = handle.spawn(entries)
    takers = handle.submit, handle.spawn, handle.submit_blocking, handle.exclusive
    for take in *takers, handle.on_fault, handle.seen_as, call.add_done_callback:
        with pytest.raises(TypeError, match="is async"):
            take(fn)


def test_a_coroutine_that_nothing_would_await_fails_its_call(handle):
    with pytest.raises(TypeError, match="coroutine_function is async"):
        handle.submit_blocking(lambda _: coroutine_function())


def test_bad_arguments_are_refused(handle):
    with pytest.raises(TypeError, match="must be callable"):
        handle.submit("add")
    for timeout in -1, float("nan"):
        with pytest.raises(ValueError, match="timeout"):
            handle.options(timeout=timeout)
    for local in handle, handle.spawn(entries):
        with pytest.raises(TypeError, match="process"):
            pickle.dumps(local)
