"""The other ways to launch. Each function takes a GPU's ordinal and returns a maker of lanes."""

import ctypes
import functools
import os
import shutil
import subprocess
import sysconfig
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from lanes import ONE, SOURCE, Lane, N, X

GRID, BLOCK = (1,), (N,)


def ok(returned):
    """The value of a call of cuda.bindings, which must have succeeded."""
    status, *values = returned
    if int(status):
        raise RuntimeError(f"CUDA answered {status!r}")
    return values[0] if values else None


class Driver:
    """The primary context, current on this thread, and the kernels loaded in it."""

    def __init__(self, ordinal):
        from cuda.bindings import driver as cu

        ok(cu.cuInit(0))
        self.cu, self.device = cu, ok(cu.cuDeviceGet(ordinal))
        self.context = ok(cu.cuDevicePrimaryCtxRetain(self.device))
        self.enter()

    def enter(self):
        ok(self.cu.cuCtxSetCurrent(self.context))

    def new_stream(self):
        return ok(self.cu.cuStreamCreate(int(self.cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    @functools.cached_property
    def cubin(self):
        from cuda.bindings import nvrtc

        names = self.cu.CUdevice_attribute
        major, minor = (
            ok(self.cu.cuDeviceGetAttribute(name, self.device))
            for name in (
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        program = ok(nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"kernels.cu", 0, [], []))
        ok(nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{major}{minor}".encode()]))
        cubin = bytearray(ok(nvrtc.nvrtcGetCUBINSize(program)))
        ok(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)

    @functools.cached_property
    def module(self):
        return ok(self.cu.cuModuleLoadData(self.cubin))

    def function(self, name):
        return ok(self.cu.cuModuleGetFunction(self.module, name.encode()))

    def upload(self, array):
        address = ok(self.cu.cuMemAlloc(array.nbytes))
        ok(self.cu.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
        ok(self.cu.cuCtxSynchronize())
        return int(address)


class DriverLane(Lane):
    def __init__(self, driver):
        driver.enter()
        self.driver, self.cu, self.stream = driver, driver.cu, driver.new_stream()
        self.x, self.y = driver.upload(X), driver.upload(np.zeros_like(X))

    def wait(self):
        if status := self.cu.cuStreamSynchronize(self.stream)[0]:
            ok([status])

    def read(self):
        y = np.empty_like(X)
        ok(self.cu.cuMemcpyDtoH(y.ctypes.data, self.y, y.nbytes))
        return y


class BindingsLane(DriverLane):
    """The arguments are packed once, and only the one that changes is written again."""

    def __init__(self, driver):
        super().__init__(driver)
        self.function = driver.function("add")
        self.values = (ctypes.c_uint64 * 4)(N, 0, self.x, self.y)
        start = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * 4)(*range(start, start + 32, 8))
        self.arguments = ctypes.addressof(self.pointers)

    def send(self, count, start=1):
        launch, function, stream = self.cu.cuLaunchKernel, self.function, self.stream
        values, arguments = self.values, self.arguments
        for a in range(start, start + count):
            values[1] = a
            if status := launch(function, 1, 1, 1, N, 1, 1, 0, stream, arguments, 0)[0]:
                ok([status])

    def round_trip(self, a):
        self.send(1, a)
        self.wait()


def bindings(ordinal):
    return functools.partial(BindingsLane, Driver(ordinal))


def core(ordinal):
    from cuda.core import Device, LaunchConfig, ObjectCode, launch

    driver, config = Driver(ordinal), LaunchConfig(grid=1, block=N)
    Device(ordinal).set_current()
    code = ObjectCode.from_cubin(driver.cubin)

    class CoreLane(DriverLane):
        def __init__(self):
            super().__init__(driver)
            device = Device(ordinal)
            device.set_current()
            self.stream, self.kernel = device.create_stream(), code.get_kernel("add")
            self.wait = self.stream.sync

        def send(self, count):
            stream, kernel, x, y = self.stream, self.kernel, self.x, self.y
            for a in range(1, count + 1):
                launch(stream, config, kernel, N, a, x, y)

        def round_trip(self, a):
            launch(self.stream, config, self.kernel, N, a, self.x, self.y)
            self.wait()

    return CoreLane


def cuda_headers():
    nvcc, packages = shutil.which("nvcc"), Path(sysconfig.get_path("purelib"))
    roots = [
        os.environ.get("CUDA_HOME"),
        nvcc and Path(nvcc).resolve().parents[1],
        "/usr/local/cuda",
        *packages.glob("nvidia/*"),
    ]
    for root in filter(None, roots):
        if Path(root, "include", "cuda.h").exists():
            return Path(root, "include")
    raise FileNotFoundError("the C loop needs cuda.h. Set CUDA_HOME to a CUDA toolkit.")


@functools.cache
def c_library():
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder, "loop.so"), Path(__file__).with_name("loop.cpp")
        options = ["-O2", "-std=c++17", "-shared", "-fPIC", f"-I{cuda_headers()}"]
        command = [os.environ.get("CXX", "g++"), *options, source, "-o", built]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"{source} did not compile:\n{done.stderr}")
        library = ctypes.CDLL(str(built))
    pointer, number = ctypes.c_void_p, ctypes.c_longlong
    library.new_lane.restype = pointer
    library.new_lane.argtypes = [pointer, pointer, number, number, pointer, pointer]
    library.send_singly.argtypes = library.send_chained.argtypes = [pointer, number]
    library.round_trips.argtypes = [pointer, number, pointer]
    return library


class CLane(DriverLane):
    def __init__(self, driver, chained, kernels=ONE, first=N):
        super().__init__(driver)
        self.kernels, self.c = kernels, c_library()
        self.loop = self.c.send_chained if chained else self.c.send_singly
        functions = (ctypes.c_void_p * len(kernels))(*(int(driver.function(k)) for k in kernels))
        stream = int(self.stream)
        self.lane = self.c.new_lane(stream, functions, len(kernels), first, self.x, self.y)

    def send(self, count):
        ok([self.loop(self.lane, count)])

    def round_trips(self, count):
        found = (ctypes.c_longlong * count)()
        ok([self.c.round_trips(self.lane, count, found)])
        return list(found)


def c(ordinal, chained=False):
    return functools.partial(CLane, Driver(ordinal), chained)


_thread = threading.local()


def new_cupy_stream(ordinal, urgent=False):
    """Give this thread a stream of its own, as CuPy's current one."""
    import cupy

    cupy.cuda.Device(ordinal).use()
    options = {"priority": -1} if urgent else {}  # To CUDA, lower is more urgent.
    _thread.stream = cupy.cuda.Stream(non_blocking=True, **options)
    _thread.stream.use()


def cupy_stream(ordinal):
    if not hasattr(_thread, "stream"):
        new_cupy_stream(ordinal)
    return _thread.stream


def cupy(ordinal):
    import cupy

    class CupyLane(Lane):
        def __init__(self, kernels=ONE, first=N, grid=1):
            self.kernels, self.first, self.grid = kernels, first, (grid,)
            self.wait = cupy_stream(ordinal).synchronize
            self.kernel = cupy.RawKernel(SOURCE, *kernels)
            self.kernel.compile()
            self.x, self.y = cupy.asarray(X), cupy.zeros(N, "int64")
            self.wait()

        def send(self, count):
            kernel, grid, n, x, y = self.kernel, self.grid, self.first, self.x, self.y
            for a in range(1, count + 1):
                kernel(grid, BLOCK, (n, a, x, y))

        def round_trip(self, a):
            self.kernel(GRID, BLOCK, (N, a, self.x, self.y))
            self.wait()

        def read(self):
            return self.y.get()

    return CupyLane


def executor(ordinal):
    """Every lane sends to one thread, which launches through CuPy."""
    make, submit = cupy(ordinal), ThreadPoolExecutor(1).submit

    class ExecutorLane(Lane):
        def __init__(self):
            self.last = submit(make)
            self.inner = self.last.result()

        def send(self, count):
            kernel, x, y = self.inner.kernel, self.inner.x, self.inner.y
            for a in range(1, count + 1):
                future = submit(kernel, GRID, BLOCK, (N, a, x, y))
            self.last = future

        def round_trip(self, a):
            submit(self.inner.round_trip, a).result()

        def flush(self):
            self.last.result()

        def wait(self):
            submit(self.inner.wait).result()

        def read(self):
            return submit(self.inner.read).result()

    return ExecutorLane


def torch(ordinal):
    import torch

    class TorchLane(Lane):
        def __init__(self):
            torch.cuda.set_device(ordinal)
            stream = torch.cuda.Stream()
            torch.cuda.set_stream(stream)
            self.x = torch.from_numpy(X).cuda()
            self.y, self.wait = torch.zeros_like(self.x), stream.synchronize
            self.wait()

        def send(self, count):
            x, y = self.x, self.y
            for a in range(1, count + 1):
                y.add_(x, alpha=a)

        def round_trip(self, a):
            self.y.add_(self.x, alpha=a)
            self.wait()

        def read(self):
            return self.y.cpu().numpy()

    return TorchLane


def triton(ordinal):
    from triton_kernel import add

    launch = add[GRID]

    class TritonLane(torch(ordinal)):
        def send(self, count):
            x, y = self.x, self.y
            for a in range(1, count + 1):
                launch(N, a, x, y, N)

        def round_trip(self, a):
            launch(N, a, self.x, self.y, N)
            self.wait()

    return TritonLane
