"""What a pool costs: finishing time on uneven jobs, overhead beside Dask, and growth with size.

The jobs sleep or do next to nothing, on host devices, so this measures scheduling and no GPU.
"""

import gc
import importlib.util
import json
import random
import subprocess
import sys
import threading
import time

from cluster import local_client

import gpuactors as ga

EIGHT = [f"host:{i}" for i in range(8)]
WORKERS = 2  # For the comparison with Dask, whose worker processes are slow to start.
ROUNDS = 3


def row(name, contender, value, unit):
    return {"row": name, "contender": contender, "value": value, "unit": unit}


def check(results, count):
    """Raise unless the results are 1, 2, ... count. Holds none of them."""
    for expected, result in zip(range(1, count + 1), results, strict=True):
        if result != expected:
            raise AssertionError(f"got {result!r}, not {expected}")


def microseconds_per_job(run, count):
    """The best of a few rounds, for every contender."""
    check(run(50), 50)
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        check(run(count), count)
        times.append(time.perf_counter() - start)
    return min(times) / count * 1e6


def by_map(pool):
    return lambda count: pool.map(lambda _, n: n + 1, range(count))


def with_lists(pool):
    """Numbers let a map reuse its function's pickle. Lists do not, and nor does `spawn`."""
    return lambda count: pool.map(lambda _, box: box[0] + 1, ([n] for n in range(count)))


def fenced(pool):
    """An empty job needs no fence. This one does."""
    cells = pool.broadcast(lambda gpu: gpu.empty(1, "int64")).result()

    def job(gpu, n):
        cells[str(gpu.device_id)].fill(n)
        return n + 1

    return lambda count: pool.map(job, range(count))


def by_spawn(pool):
    """Every job is queued before the first starts."""

    def run(count):
        job = lambda _, n: n + 1  # noqa: E731
        queued = threading.Event()
        pool.broadcast(lambda _: queued.wait())
        try:
            calls = [pool.spawn(job, n) for n in range(count)]
        finally:
            queued.set()
        return (call.result() for call in calls)

    return run


def uneven_jobs():
    """The ideal is the total time shared out evenly, which no order of whole jobs can beat."""
    chance = random.Random(0)
    naps = [chance.choice([0.01, 0.02, 0.04, 0.12]) for _ in range(600)]
    with ga.Pool(EIGHT) as pool:
        start = time.perf_counter()
        check(pool.map(lambda _, n: time.sleep(naps[n]) or n + 1, range(len(naps))), len(naps))
        took = time.perf_counter() - start
    name = "600 sleeping jobs of 10 to 120 ms on 8 devices"
    return [row(name, "gpuactors", 100 * sum(naps) / len(EIGHT) / took, "% of ideal")]


def dask_overhead(isolation):
    with local_client(WORKERS, processes=isolation == "process") as client:
        return microseconds_per_job(
            lambda count: client.gather(client.map(lambda n: n + 1, range(count), pure=False)), 200
        )


def overhead(isolation, count):
    name = f"empty job, {WORKERS} workers, {isolation} isolation"
    with ga.Pool(EIGHT[:WORKERS], isolation=isolation) as pool:
        found = [row(name, "gpuactors", microseconds_per_job(by_map(pool), count), "µs")]
        if isolation == "thread":
            took = microseconds_per_job(fenced(pool), count // 5)
            found.append(row(f"{name}, plus a fill and a fence", "gpuactors", took, "µs"))
        else:
            took = microseconds_per_job(with_lists(pool), count)
            found.append(row(f"{name}, pickling the function each time", "gpuactors", took, "µs"))
    if importlib.util.find_spec("distributed"):
        # In a process of its own: Dask leaves threads behind, which would slow the later rows.
        command = [sys.executable, __file__, "--dask", isolation]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
        found.append(row(name, "Dask", json.loads(done.stdout), "µs"))
    return found


def measure_growth(run, count):
    """Microseconds per job, and the most that Python's count of allocations rose meanwhile."""
    gc.collect()
    before, samples = sys.getallocatedblocks(), []

    def sampled():
        for n, result in enumerate(run(count)):
            if n % (count // 10) == 0:
                samples.append(sys.getallocatedblocks() - before)
            yield result

    start = time.perf_counter()
    check(sampled(), count)
    return (time.perf_counter() - start) / count * 1e6, max(samples)


def growth():
    """A map's memory should not grow at all. Spawning everything first holds a Call for each."""
    found = []
    with ga.Pool(EIGHT) as pool:
        for way, run in ("map", by_map(pool)), ("spawn", by_spawn(pool)):
            for count in 4_000, 40_000:
                took, blocks = measure_growth(run, count)
                size = f"{way} of {count:,}"
                held = (
                    (blocks, "allocations") if way == "map" else (blocks / count, "allocations/job")
                )
                found.append(row(f"time per job, {size}", "gpuactors", took, "µs"))
                found.append(row(f"peak memory, {size}", "gpuactors", *held))
    return found


def rows(device: str) -> list[dict]:
    """The same rows whatever the device: no kernel runs."""
    return [*uneven_jobs(), *overhead("thread", 5000), *overhead("process", 600), *growth()]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--dask"]:
        print(dask_overhead(sys.argv[2]))
    else:
        for one in rows("host:0"):
            print(f"{one['row']:66} {one['contender']:10} {one['value']:9.1f} {one['unit']}")
