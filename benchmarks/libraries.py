"""Programs that mix launches with PyTorch's or CuPy's own work, beside the same in that library."""

import functools
import runpy
from pathlib import Path

import numpy as np
import table
from measure import expect, microseconds_each
from table import OURS

import gpuactors as ga

SOURCE = r"""
#define I (blockIdx.x * blockDim.x + threadIdx.x)
extern "C" __global__ void turn(const float* angle, const float2* from, float2* to) {
  float s, c;
  sincosf(angle[I], &s, &c);
  float2 z = from[I];
  to[I] = make_float2(z.x * c - z.y * s, z.x * s + z.y * c);
}
extern "C" __global__ void squash(const float* from, float* to) { to[I] = tanhf(from[I]); }
extern "C" __global__ void add(const float* from, float* to) { to[I] += from[I] + 1; }
"""
BLOCK, SIDE, STEPS = 256, 256, 200


class Ours:
    """State in Buffers, which are lent to CuPy for each of its operations."""

    def __init__(self, gpu, lend):
        self.upload, self.zeros, self.lend = gpu.upload, gpu.zeros, lend
        self.module = gpu.compile(SOURCE)

    def kernel(self, name, n):
        launch = self.module.kernel(name).launch
        return lambda *args: launch(*args, grid=n // BLOCK, block=BLOCK)


class Cupy:
    def __init__(self, cupy, lend=lambda array: array):
        self.upload, self.zeros, self.lend = cupy.asarray, cupy.zeros, lend
        self.module = cupy.RawModule(code=SOURCE)

    def kernel(self, name, n):
        launch, grid, block = self.module.get_function(name), (n // BLOCK,), (BLOCK,)
        return lambda *args: launch(grid, block, args)


def split_step(cupy, side):
    """Schrödinger's equation: half the potential, the kinetic term by cuFFT, and the other half."""
    random, turn = np.random.default_rng(0), side.kernel("turn", SIDE * SIDE)
    potential, kinetic = (side.upload(random.random((SIDE, SIDE), "float32")) for _ in range(2))
    wave = side.upload(random.random((SIDE, SIDE)).astype("complex64"))

    def step():
        turn(potential, wave, wave)
        spectrum = cupy.fft.fft2(side.lend(wave))
        turn(kinetic, spectrum, spectrum)
        turn(potential, cupy.fft.ifft2(spectrum), wave)

    return step, wave


def relaxation(cupy, side):
    """x += W tanh(x) + 1, with the product by cuBLAS."""
    random = np.random.default_rng(0)
    squash, add = side.kernel("squash", SIDE * SIDE), side.kernel("add", SIDE * SIDE)
    weights = cupy.asarray(random.random((SIDE, SIDE), "float32") / SIDE)
    x, hidden = (side.upload(random.random((SIDE, SIDE), "float32")) for _ in range(2))

    def step():
        squash(x, hidden)
        add(weights @ side.lend(hidden), x)

    return step, x


def lending(bench):
    import cupy

    def measure(solver, side, answers):
        step, state = solver(cupy, side)
        count = bench.scaled(STEPS)
        side.lend(state).get()  # So that making it is not timed.
        steps = [step] * count + [lambda: cupy.cuda.get_current_stream().synchronize()]
        each = microseconds_each(count, *steps)
        found = side.lend(state).get()
        np.testing.assert_allclose(found, answers.setdefault(solver, found), rtol=1e-3, atol=1e-3)
        return each

    with cupy.cuda.Device(bench.ordinal), ga.open(bench.device) as gpu:
        sides = {
            OURS: Ours(gpu, cupy.from_dlpack),
            "by asarray": Ours(gpu, cupy.asarray),
            "by a kept view": Ours(gpu, functools.lru_cache(2)(cupy.from_dlpack)),
            "CuPy": Cupy(cupy),
            "CuPy lending to itself": Cupy(cupy, cupy.from_dlpack),
        }
        for row, solver in (table.LENT_TO_CUFFT, split_step), (table.LENT_TO_CUBLAS, relaxation):
            answers = {}
            rounds = {n: functools.partial(measure, solver, s, answers) for n, s in sides.items()}
            bench.compare(row, rounds, rounds=9)


def large_outputs(bench):
    import cupy

    def measure(side, n, count):
        add, found = side.kernel("add", n), []

        def steps():
            x = side.zeros(n, "float32")
            for _ in range(count):
                add(x, x := side.zeros(n, "float32"))
            found.append(x[-1].item())

        each = microseconds_each(count, steps)
        expect(found, [count], "the last element")
        return each

    with cupy.cuda.Device(bench.ordinal), ga.open(bench.device) as gpu:
        sides = {OURS: Ours(gpu, None), "CuPy": Cupy(cupy)}
        for row, n, count in (table.NEW_256_MIB, 1 << 26, 128), (table.NEW_GIB, 1 << 28, 32):
            sizes = bench.scaled(n), count
            bench.compare(row, {k: functools.partial(measure, s, *sizes) for k, s in sides.items()})


def training_memory(bench):
    import torch
    from torch.utils.checkpoint import checkpoint
    from triton_swiglu import swiglu as by_triton

    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "torch_custom_op.py"))
    torch.cuda.set_device(bench.ordinal)
    x = torch.randn(bench.scaled(16384), 512, device="cuda")
    weights = [(torch.randn(2, 512, 512, device="cuda") / 32).requires_grad_() for _ in range(12)]

    def peak(op, checkpointed, answers):
        def layer(x, weight):
            return x + op(x @ weight[0], x @ weight[1]) / 4

        run = functools.partial(checkpoint, layer, use_reentrant=False) if checkpointed else layer
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        loss = functools.reduce(run, weights, x).square().mean()
        gradient = torch.autograd.grad(loss, weights)[0].cpu()
        torch.testing.assert_close(gradient, answers.setdefault(0, gradient), rtol=1e-3, atol=1e-5)
        return torch.cuda.max_memory_allocated() / 2**20

    ops, answers = {OURS: example["swiglu"], "Triton": by_triton}, {}
    for row, checkpointed in (table.TRAINING_MEMORY, False), (table.CHECKPOINTED_MEMORY, True):
        rounds = {k: functools.partial(peak, op, checkpointed, answers) for k, op in ops.items()}
        bench.compare(row, rounds, "MiB", rounds=2)
