// The kernels of the ordinary steps. Each is given its factor in another form, and adds that
// multiple of x to y, so a lost, repeated or stale launch shows in the result.
using Long = long long;
#define KERNEL extern "C" __global__ void

struct Factor {
  int whole;
  float scale;
  Long offset;
};

__device__ inline void update(Long n, Long a, const Long* x, Long* y) {
  if (threadIdx.x < n) y[threadIdx.x] += a * x[threadIdx.x];
}

KERNEL add(Long n, Long a, const Long* x, Long* y) { update(n, a, x, y); }

KERNEL by_int(Long n, int a, const Long* x, Long* y) { update(n, a, x, y); }

KERNEL by_vector(Long n, int2 a, const Long* x, Long* y) { update(n, a.x - a.y, x, y); }

KERNEL by_struct(Long n, Factor a, const Long* x, Long* y) {
  update(n, a.whole * Long(a.scale) + a.offset, x, y);
}

KERNEL with_optional(Long n, Long a, const Long* extra, const Long* x, Long* y) {
  update(n, extra ? a + *extra : a, x, y);
}

// `out` is written without being read, so it may be new memory.
KERNEL add_into(Long n, Long a, const Long* x, const Long* y, Long* out) {
  if (threadIdx.x < n) out[threadIdx.x] = y[threadIdx.x] + a * x[threadIdx.x];
}

KERNEL add_both(Long n, Long a, const Long* x, const Long* y, Long* out) {
  if (threadIdx.x < n) out[threadIdx.x] += y[threadIdx.x] + a * x[threadIdx.x];
}

#define PLUS(k) \
  KERNEL plus_##k(Long n, Long a, const Long* x, Long* y) { update(n, a + k, x, y); }
// clang-format off
PLUS(0) PLUS(1) PLUS(2) PLUS(3) PLUS(4) PLUS(5) PLUS(6) PLUS(7) PLUS(8) PLUS(9) PLUS(10) PLUS(11)
// clang-format on

#ifdef WITH_HALVES
#include <cuda_fp16.h>
    KERNEL by_half(Long n, __half a, const Long* x, Long* y) {
  update(n, Long(__half2float(a)), x, y);
}
#endif

#ifdef WITH_TILES
KERNEL through_shared(Long n, Long a, ga::Tile<Long> tile, const Long* x, Long* y) {
#else
    KERNEL through_shared(Long n, Long a, const Long* x, Long* y) {
  extern __shared__ Long tile[];
#endif
  tile[threadIdx.x] = x[threadIdx.x];
  update(n, a, &tile[0], y);
}
