"""What it costs for data to cross to and from worker processes."""

import asyncio
import collections
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import table
from measure import expect, microseconds_each

import gpuactors as ga

LARGE = 256 << 20


class Worker(ga.GpuService):
    def hold(self, nbytes):
        self.source = self.gpu.empty(nbytes // 4, "int32")

    def share(self, number):
        self.source.fill(number)
        return ga.share(self.source)

    def share_many(self, count):
        yield from map(self.share, range(count))

    def last_of(self, shared):
        return int(shared.open(self.gpu)[-1:].download().result()[0])

    def download(self, number):
        self.source.fill(number)
        return self.source.download().result()

    def upload(self, array):
        return int(self.gpu.upload(array)[-1:].download().result()[0])

    def used_bytes(self):
        """Of the whole card, whichever process holds them."""
        from cuda.bindings import driver

        _, free, total = driver.cuMemGetInfo()
        return total - free


def descriptors(service=None):
    return len(os.listdir("/proc/self/fd"))


def two_workers(device):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(ga.supervise, [Worker] * 2, [device] * 2))


def sharing(bench):
    """From the request to make the data until another process has read its last element."""
    producer, consumer = two_workers(bench.device)
    with producer, consumer:
        producer.submit_blocking(Worker.hold, bench.scaled(LARGE))
        numbers = iter(range(1, 1 << 30))

        def milliseconds(make, read):
            number, start = next(numbers), time.perf_counter()
            found = consumer.submit_blocking(read, producer.submit_blocking(make, number))
            took = time.perf_counter() - start
            expect(found, number, "the last element")
            return took * 1e3

        shared = bench.median(lambda: milliseconds(Worker.share, Worker.last_of), 0.5)
        bench.add(table.HAND_OVER, table.OURS, shared, "ms")
        bench.add(table.HAND_OVER, "as NumPy", milliseconds(Worker.download, Worker.upload), "ms")
        array = np.ones(bench.scaled(LARGE), "uint8")
        bench.add(table.LOOP_STALL, table.OURS, asyncio.run(longest_stall(consumer, array)), "ms")


async def longest_stall(handle, array):
    sending, longest = asyncio.create_task(handle.run(lambda _, a: int(a[-1]), array)), 0
    while not sending.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - start - 0.001)
    expect(await sending, 1, "the last element")
    return longest * 1e3


def hand_overs(bench):
    """How much more the three processes hold after many hand-overs than after a few."""
    producer, consumer = two_workers(bench.device)
    with producer, consumer:
        producer.submit_blocking(Worker.hold, 1 << 20)

        def held_after(count):
            reads, found = collections.deque(), []
            for shared in producer.iterate(Worker.share_many, count):
                reads.append(consumer.spawn(Worker.last_of, shared))
                if len(reads) > 4:
                    found.append(reads.popleft().result())
            del shared
            expect(found + [read.result() for read in reads], list(range(count)), "what was read")
            time.sleep(0.2)  # Memory is unmapped in the background.
            workers = [each.submit_blocking(descriptors) for each in (producer, consumer)]
            used = consumer.submit_blocking(Worker.used_bytes) if bench.on_gpu else 0
            return sum(workers) + descriptors(), used

        before, after = held_after(20), held_after(bench.scaled(10_000))
    bench.add(table.LEFT_DESCRIPTORS, table.OURS, after[0] - before[0], "files")
    if bench.on_gpu:
        bench.add(table.LEFT_MEMORY, table.OURS, (after[1] - before[1]) / 2**20, "MiB")


def tensors(bench):
    """A call that takes the data and returns its last element. The contenders take turns."""
    import torch

    def last(_, data):
        return data[-1].item()

    with ga.supervise(ga.DeviceService, "host:0") as worker:
        for row, nbytes in (table.TENSOR, bench.scaled(16 << 20)), ("A CPU tensor of 4 KiB", 4096):
            array = np.ones(nbytes // 4, "float32")
            times = {table.OURS: [], "NumPy": []}
            for _ in range(25):
                for name, data in (table.OURS, torch.from_numpy(array)), ("NumPy", array):
                    start = time.perf_counter()
                    found = worker.submit_blocking(last, data)
                    times[name].append((time.perf_counter() - start) * 1e6)
                    expect(found, 1, "the last element")
            for name, each in times.items():
                bench.add(row, name, statistics.median(each[5:]))


def count_up(service, count):
    yield from range(count)


def fill_queue(counts, queue):
    for count in iter(counts.get, None):
        for number in range(count):
            queue.put(number)


def items(bench):
    """Small items from a child, as fast as it can make them. The contenders take turns."""
    count, context = bench.scaled(10_000), multiprocessing.get_context("spawn")
    counts, queue = context.SimpleQueue(), context.Queue()
    child = context.Process(target=fill_queue, args=(counts, queue), daemon=True)
    child.start()

    def from_queue():
        counts.put(count)
        return [queue.get() for _ in range(count)]

    with ga.supervise(ga.DeviceService, "host:0") as worker:
        ways = {table.OURS: lambda: list(worker.iterate(count_up, count)), "Queue": from_queue}
        times = {name: [] for name in ways}
        for _ in range(8):
            for name, way in ways.items():
                found = []
                times[name].append(microseconds_each(count, lambda: found.extend(way())))  # noqa: B023
                expect(found, list(range(count)), "the items")
    counts.put(None)
    child.join()
    for name, each in times.items():
        bench.add(table.ITEMS, name, statistics.median(each[1:]))
