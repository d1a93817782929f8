"""All shortest-path lengths of an undirected graph, by breadth-first search from every node.

    python examples/graph_distances.py [EDGE_LIST] [--device D]... [--threads N] [--json]

With no file, it makes a grid whose answer is known, and checks it.
"""

import argparse
import json
import os
import sys

import numpy as np
from edge_list import read_edges

import gpuactors as ga

SOURCE = r"""
// Block b searches from node first + b, and adds what it finds to totals[b]:
// the farthest distance, the nodes reached, and the sum of their distances.
extern "C" __global__ void search(int nodes, int first, const int* starts, const int* neighbours,
                                  int* seen_rows, int* queue_rows, long long* totals) {
  int* seen = seen_rows + (size_t)blockIdx.x * nodes;
  int* queue = queue_rows + (size_t)blockIdx.x * nodes;
  __shared__ int tail;
  if (threadIdx.x == 0) {
    queue[0] = first + blockIdx.x;
    seen[queue[0]] = 1;
    tail = 1;
  }
  __syncthreads();
  long long sum = 0;
  int depth = 0, head = 0;
  for (int end = 1; head < end; ++depth) {
    sum += (long long)depth * (end - head);
    for (int i = head + threadIdx.x; i < end; i += blockDim.x) {
      for (int e = starts[queue[i]]; e < starts[queue[i] + 1]; ++e) {
        int next = neighbours[e];
        if (!seen[next] && !atomicExch(&seen[next], 1)) queue[atomicAdd(&tail, 1)] = next;
      }
    }
    __syncthreads();
    head = end;
    end = tail;
    __syncthreads();
  }
  if (threadIdx.x == 0) {
    long long* own = totals + 3 * blockIdx.x;
    own[0] = depth - 1, own[1] = head - 1, own[2] = sum;
  }
}
"""
SEARCHES_PER_JOB = 512
THREADS_PER_SEARCH = 128
CELLS_PER_JOB = 2**24  # Fewer searches on a large graph, to bound a job's memory.

prepared = {}  # Each device's kernel, and its copy of the graph.


def prepare(gpu, starts, neighbours):
    kernel = gpu.compile(SOURCE).kernel("search")
    prepared[gpu.device_id] = kernel, gpu.upload(starts, "int32"), gpu.upload(neighbours, "int32")


def search(gpu, sources):
    """One job. Many threads run this at once, on the same devices, with no lock."""
    kernel, starts, neighbours = prepared[gpu.device_id]
    nodes, count = len(starts) - 1, len(sources)
    seen = gpu.zeros((count, nodes), "int32")
    queue = gpu.empty((count, nodes), "int32")
    totals = gpu.empty((count, 3), "int64")
    arguments = nodes, sources.start, starts, neighbours, seen, queue, totals
    kernel.launch(*arguments, grid=count, block=THREADS_PER_SEARCH)
    return totals.download().result()


def open_pool(devices, threads, starts, neighbours):
    pool = ga.Pool(devices, jobs_per_device=-(-threads // len(devices)))
    pool.broadcast(prepare, starts, neighbours).result()
    return pool


def distances(pool, nodes, progress=False):
    step = max(min(SEARCHES_PER_JOB, CELLS_PER_JOB // nodes), 1)
    jobs = [range(first, min(first + step, nodes)) for first in range(0, nodes, step)]
    totals = np.concatenate(list(pool.map(search, jobs, ordered=False, progress=progress)))
    farthest, reached, lengths = totals.T
    return {
        "nodes": nodes,
        "diameter": int(farthest.max()),
        "pairs": int(reached.sum()),
        "distance_sum": int(lengths.sum()),
    }


def adjacency(edges):
    """The graph in compressed rows, with its nodes numbered from 0."""
    ids, ends = np.unique(np.ravel(edges), return_inverse=True)
    ends = ends.reshape(-1, 2)
    arcs = np.unique(np.concatenate([ends, ends[:, ::-1]]), axis=0)
    return np.searchsorted(arcs[:, 0], np.arange(len(ids) + 1)), arcs[:, 1]


def grid_edges(side):
    cells = np.arange(side * side).reshape(side, side)
    return np.concatenate([np.stack([c[:-1].flat, c[1:].flat], 1) for c in (cells, cells.T)])


def grid_answer(side):
    nodes, lengths = side**2, 2 * side**2 * (side**3 - side) // 3
    return {
        "nodes": nodes,
        "diameter": 2 * side - 2,
        "pairs": nodes**2 - nodes,
        "distance_sum": lengths,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("edge_list", nargs="?", help="a text file with two node numbers a line")
    parser.add_argument("--device", action="append", help="cuda:0, host:0, ...; may be repeated")
    parser.add_argument("--threads", type=int, default=4, help="shared evenly among the devices")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    if args.threads < 1:
        parser.error("--threads must be 1 or more")
    side = 24
    try:
        edges = grid_edges(side) if args.edge_list is None else read_edges(args.edge_list)
        starts, neighbours = adjacency(edges)
        devices = args.device or [os.environ.get("GPUACTORS_DEVICE") or "auto"]
        with open_pool(devices, args.threads, starts, neighbours) as pool:
            found = distances(pool, len(starts) - 1, progress="searching")
            used = pool.devices
    except* (OSError, ValueError, ga.Error) as errors:
        sys.exit(f"error: {errors.exceptions[0]}")
    if args.json:
        print(json.dumps({"devices": used, **found}))
    else:
        print("devices:", ", ".join(f"{name} ({ga.open(name).name})" for name in used))
        print(*(f"{key}: {value}" for key, value in found.items()), sep="\n")
    if args.edge_list is None:
        if found != grid_answer(side):
            sys.exit(f"error: a {side} by {side} grid should give {grid_answer(side)}")
        print(f"That is right for a {side} by {side} grid.", file=sys.stderr)


if __name__ == "__main__":
    main()
