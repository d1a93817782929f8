// NVRTC has built in what kernels use of <stdio.h>.
#pragma once
