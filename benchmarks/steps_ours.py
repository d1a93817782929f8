"""The ordinary steps, as a user of gpuactors writes them. steps_peers.py has the same methods."""

import itertools

import numpy as np
from lanes import N, X
from step_work import FACTOR, KERNELS, ROWS, SOURCE, Factor, Steps, members, shuffled

import gpuactors as ga

WIDTHS = np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64


class Adder(ga.GpuService):
    def launch_all(self, add, factors, x, y):
        for a in factors:
            add.launch(N, a, x, y, grid=1, block=N)


class Ours(Steps):
    def __init__(self, gpu):
        self.gpu = gpu
        self.kernel = gpu.compile(SOURCE, options=["-DWITH_TILES", "-DWITH_HALVES"]).kernel

    def wait(self):
        self.gpu.fence().result()

    def start(self, name="add"):
        return self.kernel(name), self.gpu.upload(X), self.gpu.zeros(N, "int64")

    def fixed(self, factors, name="add"):
        kernel, x, y = self.start(name)
        return self.launch_all(kernel, factors, x, y)

    def launch_all(self, kernel, factors, x, y):
        with self.timed():
            for a in factors:
                kernel.launch(N, a, x, y, grid=1, block=N)
        return y

    def in_a_job(self, factors):
        with ga.Pool([self.gpu.device_id]) as pool:
            return pool.spawn(lambda _: self.fixed(factors).download().result()).result()

    def random_kernels(self, factors):
        _, x, y = self.start()
        kernels = [self.kernel(f"plus_{k}") for k in range(KERNELS)]
        order = [(kernels[k], a - k) for a, k in zip(factors, shuffled(len(factors)), strict=True)]
        with self.timed():
            for kernel, a in order:
                kernel.launch(N, a, x, y, grid=1, block=N)
        return y

    # Forms of argument and geometry.

    def int64_for_int(self, factors):
        return self.fixed([np.int64(a) for a in factors], "by_int")

    def every_width(self, factors):
        return self.fixed([kind(a) for a, kind in zip(factors, itertools.cycle(WIDTHS))], "by_int")

    def half(self, factors):
        return self.fixed([float(a) for a in factors], "by_half")

    def vector(self, factors):
        return self.fixed([(a + 7, 7) for a in factors], "by_vector")

    def record(self, factors):
        return self.fixed(list(np.array([members(a) for a in factors], FACTOR)), "by_struct")

    def struct_from_tuple(self, factors):
        return self.fixed([members(a) for a in factors], "by_struct")

    def struct_from_dict(self, factors):
        named = [dict(zip(FACTOR.names, members(a), strict=True)) for a in factors]
        return self.fixed(named, "by_struct")

    def struct_from_ctypes(self, factors):
        return self.fixed([Factor(*members(a)) for a in factors], "by_struct")

    def null(self, factors):
        kernel, x, y = self.start("with_optional")
        with self.timed():
            for a in factors:
                kernel.launch(N, a, None, x, y, grid=1, block=N)
        return y

    def tile(self, factors):
        (kernel, x, y), tile = self.start("through_shared"), ga.TileMem("int64", N)
        with self.timed():
            for a in factors:
                kernel.launch(N, a, tile, x, y, grid=1, block=N)
        return y

    def raw_pointer(self, factors):
        add, x, y = self.start()
        return self.launch_all(add, factors, ga.RawPointer(x.address), y)

    def keywords(self, factors):
        (add, x, y), geometry = self.start(), {"grid": 1, "block": N}
        with self.timed():
            for a in factors:
                add.launch(N, a, x, y, **geometry)
        return y

    def defaults(self, factors):
        add, x, y = self.start()
        with self.timed():
            for a in factors:
                add.launch(
                    N, a, x, y, grid=1, block=N, shared_bytes=0, cluster=None, cooperative=False
                )
        return y

    def numpy_geometry(self, factors):
        (add, x, y), grid, block = self.start(), np.int64(1), [np.int32(N), 1, 1]
        with self.timed():
            for a in factors:
                add.launch(N, a, x, y, grid=grid, block=block)
        return y

    # Views and memory.

    def slices(self, factors):
        (add, x, _), y = self.start(), self.gpu.zeros(ROWS * N, "int64")
        with self.timed():
            for a, at in zip(factors, itertools.cycle(range(0, ROWS * N, N))):
                add.launch(N, a, x, y[at : at + N], grid=1, block=N)
        return y

    def rows(self, factors):
        (add, x, _), y = self.start(), self.gpu.zeros((ROWS, N), "int64")
        with self.timed():
            for a, row in zip(factors, itertools.cycle(range(ROWS))):
                add.launch(N, a, x, y[row], grid=1, block=N)
        return y

    def new_outputs(self, factors, name, allocate):
        kernel, x, y = self.start(name)
        with self.timed():
            for a in factors:
                out = allocate(N, "int64")
                kernel.launch(N, a, x, y, out, grid=1, block=N)
                y = out
        return y

    def empty(self, factors):
        return self.new_outputs(factors, "add_into", self.gpu.empty)

    def zeros(self, factors):
        return self.new_outputs(factors, "add_both", self.gpu.zeros)

    def fill(self, factors):
        add, x, y = self.start()
        with self.timed():
            for a in factors:
                add.launch(N, a, x, y, grid=1, block=N)
                x.fill(a)
        return y

    def copy(self, factors):
        (kernel, x, y), out = self.start("add_into"), self.gpu.empty(N, "int64")
        with self.timed():
            for a in factors:
                kernel.launch(N, a, x, y, out, grid=1, block=N)
                out.copy_to(y)
        return y

    def read_one(self, factors):
        (add, x, y), found = self.start(), []
        with self.timed():
            for a in factors:
                add.launch(N, a, x, y, grid=1, block=N)
                found.append(y[-1].download().result().item())
        return found

    def round_trip(self, factors):
        (add, x, _), found = self.start(), []
        with self.timed():
            for a in factors:
                y = self.gpu.upload(X)
                add.launch(N, a, x, y, grid=1, block=N)
                found.append(y.download().result())
        return found

    # Other ways to send.

    def in_a_service(self, factors):
        add, x, y = self.start()
        with ga.DeviceHandle(Adder, self.gpu.device_id) as handle, self.timed():
            handle.submit_blocking(Adder.launch_all, add, factors, x, y)
        return y

    def operation(self, factors):
        (add, x, y), config = self.start(), ga.LaunchConfig(grid=1, block=N)
        with self.timed():
            for a in factors:
                add.builder().push_args(N, a, x, y).finalize(config).spawn()
        return y

    # Other libraries.

    def cupy_arrays(self, factors):
        import cupy

        return self.launch_all(self.kernel("add"), factors, cupy.asarray(X), cupy.zeros(N, "int64"))

    def export(self, buffer):
        if self.gpu.device_id.backend == "host":
            return np.from_dlpack(buffer)
        import cupy

        return cupy.from_dlpack(buffer)

    def exported(self, factors):
        add, x, y = self.start()
        array = self.export(y)
        self.launch_all(add, factors, x, y)
        return array

    def once_exported(self, factors):
        add, x, y = self.start()
        self.export(y)
        return self.launch_all(add, factors, x, y)

    def start_tensors(self):
        import torch

        device = self.gpu.device_id
        x = torch.tensor(X, device="cpu" if device.backend == "host" else str(device))
        return x, torch.zeros_like(x)

    def tensors(self, factors):
        return self.launch_all(self.kernel("add"), factors, *self.start_tensors())

    def torch_call(self, factors):
        x, y = self.start_tensors()
        y.tolist()  # The service's stream does not wait for this thread's.

        def add(_, a):
            y.add_(x, alpha=a)

        with ga.DeviceHandle(Adder, self.gpu.device_id) as handle, self.timed():
            for a in factors:
                handle.submit_blocking(add, a)
        return y
