"""The ordinary steps, as users of CuPy and PyTorch write them."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peers
from lanes import N, X
from peers import BLOCK, GRID
from step_work import FACTOR, KERNELS, ROWS, SOURCE, Steps, members, shuffled


class Cupy(Steps):
    """Where RawKernel takes one form only, it is given that form, ready made."""

    def __init__(self, ordinal):
        import cupy

        self.cupy, self.ordinal = cupy, ordinal
        self.kernel = functools.cache(cupy.RawModule(code=SOURCE).get_function)
        self.by_half = cupy.RawKernel(SOURCE, "by_half", ("-DWITH_HALVES",))

    def wait(self):
        peers.cupy_stream(self.ordinal).synchronize()

    def start(self, name="add"):
        peers.cupy_stream(self.ordinal)
        kernel = self.by_half if name == "by_half" else self.kernel(name)
        return kernel, self.cupy.asarray(X), self.cupy.zeros(N, "int64")

    def fixed(self, factors, name="add"):
        kernel, x, y = self.start(name)
        return self.launch_all(kernel, factors, x, y)

    keywords = numpy_geometry = in_a_service = operation = fixed
    cupy_arrays = exported = once_exported = fixed

    def launch_all(self, kernel, factors, x, y):
        with self.timed():
            for a in factors:
                kernel(GRID, BLOCK, (N, a, x, y))
        return y

    def in_a_job(self, factors):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: self.fixed(factors).get()).result()

    def random_kernels(self, factors):
        _, x, y = self.start()
        kernels = [self.kernel(f"plus_{k}") for k in range(KERNELS)]
        order = [(kernels[k], a - k) for a, k in zip(factors, shuffled(len(factors)), strict=True)]
        with self.timed():
            for kernel, a in order:
                kernel(GRID, BLOCK, (N, a, x, y))
        return y

    def int64_for_int(self, factors):
        return self.fixed([np.int32(a) for a in factors], "by_int")

    every_width = int64_for_int

    def half(self, factors):
        return self.fixed([np.float16(a) for a in factors], "by_half")

    def vector(self, factors):
        return self.fixed([np.array([(a + 7, 7)], "i4,i4") for a in factors], "by_vector")

    def record(self, factors):
        return self.fixed([np.array([members(a)], FACTOR) for a in factors], "by_struct")

    struct_from_tuple = struct_from_dict = struct_from_ctypes = record

    def null(self, factors):
        kernel, x, y = self.start("with_optional")
        with self.timed():
            for a in factors:
                kernel(GRID, BLOCK, (N, a, None, x, y))
        return y

    def tile(self, factors, name="through_shared", nbytes=X.nbytes):
        kernel, x, y = self.start(name)
        with self.timed():
            for a in factors:
                kernel(GRID, BLOCK, (N, a, x, y), shared_mem=nbytes)
        return y

    def defaults(self, factors):
        return self.tile(factors, "add", 0)

    def raw_pointer(self, factors):
        add, x, y = self.start()
        return self.launch_all(add, factors, x.data.ptr, y)

    def slices(self, factors):
        (add, x, _), y = self.start(), self.cupy.zeros(ROWS * N, "int64")
        with self.timed():
            for a, at in zip(factors, itertools.cycle(range(0, ROWS * N, N))):
                add(GRID, BLOCK, (N, a, x, y[at : at + N]))
        return y

    def rows(self, factors):
        (add, x, _), y = self.start(), self.cupy.zeros((ROWS, N), "int64")
        with self.timed():
            for a, row in zip(factors, itertools.cycle(range(ROWS))):
                add(GRID, BLOCK, (N, a, x, y[row]))
        return y

    def new_outputs(self, factors, name, allocate):
        kernel, x, y = self.start(name)
        with self.timed():
            for a in factors:
                out = allocate(N, "int64")
                kernel(GRID, BLOCK, (N, a, x, y, out))
                y = out
        return y

    def empty(self, factors):
        return self.new_outputs(factors, "add_into", self.cupy.empty)

    def zeros(self, factors):
        return self.new_outputs(factors, "add_both", self.cupy.zeros)

    def fill(self, factors):
        add, x, y = self.start()
        with self.timed():
            for a in factors:
                add(GRID, BLOCK, (N, a, x, y))
                x.fill(a)
        return y

    def copy(self, factors):
        (kernel, x, y), out = self.start("add_into"), self.cupy.empty(N, "int64")
        with self.timed():
            for a in factors:
                kernel(GRID, BLOCK, (N, a, x, y, out))
                self.cupy.copyto(y, out)
        return y

    def read_one(self, factors):
        (add, x, y), found = self.start(), []
        with self.timed():
            for a in factors:
                add(GRID, BLOCK, (N, a, x, y))
                found.append(y[-1].item())
        return found

    def round_trip(self, factors):
        (add, x, _), found = self.start(), []
        with self.timed():
            for a in factors:
                y = self.cupy.asarray(X)
                add(GRID, BLOCK, (N, a, x, y))
                found.append(y.get())
        return found


class Torch(Steps):
    def __init__(self, ordinal):
        import torch

        self.torch, self.device = torch, torch.device("cuda", ordinal)

    def wait(self):
        self.torch.cuda.current_stream(self.device).synchronize()

    def start(self):
        x = self.torch.tensor(X, device=self.device)
        return x, self.torch.zeros_like(x)

    def tensors(self, factors):
        x, y = self.start()
        with self.timed():
            for a in factors:
                y.add_(x, alpha=a)
        return y

    def torch_call(self, factors):
        (x, y), stream = self.start(), self.torch.cuda.Stream(self.device)

        def add(a):
            y.add_(x, alpha=a)
            stream.synchronize()

        with ThreadPoolExecutor(1) as executor:
            executor.submit(self.torch.cuda.set_stream, stream).result()
            with self.timed():
                for a in factors:
                    executor.submit(add, a).result()
        return y
