import errno
import json
import os
from pathlib import Path

import pytest

from gpuactors.services.cli import _journal
from gpuactors.services.cli._job_file import BadInput, Command
from gpuactors.services.cli._jobs import number_jobs
from gpuactors.services.cli._journal import Journal

# Every later release must read this file. Never edit it.
VERSION_1 = Path(__file__).with_name("journal_v1.jsonl").read_bytes()
LINES = VERSION_1.splitlines(keepends=True)
DONE, ACCENTS = Command("echo done", 1), Command("echo café caf\udce9", 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.jsonl"


def reopened(path, resume=True):
    journal = Journal(path.parent, resume=resume)
    assert journal.close()
    return journal


def events(path):
    return [json.loads(line)["event"] for line in path.read_bytes().splitlines()]


def test_a_version_1_journal_says_what_to_skip_and_keeps_the_numbers(path):
    path.write_bytes(VERSION_1)
    texts = "new", "echo in flight", "echo slow"
    commands = [*(Command(text, 1) for text in texts), ACCENTS, DONE, Command("echo done", 2)]
    jobs = number_jobs(commands, reopened(path))
    assert [job.number for job in jobs] == [6, 5, 4, 3, 1, 2]
    assert [job.command for job in jobs if job.outcome == "skipped"] == [ACCENTS, DONE]
    assert path.read_bytes().startswith(VERSION_1)


def test_a_journal_cut_at_any_byte_loses_only_its_last_record(path):
    whole = b"".join(LINES[:4])
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        assert reopened(path).succeeded == ({DONE} if length >= len(whole) - 1 else set())
        assert len(events(path)) == whole[: length + 1].count(b"\n") + 1


def test_zeros_left_by_a_power_cut_are_a_torn_line(path):
    path.write_bytes(VERSION_1 + b'{"event": "e' + bytes(4096))
    assert reopened(path).succeeded == {DONE, ACCENTS}
    assert len(events(path)) == len(LINES) + 1


def test_unknown_events_and_fields_are_passed_over(path):
    path.write_bytes(VERSION_1.replace(b'"copy"', b'"more": 1, "copy"') + b'{"event": "new"}\n')
    assert reopened(path).succeeded == {DONE, ACCENTS}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"my notes", "line 1 of"),
        (b'{"loss": 0.5}', "line 1 of"),
        (LINES[1], "line 1 of"),
        (LINES[0] + b'{"event": "en\n' + LINES[1], "line 2 of"),
        (LINES[0] + b"[]\n", "line 2 of"),
        (LINES[0] + LINES[1].replace(b'"job": 1', b'"job": "../x"'), "line 2 of"),
        (VERSION_1 + LINES[0].replace(b'"version": 1', b'"version": 2'), "version 2"),
    ],
    ids=["text", "other JSON", "no head", "damaged", "no object", "wrong type", "newer"],
)
def test_what_cannot_be_read_is_refused_and_left_as_it_is(path, data, words):
    path.write_bytes(data)
    with pytest.raises(BadInput, match=words):
        reopened(path)
    assert path.read_bytes() == data


def test_an_earlier_run_needs_resume_unless_it_started_nothing(path):
    reopened(path, resume=False)
    reopened(path, resume=False)
    path.write_bytes(VERSION_1 + b"{")
    with pytest.raises(BadInput, match="Add --resume"):
        reopened(path, resume=False)
    assert path.read_bytes() == VERSION_1 + b"{"


def test_one_run_has_the_folder_at_a_time(path):
    first = Journal(path.parent, resume=False)
    with pytest.raises(BadInput, match="another run is using"):
        reopened(path)
    first.close()
    reopened(path)
    assert events(path) == ["run", "run"]


def test_a_folder_that_cannot_hold_a_journal_is_refused(path):
    os.mkfifo(path)
    with pytest.raises(BadInput, match="not a file"):
        reopened(path)
    with pytest.raises(BadInput, match=r"cannot use .*Not a directory"):
        Journal(path / "logs", resume=False)


@pytest.mark.parametrize("space_returns", [False, True])
def test_a_full_disk_tears_only_the_last_line(path, monkeypatch, space_returns):
    journal, space, write = Journal(path.parent, resume=False), 10, os.write

    def write_what_fits(fd, data):
        nonlocal space
        if not space:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = write(fd, data[:space])
        space -= written
        return written

    with monkeypatch.context() as patch:
        patch.setattr(_journal.os, "write", write_what_fits)
        for number in 1, 2:
            journal.append("end", job=number, command="a", copy=number, outcome="succeeded")
        assert journal.error.errno == errno.ENOSPC
        space = 1000 if space_returns else 0
        assert journal.close() == space_returns
    assert len(reopened(path).succeeded) == (2 if space_returns else 0)
    assert events(path) == (["run", "end", "end", "run"] if space_returns else ["run", "run"])
