"""The launch benchmarks' common work, and gpuactors' way of doing it."""

import itertools
import time
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).with_name("kernels.cu").read_text()
N = 256
X = np.arange(1, 2 * N, 2, dtype=np.int64)
ONE, THREE, SLOW = ("add",), ("add", "flip", "triple"), ("slow",)
KEEPS = {"add": 1, "flip": -1, "triple": 3, "slow": 1}


class Lane:
    """One thread's x, y and stream. It is made on the thread that uses it.

    A contender gives `send(count)`, which launches with a = 1, 2, ... count and the kernels in
    turn; `round_trip(a)`, which launches and waits; `wait()`; and `read()`, which returns y.
    """

    kernels = ONE
    _multiple = 0

    def flush(self):
        """Return once the driver has everything sent."""

    def round_trips(self, count):
        """The nanoseconds that each of them takes."""
        found, clock, round_trip = [], time.perf_counter_ns, self.round_trip
        for a in range(1, count + 1):
            start = clock()
            round_trip(a)
            found.append(clock() - start)
        return found

    def check(self, count):
        """Raise unless y shows exactly `count` launches since the last check."""
        self.wait()
        keeps = itertools.cycle([KEEPS[name] for name in self.kernels])
        for a in range(1, count + 1):
            self._multiple = (next(keeps) * self._multiple + a) % 2**64
        wanted = X.view(np.uint64) * np.uint64(self._multiple)
        np.testing.assert_array_equal(self.read().view(np.uint64), wanted)


class Ours(Lane):
    def __init__(self, gpu, module, kernels=ONE, first=N, grid=1):
        self.kernels, self.first, self.grid = kernels, first, grid
        self.loaded = [module.kernel(name) for name in kernels]
        self.x, self.y = gpu.upload(X), gpu.zeros(N, "int64")
        self.last = gpu.fence()
        self.wait()

    def send(self, count):
        kernel, n, x, y, grid = self.loaded[0], self.first, self.x, self.y, self.grid
        if len(self.loaded) == 1:
            for a in range(1, count + 1):
                call = kernel.launch(n, a, x, y, grid=grid, block=N)
        else:
            for a, kernel in zip(range(1, count + 1), itertools.cycle(self.loaded)):
                call = kernel.launch(n, a, x, y, grid=grid, block=N)
        self.last = call

    def round_trip(self, a):
        self.loaded[0].launch(self.first, a, self.x, self.y, grid=1, block=N).result()

    def wait(self):
        self.last.result()

    flush = wait

    def read(self):
        return self.y.download().result()


def ours(gpu):
    """A maker of lanes on an open device."""
    module = gpu.compile(SOURCE)
    return lambda *options: Ours(gpu, module, *options)
