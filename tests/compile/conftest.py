import re
import shutil
import subprocess

import pytest

from gpuactors.actors import CompileError
from gpuactors.services.compiler._dwarf import read_debug_info
from gpuactors.services.compiler._signature import Image
from gpuactors.services.compiler._source import Source
from gpuactors.services.cuda import _compiler, _nvcc, _toolkit
from gpuactors.services.cuda._unit import PRELUDE

# Only declarations matter to the reader, so plain C++ with these names is enough.
CUDA_NAMES = f"""
#define GA_HOST
#define __global__ __attribute__((used))
#define __device__ __attribute__((used))
#define __constant__ __attribute__((used))
namespace ga::host {{ unsigned char* dynamic_shared(); }}
#include "{PRELUDE}"
struct __half {{ unsigned short bits; }};
struct __nv_bfloat16 {{ unsigned short bits; }};
struct alignas(4) __half2 {{ __half x, y; }};
struct alignas(2) uchar2 {{ unsigned char x, y; }};
struct alignas(16) float4 {{ float x, y, z, w; }};
struct dim3 {{ unsigned x, y, z; }};
"""


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUACTORS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def nvrtc():
    """Compiles for sm_90, given what `Source.of` takes."""
    try:
        _toolkit.nvrtc_version()
    except CompileError:
        pytest.skip("NVRTC is not installed")
    return lambda source, **options: _compiler.compile_source(Source.of(source, **options), 90)


@pytest.fixture
def nvcc():
    """The same, with nvcc."""
    try:
        _nvcc.find_nvcc()
    except CompileError:
        pytest.skip("nvcc is not installed")
    return lambda source, **options: _compiler.compile_source(
        Source.of(source, compiler="nvcc", **options), 90
    )


@pytest.fixture(params=["nvrtc", *filter(shutil.which, ["g++", "clang++"])])
def build(request, tmp_path):
    """Describes the same text with each compiler."""
    if request.param == "nvrtc":
        nvrtc = request.getfixturevalue("nvrtc")
        return lambda text: nvrtc(f"#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n{text}")

    def build(text):
        from elftools.elf.elffile import ELFFile

        path = tmp_path / "module.so"
        flags = ["-std=c++20", "-g", "-O2", "-w", "-shared", "-fPIC", "-nostdlib", "-xc++"]
        command = [request.param, *flags, "-", "-o", path]
        subprocess.run(command, input=CUDA_NAMES + text, text=True, check=True)
        with path.open("rb") as file:
            table = ELFFile(file).get_section_by_name(".symtab")
            symbols = [s for s in table.iter_symbols() if re.fullmatch(r"\w+", s.name)]
        functions, objects = (
            [s.name for s in symbols if s["st_size"] and s["st_info"]["type"] == kind]
            for kind in ("STT_FUNC", "STT_OBJECT")
        )
        elf = path.read_bytes()
        info = read_debug_info(elf)
        variables = tuple(filter(None, map(info.variable, objects)))
        return Image(elf, tuple(map(info.kernel, functions)), variables)

    return build
