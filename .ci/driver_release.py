"""Print the newest CUDA release, 12 or 13, that the NVIDIA driver runs; nothing without one."""

import contextlib
import ctypes

with contextlib.suppress(OSError):
    version = ctypes.c_int()
    if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0 and version.value:
        print(13 if version.value >= 13000 else 12)
