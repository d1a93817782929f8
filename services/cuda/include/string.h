// NVRTC has built in what kernels use of <string.h>.
#pragma once
