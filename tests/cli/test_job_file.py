import argparse
import codecs

import pytest

from gpuactors.services.cli import _job_file
from gpuactors.services.cli._job_file import BadInput, read_commands
from gpuactors.services.cli._units import format_duration, parse_seconds, parse_size

TEXT = "# A sweep\necho café  # stays\n\n \t\n  # indented\n  echo 'a\u2028b'\t\n"


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "jobs.txt").write_bytes(data)
        return read_commands(str(tmp_path / "jobs.txt"))

    return read


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [TEXT, TEXT.rstrip()], ids=["ended", "unended"])
def test_a_file_reads_the_same_however_it_was_saved(read, text, encoding, end):
    commands = read(text.replace("\n", end).encode(encoding))
    expected = [(2, "echo café  # stays"), (6, "echo 'a\u2028b'")]
    assert [(command.line, command.text) for command in commands] == expected


def test_bytes_that_are_not_utf8_reach_the_shell_unchanged(read):
    assert read(b"cat caf\xe9")[0].as_bytes() == b"cat caf\xe9"


def test_files_with_marks_can_be_joined(read):
    assert [command.text for command in read((codecs.BOM_UTF8 + b"a\n") * 2)] == ["a", "a"]


def test_equal_lines_are_different_jobs_wherever_they_stand(read):
    commands = read(b"a\nb\na\n")
    assert [command.copy for command in commands] == [1, 1, 2]
    assert len(set(commands)) == 3
    assert set(read(b"# moved\nb\na\na")) == set(commands)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no commands"),
        (b"# only\n\n", "no commands"),
        ("echo a".encode("utf-16-le"), "not text"),
        ("echo a".encode("utf-16")[:-1], "not text"),
        (b"a\npython train.py \\\n  --lr 1", "line 2 .* backslash"),
        (b"python train.py \\ \n", "line 1 .* backslash"),
        (b"a\n\npython train.py &", "line 3 .* ends in &"),
        (b"python train.py & # the first", "ends in &"),
        pytest.param("é".encode() * 65536, "longer than 131,071 bytes", id="long"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(read, data, words):
    with pytest.raises(BadInput, match=words):
        read(data)


@pytest.mark.parametrize("text", [r"echo \\", r"echo \&", "echo 'a & #b'", "a & b & wait"])
def test_quoted_ends_are_accepted(read, text):
    assert read(text.encode())[0].text == text


def test_unreadable_and_endless_files_are_refused(read, tmp_path, monkeypatch):
    with pytest.raises(BadInput, match=r"cannot read .*absent: No such file"):
        read_commands(str(tmp_path / "absent"))
    with pytest.raises(BadInput, match="Is a directory"):
        read_commands(str(tmp_path))
    with pytest.raises(BadInput, match="larger than 64 MiB"):
        read_commands("/dev/zero")
    monkeypatch.setattr(_job_file, "_MOST_COMMANDS", 2)
    assert len(read(b"a\nb")) == 2
    with pytest.raises(BadInput, match="more than 2 commands"):
        read(b"a\nb\nc")


def test_sizes_are_powers_of_1024():
    assert {parse_size(text) for text in ("10G", "10g", "10GB", "10 GiB", "10240M")} == {10 << 30}
    texts = "1.5K", ".5T", "7B", "0", "2000000"
    assert list(map(parse_size, texts)) == [1536, 1 << 39, 7, 0, 2_000_000]


@pytest.mark.parametrize(
    "text", ["", "G", "10X", "-1G", "1,5G", "1e3G", "nan", "10iB", "10", "8000"]
)
def test_an_unknown_or_ambiguous_size_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match=r"not a size|needs a unit"):
        parse_size(text)


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "1h"])
def test_a_limit_is_a_positive_number(text):
    with pytest.raises(argparse.ArgumentTypeError, match="seconds"):
        parse_seconds(text)


def test_durations_keep_two_units():
    times = 0.04, 59.96, 61, 3599.6, 90000
    assert list(map(format_duration, times)) == ["0.0s", "1m00s", "1m01s", "1h00m", "25h00m"]
