import platform

import pytest

import gpuactors as ga
from support import run_python

LOCALS = """__global__ void hungry(int* out) {
  volatile int a[COUNT];
  for (int i = 0; i < COUNT; i++) a[i] = i + threadIdx.x;
  BARRIER;
  out[threadIdx.x] = a[COUNT - 1] - a[0] + a[threadIdx.x];
}"""
GROWING = """
__device__ __noinline__ int descend(int n) {
  volatile int a[16];
  a[0] = n;
  if (n == 0) { BARRIER; return 0; }
  return descend(n - 1) + a[0] - n + 1;
}
__device__ __noinline__ int stride(int n) {
  volatile char a[200000];
  a[0] = 1;
  BARRIER;
  return n == 0 ? 0 : stride(n - 1) + a[0];
}
__global__ void recursion(int n, int* out) { BARRIER; out[threadIdx.x] = descend(n); }
__global__ void frames(int n, int* out) { BARRIER; out[threadIdx.x] = stride(n); }
__global__ void allocation(int n, int* out) {
  BARRIER;
  volatile int* a = (int*)alloca(n * sizeof(int));
  a[0] = n;
  BARRIER;
  out[threadIdx.x] = a[0];
}
__global__ void array(int n, int* out) {
  BARRIER;
  volatile int a[n];
  a[0] = n;
  BARRIER;
  out[threadIdx.x] = a[0];
}
"""
barriers = pytest.mark.parametrize("barrier", ["-DBARRIER=", "-DBARRIER=__syncthreads()"])


@barriers
def test_locals_up_to_cudas_limit_work(host, barrier):
    count, out = 512 * 1024 // 4, host.zeros(40, "int32")
    kernel = host.compile(LOCALS, options=[barrier, f"-DCOUNT={count}"]).kernel("hungry")
    kernel.launch(out, grid=1, block=40)
    assert out.download().result().tolist() == [count - 1 + 2 * n for n in range(40)]


@pytest.mark.parametrize("count", [153_600, 1 << 30])
def test_locals_past_it_do_not_compile(host, count):
    with pytest.raises(ga.CompileError, match=r"hungry\S* in kernel\.cu needs \d+ bytes"):
        host.compile(LOCALS, options=["-DBARRIER=__syncthreads()", f"-DCOUNT={count}"])


@barriers
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 checks as it runs")
def test_a_stack_that_grows_too_far_faults_the_device_and_spares_the_process(barrier):
    program = """
        import sys, gpuactors as ga
        cases = [("recursion", 2000, 10**7), ("frames", 1, 3), ("allocation", 130_000, 150_000),
                 ("allocation", 1, -10**6), ("array", 130_000, 150_000)]
        for index, (name, fits, overflows) in enumerate(cases):
            gpu = ga.open(f"host:{index}")
            kernel = gpu.compile(sys.argv[1], options=[sys.argv[2]]).kernel(name)
            out = gpu.zeros(40, "int32")
            kernel.launch(fits, out, grid=1, block=40)
            assert out.download().result().tolist() == [fits] * 40
            try:
                kernel.launch(overflows, out, grid=8, block=40).result()
            except ga.DeviceFaultError as error:
                assert "stack overflow" in str(error) and name in str(error), error
            else:
                raise AssertionError(name)
    """
    run_python(program, GROWING, barrier)
