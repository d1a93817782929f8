"""What short work waits for when it shares a card with long work."""

import contextlib
import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import lanes
import numpy as np
import peers
import table
from measure import expect
from table import OURS

import gpuactors as ga

SLOW_CALL_SECONDS = 0.2
BACKLOG, BLOCK_NANOS = 3000, 100_000
WIDE_LAUNCHES, WIDE_GRID = 32, 32_768  # About thirty times the blocks that a large card holds.
BULK_CALLS, URGENT_CALLS = 2000, 20
HEAD_START, PAUSE = 0.005, 0.001
LONG_PAUSE = 0.01  # Long enough for an own runner to sleep.


def probe_until_done(long_work, probe, pause=PAUSE):
    """The microseconds that each `probe(n)` takes while the long work lasts, for n = 1, 2, ..."""
    found = []
    time.sleep(HEAD_START)
    while not (found and long_work.done()):
        start = time.perf_counter()
        probe(len(found) + 1)
        found.append((time.perf_counter() - start) * 1e6)
        time.sleep(pause)
    long_work.result()
    return found


class Model:
    """Multiplies by twice the identity, so that every answer is known exactly."""

    def __init__(self, device_id, width):
        import torch

        self.where = "cpu" if device_id.backend == "host" else str(device_id)
        self.weights = 2 * torch.eye(width, device=self.where)

    def score(self, n):
        request = self.weights.new_tensor([float(n)] * len(self.weights))
        expect((self.weights @ request).relu().max().item(), 2 * n, "the small model's answer")

    def work_for(self, seconds):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            expect((self.weights @ self.weights).max().item(), 4, "the slow model's answer")


class Small(Model, ga.GpuService):
    pass


class Slow(Model, ga.GpuService):
    pass


def small_beside_slow(bench):
    import torch

    seconds, width = bench.scaled(SLOW_CALL_SECONDS), 2048 if bench.on_gpu else 64
    with (
        ga.DeviceHandle(Slow, bench.device, args=(width,)) as slow,
        ga.DeviceHandle(Small, bench.device, args=(64,), runner="own") as small,
        ThreadPoolExecutor(1) as slow_thread,
        ThreadPoolExecutor(1) as small_thread,
    ):

        def build(width):
            if bench.on_gpu:
                torch.cuda.set_stream(torch.cuda.Stream(bench.device))
            return Model(slow.device_id, width)

        slow_model = slow_thread.submit(build, width).result()
        small_model = small_thread.submit(build, 64).result()

        def by_us(pause):
            call = slow.spawn(Slow.work_for, seconds)
            found = probe_until_done(call, lambda n: small.submit_blocking(Small.score, n), pause)
            return statistics.median(found)

        def by_executors(pause):
            call = slow_thread.submit(slow_model.work_for, seconds)
            ask = functools.partial(small_thread.submit, small_model.score)
            return statistics.median(probe_until_done(call, lambda n: ask(n).result(), pause))

        ways = {OURS: by_us, "two executors": by_executors}
        for row, pause in (table.BESIDE_SLOW, PAUSE), (table.RARELY_BESIDE_SLOW, LONG_PAUSE):
            bench.compare(row, {name: functools.partial(way, pause) for name, way in ways.items()})


def beside_kernels(bench, row, count, grid, summary, priority):
    """Short launches from one thread, while another has `count` slow ones queued."""

    def one_round(long_thread, long_lane, short_lane, urgently):
        work = long_thread.submit(lambda: (long_lane.send(count), long_lane.wait()))
        with urgently():
            found = probe_until_done(work, short_lane.round_trip)
        long_thread.submit(long_lane.check, count).result()
        short_lane.check(len(found))
        return summary(found)

    with ga.open(bench.device) as gpu, ThreadPoolExecutor(1) as thread:

        def contender(make, urgently=contextlib.nullcontext):
            long_lane = thread.submit(make, lanes.SLOW, BLOCK_NANOS, grid).result()
            return functools.partial(one_round, thread, long_lane, make(), urgently)

        urgently = (lambda: gpu.priority(1)) if priority else contextlib.nullcontext
        contenders = {OURS: contender(lanes.ours(gpu), urgently)}
        if bench.on_gpu:
            with bench.part("CuPy"):
                peers.new_cupy_stream(bench.ordinal, urgent=priority)
                contenders["CuPy"] = contender(peers.cupy(bench.ordinal))
        bench.compare(row, contenders, rounds=3)


class Queue(ga.DeviceService):
    """Each call or batch answers with how many ended before it."""

    def __init__(self, device_id, ended):
        self.ended = ended

    def one(self, _):
        time.sleep(0.0001)
        self.ended.append(None)
        return len(self.ended) - 1

    @ga.batched(16, 0.001)
    def many(self, items):
        time.sleep(0.002)
        self.ended.append(None)
        return [len(self.ended) - 1] * len(items)


def urgent_call(bench, row, method, unit):
    ended, waits = [], []
    with ga.DeviceHandle(Queue, bench.device, args=(ended,)) as handle:
        urgent = handle.options(priority=1)
        bulk = [handle.spawn(method, n) for n in range(BULK_CALLS)]
        for _ in range(URGENT_CALLS):
            call = urgent.spawn(method, None)
            accepted_after = len(ended)
            waits.append(max(call.result() - accepted_after, 0))
        turns = [call.result() for call in bulk]
    expect(bool(np.all(np.diff(turns) >= 0)), True, "that the bulk calls kept their order")
    bench.add(row, OURS, max(waits), unit)


def sharing_a_card(bench):
    with bench.part("models"):
        small_beside_slow(bench)
    with bench.part("backlog"):
        beside_kernels(bench, table.BESIDE_BACKLOG, bench.scaled(BACKLOG), 1, max, False)
    with bench.part("priority"):
        count, grid = bench.scaled(WIDE_LAUNCHES), WIDE_GRID if bench.on_gpu else 64
        beside_kernels(bench, table.AT_PRIORITY, count, grid, statistics.median, True)
    with bench.part("urgent call"):
        urgent_call(bench, table.URGENT_CALL, Queue.one, "calls")
    with bench.part("urgent item"):
        urgent_call(bench, table.URGENT_ITEM, Queue.many, "batches")
