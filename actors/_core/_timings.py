"""Histograms of how long calls wait and run. They are kept only while a collector wants them."""

from __future__ import annotations

import bisect

BOUNDS = tuple(float(f"{digit}e{power}") for power in range(-5, 4) for digit in (1, 2.5, 5))
"""The buckets' upper bounds in seconds, from an empty call to a training job."""

collectors: set[object] = set()
"""A token for each registered collector. Record nothing while it is empty."""


class Histogram:
    """One thread at a time adds to it; any may read it."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)  # The last is for what no bound covers.
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


class Timings:
    def __init__(self) -> None:
        self.waits, self.runs = Histogram(), Histogram()

    def add(self, waited: float, ran: float) -> None:
        self.waits.add(waited)
        self.runs.add(ran)
