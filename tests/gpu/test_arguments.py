import ctypes
import math
import struct

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpuactors as ga
from common_kernels import ONE
from support import refused

NUMBERS = {
    **{"bool": "bool", "signed char": "int8", "unsigned char": "uint8", "short": "int16"},
    **{"unsigned short": "uint16", "int": "int32", "unsigned": "uint32", "long long": "int64"},
    **{"unsigned long long": "uint64", "float": "float32", "double": "float64"},
}
MANY = ", ".join(f"{'char' if i % 3 else 'double'} a{i}" for i in range(40))
SOURCE = f"""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
template <class T> __global__ void echo(T value, T* out) {{ *out = value; }}
typedef float real;
#define INDEX unsigned short
namespace outer {{ __global__ void disguised(INDEX n, real a, real* out) {{ *out = n * a; }} }}
struct Particle {{ char tag; double mass; float where[3]; }};
struct Span {{ int* data; int n; }};
struct Pair {{ float low, high; }};
__global__ void weigh(Particle p, double* out) {{ *out = p.tag + p.mass + p.where[2]; }}
__global__ void weigh_all(const Particle* p, double* out) {{ *out = p[1].mass; }}
__global__ void width(Pair p, float* out) {{ *out = p.high - p.low; }}
__global__ void count(Span s) {{ for (int i = 0; i < s.n; ++i) s.data[i] = i; }}
__global__ void halves(__half h, __nv_bfloat16 b, float* out) {{
  out[0] = __half2float(h), out[1] = __bfloat162float(b);
}}
__global__ void vectors(char c, float4 v, const float4* p, float* out) {{ *out = c + v.w + p->y; }}
__global__ void many({MANY}, double* out) {{ {" ".join(f"out[{i}] = a{i};" for i in range(40))} }}
__global__ void is_null(const void* p, bool* out) {{ *out = !p; }}
__global__ void apart(const int* __restrict__ a, const int* b, int* out) {{ *out = *a + *b; }}
__global__ void follow(int* const* rows) {{ *rows[1] = 9; }}
__global__ void twin(int* out) {{ *out = 1; }}
__global__ void twin(float* out) {{ *out = 2; }}
__global__ void nothing() {{}}
__constant__ int scale[2];
__device__ int calls = 5;
__global__ void use_globals(int* out) {{ *out = scale[1] * ++calls; }}
"""
PARTICLE = np.dtype([("tag", "i1"), ("mass", "f8"), ("where", "f4", 3)], align=True)
SINGLE = {"grid": 1, "block": 1}


class Particle(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_byte), ("mass", ctypes.c_double), ("where", ctypes.c_float * 3))


@pytest.fixture
def module(gpu):
    return gpu.compile(SOURCE, instantiate=[f"echo<{name}>" for name in NUMBERS])


@pytest.fixture
def run(gpu, module):
    def run(name, *args, dtype, count=1):
        out = gpu.zeros(count, dtype)
        module.kernel(name).launch(*args, out, **SINGLE)
        return out.download().result().tolist()

    return run


def test_integers_pass_up_to_their_limits_and_no_further(run):
    for name, dtype in NUMBERS.items():
        if np.dtype(dtype).kind in "iu":
            least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
            for value in least, most, np.dtype(dtype).type(most), np.int64(7), True:
                assert run(f"echo<{name}>", value, dtype=dtype) == [value]
            for value in least - 1, most + 1:
                with refused("E1002", "value", str(value), str(most)):
                    run(f"echo<{name}>", value, dtype=dtype)


VALUES = st.one_of(
    st.integers(-(2**65), 2**65),
    st.integers(-300, 2**24 + 2),
    st.floats(),
    st.booleans(),
    st.floats(width=32).map(np.float32),
    st.integers(0, 2**64 - 1).map(np.uint64),
    st.integers(-128, 127).map(np.int8),
)


@settings(
    derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
@given(name=st.sampled_from(list(NUMBERS)), value=VALUES)
def test_numbers_are_packed_as_struct_packs_them(gpu, module, name, value):
    dtype = np.dtype(NUMBERS[name])
    kernel, out = module.kernel(f"echo<{name}>"), gpu.zeros(1, dtype)

    def expected():
        if dtype.kind != "f" and isinstance(value, float | np.floating):
            return "E1003"
        if dtype.kind == "b" and value not in (0, 1):
            return "E1002"
        try:
            code = "qQ"[dtype.kind == "u"] if dtype.char in "lL" else dtype.char
            return struct.pack(f"<{code}", float(value) if dtype.kind == "f" else int(value))
        except (struct.error, OverflowError):
            return "E1002"

    def packed():
        try:
            kernel.launch(value, out, **SINGLE)
        except ga.LaunchError as error:
            return error.code
        return out.download().result().tobytes()

    assert packed() == expected()


def test_numbers_take_the_declared_type_through_typedefs_and_macros(run, module):
    assert module.kernel("disguised").signature == (
        "outer::disguised(unsigned short n, float a, float* out)"
    )
    for a in 5.0, 5, np.float64(5), np.float16(5), np.array(5.0), ctypes.c_double(5):
        assert run("outer::disguised", 7, a, dtype="float32") == [35]
    assert run("echo<float>", math.inf, dtype="float32") == [math.inf]


def test_half_types_round_once_to_nearest(run):
    just_over_a_tie = 1 + 2**-8 + 2**-30
    assert run("halves", 0.1, just_over_a_tie, dtype="float32", count=2) == [
        float(np.float16(0.1)),
        1 + 2**-7,
    ]


def test_values_of_the_wrong_sort_are_refused(run):
    for value in 7.0, np.float32(7), "7", None, 1j, [7]:
        with refused("E1003", "echo<int>", "argument 1, value", "int"):
            run("echo<int>", value, dtype="int32")
    with refused("E1002", "infinity"):
        run("echo<float>", 1e39, dtype="float32")
    with refused("E1002"):
        run("halves", 1e5, 0, dtype="float32", count=2)
    with refused("E1002"):
        run("echo<bool>", 2, dtype="bool")


@pytest.mark.parametrize(
    "particle",
    [
        np.array((1, 20.0, (0, 0, 300)), PARTICLE),
        np.array([(1, 20.0, (0, 0, 300))], PARTICLE)[0],
        Particle(1, 20.0, (0, 0, 300)),
        (1, 20, [0, 0, 300]),
        {"mass": 20, "tag": 1, "where": np.array([0, 0, 300])},
    ],
    ids=["array", "record", "ctypes", "tuple", "dict"],
)
def test_structs_pass_by_value(run, particle):
    assert run("weigh", particle, dtype="float64") == [321]


def test_structs_of_another_layout_are_refused(gpu, run):
    packed = np.zeros((), [("tag", "i1"), ("mass", "f8"), ("where", "f4", 3)])
    integer_mass = np.zeros((), np.dtype([("t", "i1"), ("m", "i8"), ("w", "f4", 3)], align=True))
    for wrong in packed, integer_mass:
        with refused("E1004", "Particle", "32 bytes"):
            run("weigh", wrong, dtype="float64")
    with refused("E1004"):
        run("width", np.zeros((), [("high", "f4"), ("low", "f4")]), dtype="float32")
    with refused("E1003", "3 members"):
        run("weigh", (1, 2), dtype="float64")
    with refused("E1002", "member tag"):
        run("weigh", (999, 0, (0, 0, 0)), dtype="float64")
    records = np.array([(0, 0, 0), (0, 4.5, 0)], PARTICLE)
    assert run("weigh_all", gpu.upload(records), dtype="float64") == [4.5]
    with refused("E1004"):
        run("weigh_all", gpu.zeros(8, "float64"), dtype="float64")


def test_pointers_inside_structs_and_buffers_are_ordered(gpu, module):
    data = gpu.zeros(3, "int32")
    module.kernel("count").launch((data, 2), **SINGLE)
    assert data.download().result().tolist() == [0, 1, 0]
    span = np.array((data.address, 3), np.dtype([("data", "u8"), ("n", "i4")], align=True))
    module.kernel("count").launch(span, **SINGLE)
    module.kernel("follow").launch(gpu.upload([0, data.address], "uint64"), **SINGLE)
    assert data.download().result().tolist() == [9, 1, 2]


def test_vectors_pass_by_value_and_over_plain_floats(gpu, run):
    floats = gpu.upload(np.arange(8, dtype="float32"))
    for v in (0, 0, 0, 20), np.array([0, 0, 0, 20], "float32"):
        assert run("vectors", 100, v, floats[4:], dtype="float32") == [125]
    with refused("E1007", "argument 3, p", "4 bytes", "16"):
        run("vectors", 0, (0, 0, 0, 0), floats[1:], dtype="float32")


def test_forty_arguments_and_none(run, module):
    assert run("many", *range(40), dtype="float64", count=40) == list(range(40))
    assert module.kernel("nothing").launch(**SINGLE).result() is None


def test_null_raw_and_viewed_pointers_are_the_ways_round(gpu, run):
    bits = gpu.upload(np.float32([1, 0]))
    assert run("is_null", None, dtype="bool") == [True]
    assert run("is_null", bits, dtype="bool") == [False]
    raw = ga.RawPointer(bits.address + 4)
    assert run("apart", bits.view("int32"), raw, dtype="int32") == [0x3F800000]
    with pytest.raises(ValueError, match="address"):
        ga.RawPointer(-1)


def test_wrong_buffers_are_refused_before_anything_is_queued(gpu, kernels):
    x, saxpy = gpu.zeros(4, "float32"), kernels.saxpy
    gone = gpu.zeros(4, "float32")
    gone.free()
    for code, words, wrong in [
        ("E1004", ["float64 buffer", "as float32", "const double*"], gpu.zeros(4, "float64")),
        ("E1005", ["NumPy", "gpu.upload"], np.zeros(4, "float32")),
        ("E1005", ["4096", "RawPointer"], 4096),
        ("E1005", ["list"], [1.0]),
        ("E1007", ["1 bytes"], gpu.zeros(9, "uint8")[1:].view("float32")),
        ("E1008", ["freed"], gone),
        ("E1009", ["host:7", str(gpu.device_id)], ga.open("host:7").zeros(4, "float32")),
    ]:
        with refused(code, saxpy.signature, "argument 3, x", *words):
            saxpy.launch(4, 1.0, wrong, x, **ONE)
    for args in (4, 1.0, x), (4, 1.0, x, x, x):
        with refused("E1001", "takes 4", f"given {len(args)}"):
            saxpy.launch(*args, **ONE)
    with pytest.raises(TypeError, match=r"Kernel.launch.*block"):
        saxpy.launch(4, 1.0, x, x, grid=1)
    gpu.fence().result()
    assert gpu.stats().launches == 0


def test_restrict_forbids_only_overlaps_that_are_written(gpu, module):
    apart, data = module.kernel("apart"), gpu.upload([1, 2, 0], "int32")
    apart.launch(data[:2], data[:2], data[2:], **SINGLE)
    apart.launch(data[:1], data[1:], data[1:2], **SINGLE)
    assert data.download().result().tolist() == [1, 3, 2]
    with refused("E1010", "argument 3, out", "argument 1, a"):
        apart.launch(data[:2], data, data[1:], **SINGLE)


def test_kernels_are_found_by_name_or_told_apart(gpu, module):
    with refused("E1024", "'missing'", "weigh", "instantiate"):
        module.kernel("missing")
    with refused("E1024", "twin(int* out)", "twin(float* out)"):
        module.kernel("twin")
    out = gpu.zeros(1, "float32")
    module.kernel("twin", "float*").launch(out, **SINGLE)
    assert out.download().result().tolist() == [2]
    with refused("E1016"):
        module.kernel("nothing", "int n")


def test_globals_are_buffers_in_order_with_launches(module, run):
    module.variable("scale").write([0, 10])
    assert run("use_globals", dtype="int32") == [60]
    assert module.variable("calls").download().result() == 6
    with refused("E1024", "scale"):
        module.variable("nothing")


def test_a_kernel_outlives_its_module_and_dropped_code_is_unloaded(gpu):
    source = "__global__ void one(int* out) { *out += 1; }"
    out = gpu.zeros(1, "int32")
    for _ in range(10):
        kernel = gpu.compile(source).kernel("one")
        ga.join_all([kernel.launch(out, **SINGLE) for _ in range(100)]).result()
    assert out.download().result().tolist() == [1000]
    assert len(gpu._context.libraries) < 10


def test_macros_may_have_any_name_and_pointers_may_point_to_restrict_ones(gpu):
    source = "__global__ void k(T* __restrict__* rows, T* out) { *out = rows ? 0 : V; }"
    out = gpu.zeros(1, "float32")
    gpu.compile(source, options=["-DT=float", "-DV=3"]).kernel("k").launch(None, out, **SINGLE)
    assert out.download().result().tolist() == [3]


GLOBALS = """
__device__ int* target;
__device__ int first, second;
__global__ void store(int value) {
  for (long long start = clock64(); clock64() - start < 10000000;) {}
  *target = value;
}
"""


def test_a_pointer_in_a_variable_is_ordered(device):
    gpu = ga.open(device, streams="round_robin")
    module, out = gpu.compile(GLOBALS), gpu.zeros(1, "int32")
    module.variable("target").fill(out.address)
    module.kernel("store").launch(7, **SINGLE)
    assert out.download().result().tolist() == [7]


def test_a_variable_is_neither_freed_nor_lent_and_has_its_own_poison(gpu):
    module = gpu.compile(GLOBALS)
    first, second = module.variable("first"), module.variable("second")
    with pytest.raises(TypeError, match="variable"):
        first.free()
    with pytest.raises(BufferError, match="copy_to"):
        first.__dlpack__()
    gpu.empty(gpu.memory, "int32")[0].copy_to(first)
    second.fill(0)
    with pytest.raises(ga.OutOfMemoryError):
        first.download().result()
    first.fill(3)
    assert first.download().result() == 3


def test_members_in_another_order_are_refused_at_any_depth(gpu):
    source = "struct P { float x, y; }; struct S { P p[2]; }; __global__ void k(S s) {}"
    kernel = gpu.compile(source).kernel("k")

    class Swapped(ctypes.Structure):
        _fields_ = (("y", ctypes.c_float), ("x", ctypes.c_float))

    class Outer(ctypes.Structure):
        _fields_ = (("p", Swapped * 2),)

    for value in Outer(), np.zeros((), [("p", [("y", "f4"), ("x", "f4")], 2)]):
        with refused("E1004"):
            kernel.launch(value, **ONE)
