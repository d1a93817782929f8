"""Retries, faults and quarantine, on threads."""

import dataclasses

import numpy as np
import pytest

import gpuactors as ga
from gpuactors import testing
from support import until

TRAP = 'extern "C" __global__ void trap() { __trap(); }'


def where(gpu, *_):
    return str(gpu.device_id)


def trap(gpu):
    gpu.compile(TRAP).kernel("trap").launch(grid=1, block=1)


class Plain:
    def __init__(self, device_id):
        self.gpu = ga.open(device_id)


class Gpus(ga.GpuService):
    pass


@pytest.fixture(params=[None, Plain, Gpus])
def service(request):
    return request.param


def with_gpu(job):
    return lambda held, *args: job(getattr(held, "gpu", held), *args)


def test_retries_are_opt_in_and_go_to_other_devices(make):
    def job(gpu, seen):
        seen.append(where(gpu))
        return 1 / (len(seen) == 4)

    assert isinstance(make(4).spawn(job, once := []).exception(), ZeroDivisionError)
    assert make(4, retries=3).spawn(job, seen := []).result() == 1
    assert (len(once), len(set(seen))) == (1, 4)


def test_job_is_not_done_until_its_device_work_is(make, host, service):
    pool, returned = make(1, service=service), []
    buffer = host.zeros(8, "int32")
    with testing.paused(host):
        call = pool.spawn(lambda _: returned.append(buffer.fill(1)))
        until(returned.copy)
        with pytest.raises(TimeoutError):
            call.result(0.05)
    call.result()
    assert returned[0].done()


@pytest.mark.parametrize("raises", [False, True])
def test_failed_device_work_fails_its_job_and_no_later_one(make, host, service, raises):
    def greedy(gpu):
        gpu.zeros(1 << 20, "uint8")
        gpu.zeros(1 << 20, "uint8")
        if raises:
            raise KeyError

    def modest(gpu):
        return gpu.upload(np.arange(4)).download().result().sum()

    pool = make(1, service=service)
    with testing.memory_cap(host, 1 << 10):
        bad, good = pool.spawn(with_gpu(greedy)), pool.spawn(with_gpu(modest))
        assert isinstance(bad.exception(), KeyError if raises else ga.OutOfMemoryError)
        assert good.result() == 6


def until_issued(gpu):
    """A job that ends after this finds the runner idle, and so may do without a fence."""
    until(lambda: -1 not in gpu._context.entry.device.queue_marks())


@pytest.mark.parametrize("jobs", [1, 2])
def test_job_waits_for_work_that_has_left_the_mailbox(make, host, jobs):
    pool, returned = make(1, jobs_per_device=jobs), []
    buffer = host.zeros(8, "int32")
    with testing.paused(host):
        call = pool.spawn(lambda gpu: returned.extend([buffer.fill(1), until_issued(gpu)]))
        until(returned.copy)
        with pytest.raises(TimeoutError):
            call.result(0.05)
    call.result()
    assert returned[0].done()


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize(
    ("send", "error"),
    [
        (lambda gpu: gpu.empty(2**60, "uint8"), ga.OutOfMemoryError),
        (lambda gpu: gpu.handle.spawn(lambda _: 1 / 0), ZeroDivisionError),
        (trap, ga.DeviceFaultError),
    ],
    ids=["command", "call", "fault"],
)
def test_a_failure_that_is_over_before_its_job_returns_still_fails_it(make, jobs, send, error):
    def job(gpu):
        send(gpu)
        until_issued(gpu)
        until(lambda: not gpu.stats().in_flight)

    assert isinstance(make(1, jobs_per_device=jobs).spawn(job).exception(), error)


def test_pool_joins_a_device_of_any_kind(make, kind, service):
    ga.open("host:0", kind=kind)
    pool = make(1, service=service, jobs_per_device=2)
    job = with_gpu(lambda gpu, n: gpu.upload(np.arange(n)).download().result().sum())
    assert list(pool.map(job, [3, 4, 5])) == [3, 6, 10]
    assert isinstance(pool.spawn(with_gpu(trap)).exception(), ga.DeviceFaultError)


def test_fault_fails_its_job_and_the_rest_go_elsewhere(make, service):
    pool = make(2, service=service)
    bad = pool.options(device="host:1").spawn(with_gpu(trap))
    stranded = pool.options(device="host:1").spawn(with_gpu(where))
    assert isinstance(bad.exception(), ga.DeviceFaultError)
    assert "no device is left" in str(stranded.exception())
    assert set(pool.map(with_gpu(where), range(10))) == {"host:0"}
    assert (pool.report()["host:1"].health, pool.stats().health) == ("faulted", "degraded")
    assert list(pool.broadcast(with_gpu(where)).result()) == pool.devices == ["host:0"]


def test_device_that_faults_while_idle_costs_no_job(make):
    pool = make(2)
    testing.inject_fault(ga.open("host:0"))
    assert pool.devices == ["host:1"]
    assert set(pool.map(where, range(10))) == {"host:1"}
    assert pool.report()["host:0"].failures == 0


@pytest.mark.parametrize(
    ("lose", "error"), [(testing.inject_fault, ga.DeviceFaultError), (ga.Gpu.close, ga.ClosedError)]
)
def test_broadcast_with_no_device_left_says_why(make, lose, error):
    pool = make(1)
    lose(ga.open("host:0"))
    with pytest.raises(error, match=r"no device is left for a broadcast\. host:0 is"):
        pool.broadcast(where)


def test_faulting_job_cannot_take_every_device_by_its_retries(make):
    pool = make(4, retries=10)
    assert isinstance(pool.spawn(trap).exception(), ga.DeviceFaultError)
    assert len(pool.devices) == 2


def test_when_no_device_is_left_pending_jobs_fail_with_the_reason(make, gate):
    pool = make(1, retries=1)
    calls = [pool.spawn(lambda gpu: gate(gpu) or trap(gpu)), pool.spawn(where), pool.spawn(where)]
    gate.open()
    first, *later = (call.exception() for call in calls)
    assert all(isinstance(e, ga.DeviceFaultError) and e.cause == first.cause for e in later)
    assert pool.stats().health == "faulted"
    with pytest.raises(ga.DeviceFaultError, match="no device is left"):
        pool.spawn(where)


@pytest.mark.parametrize("retries", [0, 1])
def test_device_that_fails_everything_is_quarantined(make, caplog, retries):
    def job(gpu):
        if where(gpu) == "host:5":
            raise OSError("bad card")

    pool = make(8, retries=retries)
    failures = sum(pool.spawn(job).exception() is not None for _ in range(200))
    report = pool.report()
    assert [name for name in report if report[name].health == "quarantined"] == ["host:5"]
    assert str(report["host:5"].reason) == "bad card"
    assert failures == (0 if retries else report["host:5"].failures) < 10
    until(lambda: "host:5 is quarantined" in caplog.text)
    with pytest.raises(ga.ClosedError, match="bad card"):
        pool.options(device="host:5").spawn(job).result()


def test_jobs_that_fail_everywhere_fail_alone(make):
    pool = make(8, retries=3)
    results = list(pool.map(lambda _, n: 1 / (n % 3), range(300), return_failures=True))
    assert [r.item for r in results if not isinstance(r, float)] == list(range(0, 300, 3))
    assert pool.stats().health == "healthy"


def test_bad_jobs_go_on_failing_while_the_only_other_device_is_busy(make, gate):
    pool = make(2)
    pool.spawn(gate)
    gate.reached()
    assert len(list(pool.map(lambda *_: 1 / 0, range(8), return_failures=True))) == 8
    assert pool.stats().health == "healthy"


def test_shutting_a_device_down_takes_it_out_of_the_pool(make):
    pool = make(2)
    ga.shutdown("host:0")
    assert set(pool.map(where, range(10))) == {"host:1"}


def test_a_frozen_exception_keeps_its_type_when_device_work_failed_too(make):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    def job(gpu):
        gpu.empty(gpu.memory + 1, "uint8")
        raise Frozen

    error = make(1).spawn(job).exception()
    assert isinstance(error, Frozen)
    assert "OutOfMemoryError" in error.__notes__[0]
