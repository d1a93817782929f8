"""Shuffles, votes and cooperative groups."""

import numpy as np
from numpy.testing import assert_array_equal

GROUPS = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
"""
INDEX = np.arange(64)
LANE = INDEX % 32


def check(results, expected):
    for text, row in results.items():
        assert_array_equal(row, expected[text], text)


def each(width, reduce, values):
    """Reduce runs of `width`, and give every member its run's result."""
    return np.repeat(reduce(values.reshape(-1, width), axis=1), width)


def ballot(width, votes):
    return each(width, np.sum, votes.astype("int64") << INDEX % width)


def test_shuffles_follow_their_width(evaluate, rng):
    x = rng.integers(-(2**60), 2**60, 64)
    expected = {
        "__shfl_sync(~0u, x, 5)": x[INDEX - LANE + 5],
        "__shfl_sync(~0u, x, i + 1, 8)": x[INDEX // 8 * 8 + (INDEX + 1) % 8],
        "__shfl_up_sync(~0u, x, 3)": x[np.where(LANE >= 3, INDEX - 3, INDEX)],
        "__shfl_up_sync(~0u, x, 1, 4)": x[np.where(INDEX % 4, INDEX - 1, INDEX)],
        "__shfl_down_sync(~0u, x, 5, 16)": x[np.where(INDEX % 16 < 11, INDEX + 5, INDEX)],
        "__shfl_xor_sync(~0u, x, 9)": x[INDEX ^ 9],
        "__shfl_xor_sync(~0u, x, 8, 8)": x[INDEX & ~8],
        "2 * __shfl_xor_sync(~0u, i * 0.5f, 1)": INDEX ^ 1,
    }
    check(evaluate(expected, "int64", x=x), expected)


def test_votes_and_matches(evaluate, rng):
    x = rng.integers(0, 4, 64, "int32")
    expected = {
        "__ballot_sync(~0u, x)": ballot(32, x != 0),
        "__any_sync(~0u, i == 40) != 0": INDEX >= 32,
        "__all_sync(~0u, i != 40) != 0": INDEX < 32,
        "__match_any_sync(~0u, x)": [ballot(32, x == x[i])[i] for i in INDEX],
    }
    check(evaluate(expected, "int64", x=x), expected)


def test_halves_of_a_warp_shuffle_apart_under_their_own_masks(run):
    source = """
    __global__ void k(int* out) {
      int v = threadIdx.x;
      if (threadIdx.x < 16) {
        for (int step = 8; step; step /= 2) v += __shfl_xor_sync(0xffff, v, step);
      } else {
        v = __shfl_sync(0xffff0000, v, 31);
      }
      __syncwarp();
      out[threadIdx.x] = v + __shfl_xor_sync(~0u, v, 16) * 1000;
    }"""
    assert run(source, np.zeros(32, "int32"), block=32)[0].tolist() == [31120] * 16 + [120031] * 16


def test_block_reduction_by_shuffles_in_a_2d_block(run, rng):
    source = """
    __device__ int warp_sum(int v) {
      for (int step = warpSize / 2; step; step /= 2) v += __shfl_down_sync(0xffffffff, v, step);
      return v;
    }
    __global__ void k(const int* x, int* sums) {
      __shared__ int parts[32];
      int t = threadIdx.y * blockDim.x + threadIdx.x, v = warp_sum(x[blockIdx.x * 160 + t]);
      if (t % 32 == 0) parts[t / 32] = v;
      __syncthreads();
      if (t < 32) v = warp_sum(t < 5 ? parts[t] : 0);
      if (t == 0) sums[blockIdx.x] = v;
    }"""
    x = rng.integers(0, 1000, (9, 160), "int32")
    assert_array_equal(run(source, x, np.zeros(9, "int32"), grid=9, block=(20, 8))[1], x.sum(1))


def test_tiles(evaluate, rng):
    x = rng.integers(0, 100, 64, "int32")
    head = GROUPS + "#define TILE(n) cg::tiled_partition<n>(cg::this_thread_block())\n"
    scan = x.reshape(-1, 16).cumsum(1).ravel()
    expected = {
        "TILE(8).thread_rank()": INDEX % 8,
        "TILE(8).meta_group_rank()": INDEX // 8,
        "TILE(8).meta_group_size()": 32,
        "TILE(4).shfl(x, 2)": x[INDEX // 4 * 4 + 2],
        "TILE(16).shfl_down(x, 4)": x[np.where(INDEX % 16 < 12, INDEX + 4, INDEX)],
        "TILE(32).shfl_xor(make_int4(0, 0, 0, x), 1).w": x[INDEX ^ 1],
        "TILE(8).ballot(x > 50)": ballot(8, x > 50),
        "TILE(4).any(x > 80) != 0": each(4, np.any, x > 80),
        "cg::reduce(TILE(32), x, cg::plus<int>())": each(32, np.sum, x),
        "cg::reduce(TILE(8), 1.0 * x, cg::greater<double>())": each(8, np.max, x),
        "cg::inclusive_scan(TILE(16), x)": scan,
        "cg::exclusive_scan(TILE(16), x)": scan - x,
        "cg::tiled_partition<4>(TILE(16)).meta_group_rank()": INDEX % 16 // 4,
        "cg::binary_partition(TILE(32), x > 50).size()": np.where(
            x > 50, each(32, np.sum, x > 50), each(32, np.sum, x <= 50)
        ),
    }
    check(evaluate(expected, "int64", head=head, x=x), expected)


def test_one_function_serves_blocks_and_tiles_as_thread_groups(run, rng):
    source = """
    __device__ int sum(cg::thread_group g, int* s, int v) {
      for (int half = g.size() / 2; half; half /= 2) {
        s[g.thread_rank()] = v;
        g.sync();
        if (g.thread_rank() < half) v += s[g.thread_rank() + half];
        cg::sync(g);
      }
      return v;
    }
    __global__ void k(const int* x, int* out) {
      __shared__ int s[64];
      cg::thread_block block = cg::this_thread_block();
      int t = block.thread_rank(), all = sum(block, s, x[t]);
      int part = sum(cg::tiled_partition(block, 16), s + t / 16 * 16, x[t]);
      if (t % 16 == 0) out[t / 16] = part;
      if (t == 0) out[4] = all;
    }"""
    x = rng.integers(0, 100, 64, "int32")
    out = run(GROUPS + source, x, np.zeros(5, "int32"), block=64)[1]
    assert out.tolist() == [*x.reshape(4, 16).sum(1), x.sum()]


def test_coalesced_threads_share_one_atomic(run, rng):
    source = """
    __global__ void k(const int* x, int* kept, int* count) {
      int v = x[blockIdx.x * blockDim.x + threadIdx.x], start = 0;
      if (v <= 0) return;
      auto g = cg::coalesced_threads();
      if (g.thread_rank() == 0) start = atomicAdd(count, g.size());
      kept[g.shfl(start, 0) + g.thread_rank()] = v;
    }"""
    x = rng.integers(-50, 50, 400, "int32")
    _, kept, count = run(GROUPS + source, x, 0 * x, np.zeros(1, "int32"), grid=4, block=100)
    assert sorted(kept[: count[0]]) == sorted(x[x > 0])


def test_a_cooperative_grid_steps_together(run):
    source = """
    __global__ void k(int* a, int* b, int steps) {
      cg::grid_group grid = cg::this_grid();
      int i = grid.thread_rank(), n = grid.size();
      for (int step = 0; step < steps; ++step) {
        b[i] = a[(i + 100) % n] + 1;
        grid.sync();
        a[i] = b[i];
        grid.sync();
      }
    }"""
    a = np.arange(12 * 48, dtype="int32")
    out, _ = run(GROUPS + source, a, 0 * a, 9, grid=(4, 3), block=48, cooperative=True)
    assert_array_equal(out, np.roll(a, -900) + 9)
