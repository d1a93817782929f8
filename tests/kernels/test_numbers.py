"""Maths, integer intrinsics and 16-bit floats."""

import math
from statistics import NormalDist

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal


@pytest.mark.parametrize(
    ("dtype", "suffix", "tolerance"), [("f4", "f", 1e-5), ("f4", "", 1e-5), ("f8", "", 1e-11)]
)
def test_maths_functions(evaluate, rng, dtype, suffix, tolerance):
    inputs = rng.uniform(0.01, 0.99, (2, 100)).astype(dtype)
    x, y = inputs.astype("f8")
    normal = NormalDist()
    same_name = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh fabs"
    expected = {f"{name}{suffix}(x)": getattr(np, name)(x) for name in same_name.split()}
    for name in ("asin", "acos", "atan", "asinh", "atanh", "erf", "erfc", "lgamma"):
        expected[f"{name}{suffix}(x)"] = [getattr(math, name)(v) for v in x]
    for call, values in {
        "pow(x, y)": x**y,
        "pow(x, 2)": x**2,
        "atan2(x, y)": np.arctan2(x, y),
        "hypot(x, y)": np.hypot(x, y),
        "fmod(x, y)": np.fmod(x, y),
        "fmax(x, y)": np.maximum(x, y),
        "fma(x, y, x)": x * y + x,
        "floor(x * 8)": np.floor(x * 8),
        "ldexp(x, 3)": x * 8,
        "rsqrt(x)": x**-0.5,
        "sinpi(4 * x)": np.sin(4 * np.pi * x),
        "cospi(4 * x)": np.cos(4 * np.pi * x),
        "normcdf(x)": [normal.cdf(v) for v in x],
        "normcdfinv(x)": [normal.inv_cdf(v) for v in x],
        "erfinv(x)": [normal.inv_cdf((v + 1) / 2) / 2**0.5 for v in x],
    }.items():
        expected[call.replace("(", f"{suffix}(", 1)] = values
    expected |= {"abs(-x)": x, "min(x, y)": np.minimum(x, y), "sizeof(sqrt(x))": inputs.itemsize}
    for text, row in evaluate(expected, dtype, x=inputs[0], y=inputs[1]).items():
        assert_allclose(row, expected[text], rtol=tolerance, atol=tolerance, err_msg=text)


def test_fast_maths_and_conversions(evaluate):
    x = np.array([-2.5, -0.75, 0.25, 0.5, 1.5, 3.5], "float32")
    expected = {
        "__expf(x)": np.exp(x),
        "__sinf(x)": np.sin(x),
        "__fdividef(x, 3)": x / 3,
        "__saturatef(x)": x.clip(0, 1),
        "__fmaf_rn(x, x, 1)": x * x + 1,
        "__float2int_rn(x)": np.rint(x),
        "__float2int_rd(x)": np.floor(x),
        "__float2uint_rz(x)": np.trunc(x).clip(0),
        "__float2int_rz(x * 1e20f)": np.where(x > 0, 2**31 - 1, -(2**31)),
        "__int_as_float(__float_as_int(x) ^ 0x80000000)": -x,
        "isnan(sqrtf(x))": x < 0,
    }
    for text, row in evaluate(expected, "float64", x=x).items():
        assert_allclose(row, expected[text], rtol=1e-5, atol=1e-5, err_msg=text)


def test_integer_intrinsics(evaluate, rng):
    x, y = rng.integers(0, 2**32, (2, 50), "uint32")
    x[:3] = 0, 1, 2**32 - 1

    def signed(a):
        return a - (a >> 31 << 32)

    def signed_bytes(a):
        return np.array([a], "u4").view("i1").astype(int)

    models = {
        "__popc(x)": lambda a, b: a.bit_count(),
        "__clz(x)": lambda a, b: 32 - a.bit_length(),
        "__clzll(x)": lambda a, b: 64 - a.bit_length(),
        "__ffs(x)": lambda a, b: (a & -a).bit_length(),
        "__brev(x)": lambda a, b: int(f"{a:032b}"[::-1], 2),
        "__umulhi(x, y)": lambda a, b: a * b >> 32,
        "__mulhi(x, y)": lambda a, b: signed(a) * signed(b) >> 32,
        "__umul64hi(x * 65537ull, y * 65537ull)": lambda a, b: a * b * 65537**2 >> 64,
        "__umul24(x, y)": lambda a, b: (a % 2**24) * (b % 2**24) % 2**32,
        "__funnelshift_l(x, y, 37)": lambda a, b: (b << 32 | a) >> 27 & 2**32 - 1,
        "__byte_perm(x, y, 0x0123)": lambda a, b: int.from_bytes(a.to_bytes(4), "little"),
        "__usad(x, y, 0)": lambda a, b: abs(a - b),
        "__dp4a(int(x), int(y), 1)": lambda a, b: signed_bytes(a) @ signed_bytes(b) + 1,
        "min(x, y)": min,
        "max(int(x), int(y))": lambda a, b: max(signed(a), signed(b)),
        "max(int(x), y)": max,
    }
    for text, row in evaluate(models, "int64", x=x, y=y).items():
        assert row.tolist() == list(map(models[text], x.tolist(), y.tolist())), text


def test_floats_round_to_halves_as_numpy_rounds_them(evaluate):
    exact = np.arange(0x7C00, dtype="uint16").view("float16").astype("float32")
    ties = (exact[1:] + exact[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (0, 1e9)]
    x = np.concatenate([exact, ties, *near, np.array([65519, 65520, 1e30, 1e-30, np.inf], "f4")])
    x = np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        nearest = x.astype("float16")
        down = np.where(nearest > x, np.nextafter(nearest, np.float16(-np.inf)), nearest)
        up = np.where(nearest < x, np.nextafter(nearest, np.float16(np.inf)), nearest)
    expected = {
        "__half2float(__float2half(x))": nearest,
        "__half2float(__float2half_rd(x))": down,
        "__half2float(__float2half_ru(x))": up,
        "__half2float(__float2half_rz(x))": np.where(x > 0, down, up),
    }
    for text, row in evaluate(expected, "float32", head="#include <cuda_fp16.h>", x=x).items():
        assert_array_equal(row, expected[text], text)


def test_half_arithmetic(run, rng):
    source = """
    #include <cuda_fp16.h>
    __global__ void k(const __half* x, half* out, half* count, __half scale) {
      int i = threadIdx.x;
      half a = x[i], b = __shfl_xor_sync(~0u, a, 1);
      out[i] = __hmul(a, scale);
      out[64 + i] = a > b ? a - b : __hmax(-a, b);
      if (i < 32) {
        half2 pair = reinterpret_cast<const half2*>(x)[i];
        reinterpret_cast<half2*>(out + 128)[i] = __hadd2(pair, __floats2half2_rn(1, 2));
      }
      atomicAdd(count, __float2half(1));
    }"""
    x = rng.normal(size=64).astype("float16")
    b = x[np.arange(64) ^ 1]
    _, out, count = run(source, x, np.zeros((3, 64), "f2"), np.zeros(2, "f2"), 1.5, block=64)
    assert_array_equal(out[0], x * np.float16(1.5))
    assert_array_equal(out[1], np.where(x > b, x - b, np.maximum(-x, b)))
    assert_array_equal(out[2], x + np.tile(np.array([1, 2], "f2"), 32))
    assert count.tolist() == [64, 0]


def test_bfloat16_rounds_to_nearest_even(evaluate, rng):
    def rounded(values):
        bits = values.view("uint32")
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("float32")

    x = np.concatenate([rng.normal(size=200), [1 + 2**-8, 1 + 3 * 2**-8, 0]]).astype("float32")
    expected = {
        "__bfloat162float(__float2bfloat16(x))": rounded(x),
        "float(__nv_bfloat16(x) * __nv_bfloat16(3.0f))": rounded(rounded(x) * np.float32(3)),
        "__bfloat1622float2(__floats2bfloat162_rn(0, x)).y": rounded(x),
    }
    for text, row in evaluate(expected, "float32", head="#include <cuda_bf16.h>", x=x).items():
        assert_array_equal(row, expected[text], text)
