// Names that nvcc gives every source through cuda_runtime.h, and NVRTC does not.
#pragma once

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include <cmath>

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
