"""The searches of examples/graph_distances.py, against the same kernel driven by CuPy."""

import functools
import operator
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peers
import table
from measure import expect
from table import OURS

import gpuactors as ga

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import graph_distances as example

THREADS = 1, 2, 4, 8


def reference(starts, neighbours):
    """The answer by another method: each node's set of reached nodes, as bits, grown in steps."""
    adjacent = [part.tolist() for part in np.split(np.asarray(neighbours), starts[1:-1])]
    reached = [1 << node for node in range(len(adjacent))]
    diameter = pairs = distance_sum = 0
    while True:
        reached = [
            functools.reduce(operator.or_, (reached[other] for other in others), own)
            for own, others in zip(reached, adjacent, strict=True)
        ]
        new = sum(bits.bit_count() - 1 for bits in reached) - pairs
        if not new:
            return {"diameter": diameter, "pairs": pairs, "distance_sum": distance_sum}
        diameter, pairs = diameter + 1, pairs + new
        distance_sum += diameter * new


def milliseconds(bench, search, wanted):
    def one_round():
        start = time.perf_counter()
        found = search()
        took = time.perf_counter() - start
        expect({key: found[key] for key in wanted}, wanted, "the answer")
        return took * 1000

    return bench.median(one_round)


def ours(bench, threads, starts, neighbours, wanted):
    with example.open_pool([bench.device], threads, starts, neighbours) as pool:
        return milliseconds(bench, lambda: example.distances(pool, len(starts) - 1), wanted)


def by_cupy(bench, threads, starts, neighbours, wanted):
    import cupy

    stream = peers.cupy_stream(bench.ordinal)
    kernel, nodes = cupy.RawKernel(example.SOURCE, "search"), len(starts) - 1
    graph = cupy.asarray(starts, "int32"), cupy.asarray(neighbours, "int32")
    stream.synchronize()

    step = max(min(example.SEARCHES_PER_JOB, example.CELLS_PER_JOB // nodes), 1)

    def job(first):
        count = min(step, nodes - first)
        seen, queue = cupy.zeros((count, nodes), "int32"), cupy.empty((count, nodes), "int32")
        totals = cupy.empty((count, 3), "int64")
        arguments = np.int32(nodes), np.int32(first), *graph, seen, queue, totals
        kernel((count,), (example.THREADS_PER_SEARCH,), arguments)
        return totals.get()

    def search():
        totals = np.concatenate(list(each(job, range(0, nodes, step))))
        farthest, pairs, lengths = totals.T
        return {"diameter": farthest.max(), "pairs": pairs.sum(), "distance_sum": lengths.sum()}

    with ThreadPoolExecutor(threads, "", peers.cupy_stream, (bench.ordinal,)) as executor:
        each = executor.map if threads > 1 else map
        return milliseconds(bench, search, wanted)


def searches(bench):
    side = 8 if bench.quick else 48 if bench.on_gpu else 24
    edges = example.read_edges(bench.graph) if bench.graph else example.grid_edges(side)
    starts, neighbours = example.adjacency(edges)
    name = bench.graph.name if bench.graph else f"a generated {side} by {side} grid"
    bench.note(f"The graph is {name}, with {len(starts) - 1:,} nodes.")
    wanted = reference(starts, neighbours)
    with ga.open(bench.device):  # Keeps the context from one pool to the next.
        for contender, measure in [(OURS, ours), *[("CuPy", by_cupy)] * bench.on_gpu]:
            with bench.part(contender):
                times = {n: measure(bench, n, starts, neighbours, wanted) for n in THREADS}
                bench.add(table.GRAPH, contender, min(times.values()), "ms")
                for n, took in times.items():
                    bench.add(
                        f"Graph searches by {contender}", f"{n} thread{'s' * (n > 1)}", took, "ms"
                    )
