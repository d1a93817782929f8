"""Triton's kernels. Without a GPU they are compiled, and a CUDA C++ stand-in is launched."""

import importlib.util
import sys
import warnings
from pathlib import Path

import attrs
import numpy as np
import pytest

import gpuactors as ga
from gpuactors.services.compiler._source import Source
from gpuactors.services.cuda import _triton
from gpuactors.services.cuda._triton import Argument
from gpuactors.services.gpu._launch._triton import TritonKernel
from support import refused

pytestmark = pytest.mark.frameworks
FLOATS = Argument("float32", is_array=True, aligned=True)


def load(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip(name)


@pytest.fixture
def triton(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")  # Release 3.9 warns without it.
    return load("triton")


@pytest.fixture
def functions(triton, monkeypatch):
    path = Path(__file__).with_name("triton_functions.py")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def variants(host, monkeypatch):
    """What Triton is asked for. Each variant stores its number in its first argument."""
    asked = []

    def stand_in(fn, arguments, options, arch):
        asked.append((arguments, options))
        numbers = {"bool": "bool", "float32": "float", "int32": "int", "uint64": "unsigned long"}
        types = [
            "void*" if a.is_array else numbers.get(a.dtype, "long") for a in arguments if a.dtype
        ]
        text = (
            f"__global__ void k(int* out, {', '.join(types[1:])}, void*) {{ *out = {len(asked)}; }}"
        )
        image = host._context.backend.compile(Source.of(text))
        return _triton.Variant(
            image=image, threads=1, shared_bytes=0, cooperative=False, reaches_anywhere=False
        )

    monkeypatch.setattr(_triton, "compile_variant", stand_in)
    return asked


def test_a_variant_assumes_what_tritons_own_launch_would(host, functions, variants):
    from triton.runtime.jit import BaseBackend, native_specialize_impl

    kernel, out = TritonKernel(host._context, functions.store_sum), host.zeros(1, "int32")
    numbers = {}
    for value in [0, 1, 7, 32, -16, True, 1.0, None, 2**31, -(2**31), 2**40 + 1, 2**63, 1, 7]:
        kernel.launch(out, value, 1, 16, 1, "any", grid=1)
        theirs = native_specialize_impl(BaseBackend, value, False, True, True)
        assert out.item() == numbers.setdefault(theirs, len(numbers) + 1), value
        _, ours, *rest = variants[out.item() - 1][0]
        if ours.dtype:
            assert (_triton.TYPES[ours.dtype][0], ours.aligned) == (theirs[0], theirs[1] == "D")
        else:
            assert ("constexpr", ours.constant) == theirs
        assert rest == [*[Argument("int32")] * 3, Argument(constant="any")]


def test_constants_and_options_pick_a_variant_however_they_are_passed(
    host, triton, functions, variants
):
    kernel, out = TritonKernel(host._context, functions.store_sum), host.zeros(1, "int32")
    kinds = [1, True, 1.0, (1,), (1.0,), "1", triton.language.float16]
    for _ in range(2):
        for number, kind in enumerate(kinds, 1):
            kernel.launch(out, np.int64(2), 2, 2, KIND=kind, **{"".join("wide"): 2}, grid=(1,))
            assert out.item() == number
    kernel.launch(out, 2, 2, 2, 2, 1, grid=lambda given: (given["value"],), num_warps=8)
    assert (len(variants), variants[-1][1]) == (len(kinds) + 1, {"num_warps": 8})


def test_an_arrays_dtype_and_alignment_pick_a_variant(host, functions, variants):
    torch = load("torch")
    kernel, out = TritonKernel(host._context, functions.add), host.zeros(1, "int32")
    for floats in host.zeros(8, "float32"), torch.zeros(8), torch.zeros(8):
        for number, array in enumerate([floats, floats[1:], floats[4:]]):
            kernel.launch(out, array, None, 5, grid=1)
            assert out.item() == 1 + number % 2
    kernel.launch(out, torch.zeros(8, dtype=torch.bfloat16), None, 5, grid=1)
    assert [arguments[1] for arguments, _ in variants] == [
        FLOATS,
        attrs.evolve(FLOATS, aligned=False),
        attrs.evolve(FLOATS, dtype="bfloat16"),
    ]
    assert variants[0][0][4:] == [Argument(constant=1), Argument(constant=512)]
    with refused("E1017", "argument 2, y"):
        kernel.launch(out, torch.zeros(8)[::2], None, 5, grid=1)


def test_a_wrong_launch_is_refused_by_name(host, functions, variants):
    kernel, x = TritonKernel(host._context, functions.add), host.zeros(1, "int32")
    for code, words, args, keywords in [
        ("E1001", "without n", (x, x, x), {}),
        ("E1001", "takes 6 arguments", (x,) * 7, {}),
        ("E1001", "given n twice", (x, x, x, 2), {"n": 2}),
        ("E1003", "argument 4, n, is (2, 3) (tuple)", (x, x, x, (2, 3)), {}),
        ("E1003", "a value that cannot change", (x, x, x, 2), {"BLOCK": [2]}),
        ("E1003", "a value that cannot change", (x, x, x, 2), {"BLOCK": x}),
        ("E1004", "complex64", (x, host.zeros(1, "complex64"), x, 2), {}),
        ("E1005", "gpu.upload", (x, np.zeros(2), x, 2), {}),
        ("E1002", "", (x, x, x, 2**64), {}),
        ("E1011", "grid", (x, x, x, 2), {"grid": 0}),
    ]:
        with refused(code, words):
            kernel.launch(*args, **{"grid": 1, **keywords})
    with refused("E1001", "without grid"):
        kernel.launch(x, x, x, 2)
    assert x.item() == 0


def test_a_global_that_changed_is_refused(host, triton, functions, variants):
    kernel, out = TritonKernel(host._context, functions.store_sum), host.zeros(1, "int32")
    functions.OFFSET = triton.language.constexpr(5)
    kernel.launch(out, 2, 2, 2, 2, 0, grid=1)
    functions.OFFSET = triton.language.constexpr(6)
    with pytest.raises(ga.CompileError, match="OFFSET"):
        kernel.launch(out, 2, 2, 2, 2, 0, grid=1)


def test_a_host_device_refuses_triton(host, functions):
    with pytest.raises(ga.CompileError, match="host:0 cannot run Triton"):
        host.triton(functions.add)


def test_only_plain_jit_functions_are_taken(triton, functions):
    tuned = triton.autotune([triton.Config({"BLOCK": 64})], key=["n"], do_bench=print)
    for fn, words in [
        (tuned(functions.add), "autotune"),
        (triton.heuristics({"BLOCK": len})(functions.add), "heuristics"),
        (functions.add.fn, "@triton.jit function"),
    ]:
        with pytest.raises(TypeError, match=words):
            _triton.check_function(fn)


def test_a_variant_has_the_parameters_that_are_not_constants(functions):
    arguments = [
        FLOATS,
        Argument(),
        FLOATS,
        Argument("int64"),
        *(Argument(constant=n) for n in (1, 64)),
    ]
    variant = _triton.compile_variant(functions.add, arguments, {"num_warps": 2}, 90)
    (kernel,) = variant.image.kernels
    assert str(kernel).startswith("add(const float32* x, float32* out, int64 n, void* scratch")
    assert [parameter.position for parameter in kernel.parameters[:3]] == [1, 3, 4]
    assert (variant.threads, variant.reaches_anywhere) == (64, False)
    table = attrs.evolve(FLOATS, dtype="int64")
    assert _triton.compile_variant(functions.follow, [table, FLOATS], {}, 90).reaches_anywhere


def test_what_cannot_be_compiled_or_launched_is_named(functions):
    arguments = [FLOATS, FLOATS, Argument("int32")]
    for options, block, error, words in [
        ({"num_wraps": 2}, 64, TypeError, "num_wraps"),
        ({"num_ctas": 2}, 1024, ga.CompileError, "num_ctas"),
        ({}, 63, ga.CompileError, "power of 2"),
    ]:
        with pytest.raises(error, match=words):
            _triton.compile_variant(
                functions.softmax, [*arguments, Argument(constant=block)], options, 90
            )
    with pytest.raises(ga.CompileError, match="make_tensor_descriptor"):
        _triton.compile_variant(functions.describe, [FLOATS], {}, 90)


@pytest.fixture
def cuda():
    with ga.open("cuda:0") as gpu:
        yield gpu


@pytest.mark.gpu
def test_a_vector_add_is_right_whatever_assumption_its_arguments_break(cuda, functions):
    torch = load("torch")
    add, x = cuda.triton(functions.add), torch.randn(5000, device="cuda")
    assert add is cuda.triton(functions.add)
    for start, n, stride in (0, 1024, 1), (1, 1024, 1), (0, 1001, 1), (0, 1, 1), (0, 1024, 3):
        out = torch.zeros(1100, device="cuda")
        add.launch(
            x[start:], x, out, n, stride, grid=lambda given: -(-given["n"] // given["BLOCK"])
        )
        assert torch.equal(out[:n], x[start::stride][:n] + x[:n]), (start, n, stride)
        assert not out[n:].any()


@pytest.mark.gpu
def test_launches_on_buffers_are_ordered_chained_and_checked(cuda, functions):
    add = cuda.triton(functions.add)
    ones, total = cuda.upload(np.ones(1024, "int32")), cuda.zeros(1024, "int32")
    for _ in range(2000):
        add.launch(ones, total, total, 1024, grid=2)
    assert total.download().result().tolist() == [2000] * 1024
    assert cuda.stats().batched_launches > 0
    ones.free()
    with refused("E1008", "argument 2, y"):
        add.launch(total, ones, total, 1024, grid=2)


@pytest.mark.gpu
def test_scalars_arrive_with_their_types(cuda, functions):
    store_sum, out = cuda.triton(functions.store_sum), cuda.zeros(1, "int64")
    for value in 1, 2**40, True:
        store_sum.launch(out, value, 1, 16, 2**33, KIND=None, grid=1)
        assert out.item() == value + 1 + 16 + 2**33 + 5


@pytest.mark.gpu
def test_a_softmax_agrees_with_pytorch(cuda, functions):
    torch = load("torch")
    x = torch.randn(37, 781, device="cuda")
    out = torch.empty_like(x)
    cuda.triton(functions.softmax).launch(x, out, 781, BLOCK=1024, num_warps=8, grid=(37,))
    torch.testing.assert_close(out, x.softmax(1))


@pytest.mark.gpu
def test_a_matrix_product_agrees_with_pytorch(cuda, functions):
    torch = load("torch")
    for m, n, k in (256, 256, 512), (130, 70, 45):
        a, b = (torch.randn(shape, device="cuda").half() for shape in ((m, k), (k, n)))
        c, grid = cuda.empty((m, n), "float32"), (-(-m // 128), -(-n // 128))
        cuda.triton(functions.matmul).launch(a, b, c, m, n, k, TILE=128, DEPTH=64, grid=grid)
        wanted = (a.double() @ b.double()).cpu().numpy()
        np.testing.assert_allclose(c.download().result(), wanted, atol=1e-2)
