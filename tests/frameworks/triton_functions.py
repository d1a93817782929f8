"""The Triton functions that test_triton.py launches."""

import triton
import triton.language as tl

OFFSET = tl.constexpr(5)


@triton.jit
def add(x: tl.const, y, out, n, stride=1, BLOCK: tl.constexpr = 512):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    total = tl.load(x + i * stride, mask=inside)
    if y is not None:
        total += tl.load(y + i, mask=inside)
    tl.store(out + i, total, mask=inside)


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * columns + column, column < columns
    row = tl.load(x + at, mask=inside, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), mask=inside)


@triton.jit
def matmul(a, b, c, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit(do_not_specialize=["plain"], do_not_specialize_on_alignment=["loose"])
def store_sum(out, value, plain, loose, wide: tl.int64, KIND: tl.constexpr):
    tl.store(out, value + plain + loose + wide + OFFSET)


@triton.jit
def follow(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


@triton.jit
def describe(x):
    tiles = tl.make_tensor_descriptor(x, [64, 64], [64, 1], [32, 32])
    tiles.store([0, 0], tiles.load([32, 32]))
