import codecs
from pathlib import Path

import pytest

from gpuactors.actors import CompileError
from gpuactors.services.compiler._headers import header_candidates
from gpuactors.services.compiler._source import Source

SAVERS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "latin-1": lambda text: text.encode("latin-1"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_file_and_its_headers_compile_however_they_were_saved(nvrtc, tmp_path, save):
    folder = tmp_path / "my kernels"
    (folder / "parts").mkdir(parents=True)
    text = '// café\n#include "parts/a.h"\n__global__ void k(Real x) {}\n'
    (folder / "k.cu").write_bytes(save(text))
    (folder / "parts/a.h").write_text('#include "../../b.h"\n')
    (tmp_path / "b.h").write_bytes(save("// naïve\ntypedef \\\n double Real;\n"))
    assert Source.of(folder / "k.cu").text.partition("\n")[2] == text.partition("\n")[2]
    assert str(nvrtc(folder / "k.cu").kernels[0]) == "k(double x)"

    (tmp_path / "b.h").write_bytes(save("// naïve\n\nnonsense;\n"))
    with pytest.raises(CompileError, match=r"b\.h\(3\)"):
        nvrtc(folder / "k.cu")


@pytest.fixture(params=["nvrtc", "host"])
def compiler(request):
    found = request.getfixturevalue(request.param)
    return found if request.param == "nvrtc" else found.compile


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_latin_1_comment_leaves_a_utf_8_literal_alone(compiler, tmp_path, mark):
    text = mark + b'// caf\xe9\nstatic_assert(sizeof("\xc2\xb5") == 3, "");\n'
    (tmp_path / "a.h").write_bytes(text)
    (tmp_path / "k.cu").write_bytes(text + b'#include "a.h"\n__global__ void k() {}')
    compiler(tmp_path / "k.cu")
    (tmp_path / "k.cu").write_bytes(text + b"nonsense; // na\xefve")
    with pytest.raises(CompileError, match="nonsense"):
        compiler(tmp_path / "k.cu")


@pytest.mark.parametrize(
    "data",
    [*map("int n;\n".encode, ["utf-16-le", "utf-16-be", "utf-32"]), "int n;".encode("utf-16")[:-1]],
    ids=["unmarked little-endian", "unmarked big-endian", "utf-32", "cut short"],
)
def test_other_wide_text_is_refused_with_the_remedy(nvrtc, tmp_path, data):
    (tmp_path / "a.h").write_bytes(data)
    for source in tmp_path / "a.h", '#include "a.h"':
        with pytest.raises(CompileError, match="Save it as UTF-8"):
            nvrtc(source, include_dirs=[tmp_path])


def test_a_files_own_folder_is_searched_first_and_include_options_last(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
    (tmp_path / "k.cu").touch()
    options = [f"-I{tmp_path}/b", "-D", "N=1", "-I", f"{tmp_path}/c"]
    source = Source.of(tmp_path / "k.cu", include_dirs=[tmp_path / "a"], options=options)
    assert source.include_dirs == (tmp_path, *(tmp_path / name for name in "abc"))
    assert source.options == ("-DN=1",)


def test_headers_named_by_macros_or_in_cycles_are_found(tmp_path):
    (tmp_path / "a.h").write_text(f'#include "../{tmp_path.name}/a.h"\n#include <b.h>\n')
    source = Source.of("#include FIRST", options=['-DFIRST="a.h"'], include_dirs=[tmp_path])
    assert {tmp_path / "a.h", tmp_path / "b.h"} <= set(header_candidates(source))


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("my kernels/saxpy.cu", {}, CompileError, r"Pass pathlib\.Path"),
        (Path("absent.cu"), {}, CompileError, "absent.cu: No such file"),
        (Path("."), {}, CompileError, "Is a directory"),
        (Path("k.ptx"), {}, CompileError, r"gpu\.load"),
        ("a\0b", {}, CompileError, "NUL"),
        (b"code", {}, TypeError, "not bytes"),
        ("", {"options": "-DN=1"}, TypeError, r"options=\['-DN=1'\]"),
        ("", {"options": [1]}, TypeError, "must hold strings"),
        ("", {"options": None}, TypeError, "must be a sequence"),
        ("", {"options": ["-I"]}, ValueError, "needs a folder"),
        ("", {"options": ["--pre-include"]}, ValueError, "needs a file"),
        ("", {"instantiate": "k<int>"}, TypeError, "must be a sequence"),
        ("", {"instantiate": [""]}, ValueError, "one line"),
        ("", {"include_dirs": Path(".")}, TypeError, "must be a sequence"),
        ("", {"include_dirs": ["absent"]}, CompileError, "absent is not a folder"),
    ],
)
def test_bad_input_is_refused_with_its_cause(source, options, error, message):
    with pytest.raises(error, match=message):
        Source.of(source, **options)
