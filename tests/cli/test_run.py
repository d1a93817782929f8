"""`gpuactors run` from end to end."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import gpuactors as ga
from gpuactors.services.cli import _command, _output, _run
from gpuactors.services.cuda._usage import GpuUsage, NvmlUnavailable
from gpuactors.services.pool._executors import _fresh
from gpuactors.services.pool._fresh import _others
from simulated.machine import GIB, MIB, Card, Process
from support import PATIENCE, gpu_count, run_python, until

TWO = "--device", "host:0,host:1"
# It notes each signal, and ends with 0 once the file "go" exists.
SAVER = """
import os, pathlib, signal, sys, time
def note(number, _):
    with open(f"got-{number}", "a") as file:
        file.write("x")
for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(number, note)
pathlib.Path("up").touch()
while not os.path.exists("go"):
    time.sleep(0.005)
pathlib.Path("saved").touch()
"""
SAVE = f"{shlex.quote(sys.executable)} -S saver.py"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("saver.py").write_text(SAVER)


def write_jobs(lines):
    Path("jobs.txt").write_text("\n".join(lines))


@pytest.fixture
def run(capsys):
    """Run in this process, and return the JSON report."""

    def run(lines, *options, status=0):
        write_jobs(lines)
        devices = () if "--device" in options else ("--device", "host:0")
        actual = _command.main(["run", "jobs.txt", "--json", *devices, *options])
        out, run.stderr = capsys.readouterr()
        assert actual == status, out + run.stderr
        return json.loads(out) if out else None

    return run


@pytest.fixture
def start():
    """Start the command in a process of its own."""
    with contextlib.ExitStack() as stack:

        def start(lines, *options, before=(), file="jobs.txt"):
            write_jobs(lines)
            argv = [*before, sys.executable, "-m", "gpuactors", "run", file, "--json", *options]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = stack.enter_context(subprocess.Popen(argv, text=True, **pipes))
            stack.callback(process.kill)
            return process

        yield start


def finish(process, status, stdin=None):
    out, err = process.communicate(stdin, PATIENCE)
    assert process.returncode == status, out + err
    assert "Traceback" not in err
    return json.loads(out), err


def column(report, name):
    return [job[name] for job in report]


def stored():
    with contextlib.closing(sqlite3.connect("jobs.logs/store.sqlite")) as store:
        return [json.loads(data) for (data,) in store.execute("SELECT data FROM jobs")]


def ran():
    return Path("ran").read_text().split()


def wait_for(name):
    until(Path(name).exists)


def test_each_job_has_its_own_outcome_and_log(run):
    lines = [
        "echo out; echo err >&2",
        "echo why; exit 3",
        "no-such-program",
        "kill -9 $$",
        "(exit 2) | tee out",
    ]
    report = run(lines, status=1)
    assert column(report, "status") == [0, 3, 127, -9, 2]
    assert column(report, "outcome") == ["succeeded", *["failed"] * 4]
    assert Path(report[0]["log"]).read_text() == "out\nerr\n"
    assert report[1]["last_lines"] == ["why"]
    assert "not found" in report[2]["last_lines"][0]
    assert "job 2 failed (status 3) on host:0" in run.stderr


def test_the_table_is_the_default(capsys):
    write_jobs(["true", "echo why; false"])
    assert _command.main(["run", "jobs.txt", *TWO]) == 1
    out = capsys.readouterr().out
    assert "  | why\n" in out
    assert out.endswith("1 succeeded, 1 failed. The logs are in jobs.logs.\n")


def test_jobs_run_side_by_side_each_on_the_device_that_it_is_told(run):
    meet = "touch $GPUACTORS_DEVICE; until [ -e host:0 -a -e host:1 ]; do sleep 0.01; done"
    report = run([f"{meet}; echo $GPUACTORS_DEVICE"] * 2, *TWO)
    assert [Path(job["log"]).read_text().split() for job in report] == column(report, "devices")


def test_jobs_can_share_a_device_or_take_several(run):
    meet = "until [ -e a -a -e b ]; do sleep 0.01; done"
    run([f"touch a; {meet}", f"touch b; {meet}"], "--jobs-per-device", "2", "--logs", "shared")
    report = run(["mkdir only && sleep 0.01 && rmdir only"] * 3, *TWO, "--gpus", "2")
    assert [sorted(devices) for devices in column(report, "devices")] == [["host:0", "host:1"]] * 3


def test_a_command_reaches_only_its_own_shell_and_no_file_name(run):
    text = """../../x $(touch a) `touch b` {} %s "; touch c" é"""
    report = run([f"printf %s {shlex.quote(text)}", "-x", "cd / && true", "echo $PWD"], status=1)
    assert Path(report[0]["log"]).read_text() == text
    assert report[1]["status"] == 127
    assert Path(report[3]["log"]).read_text() == f"{Path.cwd()}\n"
    assert sorted(os.listdir()) == ["jobs.logs", "jobs.txt", "saver.py"]
    assert sorted(os.listdir("jobs.logs")) == [
        *(f"000{n}.log" for n in "1234"),
        "journal.jsonl",
        "store.sqlite",
    ]


def test_a_retry_goes_elsewhere_and_adds_to_the_log(run):
    (job,) = run(["echo $GPUACTORS_DEVICE; false"], *TWO, "--retries", "1", status=1)
    first, _, mark, second = Path(job["log"]).read_text().splitlines()
    assert {first, second} == {"host:0", "host:1"}
    assert "started again" in mark
    assert (job["attempts"], job["last_lines"]) == (2, [second])


def test_a_job_past_its_limit_times_out(run):
    (job,) = run(["sleep 600"], "--run-limit", "0.05", status=1)
    assert (job["outcome"], job["status"]) == ("timed_out", None)


def test_a_helper_that_a_line_leaves_idle_is_stopped_and_fails_it_unless_the_line_waits(run):
    lines = ["sleep 600 & true", "sleep 2 & true; wait", "sleep 600 & true && kill $!"]
    report = run(lines, *TWO, "--grace", "0.5", status=1)
    assert column(report, "outcome") == ["failed", "succeeded", "succeeded"]
    assert "sleep idle in the background" in report[0]["error"]


def test_a_line_that_only_arranges_files_has_run_before_the_next_starts(run):
    lines = ["rm -rf out", "if [ ! -d out ]; then mkdir out; fi", "echo a > out/a", "mkdir out"]
    report = run([*lines, "echo b > out/b"], *TWO, status=1)
    assert column(report, "status") == [0, 0, 0, 1, 0]
    jobs = stored()
    for index in 0, 1, 3:
        assert jobs[index]["ended"] <= jobs[index + 1]["since"]


def test_a_log_that_cannot_be_opened_fails_its_job_alone(run):
    Path("jobs.logs/0001.log").mkdir(parents=True)
    report = run(["true", "true"], status=1)
    assert column(report, "outcome") == ["failed", "succeeded"]
    assert "0001.log" in report[0]["error"]


def test_resume_matches_by_text_and_counts_equal_lines(run):
    once, flaky = "echo once >> ran", "echo flaky >> ran; test -e go"
    run([once, flaky, once], status=1)
    assert run([once], status=2) is None
    assert "Add --resume" in run.stderr
    Path("go").touch()
    report = run(["# moved", flaky, once, once, once], "--resume")
    assert column(report, "outcome") == ["succeeded", "skipped", "skipped", "succeeded"]
    assert column(report, "job") == [2, 1, 3, 4]
    run([once, flaky], "--resume")
    assert ran() == ["once", "flaky", "once", "flaky", "once"]


def test_resume_runs_a_line_again_if_a_variable_that_it_names_has_changed(run, monkeypatch):
    lines = ["echo a$SEED >> ran", "echo b$((SEED + 1)) >> ran", "echo c$TOKEN >> ran", "true"]
    monkeypatch.setenv("TOKEN", "-hunter2")
    for seed, job_id in ("", "7"), ("1", "8"), ("1", "9"), ("", "9"):
        monkeypatch.setenv("SEED", seed) if seed else monkeypatch.delenv("SEED", raising=False)
        monkeypatch.setenv("SLURM_JOB_ID", job_id)
        run(lines, "--resume")
    assert ran() == ["a", "b1", "c-hunter2", "a1", "b2", "a", "b1"]
    assert "2 that succeeded earlier will run again, because of a change in $SEED" in run.stderr
    assert b"hunter2" not in Path("jobs.logs/store.sqlite").read_bytes()


def test_resume_runs_everything_in_another_folder_but_not_in_one_that_has_moved(run, tmp_path):
    def outcome_in(folder, logs):
        os.chdir(tmp_path / folder)
        return run(["true"], "--resume", "--logs", logs)[0]["outcome"]

    Path("a").mkdir()
    assert outcome_in("a", "logs") == "succeeded"
    (tmp_path / "a").rename(tmp_path / "b")
    assert outcome_in("b", "logs") == "skipped"
    assert outcome_in(".", "b/logs") == "succeeded"
    assert f"a change in the folder, which was {tmp_path / 'a'}" in run.stderr


def test_a_program_can_follow_the_journal_during_a_run_and_after_a_torn_line(run):
    lines = ["true", "true", "grep -c s[u]cceeded jobs.logs/journal.jsonl > seen; test -e go"]
    run(lines, status=1)
    assert Path("seen").read_text() == "2\n"
    with open("jobs.logs/journal.jsonl", "a") as journal:
        journal.write('{"event": "st')
    Path("go").touch()
    run(lines, "--resume")
    records = list(map(json.loads, Path("jobs.logs/journal.jsonl").read_text().splitlines()))
    assert column(records, "event") == ["run", *["start", "end"] * 3, "run", "start", "end"]
    ends = [(one["job"], one["copy"], one["status"]) for one in records if "status" in one]
    assert ends == [(1, 1, 0), (2, 2, 0), (3, 1, 1), (3, 1, 0)]
    written = Path(__file__).with_name("journal_0.1.0.jsonl").read_text().splitlines()
    released = {one["event"]: one.keys() for one in map(json.loads, written)}
    assert {one["event"]: one.keys() for one in records} == released


@pytest.mark.parametrize("is_same_folder", [True, False])
def test_a_journal_that_the_first_release_wrote_is_resumed(run, is_same_folder):
    # Two runs of 0.1.0 wrote this file. Never edit it.
    written = Path(__file__).with_name("journal_0.1.0.jsonl").read_text()
    written = written.replace("/tmp/sweep-v1", os.getcwd() if is_same_folder else "/")
    Path("jobs.logs").mkdir()
    Path("jobs.logs/journal.jsonl").write_text(written)
    Path("go").touch()
    once, flaky = "echo once >> ran", "echo flaky >> ran; test -e go"
    lines = [once, flaky, once, 'echo "$SEED café" >> ran  # a comment', "test -e go || sleep 60"]
    report = run(lines[::-1], "--resume")
    assert column(report, "job") == [5, 4, 1, 2, 3]
    assert column(report, "attempts") == ([1, 0, 0, 1, 0] if is_same_folder else [1] * 5)
    assert ("does not say what variables were" in run.stderr) == is_same_folder
    assert column(run(lines, "--resume"), "outcome") == ["skipped"] * 5
    assert Path("jobs.logs/journal.jsonl").read_text().startswith(written)


def test_a_line_has_its_own_needs_and_waits_for_the_lines_that_it_names(run):
    lines = [
        "ls ready #ga after=prepare gpus=2",
        "touch ready #ga name=prepare gpus=0",
        "false #ga name=bad retries=1",
        "touch never #ga after=bad",
    ]
    report = run(lines, *TWO, status=1)
    assert column(report, "outcome") == ["succeeded", "succeeded", "failed", "not_started"]
    assert [len(devices) for devices in column(report, "devices")] == [2, 0, 1, 0]
    assert column(report, "attempts") == [1, 1, 2, 0]
    lines[0], lines[2] = (
        "ls ready  # Comments do not count.",
        "true #ga name=bad after=prepare",
    )
    assert column(run(lines, "--resume"), "outcome") == ["skipped"] * 2 + ["succeeded"] * 2


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (
            ["a #ga name=a after=b", "b #ga name=b after=a"],
            "cycle in jobs.txt: line 1 after line 2",
        ),
        (
            ["a #ga after=b", "mkdir x", "b #ga name=b", "mkdir y #ga after=z", "z #ga name=z"],
            "cycle",
        ),
        (["a #ga after=absent"], "line 2 of jobs.txt: no line has `#ga name=absent`"),
        (["a #ga name=a", "b #ga name=a"], "line 3 of jobs.txt: another line is named a"),
        (["a #ga gpus=2"], "line 2 of jobs.txt: it needs 2 GPUs"),
        (["a #ga preempt"], "only the queue"),
    ],
)
def test_needs_that_cannot_be_met_keep_every_job_from_starting(run, lines, words):
    run(lines if "cycle" in words else ["touch ran", *lines], status=2)
    assert words in run.stderr
    assert sorted(os.listdir()) == ["jobs.txt", "saver.py"]


def test_a_line_that_is_appended_meanwhile_is_run(run):
    more = r"printf '\necho b >> ran #ga after=a\necho c >> ran' >> jobs.txt #ga name=a"
    assert column(run([more]), "line") == [1, 2, 3]
    assert ran() == ["b", "c"]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [(r"printf '\ncd x\n' >>", 1, "has not been taken"), ("echo touch ran >", 0, "has changed")],
)
def test_a_refused_line_or_a_rewritten_file_adds_no_job(run, change, status, words):
    assert column(run([f"{change} jobs.txt"], status=status), "outcome") == ["succeeded"]
    assert words in run.stderr


def test_logs_and_the_store_are_no_more_readable_than_the_job_file(capsys):
    def others_can_read(file_mode, folder_mode, logs):
        jobs.chmod(file_mode)
        jobs.parent.chmod(folder_mode)
        _command.main(["run", str(jobs), *TWO, "--resume", "--logs", logs])
        return [bool(file.stat().st_mode & 0o044) for file in Path(logs).iterdir()]

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
        stack.callback(os.umask, os.umask(0o022))
        (jobs := Path(folder, "jobs.txt")).write_text("echo secret; false")
        assert others_can_read(0o600, 0o755, "a") == [False] * 3
        assert others_can_read(0o644, 0o700, "b") == [False] * 3
        assert others_can_read(0o644, 0o755, "c") == [True] * 3
        assert others_can_read(0o600, 0o755, "c") == [False] * 3


def test_a_run_on_a_file_system_with_no_locks_says_so_and_goes_on(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    run(["true"])
    assert "jobs.logs cannot be locked (Function not implemented)" in run.stderr


def test_a_file_longer_than_the_pools_share_runs_every_line_once(run):
    run([f"echo {number} >> ran" for number in range(50)], *TWO)
    assert sorted(map(int, ran())) == list(range(50))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--gpus", "2"], "2"),
        (["--memory", "900T"], "could never start"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--device", "tpu"], "tpu"),
        (["--logs", "jobs.txt"], "cannot use jobs.txt"),
    ],
)
def test_bad_input_starts_no_job_and_leaves_no_folder(run, options, words):
    run(["touch ran"], *options, status=2)
    assert words in run.stderr
    assert sorted(os.listdir()) == ["jobs.txt", "saver.py"]


def test_commands_come_from_standard_input_and_jobs_get_none_of_it(start):
    report, _ = finish(start([], *TWO, file="-"), 0, "\ufeffcat\r\necho last")
    assert [Path(job["log"]).read_text() for job in report] == ["", "last\n"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_intake_and_gives_time_to_save(start, run, number):
    lines = ["echo first >> ran", f"cd . && {SAVE} && true", "echo last >> ran"]
    process = start(lines, "--device", "host:0", "--retries", "3")
    wait_for("up")
    process.send_signal(number)
    wait_for(f"got-{signal.SIGTERM if number == signal.SIGHUP else number}")
    Path("go").touch()
    report, _ = finish(process, 128 + number)
    assert Path("saved").exists()
    assert column(report, "outcome") == ["succeeded", "interrupted", "not_started"]
    assert column(report, "attempts") == [1, 1, 0]
    assert column(run(lines, "--resume"), "outcome") == ["skipped", "succeeded", "succeeded"]


def test_a_job_that_outlasts_its_grace_is_killed(start):
    process = start([SAVE], *TWO, "--grace", "0.5")
    wait_for("up")
    process.terminate()
    assert column(finish(process, 143)[0], "outcome") == ["interrupted"]
    assert not Path("saved").exists()


def test_a_signal_to_every_process_reaches_a_job_once_and_interrupts_it(start):
    process = start([SAVE], *TWO)
    wait_for("up")
    for one in psutil.Process(process.pid).children(recursive=True):
        one.terminate()
    wait_for("got-15")
    process.terminate()
    while "stopping" not in process.stderr.readline():
        assert process.poll() is None
    Path("go").touch()
    (job,), _ = finish(process, 143)
    assert (job["outcome"], job["status"], Path("got-15").read_text()) == ("interrupted", 0, "x")


def test_user_signals_reach_the_jobs_and_end_nothing(start):
    process = start([f"{SAVE} | tee out && echo after >> ran", "true"], "--device", "host:0")
    wait_for("up")
    for number in signal.SIGUSR1, signal.SIGUSR2:
        process.send_signal(number)
        wait_for(f"got-{number}")
    Path("go").touch()
    assert column(finish(process, 0)[0], "outcome") == ["succeeded"] * 2
    assert ran() == ["after"]


def test_a_reader_that_pauses_holds_up_neither_jobs_nor_a_signal(start):
    process = start([*[f"true {'x' * 3000}"] * 20, SAVE], "--device", "host:0")
    for pipe in process.stdout, process.stderr:
        with contextlib.suppress(OSError):  # It already holds more.
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
    wait_for("up")
    process.terminate()
    wait_for("got-15")
    Path("go").touch()
    assert process.wait(PATIENCE) == 143
    assert stored()[-1]["outcome"] == "interrupted"


def test_a_second_signal_kills_the_jobs(start):
    process = start([SAVE], *TWO)
    wait_for("up")
    process.send_signal(signal.SIGINT)
    wait_for("got-2")
    time.sleep(_run._SAME_SIGNAL)  # Any sooner, it would be the same request.
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert column(finish(process, 130)[0], "outcome") == ["interrupted"]
    assert stored()[-1]["outcome"] == "interrupted"
    until(lambda: not any(map(is_alive, descendants)))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_kill_9_leaves_no_job_and_resume_repeats_only_the_one_in_flight(start, run):
    lines = ["echo first >> ran", f"echo held >> ran; {SAVE} | cat", "echo last >> ran"]
    process = start(lines, "--device", "host:0")
    wait_for("up")
    run(lines, "--resume", status=2)
    assert "another run is using" in run.stderr
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait(PATIENCE)
    until(lambda: not any(map(is_alive, descendants)))
    Path("go").touch()
    run(lines, "--resume")
    assert ran() == ["first", "held", "held", "last"]


def test_a_store_that_fills_up_stops_the_run_and_loses_no_job(start, run):
    lines = [f"echo {number} >> ran" for number in range(20)]
    # Past this size a write is cut short and then fails, as on a full disk.
    limited = "bash", "-c", 'ulimit -f 200; exec "$@"', "bash"
    report, err = finish(start(lines, "--device", "host:0", before=limited), 1)
    assert "no more jobs will start: cannot write" in err
    assert column(report, "outcome").count("succeeded") == len(ran()) < 20
    run(lines, "--resume")
    assert set(map(int, ran())) == set(range(20))
    assert len(ran()) <= 21


def test_a_closed_output_ends_no_job(start):
    process = start([f"echo {number} >> ran" for number in range(3)], *TWO)
    process.stdout.close()
    process.stderr.close()
    assert process.wait(PATIENCE) == 0
    assert len(ran()) == 3


def test_with_no_gpu_it_says_how_to_use_the_cpu(capsys):
    if gpu_count():
        pytest.skip("this machine has a GPU")
    write_jobs(["true"])
    assert _command.main(["run", "jobs.txt"]) == 2
    assert "--device host:0" in capsys.readouterr().err


def test_a_run_does_not_spend_its_start_on_importing_numpy():
    write_jobs(["true", "false"])
    code = """
        import sys
        from gpuactors.services.cli._command import main
        assert main(["run", "jobs.txt", "--device", "host:0"]) == 1
        assert "numpy" not in sys.modules
    """
    run_python(code)


def test_a_refused_line_keeps_every_job_from_starting(run):
    run(["touch ran", "seed=7", "touch ran-$seed"], status=2)
    assert "line 2 of jobs.txt only changes the state" in run.stderr
    assert sorted(os.listdir()) == ["jobs.txt", "saver.py"]


def test_starts_are_staggered_and_keep_their_order(run):
    run(["true"] * 3, *TWO, "--stagger", "0.2s")
    assert all(b - a > 0.19 for a, b in itertools.pairwise(column(stored(), "since")))


def test_retries_that_wait_for_a_busy_device_leave_no_other_idle(run):
    lines = ["until [ -e go ]; do sleep 0.01; done", *["false"] * 12, "touch go"]
    jobs = run(lines, *TWO, "--retries", "1", "--run-limit", str(PATIENCE), status=1)
    assert [job["attempts"] for job in jobs] == [1, *[2] * 12, 1]


def test_a_report_that_cannot_be_written_is_a_failure(start):
    process = start(["true"], *TWO, before=["sh", "-c", 'exec "$@" > /dev/full', "sh"])
    assert "cannot write the report" in process.communicate()[1]
    assert process.returncode == 1


@pytest.fixture
def others(monkeypatch):
    """The GiB that other programs hold of two made-up GPUs of 80. A missing key is missing NVML."""
    held = {"GPU-0": 50, "GPU-1": 0}

    def usage(uuid):
        if uuid not in held:
            raise NvmlUnavailable("NVML is missing")
        return GpuUsage(free=(80 - held[uuid]) << 30, utilization=0, processes=())

    def info(device):
        return ga.DeviceInfo(device, "Test card", f"GPU-{device.index}", 80 << 30)

    monkeypatch.setattr(_fresh, "device_info", info)
    monkeypatch.setattr(_others, "gpu_usage", usage)
    return held


def test_jobs_keep_off_a_gpu_that_another_program_uses(run, others):
    run(["echo $CUDA_VISIBLE_DEVICES >> ran"] * 3, "--device", "0,1")
    assert ran() == ["GPU-1"] * 3


@pytest.mark.parametrize("options", [(), ("--no-wait", "--memory", "40G")])
def test_a_run_says_what_it_waits_for_and_starts_when_that_is_free(
    run, others, monkeypatch, options
):
    def leave_when_told(output, stream, text):
        if "waiting for cuda:0" in text and "50.0 GiB" in text:
            Path("told").touch()
            others["GPU-0"] = 0

    monkeypatch.setattr(_output.OutputWriter, "write", leave_when_told)
    run(["test -e told"], "--device", "0", *options)


@pytest.mark.parametrize("options", [(), ("--memory", "30G")])
def test_no_wait_shares_a_gpu_that_has_room(run, others, options):
    (job,) = run(["true"], "--device", "0", "--no-wait", *options)
    assert job["devices"] == ["cuda:0"]


def test_without_nvml_it_says_so_once_and_runs(run, others):
    others.clear()
    run(["true"], "--device", "0,1", "--memory", "80G")
    assert run.stderr.count("gpuactors: NVML is missing") == 1


def test_a_run_names_the_process_that_it_waits_for_and_gives_a_lost_gpu_no_job(
    start, simulate, monkeypatch
):
    daemon = Process(card=1, memory=30 * MIB, pid=4_100_001, name="nvidia-cuda-mps-server")
    client = Process(card=1, memory=2 * GIB, name="vllm", kind="mps")
    machine = simulate(Card(lost=True), Card(), others=[daemon, client])
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    process = start(["true"] * 3)
    while "waiting for" not in (said := process.stderr.readline()):
        assert said
    assert "cuda:1: process 4100000 (vllm) holds 2.0 GiB" in said
    machine.change(others=[daemon])
    assert column(finish(process, 0)[0], "devices") == [["cuda:1"]] * 3
    machine.change(Card(lost=True), Card(lost=True))
    report, err = finish(start(["true"], "--no-wait", "--logs", "none"), 1)
    assert column(report, "outcome") == ["not_started"]
    assert "fallen off the bus" in err


@pytest.mark.gpu
def test_a_real_gpu_is_waited_for_and_then_shared_with_no_wait(start):
    ga.open("cuda:0").zeros(1 << 20, "uint8").download().result()  # This is the other program.
    code = "import gpuactors as ga; print(*[gpu.uuid for gpu in ga.devices()])"
    lines = [shlex.join([sys.executable, "-c", code])]
    process = start(lines, "--device", "0")
    said = process.stderr.readline() + process.stderr.readline()
    assert "waiting for cuda:0" in said, said
    process.terminate()
    assert column(finish(process, 143)[0], "outcome") == ["not_started"]
    (job,), _ = finish(start(lines, "--device", "0", "--no-wait", "--memory", "1G"), 0)
    assert Path(job["log"]).read_text().split() == [ga.devices()[0].uuid]


@pytest.mark.parametrize(
    ("line", "variables"),
    [
        ("show a=b,c  -x @1 50% :", {}),
        ("./first/show", {}),
        ("without-shebang", {}),
        ("no-such-program", {}),
        ("first", {}),
        ("echo plain words", {}),
        ("echo --version", {}),
        ("false", {}),
        ("type show", {}),
        ("printenv PWD", {"PWD": "/"}),
        ("printenv _", {}),
        ("show", {"BASH_FUNC_show%%": "() { echo a function; }"}),
        ("printenv SET", {"BASH_ENV": "setup.sh"}),
        ("show", {"PATH": "second:{}/first:/usr/bin:/bin"}),
    ],
)
def test_a_plain_line_does_what_it_does_under_bash(run, monkeypatch, line, variables):
    for folder in "first", "second":
        Path(folder).mkdir()
        for name, start in ("show", "#!/bin/sh"), ("without-shebang", "#!/bin/sh" * (folder > "g")):
            Path(folder, name).write_text(f'{start}\necho {folder} "$0" "$#" "$@"\n')
            Path(folder, name).chmod(0o755)
    Path("setup.sh").write_text("export SET=yes")
    usual = {"PWD": "{}", "PATH": "{}:{}/first:{}/second:/usr/bin:/bin"}
    for name, value in (usual | variables).items():
        monkeypatch.setenv(name, value.replace("{}", os.getcwd()))
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    wanted = subprocess.run([shutil.which("bash"), "-c", "--", line], **streams)
    (job,) = run([line], status=int(wanted.returncode != 0))
    assert (job["status"], Path(job["log"]).read_bytes()) == (wanted.returncode, wanted.stdout)


def test_an_appended_line_waits_for_its_continuation(run):
    Path("more").write_text("\necho marker > taken\necho a >> ran \\\n")
    line = "cat more >> jobs.txt; until [ -e taken ]; do sleep 0.01; done; echo ' b' >> jobs.txt"
    assert len(run([line], *TWO)) == 3
    assert Path("ran").read_text() == "a b\n"


def test_a_continued_line_that_is_never_finished_runs_last(run):
    Path("more").write_text("\necho a >> ran \\\n")
    run(["cat more >> jobs.txt; sleep 0.3"])
    assert ran() == ["a"]


def test_resume_repeats_what_comes_after_a_job_that_runs_again(run):
    later = ["cat a > c #ga after=b", "cp a b #ga name=b after=a", "true"]
    run([*later, "echo 1 > a #ga name=a"][::-1])
    report = run([*later, "echo 2 > a #ga name=a"][::-1], "--resume")
    assert column(report, "outcome") == ["succeeded", "skipped", "succeeded", "succeeded"]
    assert Path("c").read_text() == "2\n"


def test_noclobber_holds_for_later_lines(run):
    Path("precious").write_text("old")
    run(["set -o noclobber", "echo new > precious"], status=1)
    assert Path("precious").read_text() == "old"
