// What NVRTC gives every kernel without an #include, for the system compiler.
//
// No C library header is included: they are slow to compile, and declare names such as `index` and
// `select` that a kernel may use. The source is compiled twice. The first build, with
// GA_FIRST_BUILD, is only read, to learn what the source defines.
#pragma once

#define GA_HOST 1
#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
// The oldest architecture of CUDA 13, so that code takes its paths with the least PTX.
#define __CUDA_ARCH__ 750

#ifdef GA_FIRST_BUILD
// An alignment is the one mark that reaches the object file from static functions and templates.
#define __global__ __attribute__((used, aligned(GA_MARK)))
#define __constant__ __attribute__((aligned(GA_MARK)))
#else
#define __global__
#define __constant__
// Other threads write through the same pointer during a barrier, which `restrict` rules out.
#define __restrict__
#define __restrict
#endif

#ifndef GA_FIRST_BUILD
#define __launch_bounds__(...)
#elif defined(__clang__)
#define __launch_bounds__(...) __attribute__((annotate("ga", ::ga::host::first(__VA_ARGS__))))
#else
// The bound becomes that many no-ops before the kernel's symbol.
#define __launch_bounds__(...) \
  __attribute__((              \
      patchable_function_entry(::ga::host::first(__VA_ARGS__), ::ga::host::first(__VA_ARGS__))))
#endif

#define __device__
#define __host__
#define __managed__
#define __grid_constant__
#define __maxnreg__(...)
#define __noinline__  // Empty, because system headers write __attribute__((__noinline__)).
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define __shared__ thread_local  // A block is one OS thread.
#ifndef __clang__
#define __builtin_assume(condition) ((void)0)
#endif
#ifndef NULL
#define NULL __null
#endif

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef long clock_t;

#include <initializer_list>
#include <new>

#include "ga_host_abi.h"
#include "ga_host_traits.h"
#include "ga_host_vectors.h"

#include "ga_host_block.h"

#include "assert.h"
#include "ga_host_atomics.h"
#include "ga_host_bits.h"
#include "ga_host_math.h"
#include "ga_host_warp.h"
#include "ga_tile.h"
