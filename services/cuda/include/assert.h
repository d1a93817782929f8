// NVRTC has built in what kernels use of <assert.h>.
#pragma once
