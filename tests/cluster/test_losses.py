"""Workers and submitters that die, freeze and join."""

import functools
import json
import signal
from pathlib import Path

import psutil
import pytest

import gpuactors as ga
import held_jobs as held
from gpuactors.services.cli._command import main
from support import PATIENCE, run_python, until


@pytest.fixture(autouse=True)
def never_twice_at_once(in_empty_folder):
    yield
    assert not Path("twice-at-once").exists()


@pytest.fixture
def short_lease():
    """The shortest that Dask allows."""
    with pytest.importorskip("dask").config.set({"distributed.comm.timeouts.tcp": "11s"}):
        yield


@pytest.fixture
def start(cluster, start_run):
    place = "--scheduler", cluster.address, "--device", "host:0"
    return functools.partial(start_run, "jobs.txt", *place)


def outcomes(process):
    report = json.loads(process.communicate(timeout=PATIENCE)[0])
    return [(job["outcome"], job["attempts"]) for job in report]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_worker_that_ends_costs_each_of_its_jobs_one_attempt(cluster, make, number):
    cluster.add("a", "b")
    pool = make(cluster, "host:0", jobs_per_device=2)
    on_b = [pool.options(device=cluster.device("b")).command(held.argv(n)) for n in "bc"]
    held.started("b"), held.started("c")
    retried, lost = pool.options(retries=1).command(held.argv("x")), pool.command(held.argv("y"))
    pids = [held.started(name)[1] for name in "xy"]
    cluster.workers["a"].send_signal(number)
    with pytest.raises(ga.WorkerLostError, match=r"worker \S+-a left"):
        lost.result(PATIENCE)
    assert all(map(held.is_gone, pids))
    held.release("b", "c", "x", "y")
    ga.join_all([*on_b, retried]).result(PATIENCE)
    assert [[worker for worker, _ in held.starts(name)] for name in "xy"] == [["a", "b"], ["a"]]
    assert (pool.devices, pool.stats().health) == ([cluster.device("b")], "healthy")


@pytest.mark.parametrize("is_dropped", [False, True], ids=["listed", "dropped"])
def test_a_frozen_workers_job_is_dead_before_it_runs_again(short_lease, cluster, make, is_dropped):
    cluster.add("a", "b")
    pool = make(cluster, "host:0", retries=1)
    call = pool.command(held.argv("x"))
    first, pid = held.started("x")
    cluster.workers[first].send_signal(signal.SIGSTOP)
    if is_dropped:
        scheduler = cluster.client.cluster.scheduler
        stream = scheduler.stream_comms[scheduler.aliases[first]]
        cluster.client.loop.add_callback(stream.comm.abort)
    assert held.started("x", 2)[0] != first
    assert held.is_gone(pid)
    cluster.workers[first].send_signal(signal.SIGCONT)
    if not is_dropped:
        until(lambda: len(pool.devices) == 2)  # It is of use again.
        pool.options(device=cluster.device(first)).command(["true"]).result(PATIENCE)
    held.release("x")
    call.result(PATIENCE)
    assert len(held.starts("x")) == 2


def test_jobs_wait_for_a_first_worker_and_use_one_that_joins(cluster, make):
    pool = make(cluster, "host:0")
    calls = [pool.command(held.argv(name)) for name in "xy"]
    cluster.add("a")
    assert held.started("x")[0] == "a"
    cluster.add("b")
    assert held.started("y")[0] == "b"
    held.release("x", "y")
    ga.join_all(calls).result(PATIENCE)


def test_a_worker_that_is_started_again_keeps_its_devices_names(cluster, make):
    cluster.add("a")
    pool = make(cluster, "host:0", retries=1)
    call = pool.command(held.argv("x"))
    held.started("x")
    cluster.workers["a"].kill()
    until(lambda: not cluster.names())
    cluster.add("a")
    held.started("x", 2)
    held.release("x")
    call.result(PATIENCE)
    assert pool.devices == [cluster.device("a")]


def test_a_job_outlives_a_broken_connection_of_the_client(cluster, make):
    cluster.add("a")
    call, client = make(cluster, "host:0").command(held.argv("x")), cluster.client
    held.started("x")

    def presences():
        return {key for key in client.cluster.scheduler.tasks.copy() if key.startswith("int-")}

    before = presences()
    client.loop.add_callback(client.scheduler_comm.comm.abort)
    until(lambda: presences() - before)
    held.release("x")
    call.result(PATIENCE)


def test_a_program_that_ends_waits_for_its_jobs_before_dask_closes(cluster):
    cluster.add("a")
    program = """
        import sys, gpuactors as ga
        import distributed
        pool = ga.Pool("host:0", isolation="job", cluster=distributed.Client(sys.argv[1]))
        pool.command(["sh", "-c", "sleep 1; echo 1"])
        pool.spawn(lambda _, data: print(len(data)), bytes(20_000_000))
    """
    done = run_python(program, cluster.address.replace("127.0.0.1", "localhost"))
    assert done.stdout == "1\n20000000\n"


def test_the_queue_goes_on_when_its_scheduler_is_back(cluster, unconfigured):
    queue, file = unconfigured, Path("scheduler.json")
    cluster.add("a")
    file.write_text(json.dumps({"address": cluster.address}))
    queue("queue", "--scheduler", file, "--device", "host:0")
    queue("status")
    file.unlink()
    queue.kill()
    queue.add("touch ran")
    assert "scheduler.json" in queue("status")
    file.write_text(json.dumps({"address": cluster.address}))
    queue("wait")
    assert Path("ran").exists()


def test_closing_the_client_ends_every_call_and_job(cluster, make):
    cluster.add("a")
    pool = make(cluster, "host:0")
    running, waiting = pool.command(held.argv("x")), pool.command(held.argv("y"))
    _, pid = held.started("x")
    cluster.client.close()
    assert "client been closed" in str(running.exception(PATIENCE))
    assert isinstance(waiting.exception(PATIENCE), ga.ClosedError)
    until(lambda: held.is_gone(pid))


def test_a_killed_runs_jobs_die_and_resume_runs_only_those(cluster, start):
    cluster.add("a", "b")
    Path("jobs.txt").write_text("\n".join(f"bash -c '{held.line(name)}'" for name in "xyz"))
    held.release("x")
    run = start()
    pids = [held.started(name)[1] for name in "yz"]
    run.kill()
    run.wait()
    again = start("--resume")
    held.started("y", 2), held.started("z", 2)
    assert all(map(held.is_gone, pids))
    held.release("y", "z")
    assert outcomes(again) == [("skipped", 0), ("succeeded", 1), ("succeeded", 1)]
    assert Path("jobs.logs/0001.log").read_text() == "begun\n"


def test_a_frozen_runs_jobs_are_stopped_and_do_not_succeed(cluster, start, monkeypatch):
    cluster.add("a")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP", "11s")
    Path("jobs.txt").write_text(f"bash -c '{held.line('x')}'")
    run = start()
    _, pid = held.started("x")
    run.send_signal(signal.SIGSTOP)
    until(lambda: held.is_gone(pid))
    run.send_signal(signal.SIGCONT)
    assert outcomes(run) == [("failed", 1)]


def test_a_run_says_why_it_retries_and_that_it_waits_for_a_worker(cluster, start, capfd):
    cluster.add("a")
    Path("jobs.txt").write_text(f"bash -c '{held.line('x')}'")
    run, said = start("--retries", "1"), []
    held.started("x")
    cluster.workers["a"].kill()
    until(lambda: said.append(capfd.readouterr().err) or "no worker is left" in "".join(said))
    held.release("x")
    cluster.add("b")
    assert outcomes(run) == [("succeeded", 2)]
    assert "-a left before job 1 had ended" in "".join(said) + capfd.readouterr().err


def test_signals_to_a_run_reach_its_jobs(cluster, start):
    cluster.add("a")
    traps = 'trap "touch warned" USR1; trap "echo saved; exit" TERM'
    Path("job.sh").write_text(f"{traps}; {held.line('x')}")
    Path("jobs.txt").write_text("bash job.sh\ntouch never")
    run = start()
    held.started("x")
    run.send_signal(signal.SIGUSR1)
    until(Path("warned").exists)
    run.terminate()
    assert outcomes(run) == [("interrupted", 1), ("not_started", 0)]
    assert "saved" in Path("jobs.logs/0001.log").read_text()


LACKS_FOLDERS = "import os; real = os.path.isdir; os.path.isdir = lambda p: real(p) and p != {!r}"


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ("import gpuactors._background as b; b.RELEASE = '0.0.9'", "release, gpuactors 0.0.9"),
        ("import sys; sys.modules['gpuactors.services.worker'] = None", "of gpuactors, or none"),
        (LACKS_FOLDERS, "has no folder"),
    ],
    ids=["release", "no gpuactors", "folder"],
)
def test_a_run_refuses_a_worker_that_cannot_run_its_jobs(cluster, capsys, before, words):
    cluster.add("a", before=before.replace("{!r}", repr(str(Path.cwd()))))
    Path("jobs.txt").write_text("touch ran")
    assert main(["run", "jobs.txt", "--scheduler", cluster.address, "--device", "host:0"]) == 2
    assert words in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["jobs.txt"]


def test_a_late_worker_of_another_release_is_named_and_left_out(cluster, make, caplog):
    cluster.add("a")
    pool = make(cluster, "host:0")
    cluster.add("b", before="import gpuactors._background as b; b.RELEASE = '0.0.9'")
    until(lambda: "0.0.9" in caplog.text)
    assert pool.devices == [cluster.device("a")]


def test_a_template_that_can_open_no_file_keeps_its_jobs(cluster, make):
    cluster.add("a")
    pool = make(cluster, "host:0", jobs_per_device=2)
    first, second = (pool.command(held.argv(name)) for name in "xy")
    held.started("x")
    template = psutil.Process(held.started("y")[1]).parent()
    used = {int(path.name) for path in Path(f"/proc/{template.pid}/fd").iterdir()}
    limits = template.rlimit(psutil.RLIMIT_NOFILE)
    template.rlimit(psutil.RLIMIT_NOFILE, (min(set(range(max(used) + 2)) - used), limits[1]))
    held.release("x")  # Its end wakes the template, which then looks at the lease.
    first.result(PATIENCE)
    held.release("y")
    second.result(PATIENCE)
