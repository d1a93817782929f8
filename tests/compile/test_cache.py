import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuactors.services.compiler import _cache, _headers
from gpuactors.services.compiler._cache import cached
from gpuactors.services.compiler._signature import Image
from gpuactors.services.compiler._source import Source
from gpuactors.services.host._compiler import compile_source


class Builder:
    def __init__(self, *headers):
        self.headers, self.runs = headers, 0

    def __call__(self):
        self.runs += 1
        return Image(b"code\n%d" % self.runs, ()), self.headers


def test_only_the_same_key_hits():
    build = Builder()
    assert cached(["a", "b"], build) == cached(["a", "b"], build)
    cached(["ab"], build)
    assert build.runs == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda package: (package / "_dwarf.py").write_text("edited"),
        lambda package: (package / "include/ga_tile.h").write_text("edited"),
        lambda package: (package / "_names.py").rename(package / "_names2.py"),
        lambda package: (package / "_names.py").rename(package.parent / "_names.py"),
        lambda package: (package / "part/_inner.py").write_text("edited"),
    ],
    ids=["edited", "header", "renamed", "moved out", "in a subpackage"],
)
def test_a_change_to_the_compiler_changes_the_key(tmp_path, monkeypatch, change):
    package = shutil.copytree(Path(_cache.__file__).parent, tmp_path / "compiler")
    (package / "part").mkdir()
    (package / "part/_inner.py").touch()
    monkeypatch.setattr(_cache, "__file__", str(package / "_cache.py"))
    monkeypatch.setattr(_cache, "fingerprint", _cache.fingerprint.__wrapped__)
    build = Builder()
    assert cached(["k"], build) == cached(["k"], build)
    change(package)
    cached(["k"], build)
    assert build.runs == 2


@pytest.mark.parametrize("settle_ns", [0, _cache._SETTLE_NS])
def test_a_header_is_judged_by_its_content(tmp_path, monkeypatch, settle_ns):
    monkeypatch.setattr(_cache, "_SETTLE_NS", settle_ns)
    header = tmp_path / "a.h"
    header.write_text("1")
    build = Builder(header)
    cached(["k"], build)
    os.utime(header, (1, 1))
    cached(["k"], build)
    assert build.runs == 1
    (tmp_path / "new").write_text("2")
    os.utime(tmp_path / "new", (1, 1))
    (tmp_path / "new").replace(header)
    cached(["k"], build)
    assert build.runs == 2


def test_an_image_whose_header_changed_during_the_build_is_not_kept(tmp_path, cache_dir):
    header = tmp_path / "a.h"

    def build():
        now = _cache.time.time_ns()
        while not header.exists() or header.stat().st_ctime_ns < now:  # Timestamps are coarse.
            header.write_text("edited")
        return Image(b"stale", ()), [header]

    assert cached(["k"], build).code == b"stale"
    assert not cache_dir.exists()


def test_a_new_header_that_shadows_the_old_one_is_noticed(nvrtc, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    for folder, real in ((second, "float"), (first, "double")):
        (folder / "real.h").write_text(f"typedef {real} Real;")
        text = '#include "real.h"\n__global__ void k(Real x) {}'
        assert str(nvrtc(text, include_dirs=[first, second]).kernels[0]) == f"k({real} x)"


@pytest.fixture(params=["nvrtc", "host"])
def first_kernel(request):
    """Compiles with a backend's own compiler, and gives the signature of the one kernel."""
    if request.param == "nvrtc":
        nvrtc = request.getfixturevalue("nvrtc")
        return lambda text, options: str(nvrtc(text, options=options).kernels[0])
    return lambda text, options: str(compile_source(Source.of(text, options=options)).kernels[0])


@pytest.mark.parametrize(
    ("first_line", "options"),
    [
        ("", [" -include={}/real.h "]),
        ("", ["--pre-include", "{}/real.h"]),
        ("", ["-include=real.h"]),
        ("#include <real.h>", [" -I{}"]),
    ],
)
def test_an_edited_header_is_noticed_however_an_option_names_it(
    first_kernel, tmp_path, monkeypatch, first_line, options
):
    monkeypatch.chdir(tmp_path)
    options = [option.format(tmp_path) for option in options]
    for real in ("float", "double"):
        (tmp_path / "real.h").write_text(f"typedef {real} Real;")
        text = first_line + "\n__global__ void k(Real x) {}"
        assert first_kernel(text, options) == f"k({real} x)"


@pytest.mark.parametrize(
    "lines",
    [
        '#define FILE "sub/real.txt"\n#include FILE',
        "#define TEXT(x) #x\n#define PATH(name) TEXT(sub/name.txt)\n#include PATH(real)",
    ],
    ids=["named", "computed"],
)
def test_an_edited_header_is_noticed_though_a_macro_names_it(first_kernel, tmp_path, lines):
    (folder := tmp_path / "headers/sub").mkdir(parents=True)
    for real in ("float", "double"):
        (folder / "real.txt").write_text(f"typedef {real} Real;")
        text = lines + "\n__global__ void k(Real x) {}"
        assert first_kernel(text, [f"-I{folder.parent}"]) == f"k({real} x)"


@pytest.mark.parametrize(("most", "entries"), [(2, 1), (1, 0)])
def test_a_computed_include_is_cached_unless_its_folders_are_too_large(
    nvrtc, tmp_path, monkeypatch, cache_dir, most, entries
):
    monkeypatch.setattr(_headers, "_MOST_ENTRIES", most)
    (folder := tmp_path / "headers").mkdir()
    (folder / "a.h").touch()
    (folder / "b.h").touch()
    nvrtc('#define FILE "a.h"\n#include FILE\n__global__ void k() {}', include_dirs=[folder])
    assert len(list(cache_dir.glob("*"))) == entries


def test_the_host_notices_headers_that_a_variable_leads_to(tmp_path, monkeypatch):
    source = Source.of("#include <real.h>\n__global__ void k(Real x) {}")
    for name, real in ("a", "float"), ("a", "double"), ("b", "int"):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "real.h").write_text(f"typedef {real} Real;")
        monkeypatch.setenv("CPATH", str(tmp_path / name))
        assert str(compile_source(source).kernels[0]) == f"k({real} x)"


def test_each_working_directory_gets_its_own_pre_include(first_kernel, tmp_path, monkeypatch):
    for real in ("float", "double"):
        (tmp_path / real).mkdir()
        (tmp_path / real / "real.h").write_text(f"typedef {real} Real;")
        monkeypatch.chdir(tmp_path / real)
        assert first_kernel("__global__ void k(Real x) {}", ["-include=real.h"]) == f"k({real} x)"


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-1], lambda d: d[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(cache_dir, damage):
    build = Builder()
    cached(["k"], build)
    (entry,) = cache_dir.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached(["k"], build).code == cached(["k"], build).code == b"code\n2"


def test_a_folder_that_cannot_be_written_only_costs_compiles(cache_dir):
    cache_dir.write_text("a file is in the way")
    build = Builder()
    assert [cached(["k"], build).code for _ in range(2)] == [b"code\n1", b"code\n2"]


def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUACTORS_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cached(["k"], Builder())
    assert len(list((tmp_path / "gpuactors").iterdir())) == 1


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_BYTES"])
def test_the_oldest_entries_go_and_other_files_stay(cache_dir, monkeypatch, limit):
    build = Builder()
    cached(["old"], build)
    (old,) = cache_dir.iterdir()
    os.utime(old, (1, 1))
    monkeypatch.setattr(_cache, limit, 2 * (old.stat().st_size if limit == "MAX_BYTES" else 1))
    (cache_dir / "notes.image").write_text("mine")
    cached(["a"], build)
    cached(["b"], build)
    assert not old.exists()
    assert len(list(cache_dir.iterdir())) == 3
    assert (cache_dir / "notes.image").exists()


def test_threads_share_one_build():
    build, gate = Builder(), threading.Barrier(8)

    def fetch(_):
        gate.wait()
        return cached(["k"], build)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(fetch, range(8)))) == 1
    assert build.runs == 1


def test_processes_that_build_at_once_leave_one_whole_entry(cache_dir):
    script = """if True:
        from gpuactors.services.compiler._cache import Image, cached
        def build():
            print(flush=True)
            input()
            return Image(bytes(1 << 20), ()), []
        cached(["k"], build)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(3)]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write(b"\n")
        child.stdin.flush()
    for child in children:
        child.communicate()
    assert [child.returncode for child in children] == [0, 0, 0]
    assert len(list(cache_dir.iterdir())) == 1
    assert cached(["k"], Builder()).code == bytes(1 << 20)


def test_a_hit_gives_an_equal_image_without_the_dwarf_reader(nvrtc):
    text = """struct S { float4 v[2]; S* next; }; __device__ S s;
        template <class T> __global__ void k(const T* __restrict__, ga::Tile<T>) {}"""
    image = nvrtc(text, instantiate=["k<S>"])
    assert nvrtc(text, instantiate=["k<S>"]) == image
    script = f"""if True:
        import sys
        from gpuactors.services.cuda._compiler import Source, compile_source
        print(compile_source(Source.of({text!r}, instantiate=["k<S>"]), 90))
        assert "elftools" not in sys.modules
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{image}\n"
