#pragma once

#define GA_ONE __half
#define GA_ONE_RAW __half_raw
#define GA_TWO __half2
#define GA_NAME(before, after) before##half##after
#define GA_FORMAT ga::host::Float16<10>
#include "ga_host_float16_api.h"

typedef __half half;
typedef __half2 half2;

inline __half2 __half2half2(__half a) { return {a, a}; }

#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7fff)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_ZERO_FP16 __ushort_as_half(0)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
