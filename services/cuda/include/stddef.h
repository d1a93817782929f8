// NVRTC has no standard library; this is the part of <stddef.h> that kernels use.
#pragma once

// Up to CUDA 12.8 libcu++ defines its own, which is not a constant expression. It does so once,
// so it is made to go first.
#if __has_include(<cuda/std/__cuda/cstddef_prelude.h>) || \
    __has_include(<cuda/std/detail/libcxx/include/__cuda/cstddef_prelude.h>)
#include <cuda/std/cstddef>
#endif
#undef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
