// NVRTC has no standard library; this is the part of <stddef.h> that kernels use.
#pragma once

// libcu++'s own is not a constant expression.
#undef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
