"""Connected components by a fixpoint plan: the device repeats a kernel until nothing changes.

python examples/components.py [DEVICE]
"""

import sys

import numpy as np

import gpuactors as ga

SOURCE = r"""
// Both ends of every edge take the smaller of their labels.
__global__ void spread(int count, const int2* edges, int* labels, int* changed) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    int a = labels[edges[i].x], b = labels[edges[i].y];
    if (a == b) continue;
    atomicMin(&labels[a < b ? edges[i].y : edges[i].x], min(a, b));
    *changed = 1;
  }
}
"""


def main(device="auto"):
    gpu, nodes, rings = ga.open(device), 1000, 8
    plan = ga.DispatchPlan(
        gpu.compile(SOURCE).kernel("spread"),
        [
            ga.Binding("count", "uniform"),
            ga.Binding("edges", "input"),
            ga.Binding("labels", "input_output"),
            ga.Binding("changed", "changed"),
        ],
        grid=8,
        block=128,
        fixpoint_iterations=nodes,
    )
    ids = np.arange(nodes, dtype="int32")
    edges = np.random.default_rng(0).permutation(np.stack([ids, (ids + rings) % nodes], axis=1))
    result = plan.run(count=len(edges), edges=edges, labels=ids).result()
    (labels,) = result.outputs
    assert result.converged
    np.testing.assert_array_equal(labels, ids % rings)
    print(f"{len(set(labels))} components in {result.iterations} iterations on {gpu.device_id}")


if __name__ == "__main__":
    main(*sys.argv[1:])
