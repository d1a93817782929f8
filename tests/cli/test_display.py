import json
import os
import termios

import pytest

from gpuactors.services.cli._output import OutputWriter
from gpuactors.services.cli._progress import Progress
from gpuactors.services.cli._report import json_report, text_report
from gpuactors.services.cli._text import format_duration
from gpuactors.services.pool._events import JobEnded, JobStarted
from gpuactors.services.queue._job import QueuedJob


def job(number, outcome="succeeded", status=0, text="python train.py", attempts=1, **fields):
    fields |= {"devices": (f"cuda:{number}",), "seconds": 61, "line": number + 10}
    return QueuedJob(
        number=number, command=text, outcome=outcome, status=status, attempts=attempts, **fields
    )


def start_of(job):
    return JobStarted(job=job.number, attempt=job.attempts, devices=job.devices)


def end_of(job):
    fields = {
        name: getattr(job, name) for name in ("devices", "outcome", "status", "error", "seconds")
    }
    return JobEnded(
        job=job.number, attempt=job.attempts, will_retry=job.attempts <= job.retries, **fields
    )


@pytest.fixture
def output():
    output = OutputWriter()
    yield output
    assert output.finish(lambda: True)


def test_the_report_has_each_failures_last_lines_and_then_every_outcome(tmp_path):
    (tmp_path / "0002.log").write_text("".join(f"step {step}\n" for step in range(100_000)))
    jobs = [
        job(1),
        job(2, "failed", 3),
        job(3, "failed", -9),
        QueuedJob(number=4, command="later", outcome="not_started"),
    ]
    assert list(text_report(jobs, tmp_path)) == [
        "Job 2, line 12, failed (status 3): python train.py",
        f"  {tmp_path}/0002.log ends:",
        *(f"  | step {step}" for step in range(99_990, 100_000)),
        "",
        "Job 3, line 13, failed (SIGKILL): python train.py",
        "  It printed nothing.",
        "",
        "JOB  OUTCOME            DEVICE  TIME   ATTEMPTS  COMMAND",
        "1    succeeded          cuda:1  1m01s  1         python train.py",
        "2    failed (status 3)  cuda:2  1m01s  1         python train.py",
        "3    failed (SIGKILL)   cuda:3  1m01s  1         python train.py",
        "4    not started                                 later",
        "",
        f"1 succeeded, 2 failed, 1 not started. The logs are in {tmp_path}.",
    ]


def test_a_long_table_lists_only_what_needs_a_look_and_json_lists_all(tmp_path):
    jobs = [*map(job, range(1, 200)), job(200, "interrupted")]
    _, row, _, summary = text_report(jobs, tmp_path)
    assert row.startswith("200  interrupted")
    assert summary.startswith("199 succeeded, 1 interrupted.")
    assert len(json.loads("".join(json_report(jobs, tmp_path)))) == 200


def test_last_lines_are_the_last_attempts_as_a_terminal_left_them(tmp_path):
    (tmp_path / "0001.log").write_bytes(b"old\n 10%\r 90%\r\n\n\x1b[31mError\x1b[0m \xff")
    assert job(1, log_offset=4).last_lines(tmp_path) == [" 90%", "Error \ufffd"]


def test_control_codes_in_a_command_or_a_log_are_shown_and_not_sent(tmp_path):
    (tmp_path / "0001.log").write_bytes(b"\x1b]0;title\x07")
    report = "".join(text_report([job(1, "failed", 1, "echo \x1b[2J caf\udce9")], tmp_path))
    assert report.isprintable()
    assert r"echo \x1b[2J caf\udce9" in report


def test_a_pipe_gets_a_line_for_each_start_and_end(tmp_path, output):
    first, second = job(1, "failed", 1, retries=1), job(1, attempts=2)
    with open(tmp_path / "out", "w") as stream:
        progress = Progress(output, stream)
        progress.expect([first, job(2, "skipped")])
        for attempt in first, second:
            progress.set_occupied({})
            progress.set_occupied({"cuda:0": "process 7 is using it"})
            progress.started(attempt, start_of(attempt))
            progress.ended(attempt, end_of(attempt))
        progress.close()
        output.finish(lambda: False)
    note, *lines = (tmp_path / "out").read_text().splitlines()
    assert "waiting for cuda:0: process 7 is using it" in note
    assert lines == [
        "[1/2] job 1 started on cuda:1: python train.py",
        "[1/2] job 1 failed (status 1) on cuda:1 after 1m01s: python train.py",
        "[1/2] job 1 (attempt 2) started on cuda:1: python train.py",
        "[2/2] job 1 (attempt 2) succeeded on cuda:1 after 1m01s: python train.py",
    ]


@pytest.mark.parametrize(("height", "expected"), [(24, "cuda:10"), (5, "and 2 more")])
def test_a_terminal_shows_what_runs_where_within_its_size(monkeypatch, output, height, expected):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (height, 70))
    jobs = [job(10), job(2, text="x" * 500), job(3), job(4)]
    with open(screen, "rb", buffering=0) as reader, open(terminal, "w") as stream:
        progress = Progress(output, stream)
        progress.expect(jobs)
        for one in jobs:
            progress.started(one, start_of(one))
        progress.ended(jobs[3], end_of(jobs[3]))
        progress.refresh()
        shown = b""
        while not shown.endswith(b"A"):
            shown += reader.read(4096)
        output.finish(lambda: False)
    ended, _, *rows, summary = shown.decode().split("\r\n")
    assert "job 4 succeeded on cuda:4" in ended
    assert rows[0].split()[:3] == ["cuda:2", "job", "2"]
    assert len(rows[0]) == 69
    assert rows[-1].startswith(expected)
    assert summary.startswith("[#####---------------] 1/4 in")
    assert summary.endswith(f"1 succeeded, 3 running\x1b[?7h\r\x1b[{len(rows) + 1}A")


def test_output_that_cannot_be_written_or_encoded_ends_nothing(tmp_path, output):
    with open("/dev/full", "w") as full, open(tmp_path / "out", "w", encoding="ascii") as stream:
        output.write(full, "lost")
        output.write(stream, "café")
        output.finish(lambda: False)
    assert list(output.errors) == [full]
    assert (tmp_path / "out").read_text() == r"caf\xe9"


def test_durations_keep_two_units():
    times = 0.04, 59.96, 61, 3599.6, 90000
    assert list(map(format_duration, times)) == ["0.0s", "1m00s", "1m01s", "1h00m", "25h00m"]
