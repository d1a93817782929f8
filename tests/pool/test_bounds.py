"""What long graphs of jobs cost, and what ended jobs leave behind."""

import gc
import sys
import threading

import cloudpickle
import pytest

import gpuactors as ga
from gpuactors import testing
from gpuactors.services.pool._job import Job
from support import PATIENCE, until

cloudpickle.register_pickle_by_value(sys.modules[__name__])

LAYERS = 1500  # Deeper than Python recurses.


def add(_, left, right):
    return max(left, right) + 1


def diamonds(pool, first):
    left = right = first
    for _ in range(LAYERS):
        left, right = pool.spawn(add, left, right), pool.spawn(add, left, right)
    until(lambda: len(pool._dispatcher.jobs) > 2 * LAYERS)
    return pool.spawn(add, left, right)


def live_jobs():
    gc.collect()
    return sum(type(thing) is Job for thing in gc.get_objects())


def test_search_for_a_deadlock_visits_each_job_of_a_graph_once(make, gate, monkeypatch):
    pool, visits, depends_on = make(2), [], Job.depends_on
    last = diamonds(pool, pool.spawn(gate, 0))
    monkeypatch.setattr(Job, "depends_on", lambda *both: visits.append(1) or depends_on(*both))
    error = pool.spawn(lambda _: last.result(1e-3)).exception(PATIENCE)
    assert "the job add in the pool of host:0, host:1 did not end" in str(error)
    assert len(visits) <= 3 * (2 * LAYERS + 2)
    gate.open()
    assert last.result(PATIENCE) == LAYERS + 1


def test_job_that_waits_for_a_long_graph_behind_itself_is_a_deadlock(make):
    pool, ends, ready = make(2), [], threading.Event()
    first = pool.spawn(lambda _: ready.wait(PATIENCE) and ends[0].result())
    ends.append(diamonds(pool, first))
    ready.set()
    assert isinstance(ends[0].exception(PATIENCE), ga.DeadlockError)


@pytest.mark.parametrize("error", [ZeroDivisionError, ga.CancelledError])
def test_failure_passes_through_a_graph_and_is_reported_once(make, gate, caplog, error):
    pool = make(1)
    first = pool.spawn(lambda _, n: 1 / n, pool.spawn(gate, 0))
    last = diamonds(pool, first)
    if error is ga.CancelledError:
        first.cancel()
    gate.open()
    assert isinstance(last.exception(PATIENCE), error)
    pool.close()
    assert not caplog.records


def test_cancelled_jobs_are_not_kept_by_the_call_they_waited_for(make, gate):
    pool, before = make(1), live_jobs()
    slow = pool.spawn(gate)
    calls = [pool.spawn(add, slow, slow) for _ in range(1000)]
    until(lambda: len(pool._dispatcher.jobs) == 1001)
    assert all(call.cancel() for call in calls)
    until(lambda: live_jobs() - before < 10)


class Trial:
    def __init__(self, gpu):
        self.weights, self.itself = gpu.zeros(40 << 20, "uint8"), self
        self.weights[:1].download().result()


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize("service", [None, ga.DeviceService])
def test_garbage_is_collected_before_a_reservation_and_before_a_retry(make, isolation, service):
    def leave_garbage(_):
        gc.disable()
        Trial(ga.open("host:0"))

    def is_clean(_):
        return not any(type(thing).__name__ == "Trial" for thing in gc.get_objects())

    def needs_memory(held):
        if not is_clean(held):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    pool = make(1, isolation=isolation, service=service, retries=1)
    try:
        pool.spawn(leave_garbage).result()
        assert not pool.spawn(is_clean).result()
        assert pool.options(memory=1).spawn(is_clean).result()
        pool.spawn(leave_garbage).result()
        pool.spawn(needs_memory).result()
    finally:
        gc.enable()


def test_failed_attempt_does_not_keep_its_memory_from_the_retry(make):
    def job(gpu, attempts):
        trial = Trial(gpu)
        if attempts.pop():
            Trial(gpu)
        return trial.weights.nbytes

    pool = make(1, retries=1)
    with testing.memory_cap(ga.open("host:0"), 60 << 20):
        assert pool.spawn(job, [False, True]).result() == 40 << 20
        gc.collect()
