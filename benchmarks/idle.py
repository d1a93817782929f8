"""What doing nothing costs: the import, open devices, and a long wait."""

import os
import subprocess
import sys
import tempfile
import time

import lanes
import table
from table import OURS

import gpuactors as ga

IMPORT = "from time import perf_counter as now; t = now(); import gpuactors; print(now() - t)"


def import_time(bench):
    with tempfile.TemporaryDirectory() as folder:
        # The warm-up writes the bytecode that an installed package has, and a checkout may lack.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}

        def one_round():
            return 1000 * float(subprocess.check_output([sys.executable, "-c", IMPORT], env=env))

        bench.add(table.IMPORT, OURS, bench.median(one_round), "ms")


def percent_of_a_core(action):
    """Counts every thread of the process, the driver's too."""
    cpu, wall = time.process_time(), time.perf_counter()
    action()
    return 100 * (time.process_time() - cpu) / (time.perf_counter() - wall)


def cpu_use(bench):
    seconds = bench.scaled(2.0)
    gpu = ga.open(bench.device)
    if bench.on_gpu:  # On the host, the kernel itself would be what is measured.
        lane = lanes.ours(gpu)(lanes.SLOW, int(seconds * 1e9))
        start = time.perf_counter()
        used = percent_of_a_core(lambda: lane.round_trip(1))
        if time.perf_counter() - start < 0.99 * seconds:
            raise AssertionError(f"the {seconds} s kernel ended early")
        lane.check(1)
        bench.add(table.LONG_WAIT, OURS, used, "%")

    hosts = [name for i in range(8) if (name := f"host:{i}") != bench.device][:7]
    for one in [gpu, *map(ga.open, hosts)]:
        lane = lanes.ours(one)()
        lane.send(100)
        lane.check(100)
    time.sleep(0.1)
    bench.add(table.IDLE, OURS, percent_of_a_core(lambda: time.sleep(seconds)), "%")
    bench.note(f"The idle devices are {bench.device} and seven host devices, all used before.")
