"""Types, globals, headers and the ways to declare a kernel."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuactors as ga
from support import run_python


def test_vector_types_have_cudas_sizes_and_alignments(evaluate):
    layouts = {
        **{"char2": (2, 2), "uchar3": (3, 1), "char4": (4, 4), "short3": (6, 2)},
        **{"ushort4": (8, 8), "int2": (8, 8), "uint3": (12, 4), "float1": (4, 4)},
        **{"float3": (12, 4), "float4": (16, 16), "long2": (16, 16), "double2": (16, 16)},
        **{"double3": (24, 8), "ulonglong4": (32, 16), "dim3": (12, 4)},
    }
    texts = [f"100 * sizeof({name}) + alignof({name})" for name in layouts]
    rows = evaluate(texts, "int32", x=np.zeros(1, "int32")).values()
    assert dict(zip(layouts, (divmod(row[0], 100) for row in rows), strict=True)) == layouts


def test_arguments_of_mixed_sizes_arrive_whole(run):
    source = """
    struct Mixed { char tag; double weight; short parts[3]; };
    __global__ void k(double* out, signed char a, Mixed m, bool b, float c, long long d) {
      double values[] = {1.0 * a, 1.0 * m.tag, m.weight, 1.0 * m.parts[2], 1.0 * b, c, 1.0 * d};
      out[threadIdx.x] = values[threadIdx.x];
      m.parts[2] = 0;  // Each thread has its own copy.
    }"""
    layout = np.dtype([("tag", "i1"), ("weight", "f8"), ("parts", "i2", 3)], align=True)
    mixed = np.array([(2, 0.25, (4, 5, 6))], layout)[0]
    (out,) = run(source, np.zeros(7), -1, mixed, True, 1.5, 2**40, block=7)
    assert out.tolist() == [-1, 2, 0.25, 6, 1, 1.5, 2**40]


def test_kernels_are_found_however_they_are_declared(gpu):
    source = """
    #define KERNEL(name, value) __global__ void name(int* out) { *out = value; }
    extern "C" KERNEL(plain, 1)
    static KERNEL(hidden, 2)
    namespace outer::inner { KERNEL(nested, 3) extern "C" KERNEL(unmangled, 4) }
    enum class Mode { kOff, kOn };
    template <class T, int N, Mode M> KERNEL(generic, N * sizeof(T) + int(M))
    extern "C" KERNEL(select, 6)
    template <class T> __device__ T twice(T a, T b) { return a + b; }
    extern "C" KERNEL(twice, twice(3, 4))
    """
    generic = "generic<short, 2, Mode::kOn>"
    module = gpu.compile(source, options=["--std=c++17"], instantiate=[generic])
    out = gpu.zeros(1, "int32")
    names = ["plain", "hidden", "outer::inner::nested", "unmangled", generic, "select", "twice"]
    for value, name in enumerate(names, 1):
        module.kernel(name).launch(out, grid=1, block=1)
        assert out.download().result()[0] == value


def test_globals_start_initialised_and_last_between_launches(gpu):
    source = """
    __constant__ int weights[3] = {2, 3, 5};
    __device__ int total = 100;
    __global__ void k(int* out, int i) { static int calls; *out = (total += weights[i]) * ++calls; }
    """
    kernel, out = gpu.compile(source).kernel("k"), gpu.zeros(3, "int32")
    for i in range(3):
        kernel.launch(out[i : i + 1], i, grid=1, block=1)
    assert out.download().result().tolist() == [102, 210, 330]


def test_launch_bounds_limit_the_block(gpu):
    source = "template <int N> __global__ void __launch_bounds__(N * 2, 1) k(int* n) { *n = N; }"
    kernel = gpu.compile(source, instantiate=["k<48>"]).kernel("k<48>")
    out = gpu.zeros(1, "int32")
    with pytest.raises(ga.LaunchError, match="96"):
        kernel.launch(out, grid=1, block=97)
    kernel.launch(out, grid=1, block=96)
    assert out.download().result()[0] == 48


def test_options_define_macros(run):
    source = "__global__ void k(REAL* out) { *out = COUNT + FLAG; }"
    options = ["-DREAL=float", "--define-macro=COUNT=4", "-DFLAG", "--use_fast_math", "-lineinfo"]
    assert run(source, np.zeros(1, "float32"), options=options)[0] == 5


def test_cuda_std_headers(run):
    source = """
    #include <cuda_runtime.h>
    #include <cuda/atomic>
    #include <cuda/std/array>
    #include <cuda/std/cmath>
    #include <cuda/std/complex>
    #include <cuda/std/cstdint>
    #include <cuda/std/limits>
    #include <cuda/std/tuple>
    #include <cuda/std/type_traits>
    static_assert(cuda::std::is_same_v<cuda::std::int32_t, int>);
    __global__ void k(float* out, int* count) {
      cuda::std::array<float, 2> sides{3, 4};
      auto [a, b] = cuda::std::make_tuple(sides[0], sides[1]);
      out[0] = cuda::std::abs(cuda::std::complex<float>(a, b));
      out[1] = cuda::std::sqrt(b) + sqrt(b);
      out[2] = cuda::std::numeric_limits<cuda::std::uint8_t>::max();
      cuda::atomic_ref<int, cuda::thread_scope_device> counter(*count);
      counter.fetch_add(2, cuda::memory_order_relaxed);
    }"""
    out, count = run(source, np.zeros(3, "float32"), np.zeros(1, "int32"), grid=50, block=64)
    assert_allclose(out, [5, 4, 255], rtol=1e-6)
    assert count == 6400


def test_complex_numbers(run):
    source = """
    #include <cuComplex.h>
    __global__ void k(double* parts) {
      cuDoubleComplex* z = reinterpret_cast<cuDoubleComplex*>(parts);
      z[2] = cuCdiv(cuCfma(z[0], z[0], cuConj(z[1])), z[1]);
    }"""
    a, b = 1 + 2j, -3 + 0.5j
    (parts,) = run(source, np.array([a, b, 0]).view("float64"))
    assert_allclose(parts.view("complex128")[2], (a * a + b.conjugate()) / b)


def test_clocks_advance_over_a_sleep(run):
    source = """
    __global__ void k(long long* out) {
      long long start = clock64();
      __nanosleep(1000);
      out[threadIdx.x] = clock64() - start;
    }"""
    assert_array_equal(run(source, np.zeros(40, "int64"), block=40)[0] > 0, True)


def test_printf_reaches_standard_output(device):
    program = r"""
    import sys, gpuactors as ga
    source = '__global__ void k(float x) { printf("%d %.1f %s\\n", threadIdx.x, x, "ok"); }'
    ga.open(sys.argv[1]).compile(source).kernel("k").launch(2.5, grid=1, block=2).result()
    """
    assert sorted(run_python(program, device).stdout.splitlines()) == ["0 2.5 ok", "1 2.5 ok"]
