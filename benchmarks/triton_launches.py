"""One Triton function, launched by gpuactors and by Triton."""

import functools

import numpy as np
import table
from measure import expect, microseconds_each
from table import OURS

import gpuactors as ga

N = 256
COUNT = 2048


def sustained(bench):
    import torch
    from triton_kernel import add

    count = bench.scaled(COUNT)
    torch.cuda.set_device(bench.ordinal)
    with ga.open(bench.device) as gpu:
        kernel = gpu.triton(add)

        def by_us(x, y):
            for a in range(count):
                kernel.launch(N, a, x, y, BLOCK=N, grid=(1,))

        def by_triton(x, y):
            for a in range(count):
                add[(1,)](N, a, x, y, BLOCK=N)

        def measure(launches, x, make_zeros):
            y, found = make_zeros(), []
            y[:1].item()  # So that making it is not timed.
            each = microseconds_each(
                count, lambda: launches(x, y), lambda: found.append(y[-1:].item())
            )
            expect(found, [sum(range(count))], "the total")
            return each

        buffers = gpu.upload(np.ones(N, "int32")), lambda: gpu.zeros(N, "int32")
        ones = torch.ones(N, dtype=torch.int32, device="cuda")
        tensors = ones, lambda: torch.zeros_like(ones)
        for row, arrays in (table.TRITON_BUFFERS, buffers), (table.TRITON_TENSORS, tensors):
            contenders = {
                OURS: functools.partial(measure, by_us, *arrays),
                "Triton": functools.partial(measure, by_triton, *tensors),
            }
            bench.compare(row, contenders)
