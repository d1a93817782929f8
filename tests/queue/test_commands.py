"""The queue's commands, on host devices."""

import json
import os
import select
import shlex
import subprocess
import sys
import termios
import threading
import types
from pathlib import Path

import psutil
import pytest

from gpuactors.services.cuda._usage import GpuUsage
from gpuactors.services.queue import _status
from gpuactors.services.queue._client import ask, current_surroundings
from gpuactors.services.queue._job import QueuedJob
from gpuactors.services.queue._preemption import Occupancy, victims
from simulated.machine import GIB, Card, Process
from support import PATIENCE, gpu_count, until


def ran():
    return Path("ran").read_text().split()


def test_a_job_has_the_words_the_folder_and_the_environment_of_its_add(queue, monkeypatch):
    monkeypatch.setenv("ONLY_AT_FIRST", "1")
    assert "No jobs" in queue("status")
    monkeypatch.delenv("ONLY_AT_FIRST")
    monkeypatch.setenv("SECRET", "caf\udce9")
    Path("sub").mkdir()
    monkeypatch.chdir("sub")
    script = 'printf "%s\\n" "$PWD" "$SECRET$ONLY_AT_FIRST" "$GPUACTORS_JOB" "$(umask)" "$@" > out'
    words = ["$(touch a)", "--gpus", "--", "", "a\nb"]
    umask = os.umask(0o027)
    try:
        assert queue("add", "--", "sh", "-c", script, "sh", *words) == "1\n"
    finally:
        os.umask(umask)
    queue("wait")
    expected = [os.getcwd(), "caf\udce9", "1", "0027", *words, ""]
    assert Path("out").read_bytes() == os.fsencode("\n".join(expected))


def test_each_job_has_its_outcome_and_log_and_wait_reports_it_once(queue):
    for line in "echo out; echo err >&2", "echo why; exit 3", "exit 0":
        queue.add(line)
    queue.add("sleep 600", "--run-limit", "0.05", "--retries", "1")
    queue("add", "./no-such-program")
    queue("wait", 1, 3)
    queue("wait", 4, 5, status=1)
    queue("wait", status=1)
    assert "job 2 failed (status 3): echo why; exit 3" in queue.stderr
    queue("wait")
    assert queue.jobs() == ["succeeded", "failed", "succeeded", "timed_out", "failed"]
    assert queue.jobs("attempts") == [1, 1, 1, 2, 1]
    assert queue.jobs("last_lines")[1] == ["why"]
    assert "no-such-program" in queue.jobs("error")[4]
    assert queue("logs", 1) == "out\nerr\n"


def test_higher_priorities_start_first_and_equal_ones_in_order(queue):
    queue("queue", "--pause")
    for number, priority in enumerate([0, -1, 0, 0, 2, 0, 0], 1):
        queue.add(f"echo {number} >> ran", "--priority", priority)
    assert set(queue.jobs("why")) == {"the queue is paused"}
    queue("cancel", 1, 3, 6)
    queue("retry", 1, 6)
    queue("queue", "--resume")
    queue("wait", 1, 2, 4, 5, 6, 7)
    assert ran() == ["5", "1", "4", "6", "7", "2"]


def test_a_job_after_a_failure_waits_until_that_is_retried_and_succeeds(queue):
    queue.add("test -e fixed", "--name", "prepare")
    queue.add("echo 2 >> ran", "--after", "prepare")
    queue.add("echo 3 >> ran", "--after", 2)
    queue("wait", 3, status=1)
    queue("wait", status=1)
    assert queue.jobs("why") == [None, "job 1 failed, so retry it", "after job 2"]
    Path("fixed").touch()
    queue("retry", "prepare")
    queue("wait")
    assert (ran(), queue.jobs("attempts")) == (["2", "3"], [2, 1, 1])


def test_a_file_gives_a_job_for_each_line_with_its_own_needs(queue):
    queue.hold("busy")
    queue.started("busy")
    lines = "mkdir out", "ls out/a #ga after=a", "touch out/a #ga name=a", "true #ga gpus=1"
    Path("jobs.txt").write_text("\n".join(lines))
    assert queue("add", "--gpus", 0, "--file", "jobs.txt").split() == ["2", "3", "4", "5"]
    queue("wait", 3)
    assert queue.jobs() == ["running", *["succeeded"] * 3, "waiting"]
    assert queue.jobs("line") == [None, 1, 2, 3, 4]
    assert queue.jobs("devices")[:2] == [["host:0"], []]


def test_cancel_gives_a_job_its_grace_and_no_retry(queue):
    queue.add("trap 'touch saved; exit 1' TERM; touch up; sleep 600 & wait", "--retries", 3)
    queue.add("trap '' TERM; touch deaf; sleep 600", "--grace", "0.1")
    until(Path("up").exists)
    queue("cancel", 1)
    until(Path("deaf").exists)
    queue("cancel", 2)
    queue("wait", 1, 2, status=1)
    assert Path("saved").exists()
    assert (queue.jobs(), queue.jobs("attempts")) == (["cancelled"] * 2, [1, 1])


def test_bad_input_is_refused_and_queues_nothing(queue):
    queue.hold("taken")
    queue.started("taken")
    Path("cycle.txt").write_text("true\ntrue #ga name=a after=b\ntrue #ga name=b after=a")
    Path("typo.txt").write_text("true\ntrue #ga gpu=1")
    for words, expected in {
        "add": "add takes one of",
        "add --shell true -- true": "add takes one of",
        "add --gpus 2 true": "needs 2 GPUs",
        "add --gpus two true": "--gpus is a whole number",
        "add --memory 900T true": "could never start",
        "add --memory 1G --gpus 0 true": "has none",
        "add --after 2 true": "no job 2",
        "add --name taken true": "job 1 is named taken",
        "add --name 12 true": "not just a number",
        "add --file cycle.txt": "cycle",
        "add --file typo.txt": "line 2 of typo.txt",
        "add --file absent": "cannot read",
        "add --shell 'if true'": "not a whole command",
        "add --shell ''": "no commands",
        "add -- env CUDA_VISIBLE_DEVICES=1 true": "chooses its own GPU",
        "add -- SEED=1 true": "no program",
        "cancel 1 absent": "no job absent",
        f"logs {'9' * 30}": "no job",
        "wait caf\udce9": "no job",
        "retry 1": "nothing to retry",
        "queue --device tpu": "tpu",
    }.items():
        queue(*shlex.split(words), status=2)
        assert expected in queue.stderr, words
    queue.until("running")


def test_with_no_gpu_it_says_how_to_use_the_cpu(unconfigured):
    if gpu_count():
        pytest.skip("this machine has a GPU")
    unconfigured("add", "true", status=2)
    assert "gpuactors queue --device host:0" in unconfigured.stderr
    unconfigured("wait", unconfigured.add("true", "--gpus", 0))


def test_settings_change_while_jobs_run(queue):
    queue("queue", "--device", "host:0,host:1", "--jobs-per-device", 2)
    for name in "abcd":
        queue.hold(name)
        queue.started(name)
    queue.add("true", "--gpus", 2)
    assert "host:1\njobs per device: 1" in queue("queue", "--device=host:1", "--jobs-per-device=1")
    last = queue.add("true")
    queue.release("a", "b", "c")
    queue("wait", "a", "b", "c")
    assert queue.jobs()[3:] == ["running", "waiting", "waiting"]
    queue.release("d")
    queue("wait", last)
    queue("wait", status=1)
    assert "job 5 cannot start: it needs 2 GPUs" in queue.stderr


def test_logs_follows_a_job_to_its_end(queue):
    queue.hold("a", then="echo last")
    with queue.popen("logs", "-f", "a", stdout=subprocess.PIPE) as follower:
        queue.started("a")
        queue.release("a")
        assert follower.communicate(timeout=PATIENCE)[0] == b"last\n"


def on_terminal(queue, *words, until_shown, size=(24, 100)):
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, size)
    env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    process = queue.popen(*words, stdin=terminal, stdout=terminal, env=env)
    with open(screen, "rb", 0) as reader, open(terminal, "wb"), process:
        shown = b""
        while until_shown not in shown and select.select([reader], [], [], PATIENCE)[0]:
            shown += reader.read(4096)
        process.kill()
    assert until_shown in shown
    return shown.decode()


def test_a_jobs_text_is_only_text(queue):
    text = "[bold]:smile: \x1b]0;title\x07\x1b[2J\u202e"
    queue("add", "--name", "[red]x[/]", "--", "echo", text, "end")
    queue("wait")
    assert json.loads(queue("status", "--json"))[0]["command"] == shlex.join(["echo", text, "end"])
    for shown in queue("status"), on_terminal(queue, "status", until_shown=b"1 succeeded."):
        assert "[red]x[/]" in shown
        assert r"[bold]:smile: \x1b]0;title\x07\x1b[2J" in shown
    assert queue("logs", 1) == f"{text} end\n"
    assert on_terminal(queue, "logs", 1, until_shown=b"end").strip().isprintable()


def test_status_works_on_a_terminal_that_has_only_ascii(queue, monkeypatch):
    queue("wait", queue.add("echo café"))
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "echo caf?" in on_terminal(queue, "status", until_shown=b"1 succeeded.")


def test_status_keeps_to_the_screen_and_json_has_every_job(queue):
    queue.hold("a")
    queue.started("a")
    Path("jobs.txt").write_text("true\n" * 600)
    queue("add", "--file", "jobs.txt")
    assert queue("status").endswith("1 running, 600 waiting. --json has the other 576.\n")
    assert queue.jobs("job") == list(range(1, 602))
    on_terminal(queue, "status", "--watch", until_shown=b"600 waiting", size=(15, 80))


def test_add_and_status_import_nothing_heavy(queue):
    for words in ["add", "true"], ["status"]:
        argv = [sys.executable, "-X", "importtime", "-m", "gpuactors", *words]
        imports = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
        assert "gpuactors.services.queue._client" in imports
        assert "gpuactors.actors" not in imports


def test_every_gpu_is_used_whoever_starts_the_queue(unconfigured, simulate, monkeypatch):
    machine = simulate(Card(), Card(), others=[Process(card=0, memory=2 * GIB, name="vllm")])
    for name, value in (machine.env | {"CUDA_VISIBLE_DEVICES": "0"}).items():
        monkeypatch.setenv(name, value)
    queue = unconfigured
    queue.hold("a")
    queue.started("a")
    queue.add("true")
    until(lambda: "cuda:0: process 4100000 (vllm)" in queue.jobs("why")[1])
    _, first, second = queue("status").splitlines()[:3]
    assert (first.split()[-2], second.split()[-2:]) == ("vllm", ["job", "1"])


# Suspending.


def is_stopped(process):
    return process.status() == psutil.STATUS_STOPPED


def test_a_suspended_job_gives_up_its_device_and_resumes_in_its_turn(queue):
    queue.hold("a", "--run-limit", PATIENCE)
    queue.hold("b")
    process = queue.started("a")
    queue("suspend", "a")
    assert is_stopped(process)
    queue.started("b")
    queue.release("a")
    queue("resume", "a")
    assert "needs host:0" in queue.stderr
    assert queue.jobs() == ["suspended", "running"]
    queue.release("b")
    queue("wait")
    assert queue.jobs("attempts") == [1, 1]
    queue("suspend", "a", status=2)


def test_a_suspended_job_can_be_cancelled_and_its_death_is_noticed(queue):
    for name in "ab":
        queue.hold(name)
        process = queue.started(name)
        queue("suspend", name)
    queue.hold("c")
    queue("cancel", "a")
    process.kill()
    queue.until("cancelled", "failed", "running")


def test_preempt_suspends_the_lowest_job_only_if_no_device_is_free(queue):
    queue("queue", "--device", "host:0,host:1")
    queue.hold("low", "--priority", -1)
    low = queue.started("low")
    queue("wait", queue.add("true", "--preempt"))
    queue.hold("high")
    queue.started("high")
    queue.add("true", "--preempt", "--priority", -1)
    queue.hold("urgent", "--preempt", "--priority", 1)
    queue.started("urgent")
    assert is_stopped(low)
    assert queue.jobs() == ["suspended", "succeeded", "running", "waiting", "running"]
    queue.release("urgent")
    queue.until("running", "succeeded", "running", "waiting", "succeeded")
    queue("wait", queue.add("true", "--preempt", "--priority", 1, "--gpus", 2))
    queue.release("low", "high")
    queue("wait")
    assert set(queue.jobs("attempts")) == {1}


def test_victims_are_the_fewest_and_lowest_that_make_room():
    def job(number, priority=0, **fields):
        return QueuedJob(number=number, command="", priority=priority, **fields)

    def chosen(rooms, **needs):
        found = victims(job(9, 5, **needs), rooms)
        return found and sorted(one.number for one in found)

    shared = Occupancy(3, 80, [job(1, memory=30), job(2, 1, memory=30), job(3, memory=10)])
    assert [chosen([shared], memory=size) for size in (0, 50, 80, 81)] == [
        [3],
        [1, 3],
        [1, 2, 3],
        None,
    ]
    assert chosen([shared, Occupancy(1, 80, [])]) == []
    assert chosen([Occupancy(1, 80, [job(1, refusal="NCCL")]), Occupancy(1, 80, [job(2, 4)])]) == [
        2
    ]
    assert chosen([Occupancy(1, 80, [job(1)]), Occupancy(1, 80, [job(2, 5)])], gpus=2) is None


def test_a_mistyped_program_is_refused_unless_an_earlier_job_may_install_it(queue):
    for name in "pyhton", "echo a b":
        queue("add", "--", name, status=2)
        assert f"no program {name!r} on your PATH" in queue.stderr
    queue("add", "--after", queue.add("true"), "--", "installed-by-then")


def test_status_shows_the_last_reading_while_nvml_is_slow(monkeypatch):
    may_answer, readings = threading.Semaphore(), iter([10])

    def gpu_usage(card):
        with may_answer:
            return GpuUsage(free=1, utilization=next(readings, 20), processes=())

    def utilization():
        meters.add_usage([device := {"uuid": "GPU-0", "memory": 3}])
        return device.get("utilization")

    monkeypatch.setattr(_status, "gpu_usage", gpu_usage)
    meters = _status.Meters([types.SimpleNamespace(card="GPU-0")])
    assert utilization() == 10
    with may_answer:
        assert [utilization(), utilization()] == [10, 10]
    until(lambda: utilization() == 20)


def test_a_job_has_the_limits_of_its_add_whichever_command_started_the_process(queue):
    def shell(script):
        return subprocess.check_output(["bash", "-c", script], text=True)

    command = f"{shlex.quote(sys.executable)} -m gpuactors"
    report = "nice; ulimit -Sn -Hn -t; grep Cpus_allowed: /proc/self/status"
    confined = f"ulimit -n 200 -t 5000; nice taskset -c {min(os.sched_getaffinity(0))}"
    shell(f"{confined} {command} status")
    for prefix in "", confined, "ulimit -Sn 300;":
        number = int(shell(f"{prefix} {command} add --shell '{report}'"))
        queue("wait", number)
        assert queue("logs", number) == shell(f"{prefix} bash -c '{report}'")


def test_a_job_that_cannot_have_its_limits_says_so_in_its_log(queue):
    surroundings = current_surroundings()
    surroundings["limits"]["cores"] = [100_000]
    ask(
        "add",
        token="t",
        surroundings=surroundings,
        needs=[],
        source=None,
        work=(["true"], None, ""),
    )
    queue("wait")
    assert "cannot have its own taskset, and" in queue("logs", 1)


def test_a_retry_makes_no_second_unfinished_job_of_one_name(queue):
    for _ in range(2):
        queue.add("false", "--name", "a")
        queue("wait", "a", status=1)
    queue("queue", "--pause")
    queue("retry", 1, 2, status=2)
    queue("retry", 1)
    for words in ["retry", 2], ["add", "--name", "a", "true"]:
        queue(*words, status=2)
        assert "job 1 is named a" in queue.stderr
    assert queue.jobs() == ["waiting", "failed"]


def test_wait_names_the_job_that_failed_at_the_head_of_a_chain(queue):
    queue.add("false"), queue.add("true", "--after", 1), queue.add("true", "--after", 2)
    queue("wait", 3, status=1)
    assert "job 3 cannot start: job 1 failed, so retry it" in queue.stderr


@pytest.mark.parametrize("names", [["a"], []])
def test_wait_does_not_wait_for_a_job_whose_device_has_left(queue, names):
    queue.hold("a"), queue.started("a")
    queue("suspend", "a"), queue("queue", "--device", "host:1"), queue("resume", "a")
    queue("wait", *names, status=1)
    assert "job 1 cannot resume: needs host:0" in queue.stderr


@pytest.mark.parametrize(("text", "cause"), [(b"#!/bin/sh\r\n", "CRLF"), (b"true\n", "no #! line")])
def test_a_script_that_cannot_be_executed_fails_with_the_cause(queue, text, cause):
    Path("script").write_bytes(text)
    Path("script").chmod(0o700)
    queue("add", "--", "./script")
    queue("wait", status=1)
    assert cause in queue.stderr
