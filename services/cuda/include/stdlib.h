// NVRTC has built in what kernels use of <stdlib.h>.
#pragma once
