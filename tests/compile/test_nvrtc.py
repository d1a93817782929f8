import struct

import pytest

from gpuactors.actors import CompileError
from gpuactors.services.compiler._declared import declared_signature
from gpuactors.services.compiler._source import Source
from gpuactors.services.cuda import _compiler, _toolkit
from gpuactors.services.cuda._compiler import compile_source
from gpuactors.services.cuda._nvrtc import SHIMS, run_nvrtc
from gpuactors.services.cuda._ptx import may_write_globals
from gpuactors.services.cuda._toolkit import header_dirs

C_HEADERS = """cuda_runtime.h device_launch_parameters.h stdint.h cstdint stdio.h cstdio
    math.h cmath assert.h cassert float.h cfloat limits.h climits stddef.h cstddef stdlib.h cstdlib
    string.h cstring algorithm cuda_fp16.h cuda_bf16.h""".split()  # noqa: SIM905
CCCL_HEADERS = ["cooperative_groups.h", "cuda/std/cstdint", "limits", "type_traits", "array"]
REAL_KERNEL = """
    static_assert(INT_MAX == INT32_MAX && UINT64_MAX == ~0ull && FLT_EPSILON == 0x1p-23f, "");
    struct Pair { int a; double b; };
    static_assert(offsetof(Pair, b) == 8, "");
    __global__ void k(std::uint8_t n, int64_t m, float* __restrict__ x, __half* h) {
      assert(n > 0);
      std::printf("%d", n);
      x[0] = std::max(std::sqrt(x[1]), -INFINITY) + sinf(M_PI * m) + std::abs(x[2]) + NAN;
      h[0] = __float2half(std::isnan(x[0]) ? FLT_MAX : HUGE_VAL);
    """


def includes(headers):
    return "".join(f"#include <{header}>\n" for header in headers)


def test_the_usual_includes_work(nvrtc):
    image = nvrtc(includes(["cuda.h", *C_HEADERS]) + REAL_KERNEL + "}")
    assert image.code.startswith(b"\x7fELF")
    assert str(image.kernels[0]) == (
        "k(unsigned char n, long long m, float* __restrict__ x, __half* h)"
    )
    assert not image.writes_globals


@pytest.mark.parametrize("headers", [C_HEADERS + CCCL_HEADERS, CCCL_HEADERS + C_HEADERS])
def test_they_work_beside_cuda_std_and_cooperative_groups(nvrtc, headers):
    if not any((folder / "cuda/std").is_dir() for folder in header_dirs()):
        pytest.skip("the CCCL headers are not installed")
    rest = "cooperative_groups::this_grid().sync(); x[1] = std::numeric_limits<float>::max(); }"
    image = nvrtc(includes(headers) + REAL_KERNEL + rest)
    assert image.kernels[0].parameters[2].restrict
    assert (image.variables, image.writes_globals) == ((), False)


def test_a_tile_works_like_an_array(nvrtc):
    text = """__global__ void k(ga::Tile<int> t, int* sum) {
        t[threadIdx.x] = t.size(); __syncthreads(); for (int v : t) *sum += v + *t.data(); }"""
    assert not nvrtc(text).writes_globals
    assert "ld.shared" in run_nvrtc(Source.of(text), ["-arch=compute_90"]).ptx


def test_instances_are_keyed_as_they_were_written(nvrtc):
    text = "namespace ns { template <class T> __global__ void k(T*) {} }"
    image = nvrtc(text, instantiate=["ns::k< unsigned >", "ns::k<float>"])
    names = {kernel.symbol: kernel.name for kernel in image.kernels}
    assert {written: names[symbol] for written, symbol in image.aliases} == {
        "ns::k< unsigned >": "ns::k<unsigned int>",
        "ns::k<float>": "ns::k<float>",
    }


def test_options_reach_the_compiler(nvrtc):
    for real in ("float", "double"):
        options = [f"-DREAL={real}", "-O3", "-lineinfo", "--use_fast_math", "-arch=sm_90a"]
        image = nvrtc("__global__ void k(REAL x) {}", options=options)
        assert str(image.kernels[0]) == f"k({real} x)"


def test_helpers_need_no_device_mark(nvrtc):
    image = nvrtc("""
        constexpr float weights[] = {1, 2};
        inline float twice(float x) { return 2 * x; }
        __global__ void k(float* x) { *x = twice(weights[threadIdx.x]); }
    """)
    assert (str(image.kernels[0]), image.writes_globals) == ("k(float* x)", False)


@pytest.mark.parametrize(
    "text",
    [
        """__device__ void absent(); __device__ __forceinline__ void f(int n) { if (n) absent(); }
        __global__ void k(int* x) { f(0); }""",
        """__device__ constexpr int get(const int* __restrict__ p) { return *p; }
        constexpr int one = 1; static_assert(get(&one), ""); __global__ void k(int* x) {}""",
        """#ifdef __CUDACC_DEBUG__
        #error
        #endif
        __global__ void k(int* x) {}""",
    ],
)
def test_source_that_upsets_a_debug_build_is_still_described(nvrtc, text):
    assert str(nvrtc(text).kernels[0]) == "k(int* x)"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("\n\n__global__ void k() { y = 1; }", {}, r'kernel\.cu\(3\): error: identifier "y"'),
        ('#include "absent.h"', {}, "absent.h was not found. Add its folder to include_dirs"),
        ("", {"options": ["--nonsense"]}, "refused the options"),
        ("__global__ void k() {}", {"options": ["-dlto"]}, "no cubin"),
        ("", {"instantiate": ["absent<int>"]}, "names one kernel"),
    ],
)
def test_a_failure_names_its_cause(nvrtc, text, options, message):
    with pytest.raises(CompileError, match=message):
        nvrtc(text, **options)


def test_the_working_directory_is_not_searched(nvrtc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stray.h").touch()
    with pytest.raises(CompileError, match=r"stray\.h was not found"):
        nvrtc('#include "stray.h"')


def test_missing_parts_of_the_toolkit_name_the_extra(nvrtc, monkeypatch):
    with pytest.raises(CompileError, match=r"sm_30.*cu12"):
        compile_source(Source.of(""), 30)
    monkeypatch.setattr(_compiler, "header_dirs", list)
    with pytest.raises(CompileError, match=r"cuda_fp16\.h was not found.*cu13"):
        nvrtc("#include <cuda_fp16.h>")

    def absent():
        raise RuntimeError("libnvrtc.so: no such file")

    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", absent)
    with pytest.raises(CompileError, match=r"NVRTC.*cu13"):
        _toolkit.load_nvrtc.__wrapped__()


def fatbin(payload):
    entry = struct.pack("<HHIQ48x", 2, 0x101, 64, len(payload)) + payload
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entry)) + entry


@pytest.mark.parametrize(
    ("declaration", "body", "writes"),
    [
        ("", "*x = 1;", False),
        ("__constant__ int c[2];", "__shared__ int s[9]; s[*x] = c[*x]; *x = s[1];", False),
        ("", 'printf(".global %d", *x); assert(*x); *x = sin(double(*x));', False),
        ("__device__ int total;", "total += *x;", True),
        ("__managed__ int total;", "total += *x;", True),
        ("", "static int calls; *x = ++calls;", True),
    ],
)
def test_only_writable_variables_count_as_globals(nvrtc, declaration, body, writes):
    text = f"{declaration} __global__ void k(int* x) {{ {body} }}"
    image = nvrtc(text)
    ptx = run_nvrtc(Source.of(text), ["-arch=compute_90", f"-I{SHIMS}"]).ptx.encode()
    assert image.writes_globals is writes
    for code in (image.code, ptx, fatbin(image.code), fatbin(ptx)):
        assert may_write_globals(code) is writes


def test_a_const_device_table_is_not_written(nvrtc):
    text = "__device__ const int t[] = {1, 2}; __global__ void k(int* x) { *x = t[*x]; }"
    assert not nvrtc(text).writes_globals


@pytest.mark.parametrize("code", [b"", b"text", b"\x7fELF", fatbin(b"compressed"), fatbin(b"")[:9]])
def test_unreadable_code_may_write_globals(code):
    assert may_write_globals(code)


def declare(declaration):
    return declared_signature("k", "_Z1k", declaration, lambda source: compile_source(source, 90))


def test_a_declared_signature_is_read_by_the_compiler(nvrtc):
    signature = declare("uint32_t n, const half* __restrict__ x, __nv_bfloat16 b // scale")
    assert signature.symbol == "_Z1k"
    assert str(signature) == "k(unsigned int n, const __half* __restrict__ x, __nv_bfloat16 b)"
    assert declare("float4* out").parameters[0].type.element.count == 4
    assert declare("()").parameters == ()


@pytest.mark.parametrize("declaration", ["flaot x", "int n,", "int) {} __global__ void g(int"])
def test_a_bad_declaration_is_refused(nvrtc, declaration):
    with pytest.raises(CompileError, match="The signature declared for k"):
        declare(declaration)
