"""A conjugate-gradient solve of Poisson's equation, written the natural way on both sides."""

import time

import numpy as np
import peers
import table
from table import OURS

import gpuactors as ga

SOURCE = """
#define KERNEL extern "C" __global__ void
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL laplacian(long long side, const double* p, double* out) {
  long long i = INDEX, row = i / side, column = i % side;
  out[i] = 4 * p[i] - (row > 0 ? p[i - side] : 0) - (row < side - 1 ? p[i + side] : 0) -
           (column > 0 ? p[i - 1] : 0) - (column < side - 1 ? p[i + 1] : 0);
}
KERNEL dot(const double* x, const double* y, double* sum) {
  __shared__ double parts[256];
  parts[threadIdx.x] = x[INDEX] * y[INDEX];
  for (unsigned half = blockDim.x / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) parts[threadIdx.x] += parts[threadIdx.x + half];
  }
  if (threadIdx.x == 0) atomicAdd(sum, parts[0]);
}
KERNEL combine(double a, const double* x, double b, double* y) {
  y[INDEX] = a * x[INDEX] + b * y[INDEX];
}
"""
NAMES, BLOCK = ("laplacian", "dot", "combine"), 256
TOLERANCE = 1e-6  # Of the residual's norm, against the right-hand side's.


def by_us(gpu, kernels, b):
    laplacian, dot, combine = kernels
    grid = b.size // BLOCK

    def inner(u, v):
        total = gpu.zeros(1, "float64")
        dot.launch(u, v, total, grid=grid, block=BLOCK)
        return total.download().result().item()

    x, q = gpu.zeros(b.shape, b.dtype), gpu.empty(b.shape, b.dtype)
    r, p = gpu.upload(b), gpu.upload(b)
    first = norm = inner(r, r)
    while norm > TOLERANCE**2 * first:
        laplacian.launch(len(b), p, q, grid=grid, block=BLOCK)
        alpha = norm / inner(p, q)
        combine.launch(alpha, p, 1.0, x, grid=grid, block=BLOCK)
        combine.launch(-alpha, q, 1.0, r, grid=grid, block=BLOCK)
        norm, before = inner(r, r), norm
        combine.launch(1.0, r, norm / before, p, grid=grid, block=BLOCK)
    return x.download().result()


def by_cupy(cupy, kernels, b):
    laplacian, dot, combine = kernels
    grid, block = (b.size // BLOCK,), (BLOCK,)

    def inner(u, v):
        total = cupy.zeros(1, "float64")
        dot(grid, block, (u, v, total))
        return total.item()

    x, q = cupy.zeros(b.shape, b.dtype), cupy.empty(b.shape, b.dtype)
    r, p = cupy.asarray(b), cupy.asarray(b)
    first = norm = inner(r, r)
    while norm > TOLERANCE**2 * first:
        laplacian(grid, block, (len(b), p, q))
        alpha = norm / inner(p, q)
        combine(grid, block, (alpha, p, 1.0, x))
        combine(grid, block, (-alpha, q, 1.0, r))
        norm, before = inner(r, r), norm
        combine(grid, block, (1.0, r, norm / before, p))
    return x.get()


def milliseconds(solve, library, kernels, b):
    start = time.perf_counter()
    x = solve(library, kernels, b)
    took = time.perf_counter() - start
    edged = np.pad(x, 1)
    around = edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:]
    residual = np.sqrt(np.sum((4 * x - around - b) ** 2) / np.sum(b**2))
    if not residual < 2 * TOLERANCE:
        raise AssertionError(f"{solve.__name__} left a relative residual of {residual}")
    return took * 1000


def conjugate_gradient(bench):
    side = 256 if bench.on_gpu and not bench.quick else 16
    b = np.random.default_rng(0).random((side, side))
    with ga.open(bench.device) as gpu:
        ours = list(map(gpu.compile(SOURCE).kernel, NAMES))
        contenders = {OURS: lambda: milliseconds(by_us, gpu, ours, b)}
        if bench.on_gpu:
            with bench.part("CuPy"):
                import cupy

                peers.cupy_stream(bench.ordinal)
                theirs = list(map(cupy.RawModule(code=SOURCE).get_function, NAMES))
                contenders["CuPy"] = lambda: milliseconds(by_cupy, cupy, theirs, b)
        bench.compare(table.SOLVE, contenders, "ms")
    bench.note(f"The conjugate-gradient grid is {side} by {side}.")
