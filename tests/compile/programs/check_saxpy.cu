// A whole program: a kernel, checked against cuBLAS by its own main.
#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <iostream>
#include <stdexcept>
#include <vector>

#define CHECK(call) \
  if ((call) != 0) throw std::runtime_error(#call)

__constant__ float bias[2] = {0.f, 0.f};

__global__ void saxpy(uint n, float a, const float* __restrict__ x, float* __restrict__ y) {
  const uint i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = fminf(a * x[i] + y[i] + bias[i % 2], INFINITY);
}

int main() {
  const std::vector<float> ones(1024, 1.f);
  float *x, *y, total;
  for (float** p : {&x, &y}) {
    CHECK(cudaMalloc(p, ones.size() * sizeof(float)));
    CHECK(cudaMemcpy(*p, ones.data(), ones.size() * sizeof(float), cudaMemcpyHostToDevice));
  }
  saxpy<<<4, 256>>>(ones.size(), 2.f, x, y);
  cublasHandle_t cublas;
  CHECK(cublasCreate(&cublas));
  CHECK(cublasSasum(cublas, ones.size(), y, 1, &total));
  std::cout << "sum " << total << std::endl;
  return total != 3 * ones.size();
}
