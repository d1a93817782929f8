#pragma once

#include "cuda_fp16.h"

#define GA_ONE __nv_bfloat16
#define GA_ONE_RAW __nv_bfloat16_raw
#define GA_TWO __nv_bfloat162
#define GA_NAME(before, after) before##bfloat16##after
#define GA_FORMAT ga::host::Float16<7>
#include "ga_host_float16_api.h"

typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;

inline __nv_bfloat162 __bfloat162bfloat162(__nv_bfloat16 a) { return {a, a}; }

#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7f80)
#define CUDART_NAN_BF16 __ushort_as_bfloat16(0x7fff)
#define CUDART_MAX_NORMAL_BF16 __ushort_as_bfloat16(0x7f7f)
#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3f80)
