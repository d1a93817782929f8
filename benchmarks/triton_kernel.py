"""`add` of kernels.cu, for Triton."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["a"])
def add(n, a, x, y, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    inside = i < n
    tl.store(y + i, tl.load(y + i, mask=inside) + a * tl.load(x + i, mask=inside), mask=inside)
