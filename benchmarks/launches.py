"""What a launch costs, measured in the same way for every contender."""

import asyncio
import contextlib
import statistics
import time

import lanes
import numpy as np
import peers
import table
import trio
from lanes import SLOW, THREE, N
from measure import Team, busy_python_thread, microseconds_each
from table import OURS

import gpuactors as ga

BURST = 512  # Fits in the mailbox, and in the driver's own queue.
SUSTAINED = 12_288
SLOW_NANOS = 100_000
PEER_SUSTAINED = 3072  # A Python peer issues each launch as it goes, so it is steady sooner.
PEER_LAUNCHES_BESIDE_BUSY = 16


def caller_time(bench, lane):
    def one_round():
        took = microseconds_each(BURST, lambda: lane.send(BURST))
        lane.check(BURST)
        return took

    return bench.median(one_round, 0.1)


def sustained(bench, lane, count=SUSTAINED):
    count = bench.scaled(count)

    def one_round():
        took = microseconds_each(count, lambda: lane.send(count), lane.wait)
        lane.check(count)
        return took

    return bench.median(one_round)


def from_threads(bench, make, threads, total=SUSTAINED):
    count = max(bench.scaled(total) // threads, 1)
    with contextlib.closing(Team(threads, make)) as team:

        def one_round():
            took = team.microseconds(lambda lane: (lane.send(count), lane.wait()))
            team.each(lambda lane: lane.check(count))
            return took / (count * threads)

        return bench.median(one_round)


def beside_busy_thread(bench, lane, count):
    def one_round():
        with busy_python_thread():
            took = microseconds_each(count, lambda: lane.send(count), lane.flush)
        lane.check(count)
        return took

    return bench.median(one_round)


def latencies(bench, lane):
    """Microseconds for each launch and wait."""
    for count in 100, bench.scaled(2000):
        found = lane.round_trips(count)
        lane.check(count)
    return np.array(found) / 1000


def after_idling(bench, lane):
    found = []
    for _ in range(3):
        time.sleep(bench.scaled(1.0))
        found += lane.round_trips(1)
        lane.check(1)
    return statistics.median(found) / 1000


def common_rows(bench, name, make, count=SUSTAINED):
    lane = make()
    bench.add(table.CALLER, name, caller_time(bench, lane))
    bench.add(table.ONE_KERNEL, name, sustained(bench, lane, count))
    found = latencies(bench, lane)
    bench.add(table.WAIT, name, np.median(found))
    bench.add("Launch and wait, p99", name, np.percentile(found, 99))
    bench.add(table.THREADS, name, from_threads(bench, make, 8, count))
    return lane


def rows_against_c(bench, name, make):
    bench.add(table.THREE_KERNELS, name, sustained(bench, make(THREE)))
    bench.add(table.LONG_KERNELS, name, sustained(bench, make(SLOW, SLOW_NANOS), 512))


def ours(bench):
    with ga.open(bench.device) as gpu:
        make = lanes.ours(gpu)
        lane = common_rows(bench, OURS, make)
        rows_against_c(bench, OURS, make)
        bench.add(table.BUSY, OURS, beside_busy_thread(bench, lane, 1000))
        bench.add(table.AFTER_IDLING, OURS, after_idling(bench, lane))


def c(bench):
    make = peers.c(bench.ordinal)
    lane = common_rows(bench, "C", make)
    rows_against_c(bench, "C", make)
    bench.add(table.AFTER_IDLING, "C", after_idling(bench, lane))
    make = peers.c(bench.ordinal, chained=True)
    bench.add(table.ONE_KERNEL, table.C_CHAINED, sustained(bench, make()))
    rows_against_c(bench, table.C_CHAINED, make)
    bench.add(table.THREADS, table.C_CHAINED, from_threads(bench, make, 8))


def python_peer(bench, name, function):
    lane = common_rows(bench, name, getattr(peers, function)(bench.ordinal), PEER_SUSTAINED)
    count = bench.scaled(PEER_LAUNCHES_BESIDE_BUSY)
    bench.add(table.BUSY, name, beside_busy_thread(bench, lane, count))
    bench.note(f"The busy-thread row is per launch; peers do {count}, and no final wait.")


async def awaited(bench, lane, start):
    """The median microseconds of `await start(a)`."""
    clock = time.perf_counter_ns
    for count in 100, bench.scaled(1500):
        found = []
        for a in range(1, count + 1):
            began = clock()
            await start(a)
            found.append(clock() - began)
        lane.check(count)
    return statistics.median(found) / 1000


def awaiting(bench):
    with bench.part(OURS), ga.open(bench.device) as gpu:
        lane = lanes.ours(gpu)()
        kernel, x, y = lane.loaded[0], lane.x, lane.y

        def launch(a):
            return kernel.launch(N, a, x, y, grid=1, block=N)

        bench.add(table.TRIO, OURS, trio.run(awaited, bench, lane, launch))
        bench.add(table.ASYNCIO, OURS, asyncio.run(awaited(bench, lane, launch)))
    if not bench.on_gpu:
        return
    peer = peers.bindings(bench.ordinal)()

    def blocking(a):
        peer.driver.enter()  # It may be on any worker thread.
        peer.round_trip(a)

    def by_trio(a):
        return trio.to_thread.run_sync(blocking, a)

    def by_asyncio(a):
        return asyncio.get_running_loop().run_in_executor(None, blocking, a)

    bench.add(table.TRIO, "to_thread", trio.run(awaited, bench, peer, by_trio))
    bench.add(table.ASYNCIO, "run_in_executor", asyncio.run(awaited(bench, peer, by_asyncio)))
