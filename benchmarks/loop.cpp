// The C contenders, which peers.py builds and calls through ctypes. It loads the driver first, so
// nothing here is linked against it. Each function returns a CUresult.
#include <cuda.h>
#include <time.h>

#define TRY(call) \
  if (CUresult status = (call)) return status

constexpr int kChain = 64, kMostKernels = 3, kThreads = 256;

struct Chain {
  CUgraph graph;
  CUgraphExec executable;
  CUgraphNode nodes[kChain];
};

struct Lane {
  CUstream stream;
  CUfunction kernels[kMostKernels];
  long long kernel_count, first, a;
  CUdeviceptr x, y;
  void* arguments[4] = {&first, &a, &x, &y};
  // One for each kernel that a chain may start with, so that no node's function ever changes.
  Chain chains[kMostKernels] = {};
};

static CUresult launch(Lane* lane, long long i) {
  lane->a = i + 1;
  return cuLaunchKernel(lane->kernels[i % lane->kernel_count], 1, 1, 1, kThreads, 1, 1, 0,
                        lane->stream, lane->arguments, nullptr);
}

static CUresult launch_chain(Lane* lane, long long start) {
  Chain& chain = lane->chains[start % lane->kernel_count];
  if (!chain.executable) TRY(cuGraphCreate(&chain.graph, 0));
  CUDA_KERNEL_NODE_PARAMS node = {};
  node.gridDimX = node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1;
  node.blockDimX = kThreads;
  node.kernelParams = lane->arguments;
  for (int i = 0; i < kChain; ++i) {
    node.func = lane->kernels[(start + i) % lane->kernel_count];
    lane->a = start + i + 1;
    CUgraphNode* own = &chain.nodes[i];
    TRY(chain.executable
            ? cuGraphExecKernelNodeSetParams(chain.executable, *own, &node)
            : cuGraphAddKernelNode(own, chain.graph, i ? own - 1 : nullptr, i ? 1 : 0, &node));
  }
  if (!chain.executable) TRY(cuGraphInstantiateWithFlags(&chain.executable, chain.graph, 0));
  return cuGraphLaunch(chain.executable, lane->stream);
}

static long long now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

extern "C" {

// It lasts as long as the process.
Lane* new_lane(CUstream stream, CUfunction* kernels, long long count, long long first,
               CUdeviceptr x, CUdeviceptr y) {
  Lane* lane = new Lane{stream, {}, count, first, 0, x, y};
  for (int i = 0; i < count; ++i) lane->kernels[i] = kernels[i];
  return lane;
}

CUresult send_singly(Lane* lane, long long count) {
  for (long long i = 0; i < count; ++i) TRY(launch(lane, i));
  return CUDA_SUCCESS;
}

CUresult send_chained(Lane* lane, long long count) {
  long long i = 0;
  for (; i + kChain <= count; i += kChain) TRY(launch_chain(lane, i));
  for (; i < count; ++i) TRY(launch(lane, i));
  return CUDA_SUCCESS;
}

CUresult round_trips(Lane* lane, long long count, long long* nanoseconds) {
  for (long long i = 0; i < count; ++i) {
    long long start = now();
    TRY(launch(lane, i));
    TRY(cuStreamSynchronize(lane->stream));
    nanoseconds[i] = now() - start;
  }
  return CUDA_SUCCESS;
}
}
