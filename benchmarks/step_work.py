"""What both contenders' ordinary steps share: the data, the clock and the right answers."""

import contextlib
import ctypes
import random
import time
from pathlib import Path

import numpy as np
from lanes import N, X

SOURCE = Path(__file__).with_name("steps.cu").read_text()
KERNELS, ROWS = 12, 64
FACTOR = np.dtype([("whole", "i4"), ("scale", "f4"), ("offset", "i8")])


class Factor(ctypes.Structure):
    _fields_ = ("whole", ctypes.c_int), ("scale", ctypes.c_float), ("offset", ctypes.c_longlong)


def members(a):
    """Those of a `Factor` that stands for `a`."""
    return a, 2.0, -a


def shuffled(count):
    """Which of the twelve kernels each launch takes. The order is new in every round."""
    return random.choices(range(KERNELS), k=count)


class Steps:
    """A contender. Each step takes the factors, times its loop, and returns its result.

    Arguments that only stand for a factor are made before the clock starts, on both sides.
    """

    seconds = None

    def wait(self):
        raise NotImplementedError

    @contextlib.contextmanager
    def timed(self):
        self.wait()
        start = time.perf_counter()
        yield
        self.wait()
        self.seconds = time.perf_counter() - start


def total(factors):
    return sum(factors) * X


def totals_by_row(factors):
    return np.concatenate([total(factors[row::ROWS]) for row in range(ROWS)])


def running_totals(factors):
    return np.cumsum(factors) * X[N - 1]


def each_plus_its_input(factors):
    return np.outer(factors, X) + X


def products_with_fills(factors):
    """Each launch reads the factor before its own, which a fill left in x."""
    return factors[0] * X + np.dot(factors[1:], factors[:-1]).astype("int64")
