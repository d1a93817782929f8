"""A tiled matrix product, built once as a lazy operation and timed on the device.

python examples/tiled_matmul.py [DEVICE]
"""

import sys

import numpy as np

import gpuactors as ga

SOURCE = r"""
// c[m][n] = a[m][k] * b[k][n]. Each square block walks along k, one pair of tiles at a time.
__global__ void matmul(int m, int k, int n, const float* a, const float* b, float* __restrict__ c,
                       ga::Tile<float> a_tile, ga::Tile<float> b_tile) {
  int side = blockDim.x, x = threadIdx.x, y = threadIdx.y;
  int row = blockIdx.y * side + y, column = blockIdx.x * side + x;
  float sum = 0;
  for (int start = 0; start < k; start += side) {
    a_tile[y * side + x] = row < m && start + x < k ? a[row * k + start + x] : 0;
    b_tile[y * side + x] = column < n && start + y < k ? b[(start + y) * n + column] : 0;
    __syncthreads();
    for (int i = 0; i < side; ++i) sum += a_tile[y * side + i] * b_tile[i * side + x];
    __syncthreads();
  }
  if (row < m && column < n) c[row * n + column] = sum;
}
"""
SIDE = 16


def product(gpu, a, b):
    """An operation whose result is `a @ b`. Nothing runs until it is sent."""
    (m, k), (_, n) = a.shape, b.shape
    c, tile = gpu.empty((m, n), "float32"), ga.TileMem("float32", SIDE * SIDE)
    config = ga.LaunchConfig(grid=(-(-n // SIDE), -(-m // SIDE)), block=(SIDE, SIDE))
    builder = gpu.compile(SOURCE).kernel("matmul").builder().push_args(m, k, n, a, b, c, tile, tile)
    return builder.finalize(config).then(ga.ops.download(c))


def main(device="auto"):
    gpu, random = ga.open(device), np.random.default_rng(0)
    a, b = random.random((200, 150), "float32"), random.random((150, 100), "float32")
    c, seconds = product(gpu, gpu.upload(a), gpu.upload(b)).timed().sync()
    np.testing.assert_allclose(c, a.astype("float64") @ b, rtol=1e-5)
    print(f"{a.shape} @ {b.shape} matches NumPy: {seconds * 1e3:.2f} ms on {gpu.device_id}")


if __name__ == "__main__":
    main(*sys.argv[1:])
