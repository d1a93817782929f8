"""Large copies between the host and the device, in GB/s."""

import ctypes
import time

import numpy as np
import peers
import table
from peers import ok
from table import OURS

import gpuactors as ga

BYTES = 256 << 20


def both_ways(bench, rows, contender, source, upload, download):
    """`upload()` returns what `download` takes. Both return only when the copy has ended."""
    downloads = []

    def one_round():
        source[::512] += 1  # Memory that still holds the last round's data must not pass.
        start = time.perf_counter()
        on_device = upload()
        middle = time.perf_counter()
        back = download(on_device)
        downloads.append(time.perf_counter() - middle)
        if not np.array_equal(back, source):
            raise AssertionError(f"{contender}'s copy differs from its source")
        return middle - start

    times = bench.median(one_round), np.median(downloads[1:])
    for row, seconds in zip(rows, times, strict=True):
        bench.add(row, contender, source.nbytes / seconds / 1e9, "GB/s")


PAGEABLE, PINNED = (table.UPLOAD, table.DOWNLOAD), (table.PINNED_UPLOAD, table.PINNED_DOWNLOAD)


def ours(bench, gpu, data):
    def upload():
        buffer = gpu.upload(data)
        gpu.fence().result()
        return buffer

    both_ways(bench, PAGEABLE, OURS, data, upload, lambda buffer: buffer.download().result())

    source, target = gpu.pinned(data.shape, data.dtype), gpu.pinned(data.shape, data.dtype)
    source[:], buffer = data, gpu.empty(data.shape, data.dtype)

    def write():
        buffer.write(source).result()

    both_ways(bench, PINNED, OURS, source, write, lambda _: buffer.download(target).result())


def by_cupy(bench, data):
    import cupy

    stream = peers.cupy_stream(bench.ordinal)

    def by_asarray():
        array = cupy.asarray(data)
        stream.synchronize()
        return array

    def by_set():
        array = cupy.empty(data.shape, data.dtype)
        array.set(data)
        stream.synchronize()
        return array

    both_ways(bench, PAGEABLE, "CuPy", data, by_asarray, lambda array: array.get())
    both_ways(bench, PAGEABLE, table.CUPY_SET, data, by_set, lambda array: array.get())


def by_driver(bench, data):
    driver, size = peers.Driver(bench.ordinal), data.nbytes
    cu, stream = driver.cu, driver.new_stream()
    address = ok(cu.cuMemAlloc(size))

    def pinned():
        memory = (ctypes.c_byte * size).from_address(int(ok(cu.cuMemHostAlloc(size, 0))))
        return np.frombuffer(memory, data.dtype)

    source, target = pinned(), pinned()
    source[:] = data

    def upload():
        ok(cu.cuMemcpyHtoDAsync(address, source.ctypes.data, size, stream))
        ok(cu.cuStreamSynchronize(stream))

    def download(_):
        ok(cu.cuMemcpyDtoHAsync(target.ctypes.data, address, size, stream))
        ok(cu.cuStreamSynchronize(stream))
        return target

    both_ways(bench, PINNED, "driver", source, upload, download)


def copies(bench):
    data = np.arange(bench.scaled(BYTES) // 8, dtype=np.int64)
    with ga.open(bench.device) as gpu:
        with bench.part(OURS):
            ours(bench, gpu, data)
        for name, peer in [("CuPy", by_cupy), ("driver", by_driver)] * bench.on_gpu:
            with bench.part(name):
                peer(bench, data)
