"""Time limits, shortages, misbehaving objects, and what a handle may keep."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from supervision.specimens import Closer, Worker
from supervision.test_processes import is_running, program

import gpuactors as ga
from gpuactors.actors.lowlevel import live_services
from gpuactors.actors.remote import _window
from gpuactors.actors.wire import dump_error, load_error
from support import PATIENCE, finish_drops, run_python, until


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: "(stopped)" in Path(f"/proc/{pid}/status").read_text())


def test_run_limit_covers_a_child_that_is_stuck_before_the_call_starts(supervised):
    worker = supervised(Worker, run_limit=0.5)
    stop(worker.submit_blocking(Worker.pid))
    with pytest.raises(TimeoutError, match=r"Worker\.count .* did not start"):
        worker.spawn(Worker.count).result(PATIENCE)
    assert worker.submit_blocking(Worker.count) == 1


@pytest.mark.parametrize("limit", [float("inf"), 10**400, np.float32(60)], ids=type)
def test_a_huge_or_numpy_limit_is_as_good_as_any(supervised, limit):
    worker = supervised(Worker, run_limit=limit, start_limit=limit, restarts=np.int64(1))
    assert worker.submit_blocking(Worker.count) == 1


@pytest.mark.parametrize("option", ["run_limit", "start_limit", "restarts", "max_pending"])
@pytest.mark.parametrize("value", [-1, float("nan"), "soon", True])
def test_a_bad_option_is_refused_by_name(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        ga.supervise(Worker, "host:0", **{option: value})


def test_start_limit_ends_a_constructor_that_hangs():
    class Slow:
        def __init__(self, device_id):
            time.sleep(3600)

    with pytest.raises(TimeoutError, match="start_limit"):
        ga.supervise(Slow, "host:0", start_limit=0.3)


def test_a_restart_outlasts_a_shortage_of_descriptors():
    run_python(
        program("""
        import errno, socket
        handle = ga.supervise(Service, "host:0", restarts=1)
        start, refusals = socket.send_fds, [OSError(errno.EMFILE, "Too many open files")] * 3

        def short(*args, **options):
            if refusals:
                raise refusals.pop()
            return start(*args, **options)

        socket.send_fds = short
        handle.spawn(lambda _: os._exit(1)).exception()
        assert handle.submit_blocking(lambda _: 1) == 1 and not refusals
        """)
    )


def test_a_lasting_shortage_is_named(supervised, monkeypatch):
    def refuse(*args):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    worker = supervised(Worker)
    monkeypatch.setattr("gpuactors.actors.remote._supervisor.RESTART_PATIENCE", 0.05)
    monkeypatch.setattr("gpuactors.actors.processes._template.Starter.start", refuse)
    worker.spawn(Worker.crash).exception()
    with pytest.raises(ga.ClosedError, match="shortage of processes or threads"):
        worker.submit_blocking(Worker.count)


def test_no_exception_or_result_harms_either_process(supervised):
    class Hostile(Exception):
        def __str__(self):
            sys.exit(1)

        __repr__ = __str__

        def __reduce_ex__(self, protocol):
            raise KeyboardInterrupt

    class Exits:
        def __reduce__(self):
            return sys.exit, (4,)

    def throw(service):
        raise Hostile

    worker = supervised(Worker)
    pid = worker.submit_blocking(Worker.pid)
    assert type(worker.spawn(throw).exception(PATIENCE)).__name__ == "Hostile"
    assert isinstance(worker.spawn(lambda _: Hostile()).exception(PATIENCE), KeyboardInterrupt)
    assert isinstance(worker.spawn(lambda _: Exits()).exception(PATIENCE), ga.Error)
    assert isinstance(worker.spawn(lambda _, a: a, Exits()).exception(PATIENCE), ga.Error)
    with pytest.raises(ga.Error, match="status 0"):
        worker.submit_blocking(lambda _: sys.exit(0))
    assert worker.submit_blocking(Worker.pid) == pid
    assert type(load_error(dump_error(Hostile()))) is Hostile


def test_if_the_runner_fails_its_waiters_fail_and_health_says_so(supervised, monkeypatch):
    worker = supervised(Worker)
    monkeypatch.setattr(_window.Window, "answer", lambda *_: 1 / 0)
    error = worker.spawn(Worker.count).exception(PATIENCE)
    assert isinstance(error, ga.ClosedError)
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert worker.stats().health == "closed"


def test_sends_that_time_out_are_named_and_not_kept(supervised, gate):
    worker = supervised(Worker, max_pending=1)
    worker.submit(gate.hold())
    gate.wait()
    worker.submit(Worker.count)
    for _ in range(20):
        with pytest.raises(TimeoutError, match=r"Worker\.count"):
            worker.options(timeout=0.001).submit(Worker.count)
    assert worker.stats().pending == 1
    gate.open()
    assert worker.submit_blocking(Worker.count) == 2


def test_a_class_is_freed_in_the_child_once_the_parent_drops_it(supervised):
    def watch(service, value):
        service.watched = weakref.ref(type(value))

    def is_freed(service):
        gc.collect()
        return service.watched() is None

    worker = supervised(Worker)
    worker.submit_blocking(watch, type("Passing", (), {})())
    until(lambda: (gc.collect(), worker.submit_blocking(is_freed))[1])


def test_a_dropped_handle_runs_its_calls_and_closes(tmp_path):
    handle = ga.supervise(Closer, "host:0", (tmp_path / "log",))
    call = handle.spawn(Worker.pid)
    del handle
    finish_drops()
    until(lambda: not is_running(call.result(PATIENCE)))
    assert (tmp_path / "log").read_text() == "closed"


def test_a_service_that_closes_its_own_handle_is_not_healthy(supervised):
    worker = supervised(Worker)
    worker.submit_blocking(lambda _, own: own.close(), worker)
    assert worker.stats().health in ("closing", "closed")
    until(lambda: worker.stats().health == "closed")


def test_options_give_some_calls_a_limit_of_their_own(supervised):
    worker = supervised(Worker, name="named")
    with pytest.raises(TimeoutError, match=r"named.* limit of 0\.1 s"):
        worker.options(run_limit=0.1).submit_blocking(Worker.hang)
    assert worker.submit_blocking(Worker.count) == 1


def test_items_that_are_retried_alone_are_limited_and_answered_one_by_one(supervised):
    class Retrying(Worker):
        @ga.batched(max_size=3, max_wait=3600, on_error="retry_alone")
        def each(self, items):
            if len(items) > 1:
                raise ValueError
            return [self.hang() if item == "stuck" else item for item in items]

    worker = supervised(Retrying, run_limit=2)
    first, second, stuck = [worker.spawn(Retrying.each, item) for item in (1, 2, "stuck")]
    assert isinstance(stuck.exception(PATIENCE), TimeoutError)
    assert (first.result(0), second.result(0)) == (1, 2)
    assert worker.stats().batch_sizes == {1: 2, 3: 1}


def test_a_close_waits_for_the_childs_own_threads(supervised, tmp_path):
    def save_later(service):
        def save():
            threading.main_thread().join()
            (tmp_path / "saved").touch()

        threading.Thread(target=save, daemon=False).start()

    worker = supervised(Worker)
    worker.submit_blocking(save_later)
    worker.close(PATIENCE)
    assert (tmp_path / "saved").exists()


def test_a_service_that_has_used_up_its_restarts_is_listed_until_it_is_closed(supervised):
    worker = supervised(Worker, restarts=0)
    assert isinstance(worker.spawn(Worker.crash).exception(), ga.WorkerLostError)
    assert [service.stats().health for service in live_services()] == ["closed"]
    worker.close(PATIENCE)
    assert live_services() == []


def test_answers_past_the_limit_on_descriptors_fail_alone_and_say_why():
    run_python("""
        import resource, numpy as np, gpuactors as ga

        with ga.supervise(ga.DeviceService, "host:0", restarts=0) as handle:
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            calls = [handle.spawn(lambda _: ga.share(np.arange(2))) for _ in range(100)]
            errors = [error for call in calls if (error := call.exception())]
            assert errors and all(isinstance(error, OSError) for error in errors), errors[0]
            del calls
            assert handle.submit_blocking(lambda _: 1) == 1
    """)


def test_a_finished_call_is_off_the_clock_while_the_next_has_the_gil(supervised):
    def brief(service):
        time.sleep(0.05)  # So that the next is waiting by its end.
        service.gpu.zeros(1 << 24, "int32").fill(1)

    def hold_the_gil(_):
        return ctypes.PyDLL(None).sleep(2)

    service = supervised(ga.GpuService, restarts=0)
    service.submit_blocking(brief)
    first = service.options(run_limit=1).spawn(brief)
    assert service.options(run_limit=PATIENCE).spawn(hold_the_gil).result(PATIENCE) == 0
    assert first.result(PATIENCE) is None
