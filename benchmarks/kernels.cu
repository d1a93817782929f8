// Every contender's work. Each kernel leaves y a multiple of x that depends on every
// argument it was given, so a lost, repeated or stale launch shows in the result.
using Word = unsigned long long;  // Sums may wrap.

__device__ inline void update(long long n, Word keep, Word a, const long long* x, long long* y) {
  if (threadIdx.x < n) y[threadIdx.x] = keep * y[threadIdx.x] + a * x[threadIdx.x];
}

extern "C" __global__ void add(long long n, long long a, const long long* x, long long* y) {
  update(n, 1, a, x, y);
}

extern "C" __global__ void flip(long long n, long long a, const long long* x, long long* y) {
  update(n, -Word(1), a, x, y);
}

extern "C" __global__ void triple(long long n, long long a, const long long* x, long long* y) {
  update(n, 3, a, x, y);
}

__device__ inline long long nanoseconds() {
#ifndef GA_HOST
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#else
  return clock64();  // On the host it counts nanoseconds.
#endif
}

// `add`, after a wait by the wall clock, so that it lasts as long at any clock speed.
extern "C" __global__ void slow(long long nanos, long long a, const long long* x, long long* y) {
  if (threadIdx.x == 0) {
    for (long long start = nanoseconds(); nanoseconds() - start < nanos;) {
    }
  }
  if (blockIdx.x == 0) update(blockDim.x, 1, a, x, y);
}
