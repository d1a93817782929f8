"""Ordinary ways to write a step, each beside the tool that it replaces."""

import functools
import statistics

import lanes
import numpy as np
import peers
import step_work
import table
from steps_ours import Ours
from steps_peers import Cupy, Torch
from table import OURS

import gpuactors as ga

COUNT = 2048
WAITING_COUNT = 256  # For steps that wait for the device every time.
WAITING = {"read_one", "round_trip", "torch_call"}
ANSWERS = {
    "slices": step_work.totals_by_row,
    "rows": step_work.totals_by_row,
    "fill": step_work.products_with_fills,
    "read_one": step_work.running_totals,
    "round_trip": step_work.each_plus_its_input,
}


def flat(result):
    """A step's result on the host, whichever library holds it."""
    if isinstance(result, ga.Buffer):
        result = result.download().result()
    return np.ravel(result.tolist() if hasattr(result, "tolist") else result)


def microseconds(contender, method, factors):
    result = getattr(contender, method)(factors)
    wanted = ANSWERS.get(method, step_work.total)(factors)
    np.testing.assert_array_equal(flat(result), np.ravel(wanted), type(contender).__name__)
    return contender.seconds / len(factors) * 1e6


def compare(bench, step, ours, make_peer):
    count = bench.scaled(WAITING_COUNT if step.method in WAITING else COUNT)
    factors = [1 + n % 100 for n in range(count)]  # Exact in a byte, and in a half.
    contenders = {OURS: ours} | ({step.peer: make_peer(step.peer)} if bench.on_gpu else {})
    rounds = {
        name: functools.partial(microseconds, contender, step.method, factors)
        for name, contender in contenders.items()
    }
    bench.compare(step.row, rounds)


def ordinary_steps(bench):
    @functools.cache
    def make_peer(name):
        return (Cupy if name == "CuPy" else Torch)(bench.ordinal)

    for kind in dict.fromkeys(step.kind for step in table.STEPS):
        with bench.part(kind), ga.open(bench.device, kind=kind) as gpu:
            ours = Ours(gpu)
            for step in table.STEPS:
                if step.kind == kind and (bench.on_gpu or step.method != "cupy_arrays"):
                    with bench.part(step.method):
                        compare(bench, step, ours, make_peer)
        ga.shutdown()


def launch_and_wait(bench):
    def median_wait(lane):
        found = lane.round_trips(count := bench.scaled(320))
        lane.check(count)
        return statistics.median(found) / 1000

    with ga.open(bench.device) as gpu:
        contenders = {OURS: lanes.ours(gpu)()}
        makers = {"cuda.bindings": peers.bindings, "cuda.core": peers.core, "CuPy": peers.cupy}
        for name, make in makers.items() if bench.on_gpu else ():
            with bench.part(name):
                contenders[name] = make(bench.ordinal)()
        rounds = {name: functools.partial(median_wait, lane) for name, lane in contenders.items()}
        bench.compare(table.WAIT_IN_TURN, rounds, rounds=9)
