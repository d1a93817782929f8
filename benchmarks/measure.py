"""What every group of benchmarks uses: its settings, a place for its rows, and ways to time."""

import contextlib
import json
import statistics
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO


@dataclass
class Bench:
    """One group's run. Records are written as they come, so a crash loses only later ones."""

    device: str
    quick: bool
    graph: Path | None
    records: TextIO

    @property
    def on_gpu(self):
        return self.device.startswith("cuda")

    @property
    def ordinal(self):
        return int(self.device.partition(":")[2])

    def scaled(self, amount):
        """A count or a time, cut down for a quick run."""
        if not self.quick:
            return amount
        return max(amount // 32, 1) if isinstance(amount, int) else amount / 32

    def add(self, row, contender, value, unit="µs"):
        self._write(row=row, contender=contender, value=float(value), unit=unit)

    def note(self, text):
        self._write(note=text)

    @contextlib.contextmanager
    def part(self, name):
        """Record an exception as the loss of this part's rows, and go on to the next part."""
        try:
            yield
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError)
            detail = str(error) if absent else traceback.format_exc()
            self._write(part=name, absent=absent, detail=detail)

    def median(self, one_round, seconds=0.15):
        """The median of what `one_round` returns: after a warm-up, for a time, at least thrice."""
        one_round()
        found, end = [], time.perf_counter() + self.scaled(seconds)
        while len(found) < 3 or time.perf_counter() < end:
            found.append(one_round())
        return statistics.median(found)

    def compare(self, row, contenders, unit="µs", rounds=5):
        """Add the median of what each contender returns, in rounds where they take turns.

        Taking turns spreads the machine's slow spells over all of them. The first round warms up.
        """
        found = {name: [] for name in contenders}
        for _ in range(1 + self.scaled(rounds)):
            for name, one_round in contenders.items():
                found[name].append(one_round())
        for name, values in found.items():
            self.add(row, name, statistics.median(values[1:]), unit)

    def _write(self, **record):
        print(json.dumps(record), file=self.records, flush=True)


def expect(found, wanted, what):
    if found != wanted:
        raise AssertionError(f"{what} is {found!r}, not {wanted!r}")


def microseconds_each(count, *steps):
    """Run the steps in turn, and share their time among `count` things."""
    start = time.perf_counter()
    for step in steps:
        step()
    return (time.perf_counter() - start) / count * 1e6


class Team:
    """Threads that each keep what `make` gave them, and start every round together."""

    def __init__(self, size, make):
        self._threads = [ThreadPoolExecutor(1) for _ in range(size)]
        self._own = [thread.submit(make).result() for thread in self._threads]

    def each(self, work):
        pairs = zip(self._threads, self._own, strict=True)
        return [future.result() for future in [thread.submit(work, own) for thread, own in pairs]]

    def microseconds(self, work):
        """From the first thread's start to the last one's end."""
        barrier = threading.Barrier(len(self._threads))

        def timed(own):
            barrier.wait()
            start = time.perf_counter()
            work(own)
            return start, time.perf_counter()

        starts, ends = zip(*self.each(timed), strict=True)
        return (max(ends) - min(starts)) * 1e6

    def close(self):
        for thread in self._threads:
            thread.shutdown()


@contextlib.contextmanager
def busy_python_thread():
    stop = []

    def spin():
        while not stop:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.append(True)
        thread.join()
