"""What the system compiler is given, and what a user is told when it fails."""

import os

import pytest

import gpuactors as ga
from gpuactors.services.compiler._source import Source
from gpuactors.services.host._compiler import compile_source

STORE = "__global__ void k(int* out) { *out = 1; }"


def test_an_error_has_the_users_file_line_and_text(host, tmp_path):
    path = tmp_path / "my kernel.cu"
    path.write_text("// One.\n\n__global__ void k(int* out) { *out = missing; }\n")
    with pytest.raises(ga.CompileError) as caught:
        host.compile(path, options=["-DA", "-DB"])
    assert f"{path}:3:" in caught.value.log
    assert "*out = missing" in caught.value.log
    assert "lack" not in str(caught.value)
    host.compile(STORE).kernel("k").launch(host.empty(1, "int32"), grid=1, block=1).result()


@pytest.mark.parametrize(
    ("source", "feature"),
    [
        ('__global__ void k(int* p) { asm("mov.u32 %0, %%laneid;" : "=r"(*p)); }', "inline PTX"),
        ('__global__ void k(float* p) { asm("ex2.approx.f32 %0, %0;" : "+f"(*p)); }', "inline PTX"),
        ("__global__ void k(cudaTextureObject_t t) {}", "textures"),
        ("#include <mma.h>", "wmma"),
        ("__global__ void __cluster_dims__(2, 1, 1) k() {}", "clusters"),
        ("#include <cooperative_groups/memcpy_async.h>", "asynchronous copies"),
        ("#include <cuda_fp8.h>", "8-bit"),
        ("#include <cub/cub.cuh>", "CUB"),
        ("__global__ void k(float* p) { *p = __fadd_rz(*p, 1); }", "directed rounding"),
    ],
)
def test_what_the_host_lacks_is_named(host, source, feature):
    with pytest.raises(ga.CompileError, match=f"Host devices lack.*{feature}"):
        host.compile(source)


def test_a_kernel_can_take_another_path_on_the_host(host):
    source = """
    __global__ void k(int* lane) {
    #ifdef GA_HOST
      lane[threadIdx.x] = threadIdx.x % 32;
    #else
      asm("mov.u32 %0, %%laneid;" : "=r"(lane[threadIdx.x]));
    #endif
    }"""
    lanes = host.empty(34, "int32")
    host.compile(source).kernel("k").launch(lanes, grid=1, block=34)
    assert lanes.download().result()[-3:].tolist() == [31, 0, 1]


def test_system_headers_mix_with_the_builtins(host):
    source = "".join(f"#include <{name}.h>\n" for name in ("math", "stdio", "stdlib", "assert"))
    source += "__global__ void k(float* x) { assert(x); *x = sqrt(*x) + abs(-*x) + __expf(0); }"
    x = host.zeros(1, "float32")
    x.fill(4)
    host.compile(source).kernel("k").launch(x, grid=1, block=1)
    assert x.download().result()[0] == 7


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (STORE, {"options": ["--no-such-option"]}, "--no-such-option"),
        (STORE, {"instantiate": ["absent<int>"]}, "absent"),
        ("__device__ int f();\n__global__ void k(int* p) { *p = f(); }", {}, "undefined"),
        (
            "__device__ int f(int i) { __shared__ int s[12289]; return s[i]; }\n"
            "__global__ void k(int* p) { *p = f(*p); }",
            {},
            "49156 bytes of __shared__",
        ),
    ],
)
def test_what_a_gpu_would_refuse_is_refused(host, source, options, message):
    with pytest.raises(ga.CompileError, match=message):
        host.compile(source, **options)


@pytest.mark.parametrize("environment", [{"CXX": "no-such-compiler"}, {"CXX": "", "PATH": ""}])
def test_a_missing_compiler_names_the_remedy(host, monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ga.CompileError, match=r"Install g\+\+"):
        host.compile(STORE + " // Never compiled.")


def test_the_cache_serves_a_source_until_the_compiler_changes(host, monkeypatch, tmp_path):
    calls, wrapper = tmp_path / "calls", tmp_path / "my c++"
    script = f'#!/bin/sh\necho >> "{calls}"\nexec {os.environ.get("CXX") or "c++"} "$@"\n'
    wrapper.write_text(script)
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    monkeypatch.setenv("GPUACTORS_CACHE_DIR", str(tmp_path / "cache"))

    def compiler_runs():
        calls.write_text("")
        ga.shutdown("host:1")
        ga.open("host:1").compile(STORE)
        return len(calls.read_text())

    cold = compiler_runs()
    assert cold > 0
    assert compiler_runs() == 0
    wrapper.write_text(script + "# A new version.\n")
    assert compiler_runs() == cold


def test_gpu_code_cannot_be_loaded(host, tmp_path):
    path = tmp_path / "kernel.ptx"
    path.write_text(".version 8.0\n.target sm_75\n.address_size 64\n.entry k() { ret; }\n")
    with pytest.raises(ga.CompileError, match="only on a GPU"):
        host.load(path)


@pytest.mark.parametrize(
    ("outside", "inside", "variables", "writes"),
    [
        ("constexpr int v = 1;", "", [], False),
        ("", "__shared__ int v;", [], False),
        ("__constant__ int v;", "", ["v"], False),
        ("namespace n { static __device__ int v; } using n::v;", "", ["n::v"], True),
        ("", "static int v;", [], True),
    ],
)
def test_only_writable_globals_make_launches_take_turns(outside, inside, variables, writes):
    text = f"{outside} __global__ void k(int* out) {{ {inside} *out = v; }}"
    image = compile_source(Source.of(text))
    assert ([v.name for v in image.variables], image.writes_globals) == (variables, writes)


def test_a_program_may_keep_its_iostream_and_its_global_objects(host):
    module = host.compile(f'#include <iostream>\nstd::string name = "program";\n{STORE}')
    module.kernel("k").launch(out := host.zeros(1, "int32"), grid=1, block=1)
    assert out.item() == 1
