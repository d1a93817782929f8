"""Every failure reaches someone, and holds on to nothing."""

import contextlib
import gc
import sys
import time
import traceback
import weakref

import pytest

import gpuactors as ga
from gpuactors.actors._core._task import Task
from support import PATIENCE, run_python, until


def throw(_, error, *ignored):
    raise error


class Payload:
    pass


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_waiter_gets_the_original_exception_and_nobody_else_does(handle, caplog):
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        handle.submit_blocking(throw, error)
    assert caught.value is error
    assert handle.spawn(throw, error).exception() is error
    handle.flush_queue()
    ga.shutdown()
    assert not caplog.records


def test_a_failed_submit_is_logged_with_its_site_and_raised_by_one_flush(handle, caplog):
    line = sys._getframe().f_lineno + 1
    handle.submit(throw, KeyError("first"))
    handle.submit(throw, KeyError("second"))
    with pytest.raises(KeyError, match="first"):
        handle.flush_queue()
    handle.flush_queue()
    assert [record.exc_info[1].args for record in caplog.records] == [("first",), ("second",)]
    assert f"submitted at {__file__}:{line}" in caplog.messages[0]


def test_a_flush_raises_only_its_own_threads_failures_on_its_own_device(
    handle, kind, ledger, background
):
    other = ga.DeviceHandle(ledger, "test:1", kind=kind)
    for _ in range(100):
        other.submit(throw, IndexError())
    other.submit_blocking(str)
    handle.flush_queue()
    handle.submit(throw, KeyError())
    background(handle.flush_queue).result(PATIENCE)
    with pytest.raises(KeyError):
        handle.flush_queue()


@pytest.mark.parametrize("shut_down_first", [False, True])
def test_a_failed_call_that_is_dropped_unread_is_logged_once(handle, caplog, shut_down_first):
    call = handle.spawn(throw, KeyError())
    until(call.done)
    if shut_down_first:
        ga.shutdown()
    del call
    until(lambda: caplog.records)
    ga.shutdown()
    assert caplog.messages == ["the call of throw on Ledger on test:0 failed"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, GeneratorExit])
def test_a_base_exception_reaches_the_caller_once_and_spares_the_service(handle, error, caplog):
    with pytest.raises(error):
        handle.submit_blocking(throw, error())
    handle.flush_queue()
    ga.shutdown()
    assert not caplog.records


def test_a_finished_call_keeps_no_argument(handle, no_collector):
    payload = Payload()
    alive = weakref.ref(payload)
    call = handle.spawn(lambda _, given: None, payload)
    del payload
    call.result()
    assert alive() is None


@pytest.mark.parametrize("how", ["submit_blocking", "spawn", "exclusive"])
def test_a_kept_exception_keeps_no_argument_local_or_closure(
    handle, how, no_collector, monkeypatch
):
    payloads, fail = weakref.WeakSet(), Task.fail
    # The caller looks while the runner is still in the midst of ending the call.
    monkeypatch.setattr(Task, "fail", lambda *args: (fail(*args), time.sleep(0.02)))

    def tracked():
        payloads.add(payload := Payload())
        return payload

    def make(enclosed):
        def fails(*args):
            local = tracked()
            try:
                throw(None, KeyError(), args, local, enclosed)
            except KeyError as cause:
                raise ExceptionGroup("wrapped", [cause]) from cause

        return fails

    with pytest.raises(ExceptionGroup) as caught:
        getattr(handle, how)(make(tracked()), tracked()).result()
    assert not payloads
    assert "in fails" in "".join(traceback.format_exception(caught.value))


def test_a_refused_or_cancelled_call_keeps_no_argument(channel, busy, no_collector):
    payloads = [Payload(), Payload()]
    alive = weakref.WeakSet(payloads)
    with busy(channel):
        call = channel.spawn(throw, payloads.pop())
        call.cancel()
        until(lambda: len(alive) == 1)
    channel.close()
    with pytest.raises(ga.ClosedError) as caught:
        channel.submit_blocking(throw, payloads.pop())
    assert caught.value.__traceback__
    assert not alive


def test_a_caught_exception_does_not_keep_the_callers_frame(handle, no_collector):
    def caller():
        local = Payload()
        with contextlib.suppress(ZeroDivisionError):
            handle.submit_blocking(lambda _: 1 / 0)
        return weakref.ref(local)

    alive = caller()
    until(lambda: alive() is None)


def test_a_traceback_prints_its_own_lines_by_either_printer(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import traceback, gpuactors as ga\n"
        "def inner(n):\n"
        "    return [1][n]\n"
        "def outer(service):\n"
        "    return inner(\n"
        "        5)\n"
        "call = ga.DeviceHandle(ga.DeviceService, 'test:0').spawn(outer)\n"
        "traceback.print_exception(call.exception())\n"
        "call.result()\n"
    )
    done = run_python("import runpy, sys; runpy.run_path(sys.argv[1])", program, status=1)
    expected = (
        f'  File "{program}", line 5, in outer\n    return inner(\n'
        f'  File "{program}", line 3, in inner\n    return [1][n]\n'
        "IndexError: list index out of range\n"
    )
    assert done.stderr.count(expected) == 2, done.stderr


def test_a_fault_fails_waiting_and_later_calls_and_the_service_still_closes(
    handle, busy, background, fault, caplog
):
    heard = []
    handle.on_fault(heard.append)
    with busy(handle):
        waits = [background(handle.submit_blocking, str), background(handle.flush_queue)]
        until(lambda: handle.stats().pending >= 2)
        closing = background(handle.close)
        until(lambda: handle.stats().health == "closing")
        fault(handle)
        for wait in waits:
            assert wait.exception(PATIENCE).suspects == ("kernel",)
        assert handle.stats().health == "faulted"
    closing.result(PATIENCE)
    assert handle.utilities.closes == [[]]
    ga.shutdown()
    assert [error.cause for error in heard] == ["a trap"]
    assert caplog.messages == ["the device faulted"]


def test_after_a_fault_sends_are_refused_and_a_new_hook_runs_at_once(handle, ledger, fault):
    fault(handle)
    for send in handle.submit, handle.spawn, handle.submit_blocking, handle.exclusive:
        with pytest.raises(ga.DeviceFaultError):
            send(str)
    with pytest.raises(ga.DeviceFaultError):
        ga.DeviceHandle(ledger, "test:0", name="new")
    heard = []
    handle.on_fault(heard.append)
    assert [error.cause for error in heard] == ["a trap"]


def test_an_exception_that_refuses_changes_reaches_its_caller(handle):
    class Frozen(AttributeError):
        obj = property(lambda _: "its own")

    def fail(_):
        raise Frozen

    assert isinstance(handle.spawn(fail).exception(PATIENCE), Frozen)
