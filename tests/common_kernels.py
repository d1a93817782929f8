"""Kernels that several test files launch."""

SOURCE = r"""
#define EACH(i, n) \
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += gridDim.x * blockDim.x)

extern "C" __global__ void saxpy(int n, float a, const float* x, float* y) {
  EACH(i, n) y[i] += a * x[i];
}
extern "C" __global__ void put(int n, int value, int* out) { EACH(i, n) out[i] = value; }
extern "C" __global__ void add(int n, int value, int* out) { EACH(i, n) out[i] += value; }

__device__ void spin(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}
// Reads and writes late, so that work that fails to wait for it is caught.
extern "C" __global__ void slow_mix(long long cycles, int n, unsigned k, const unsigned* x,
                                    unsigned* y) {
  if (threadIdx.x == 0) spin(cycles);
  __syncthreads();
  EACH(i, n) y[i] = y[i] * 31u + x[i] + k;
}
extern "C" __global__ void slow_copy(long long cycles, int n, const float* x, float* y) {
  if (threadIdx.x == 0) spin(cycles);
  __syncthreads();
  EACH(i, n) y[i] = x[i];
}
extern "C" __global__ void trap_if(int bad) { if (bad) __trap(); }
"""
ONE = {"grid": 1, "block": 32}
MILLISECOND = 2_000_000  # Of clock64, roughly.


class Kernels:
    def __init__(self, gpu):
        self._module = gpu.compile(SOURCE)

    def __getattr__(self, name):
        return self._module.kernel(name)
