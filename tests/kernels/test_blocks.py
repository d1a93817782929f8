"""Indices, barriers, shared memory and atomics."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal


def test_every_thread_of_a_3d_grid_runs_once_with_its_own_indices(run):
    source = """
    __global__ void k(int* out) {
      __syncthreads();
      int b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      int* mine = out + 6 * (b * blockDim.x * blockDim.y * blockDim.z + t);
      unsigned at[] = {blockIdx.z, blockIdx.y, blockIdx.x, threadIdx.z, threadIdx.y, threadIdx.x};
      for (int i = 0; i < 6; ++i) atomicAdd(mine + i, at[i]);
    }"""
    expected = np.moveaxis(np.indices((2, 3, 4, 3, 2, 5)), 0, -1)
    (out,) = run(source, np.zeros(expected.shape, "int32"), grid=(4, 3, 2), block=(5, 2, 3))
    assert_array_equal(out, expected)


def test_tiled_matrix_product(run, rng):
    source = """
    #define T 16
    __global__ void __launch_bounds__(T * T) k(
        const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c, int n) {
      __shared__ float as[T][T], bs[T][T];
      int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * T + y, col = blockIdx.x * T + x;
      float sum = 0;
      for (int t = 0; t < n; t += T) {
        as[y][x] = row < n && t + x < n ? __ldg(&a[row * n + t + x]) : 0;
        bs[y][x] = col < n && t + y < n ? b[(t + y) * n + col] : 0;
        __syncthreads();
        #pragma unroll
        for (int i = 0; i < T; ++i) sum += as[y][i] * bs[i][x];
        __syncthreads();
      }
      if (row < n && col < n) c[row * n + col] = sum;
    }"""
    a, b = rng.random((2, 70, 70), "float32")
    c = run(source, a, b, np.zeros_like(a), 70, grid=(5, 5), block=(16, 16))[2]
    assert_allclose(c, a @ b, rtol=1e-5)


def test_bitonic_sort_with_the_largest_block(run, rng):
    source = """
    template <class T> __global__ void k(T* data) {
      extern __shared__ __align__(16) unsigned char raw[];
      T* s = reinterpret_cast<T*>(raw);
      unsigned t = threadIdx.x;
      s[t] = data[blockIdx.x * blockDim.x + t];
      for (unsigned size = 2; size <= blockDim.x; size *= 2)
        for (unsigned step = size / 2; step; step /= 2) {
          __syncthreads();
          unsigned other = t ^ step;
          if (other > t && (s[t] > s[other]) == !(t & size)) {
            T held = s[t]; s[t] = s[other]; s[other] = held;
          }
        }
      __syncthreads();
      data[blockIdx.x * blockDim.x + t] = s[t];
    }"""
    data = rng.random((6, 1024))
    names = {"name": "k<double>", "instantiate": ["k<double>"]}
    (out,) = run(source, data, grid=6, block=1024, shared_bytes=8192, **names)
    assert_array_equal(out, np.sort(data))


def test_extern_shared_arrays_start_together_and_apart_from_static_ones(run):
    source = """
    extern __shared__ int as_ints[];
    namespace inner { __device__ float* floats() { extern __shared__ float f[]; return f; } }
    __global__ void k(int* out, int last) {
      __shared__ int fixed;
      if (threadIdx.x == 1) { fixed = 7; inner::floats()[0] = 1.0f; as_ints[last] = 9; }
      __syncthreads();
      if (threadIdx.x == 0) { out[0] = fixed; out[1] = as_ints[0]; out[2] = as_ints[last]; }
    }"""
    (out,) = run(source, np.zeros(3, "int32"), 14_999, block=2, shared_bytes=60_000)
    assert out.tolist() == [7, 0x3F800000, 9]


def test_threads_that_exit_early_hold_up_no_barrier(run):
    source = """
    __global__ void k(int* out) {
      __shared__ int s[96];
      if (threadIdx.x < 32 || threadIdx.x >= 96) return;
      s[threadIdx.x] = threadIdx.x;
      __syncthreads();
      out[threadIdx.x - 32] = s[127 - threadIdx.x];
      if (threadIdx.x >= 64) return;
      __syncthreads();
      out[threadIdx.x - 32] += 1000;
    }"""
    (out,) = run(source, np.zeros(64, "int32"), block=128)
    assert_array_equal(out, np.arange(95, 31, -1) + 1000 * (np.arange(64) < 32))


def test_barriers_count_votes(evaluate, rng):
    x = rng.integers(0, 3, 256, "int32")
    expected = {
        "__syncthreads_count(x)": np.count_nonzero(x),
        "__syncthreads_and(x) != 0": 0,
        "__syncthreads_and(x < 3) != 0": 1,
        "__syncthreads_or(i == 200) != 0": 1,
        "__syncthreads_or(x > 2) != 0": 0,
    }
    for text, row in evaluate(expected, "int32", x=x).items():
        assert_array_equal(row, expected[text], text)


def test_restrict_pointers_carry_values_across_a_barrier(run):
    source = """
    __global__ void k(int* __restrict__ slot, int* __restrict__ out) {
      int before = slot[0];
      __syncthreads();
      slot[(threadIdx.x + 1) % blockDim.x] = 5;
      __syncthreads();
      out[threadIdx.x] = slot[0] - before;
    }"""
    out = run(source, np.ones(64, "int32"), np.zeros(64, "int32"), block=64)[1]
    assert_array_equal(out, 4)


def test_atomics_lose_no_update_across_blocks(run, rng):
    source = """
    __global__ void k(const int* x, int* bins, int* ints, unsigned* words, float* f, double* d,
                      unsigned long long* big) {
      __shared__ int local[16];
      if (threadIdx.x < 16) local[threadIdx.x] = 0;
      __syncthreads();
      int v = x[blockIdx.x * blockDim.x + threadIdx.x];
      atomicAdd_block(&local[v & 15], 1);
      atomicMin(ints, v); atomicMax(ints + 1, v); atomicSub(ints + 2, v); atomicXor(ints + 3, v);
      for (int old = ints[4], seen; (seen = atomicCAS(ints + 4, old, old + 3)) != old;) old = seen;
      atomicAdd(ints + 6, atomicExch(ints + 5, v));
      atomicInc(words, 999); atomicDec(words + 1, 999);
      atomicOr(words + 2, 1u << (v & 7)); atomicAnd(words + 3, ~(1u << (v & 7)));
      atomicAdd(f, 1.0f); atomicAdd(d, 0.5); atomicAdd(big, 1ull << 33);
      __syncthreads();
      if (threadIdx.x < 16) atomicAdd(&bins[threadIdx.x], local[threadIdx.x]);
    }"""
    n = 200 * 128
    x = rng.integers(-1000, 1000, n, "int32")
    start = [np.zeros(16, "i4"), np.zeros(7, "i4"), np.array([0, 0, 0, 0xFFF], "u4")]
    start += [np.zeros(1, dtype) for dtype in ("f4", "f8", "u8")]
    _, bins, ints, words, f, d, big = run(source, x, *start, grid=200, block=128)
    assert_array_equal(bins, np.bincount(x & 15))
    assert ints[:5].tolist() == [x.min(), x.max(), -x.sum(), np.bitwise_xor.reduce(x), 3 * n]
    assert ints[5] + ints[6] == x.sum()
    assert words.tolist() == [n % 1000, -n % 1000, 0xFF, 0xF00]
    assert (f[0], d[0], big[0]) == (n, n / 2, n << 33)


def test_the_last_block_sees_what_the_others_fenced(run, rng):
    source = """
    __device__ unsigned finished = 0;
    __global__ void k(const int* x, volatile int* parts, int* total) {
      parts[blockIdx.x] = 2 * x[blockIdx.x];
      __threadfence();
      if (atomicInc(&finished, gridDim.x) != gridDim.x - 1) return;
      for (int b = 0; b < gridDim.x; ++b) *total += parts[b];
    }"""
    x = rng.integers(0, 100, 3000, "int32")
    assert run(source, x, np.zeros_like(x), np.zeros(1, "int32"), grid=3000)[2] == 2 * x.sum()


@pytest.mark.parametrize(
    "wait",
    ["atomicAdd(&flag, 0)", "atomicCAS(&flag, 1, 1)", "(__nanosleep(100), *(volatile int*)&flag)"],
)
def test_a_thread_can_spin_for_a_later_one_of_its_block(run, wait):
    source = f"""
    __global__ void k(int* out) {{
      __shared__ int flag;
      if (threadIdx.x == 63) flag = 0;
      __syncthreads();
      if (threadIdx.x == 0) for (int i = 0; i < 1000000 && !*out; ++i) *out = {wait};
      if (threadIdx.x == 63) atomicExch(&flag, 1);
    }}"""
    assert run(source, np.zeros(1, "int32"), block=64)[0] == 1


def test_each_thread_keeps_its_local_array_across_a_barrier(run):
    source = """
    __global__ void k(int* out, int n) {
      int local[4096];
      for (int i = 0; i < n; ++i) local[i * 7 % n] = threadIdx.x;
      __syncthreads();
      for (int i = 0; i < n; ++i) out[threadIdx.x] += local[i];
    }"""
    assert_array_equal(run(source, np.zeros(96, "int32"), 4096, block=96)[0], np.arange(96) * 4096)
