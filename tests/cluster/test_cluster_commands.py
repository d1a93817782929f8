"""`--scheduler`, on a run and on the queue."""

import json
import os
import socket
from pathlib import Path

import pytest

import held_jobs as held
from gpuactors.services.cli._command import main
from gpuactors.services.queue import _dask_client
from support import until


@pytest.fixture
def run(capsys):
    def run(lines, *options, status=0):
        Path("jobs.txt").write_text("\n".join(lines))
        actual = main(["run", "jobs.txt", "--json", "--device", "host:0,host:1", *options])
        out, run.stderr = capsys.readouterr()
        assert actual == status, out + run.stderr
        return json.loads(out) if out else None

    return run


def test_a_file_has_its_logs_journal_and_needs_as_on_one_machine(pair, run):
    lines = ["echo $WORKER $PYTHONUNBUFFERED  #ga name=first", "echo two  #ga gpus=2 after=first"]
    lines += ["echo oh; false | cat", "echo here ${WORKER-}  #ga gpus=0"]
    Path("cluster.json").write_text(json.dumps({"address": pair.address}))
    first, both, failed, _ = run(lines, "--scheduler", "cluster.json", status=1)
    worker, unbuffered = Path(first["log"]).read_text().split()
    assert first["devices"][0].startswith(pair.device(worker, "host:"))
    assert unbuffered == "1"
    assert both["devices"] in ([pair.device(w, f"host:{n}") for n in (0, 1)] for w in "ab")
    assert (failed["status"], failed["last_lines"]) == (1, ["oh"])
    assert Path("jobs.logs/0004.log").read_text() == "here\n"
    journal = map(json.loads, Path("jobs.logs/journal.jsonl").read_text().splitlines())
    assert sorted(one["job"] for one in journal if one["event"] == "end") == [1, 2, 3, 4]
    lines[2] = "true"
    again = run(lines, "--scheduler", pair.address, "--resume")
    assert [job["outcome"] for job in again] == ["skipped", "skipped", "succeeded", "skipped"]


def test_a_variable_that_only_the_submitter_has_is_pointed_out(pair, run, monkeypatch):
    monkeypatch.setenv("SEED", "7")
    run(["echo $HOME $GPUACTORS_JOB", "echo $SEED"], "--scheduler", pair.address)
    assert "line 2 uses $SEED" in run.stderr


def test_needs_that_no_one_worker_meets_are_refused(pair, run):
    run(["true"], "--scheduler", pair.address, "--gpus", "3", status=2)
    assert "only 2 on any one worker" in run.stderr


def test_a_scheduler_that_cannot_be_reached_is_named(run, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(_dask_client, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run(["true"], "--scheduler", address := f"127.0.0.1:{closed.getsockname()[1]}", status=2)
    assert f"cannot reach a Dask scheduler at {address}" in run.stderr
    run(["true"], "--scheduler", "missing.json", status=2)
    assert "missing.json is neither an address" in run.stderr
    assert os.listdir() == ["jobs.txt"]


def test_the_queue_runs_cancels_and_shows_jobs_on_a_cluster(pair, unconfigured):
    queue = unconfigured
    assert pair.device("b") in queue("queue", "--scheduler", pair.address, "--device", "host:0")
    for name in "xyz":
        queue.add(f"bash -c '{held.line(name)}'", "--name", name)
    (worker, pid), _ = held.started("x"), held.started("y")
    assert pair.device(worker) in queue("status")
    until(lambda: queue("logs", "x") == "begun\n")
    queue("suspend", "x", status=1)
    queue("add", "--preempt", "true", status=2)
    queue("queue", "--jobs-per-device", "2", status=2)
    assert "would stop the jobs" in queue.stderr
    queue("cancel", "x")
    queue.until("cancelled", "running", "running")
    assert held.is_gone(pid)
    held.release("y", "z")
    queue("wait", "y", "z")
    assert "devices: host:0\n" in queue("queue", "--no-scheduler")


def test_a_killed_queues_jobs_on_a_cluster_are_stopped_and_never_start_again(pair, unconfigured):
    queue = unconfigured
    queue("queue", "--scheduler", pair.address, "--device", pair.device("a"))
    for name in "xy":
        queue.add(f"bash -c '{held.line(name)}'")
    _, pid = held.started("x")
    queue.kill()
    until(lambda: held.is_gone(pid))
    queue.until("interrupted", "running")
    held.release("y")
    queue("wait", 2)
    assert len(held.starts("x")) == 1
