// A whole program with templates and CUB, on the device and from the host.
#include <cstdio>
#include <cub/block/block_reduce.cuh>
#include <cub/device/device_reduce.cuh>

namespace rows {

template <class T, int Threads>
__global__ void sums(const T* __restrict__ matrix, int columns, T* __restrict__ out) {
  using Reduce = cub::BlockReduce<T, Threads>;
  __shared__ typename Reduce::TempStorage storage;
  T own = 0;
  for (int c = threadIdx.x; c < columns; c += Threads) own += matrix[blockIdx.x * columns + c];
  const T total = Reduce(storage).Sum(own);
  if (threadIdx.x == 0) out[blockIdx.x] = total;
}

}  // namespace rows

int main() {
  int *matrix, *out;
  cudaMalloc(&matrix, 64 * 64 * sizeof(int));
  cudaMalloc(&out, 65 * sizeof(int));
  rows::sums<int, 128><<<64, 128>>>(matrix, 64, out);
  size_t bytes = 0;
  cub::DeviceReduce::Sum(nullptr, bytes, out, out + 64, 64);
  std::printf("%zu bytes of scratch\n", bytes);
}
