"""Calls, options and services, on threads."""

import asyncio
import contextvars
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import gpuactors as ga
from gpuactors.actors.lowlevel import this_thread
from gpuactors.services.pool._executors import Executor
from support import PATIENCE, finish_drops, gpu_count, until


def where(gpu, *_):
    return str(gpu.device_id)


def boom(gpu, *_):
    raise KeyError("boom")


def until_cancelled(gpu, started):
    started.set()
    until(ga.check_cancelled)


def test_eight_devices_work_at_once(make):
    pool, together = make(8), threading.Barrier(8)

    def job(gpu, n):
        together.wait(PATIENCE)
        return where(gpu), gpu.upload(np.arange(n)).download().result().sum()

    names, sums = zip(*pool.map(job, range(1, 9)), strict=True)
    assert sorted(names) == pool.devices == [f"host:{i}" for i in range(8)]
    assert list(sums) == [sum(range(n)) for n in range(1, 9)]
    assert all(d.jobs == 1 and d.busy_time > 0 for d in pool.report().values())


def test_jobs_from_many_threads_each_run_once(make):
    pool, ran = make(8, jobs_per_device=2), []

    def send(base):
        calls = [pool.spawn(lambda _, n: ran.append(n) or n, base + i) for i in range(300)]
        return ga.join_all(calls).result(PATIENCE)

    with ThreadPoolExecutor(4) as senders:
        results = [n for part in senders.map(send, range(0, 1200, 300)) for n in part]
    assert results == sorted(ran) == list(range(1200))


def test_job_gets_keywords_and_context_variables(make):
    variable = contextvars.ContextVar("variable")
    variable.set(4)
    assert make(1).spawn(lambda _, fn: fn + variable.get(), fn=3).result() == 7


def test_nothing_waits_behind_a_long_job(make, gate):
    pool = make(2)
    slow = pool.spawn(gate)
    gate.reached()
    assert len(set(pool.map(where, range(50)))) == 1
    assert not slow.done()


def test_priority_decides_among_waiting_jobs(make, gate):
    pool, order = make(1), []
    pool.spawn(gate)
    gate.reached()
    for name, priority in ("low", -1), ("first", 0), ("high", 5), ("second", 0):
        pool.options(priority=priority).spawn(lambda _, name: order.append(name), name)
    gate.open()
    pool.close()
    assert order == ["high", "first", "second", "low"]


def test_job_runs_on_the_device_it_asks_for(make):
    assert set(make(4).options(device="host:2").map(where, range(20))) == {"host:2"}


def test_memory_is_not_oversubscribed(make, gate):
    pool = make(1, jobs_per_device=4)
    total = ga.open("host:0").memory
    over_half = pool.options(memory=total // 2 + 1)
    over_half.spawn(gate)
    second = over_half.spawn(where)
    pool.spawn(where).result()
    assert not second.done()
    gate.open()
    assert second.result() == "host:0"
    with pytest.raises(ga.OutOfMemoryError, match=f"host:0, has {total:,}"):
        pool.options(memory=total + 1)


def test_call_arguments_are_awaited_without_taking_a_device(make, gate):
    pool = make(2)
    first = pool.spawn(gate, 1)
    total = pool.spawn(lambda _, a, b: a + sum(b), first, b=ga.join_all([first, first]))
    pool.spawn(where).result()
    assert not total.done()
    gate.open()
    assert total.result() == 3


def test_failure_passes_down_a_long_chain_and_runs_none_of_it(make):
    pool = make(2, retries=1)
    call = pool.spawn(boom)
    for _ in range(1500):
        call = pool.spawn(where, call)
    with pytest.raises(KeyError, match="boom"):
        call.result()
    assert sum(device.jobs for device in pool.report().values()) == 2


def test_cancelled_job_never_starts_and_lets_go_of_its_arguments(make, gate):
    pool, argument = make(1), np.zeros(1)
    first = pool.spawn(gate)
    gate.reached()
    queued, dependent = pool.spawn(boom, argument), pool.spawn(boom, first)
    after = pool.spawn(boom, queued)
    assert queued.cancel()
    assert dependent.cancel()
    assert isinstance(after.exception(), ga.CancelledError)
    argument = weakref.ref(argument)
    until(lambda: argument() is None and pool.stats().pending == 0)
    gate.open()
    pool.close()
    assert (pool.report()["host:0"].jobs, pool.stats().failures) == (1, 0)


class Plain:
    def __init__(self, device_id):
        self.device_id = device_id


@pytest.mark.parametrize("service", [None, Plain])
def test_running_job_sees_its_cancellation_and_is_not_retried(make, service):
    pool, started = make(2, retries=3, service=service), threading.Event()
    call = pool.spawn(until_cancelled, started)
    assert started.wait(PATIENCE)
    assert not call.cancel()
    assert isinstance(call.exception(), ga.CancelledError)
    assert sum(device.jobs for device in pool.report().values()) == 1


def test_only_unread_failures_are_logged(make, caplog):
    pool = make(1)
    pool.spawn(lambda _: 1 / 0).exception()
    pool.spawn(boom)
    until(lambda: finish_drops() or caplog.records)
    pool.close()
    assert caplog.messages == ["the job boom on host:0 failed"]


def test_kept_exception_holds_no_buffer(make, host):
    def job(gpu):
        buffer = gpu.zeros(1024, "uint8")
        raise ValueError(buffer.shape)

    error = make(1).spawn(job).exception()
    until(lambda: host.stats().live_bytes == 0)
    assert error.args == ((1024,),)


def test_broadcast_reaches_every_device_once(make):
    pool = make(8)
    assert pool.broadcast(where).result() == {name: name for name in pool.devices}
    with pytest.raises(ExceptionGroup, match=r"failed on host:3$") as caught:
        pool.broadcast(lambda gpu: 1 / (gpu.device_id.index - 3)).result()
    assert [type(error) for error in caught.value.exceptions] == [ZeroDivisionError]


def test_cancelling_a_broadcast_cancels_the_parts_that_wait(make, gate):
    pool = make(2)
    pool.broadcast(gate)
    gate.reached(2)
    call = pool.broadcast(boom)
    call.cancel()
    assert [type(error) for error in call.exception().exceptions] == [ga.CancelledError] * 2


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "aio"])
def test_every_call_has_an_async_form(run):
    async def items():
        for n in range(100):
            yield n

    async def main():
        async with ga.Pool(["host:0", "host:1"]) as pool:
            assert await pool.run(lambda _, n: n + 1, 1) == 2
            assert await pool.spawn(lambda _: 3) == 3
            assert list(await pool.broadcast(where)) == ["host:0", "host:1"]
            assert [n async for n in pool.map(lambda _, n: n, range(100))] == list(range(100))
            unordered = pool.map(lambda _, n: n, items(), ordered=False)
            assert sorted([n async for n in unordered]) == list(range(100))
        assert pool.stats().health == "closed"

    run(main)


async def test_cancelling_run_cancels_the_job(make, gate):
    pool = make(1)
    pool.spawn(gate)
    with trio.move_on_after(0):
        await pool.run(boom)
    gate.open()
    await pool.aclose()
    assert pool.report()["host:0"].jobs == 1


class Counter(ga.DeviceService):
    def __init__(self, device_id, log):
        self.device_id, self.log, self.count = device_id, log, 0
        log.append(f"built {device_id}")

    def add(self, k):
        self.count += k
        return self.count

    def close(self):
        self.log.append(f"closed {self.device_id}")


def test_service_is_built_once_per_device_and_is_the_pools_own(make):
    log = []
    pool, other = make(2, service=Counter, args=(log,)), make(1, service=Counter, args=([],))
    list(pool.map(Counter.add, [1] * 40))
    assert sum(pool.broadcast(Counter.add, 0).result().values()) == 40
    assert other.spawn(Counter.add, 0).result() == 0
    assert ga.DeviceHandle(Counter, "host:0", args=([],)).submit_blocking(Counter.add, 0) == 0
    pool.close()
    assert sorted(log) == ["built host:0", "built host:1", "closed host:0", "closed host:1"]


def test_service_that_cannot_be_built_fails_the_pool_and_closes_the_rest():
    class Picky(Counter):
        def __init__(self, device_id, log):
            if device_id.index == 1:
                raise OSError("no weights")
            super().__init__(device_id, log)

    log = []
    with pytest.raises(OSError, match="no weights"):
        ga.Pool(["host:0", "host:1"], service=Picky, args=(log,))
    assert log == ["built host:0", "closed host:0"]


def test_close_raises_what_a_services_close_does():
    class Stubborn(Plain):
        def close(self):
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"), ga.Pool("host:0", service=Stubborn):
        pass


def test_pool_fills_the_batches_of_a_batched_method(make):
    class Model(Plain):
        @ga.batched(max_size=4, max_wait=PATIENCE)
        def double(self, items):
            return [(2 * item, len(items)) for item in items]

    pool = make(1, service=Model, jobs_per_device=4)
    assert list(pool.map(Model.double, range(8))) == [(2 * n, 4) for n in range(8)]


WAYS_TO_WAIT = {
    "result": lambda pool: pool.spawn(where).result(),
    "join_all": lambda pool: ga.join_all([pool.spawn(where)]).result()[0],
    "dependency": lambda pool: pool.spawn(where, pool.spawn(where)).result(),
    "map": lambda pool: next(pool.map(where, [0])),
    "unordered": lambda pool: next(pool.map(where, [0], ordered=False)),
    "await": lambda pool: trio.run(pool.run, where),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
@pytest.mark.parametrize("service", [None, Plain])
def test_job_may_wait_for_its_own_pool_only_if_there_is_room(make, way, service):
    full, roomy = make(1, service=service), make(2, service=service)
    with pytest.raises(ga.DeadlockError):
        full.spawn(lambda _: WAYS_TO_WAIT[way](full)).result(PATIENCE)
    assert roomy.spawn(lambda _: WAYS_TO_WAIT[way](roomy)).result(PATIENCE).startswith("host")


def test_when_every_worker_waits_for_the_pool_one_is_told(make):
    pool, together = make(4), threading.Barrier(4)

    def parent(gpu):
        together.wait(PATIENCE)
        return pool.spawn(where).result()

    errors = [call.exception(PATIENCE) for call in [pool.spawn(parent) for _ in range(4)]]
    assert "raise jobs_per_device" in str(next(filter(None, errors)))


def test_waiting_for_memory_that_the_waiter_holds_is_a_deadlock(make):
    greedy = make(1, jobs_per_device=2).options(memory=ga.open("host:0").memory)
    with pytest.raises(ga.DeadlockError):
        greedy.spawn(lambda _: greedy.spawn(where).result()).result(PATIENCE)


def test_nested_waits_with_one_worker_to_spare_are_never_called_deadlocks(make):
    pool = make(4)

    def parent(gpu):
        return sum(pool.spawn(lambda _: 1).result() for _ in range(300))

    assert ga.join_all([pool.spawn(parent) for _ in range(3)]).result(PATIENCE) == [300] * 3


def test_stats_and_repr_answer_while_every_worker_is_busy(make, gate):
    pool = make(2)
    calls = [pool.spawn(gate) for _ in range(5)]
    gate.reached(2)
    until(lambda: pool.stats().pending == 3)
    assert pool.stats().running == ("Gate", "Gate")
    assert repr(pool.options(priority=2)) == (
        "<Pool host:0, host:1, threads, priority=2: healthy, 2 running, 3 pending, 0 ended>"
    )
    gate.open()
    ga.join_all(calls).result()
    stats = pool.stats()
    assert (stats.jobs, stats.pending, stats.running) == (5, 0, ())
    assert min(stats.wait_time, stats.run_time) > 0


@pytest.mark.parametrize("fails", [False, True])
def test_a_worker_that_finds_the_lock_taken_leaves_its_jobs_end_to_the_holder(make, gate, fails):
    pool = make(1)
    call = pool.spawn(lambda gpu: 6 // gate(gpu, 0 if fails else 2))
    gate.reached()
    with pool._dispatcher.lock:
        gate.open()
        until(lambda: pool._dispatcher._inbox)
        assert not call.done()
    assert isinstance(call.exception(), ZeroDivisionError) if fails else call.result() == 3
    assert pool.spawn(where).result() == "host:0"


def test_duplicates_are_one_device(make):
    assert make(["host:1", ga.DeviceId("host", 1), "host:0"]).devices == ["host:1", "host:0"]


def test_all_without_a_gpu_says_what_to_do():
    if gpu_count():
        pytest.skip("there is a GPU")
    with pytest.raises(ga.DeviceNotFoundError, match="host:0"):
        ga.Pool()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"devices": []}, ValueError, "needs a device"),
        ({"devices": "nonsense"}, ga.DeviceNotFoundError, "nonsense"),
        ({"isolation": "fork"}, ValueError, "isolation"),
        ({"retries": -1}, ValueError, "retries"),
        ({"jobs_per_device": 1.5}, TypeError, "jobs_per_device"),
        ({"service": Plain(None)}, TypeError, "is a class"),
        ({"args": (1,)}, TypeError, "service"),
        ({"service": Plain, "args": 1}, TypeError, "tuple"),
    ],
)
def test_bad_pool_is_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        ga.Pool(**{"devices": "host:0", **arguments})


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda pool: pool.spawn(3), TypeError, "callable"),
        (lambda pool: pool.spawn(trio.sleep), TypeError, "async"),
        (lambda pool: pool.spawn(lambda _: trio.sleep(0)).result(), TypeError, "async"),
        (lambda pool: pool.map(where, 3), TypeError, "iterable"),
        (lambda pool: pool.map(where, [], ahead=0), ValueError, "ahead"),
        (lambda pool: pool.options(run_limit=1), ValueError, "cannot be killed"),
        (lambda pool: pool.options(run_limit=0), ValueError, "above 0"),
        (lambda pool: pool.options(priority=float("nan")), ValueError, "finite"),
        (lambda pool: pool.options(memory="8G"), TypeError, "whole number"),
        (lambda pool: pool.options(device="host:5"), ga.DeviceNotFoundError, "not in the pool"),
        (lambda pool: pool.options(device="host:0").broadcast(where), ValueError, "every device"),
        (pickle.dumps, TypeError, "this process"),
    ],
)
def test_misuse_is_refused_and_the_pool_goes_on(make, misuse, error, words):
    pool = make(1)
    with pytest.raises(error, match=words):
        misuse(pool)
    assert pool.spawn(where).result() == "host:0"


def test_close_finishes_accepted_jobs_and_what_they_spawn(make, gate):
    pool = make(1)
    call = pool.spawn(lambda gpu: gate(gpu) or pool.spawn(where))
    with pytest.raises(TimeoutError, match="not closed yet"):
        pool.close(0)
    with pytest.raises(ga.ClosedError):
        pool.spawn(where)
    gate.open()
    pool.close()
    assert call.result(0).result(0) == "host:0"


def test_close_can_cancel(make):
    pool, started = make(1), threading.Event()
    calls = [pool.spawn(until_cancelled, started) for _ in range(3)]
    assert started.wait(PATIENCE)
    pool.close(cancel=True)
    assert [type(call.exception(0)) for call in calls] == [ga.CancelledError] * 3


@pytest.mark.parametrize(
    "close",
    [ga.Pool.close, lambda pool: trio.run(pool.aclose), lambda pool: asyncio.run(pool.aclose())],
    ids=["blocking", "trio", "asyncio"],
)
@pytest.mark.parametrize("service", [None, Plain])
def test_job_can_close_its_own_pool_and_the_accepted_jobs_still_run(make, service, close, gate):
    pool = make(1, service=service)
    calls = [pool.spawn(lambda gpu: gate(gpu) or close(pool)), pool.spawn(where)]
    gate.open()
    assert [call.result(PATIENCE) for call in calls] == [None, "host:0"]
    until(lambda: pool.stats().health == "closed")


def test_service_job_can_close_its_pool_before_its_worker_waits_for_it(make, monkeypatch):
    follow, thread_state = Executor._follow, []

    def follow_late(site, task, call):
        until(lambda: call.done() or (thread_state and thread_state[0].waiting is not None))
        return follow(site, task, call)

    monkeypatch.setattr(Executor, "_follow", follow_late)
    pool = make(1, service=Plain)
    pool.spawn(lambda _: (thread_state.append(this_thread()), pool.close())).result(PATIENCE)
    until(lambda: pool.stats().health == "closed")


def test_close_racing_with_senders_leaves_no_call_unended(make):
    def send(pool, calls):
        with pytest.raises(ga.ClosedError):  # noqa: PT012
            while True:
                calls.append(pool.spawn(where))
                calls[-1].exception(PATIENCE)

    for _ in range(20):
        pool, calls = make(2), []
        with ThreadPoolExecutor(3) as threads:
            senders = [threads.submit(send, pool, calls) for _ in range(3)]
            until(calls.copy)
            pool.close()
        assert [sender.result() for sender in senders] == [None] * 3
        assert all(call.done() for call in calls)


async def test_cancelled_block_cancels_the_jobs_without_waiting(gate):
    with trio.CancelScope() as scope:
        async with ga.Pool("host:0") as pool:
            running, queued = pool.spawn(gate, 1), pool.spawn(boom)
            gate.reached()
            scope.cancel()
            await running
    assert isinstance(queued.exception(PATIENCE), ga.CancelledError)
    gate.open()
    assert running.result(PATIENCE) == 1
    pool.close()


def test_dropped_pool_finishes_its_jobs_and_closes(gate):
    log = []
    call = ga.Pool("host:0", service=Counter, args=(log,)).options(priority=1).spawn(gate, 5)
    gc.collect()
    gate.open()
    assert call.result() == 5
    until(lambda: "closed host:0" in log)


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize("service", [None, ga.GpuService])
def test_a_with_block_in_a_job_does_not_close_the_pools_device(make, isolation, service):
    def job(given):
        with getattr(given, "gpu", given) as gpu:
            return gpu.zeros(1, "int8").download().result().tolist()

    pool = make(1, isolation=isolation, service=service)
    assert [pool.spawn(job).result(PATIENCE) for _ in range(2)] == [[0], [0]]
