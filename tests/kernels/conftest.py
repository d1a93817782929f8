import numpy as np
import pytest


@pytest.fixture
def run(gpu):
    """Launch the kernel `k` of a source, and return what became of the arrays passed to it."""

    def run(source, *args, grid=1, block=1, name="k", options=(), instantiate=(), **launch):
        kernel = gpu.compile(source, options=options, instantiate=instantiate).kernel(name)
        buffers = {i: gpu.upload(arg) for i, arg in enumerate(args) if isinstance(arg, np.ndarray)}
        arguments = [buffers.get(i, arg) for i, arg in enumerate(args)]
        kernel.launch(*arguments, grid=grid, block=block, **launch).result()
        return [buffer.download().result() for buffer in buffers.values()]

    return run


@pytest.fixture
def evaluate(run):
    """A row for each C++ expression, and a column for each element of the named inputs."""

    def evaluate(expressions, dtype, *, head="", **inputs):
        types = {"f4": "float", "f8": "double", "i4": "int", "u4": "unsigned", "i8": "long long"}
        ctype = {name: types[array.dtype.str[1:]] for name, array in inputs.items()}
        n = len(next(iter(inputs.values())))
        parameters = "".join(f", const {ctype[name]}* {name}_all" for name in inputs)
        loads = "".join(f"{ctype[name]} {name} = {name}_all[i];\n" for name in inputs)
        stores = "".join(f"out[{row * n} + i] = {text};\n" for row, text in enumerate(expressions))
        source = f"""{head}
        __global__ void k({types[np.dtype(dtype).str[1:]]}* out{parameters}) {{
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i >= {n}) return;
          {loads}{stores}
        }}"""
        out = np.zeros((len(expressions), n), dtype)
        rows = run(source, out, *inputs.values(), grid=-(-n // 256), block=256)[0]
        return dict(zip(expressions, rows, strict=True))

    return evaluate


@pytest.fixture
def rng():
    return np.random.default_rng(7)
