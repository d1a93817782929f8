"""Generators that run in a supervised child."""

import asyncio
import functools
import itertools
import os
import threading
import time

import pytest
from supervision.specimens import Diary, Unloadable, Worker
from supervision.test_recovery import job

import gpuactors as ga
from gpuactors.actors.remote import start_supervisor
from gpuactors.actors.remote._supervisor import Supervisor
from support import PATIENCE, until


@pytest.fixture
def diary(supervised):
    return supervised(Diary)


@pytest.fixture
def endless():
    def endless(service):
        try:
            for number in itertools.count():
                service.made = number + 1
                yield number
        finally:
            service.write(("finally", service.depth))

    return endless


def test_items_come_in_order_from_inside_around_call(diary):
    def count(service, to):
        for number in range(to):
            yield number, service.depth

    expected = [(number, 1) for number in range(1000)]
    assert list(diary.iterate(count, to=1000)) == expected
    assert list(diary.submit_blocking(count, 1000)) == expected
    assert list(diary.spawn(count, 0)) == []

    async def read():
        return [item async for item in diary.iterate(count, 1000)]

    assert asyncio.run(read()) == expected


def test_a_generator_that_a_call_returns_stays_in_the_child(diary):
    def pids(service):
        yield os.getpid()

    wrapped = functools.wraps(pids)(lambda service: pids(service))
    child = diary.submit_blocking(lambda _: os.getpid())
    assert list(diary.submit_blocking(lambda service: pids(service))) == [child]
    assert list(diary.spawn(wrapped)) == [child]
    diary.submit(lambda service: pids(service))
    with pytest.raises(TypeError, match="iterate"):
        diary.flush_queue()


def test_an_item_does_not_wait_for_the_next(diary, gate):
    hold = gate.hold()

    def slow(service):
        yield 1
        hold(service)
        yield 2

    items = diary.options(timeout=PATIENCE).iterate(slow)
    assert next(items) == 1
    gate.open()
    assert list(items) == [2]


def test_it_runs_a_bounded_way_ahead_and_other_calls_go_on(diary, endless):
    with diary.iterate(endless) as items:
        assert next(items) == 0
        diary.flush_queue()
        assert diary.submit_blocking(lambda service: service.made) <= 4
    assert diary.submit_blocking(Diary.read) == [("finally", 1)]


@pytest.mark.parametrize("how", ["drop", "cancel"])
def test_leaving_it_runs_its_finally(diary, endless, how):
    items = diary.iterate(endless)
    next(items)
    if how == "cancel":
        items.cancel()
        with pytest.raises(ga.CancelledError):
            next(items)
    del items
    assert until(lambda: diary.submit_blocking(Diary.read)) == [("finally", 1)]


@pytest.mark.parametrize(
    ("make", "kind"),
    [(lambda: {}["x"], KeyError), (lambda: threading.Lock(), TypeError), (Unloadable, ValueError)],
)
def test_a_failure_comes_after_the_items_before_it(diary, make, kind):
    def failing(service):
        try:
            yield from range(3)
            yield make()
            yield from itertools.count()
        finally:
            service.write("finally")

    items = diary.iterate(failing)
    assert list(itertools.islice(items, 3)) == [0, 1, 2]
    with pytest.raises(kind):
        next(items)
    items.close()
    assert diary.submit_blocking(Diary.read) == ["finally"]


def test_close_raises_what_the_finally_does(diary):
    def stubborn(service):
        try:
            yield from itertools.count()
        finally:
            raise KeyError("no")

    items = diary.iterate(stubborn)
    next(items)
    with pytest.raises(KeyError):
        items.close()


def test_an_iteration_that_is_cut_short_never_looks_ended(supervised):
    def numbers(service):
        yield from itertools.count()

    handle = supervised(Worker)
    items = handle.iterate(numbers)
    next(items)
    handle.spawn(Worker.crash).exception()
    with pytest.raises(ga.WorkerLostError):
        list(items)
    items = handle.iterate(numbers)
    next(items)
    handle.close()
    with pytest.raises(ga.ClosedError):
        list(items)


def test_run_limit_covers_a_step(supervised):
    def stuck(service):
        service.hang()
        yield

    with pytest.raises(TimeoutError, match="stuck"):
        next(supervised(Worker, run_limit=0.2).iterate(stuck))


def test_a_device_service_on_a_full_mailbox(supervised, gate):
    def uploads(service):
        import numpy as np

        for number in range(40):
            yield int(service.gpu.upload(np.array([number])).download().result()[0])

    handle = supervised(ga.GpuService, max_pending=1)
    handle.submit(gate.hold())
    gate.wait()
    handle.submit(lambda _: None)
    items = handle.iterate(uploads)
    gate.open()
    assert list(items) == list(range(40))


def test_every_step_runs_on_the_lane_that_was_asked_for():
    def threads(service):
        for _ in range(50):
            yield threading.get_ident()

    worker = start_supervisor(Worker, "host:0", threads=2)
    thread = job(worker, lambda _: threading.get_ident(), thread=1).result()
    assert set(job(worker, threads, thread=1).result()) == {thread}
    assert job(worker, lambda _: threading.get_ident(), thread=0).result() != thread
    worker.begin_close().result(PATIENCE)


@pytest.mark.parametrize("pause", [0, 0.02, 0.3], ids=["in a step", "in the next", "between"])
def test_a_jobs_limit_covers_the_sum_of_its_steps(monkeypatch, pause):
    def slow(service):
        while True:
            yield time.sleep(0.02)

    too_long = Supervisor._too_long
    monkeypatch.setattr(Supervisor, "_too_long", lambda *args: time.sleep(pause) or too_long(*args))
    worker = start_supervisor(Worker, "host:0", threads=1)
    with pytest.raises(TimeoutError, match=r"limit of 0\.3 s"):
        list(job(worker, slow, run_limit=0.3).result())
    worker.begin_close().result(PATIENCE)


def test_a_close_lets_a_stream_that_is_being_read_finish(diary):
    items = diary.iterate(lambda service: iter(range(50)))
    assert next(items) == 0
    with pytest.raises(TimeoutError):
        diary.close(0)
    assert list(items) == list(range(1, 50))
    diary.close(PATIENCE)


def test_a_long_iteration_runs_further_ahead_but_still_a_bounded_way(diary, endless):
    with diary.iterate(endless) as items:
        assert list(itertools.islice(items, 500)) == list(range(500))
        diary.flush_queue()
        assert diary.submit_blocking(lambda service: service.made) <= 500 + 100


@pytest.mark.parametrize("end", [Worker.hang, Worker.crash])
def test_neither_a_step_that_hangs_nor_one_that_crashes_keeps_earlier_items(supervised, end):
    def numbers(service):
        yield from range(100)
        end(service)

    items = supervised(Worker, restarts=0).options(timeout=PATIENCE).iterate(numbers)
    assert list(itertools.islice(items, 100)) == list(range(100))
    items.cancel()


def test_items_of_every_size_keep_their_order(diary):
    sizes = [1, 5000, 3, 20_000, 20_000, 2, 100_000, 7] * 40

    def sized(service):
        yield from map(bytes, sizes)

    assert list(map(len, diary.iterate(sized))) == sizes


def test_many_iterations_at_once_get_their_own_items(diary):
    def count(service, start):
        yield from range(start, start + 100)

    rows = zip(*[diary.iterate(count, 1000 * n) for n in range(40)], strict=True)
    assert list(rows) == [tuple(range(i, 40_000, 1000)) for i in range(100)]


def test_steps_that_run_ahead_keep_out_no_sender_that_waits(supervised, gate):
    hold = gate.hold()

    def held_up(service):
        yield
        yield hold(service)

    handle = supervised(ga.DeviceService, max_pending=1)
    with handle.iterate(held_up) as items:
        next(items)
        gate.wait()
        call = handle.options(timeout=0).spawn(lambda _: 1)
        gate.open()
    assert call.result() == 1


def test_stopping_one_holds_back_no_urgent_call(diary, endless, gate):
    next(items := diary.iterate(endless))
    diary.submit(gate.hold())
    gate.wait()
    diary.submit(Diary.write, "bulk")
    items.cancel()
    urgent = diary.options(priority=1).spawn(Diary.read)
    gate.open()
    assert "bulk" not in urgent.result()


def test_closing_a_lost_one_does_not_wait_for_the_next_child(in_a_child, tmp_path):
    class SlowToRestart(ga.DeviceService):
        def __init__(self, device_id):
            until(lambda: not (tmp_path / "crashed").exists())

        def crash(self):
            yield
            (tmp_path / "crashed").touch()
            os._exit(1)

    handle = in_a_child(SlowToRestart)
    with pytest.raises(ga.WorkerLostError), handle.iterate(SlowToRestart.crash) as items:
        list(items)
    until(lambda: handle.stats().health == "restarting")
    assert handle.stats().restarts == 1


@pytest.mark.parametrize("start", [ga.supervise, ga.connect])
def test_a_reader_learns_how_its_generators_process_ended(start):
    def tokens(_):
        yield from itertools.count()

    with start(ga.DeviceService, "host:0") as service:
        next(items := service.iterate(tokens))
        service.spawn(lambda _: os._exit(7)).exception(PATIENCE)
        with pytest.raises(ga.WorkerLostError, match=r"tokens was lost .* exited with status 7"):
            list(items)
