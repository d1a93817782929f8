"""No job is lost, started twice or killed, whatever becomes of the queue's process."""

import contextlib
import errno
import json
import os
import random
import resource
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gpuactors import _background
from gpuactors.services.pool._fresh import _kept
from gpuactors.services.pool._spec import Keeping
from gpuactors.services.queue import _client
from gpuactors.services.queue._client import ask, current_surroundings
from support import PATIENCE, in_threads, run_python, until


def edit_jobs(queue, change):
    """While the queue has no process."""
    with contextlib.closing(sqlite3.connect(queue.folder / "store.sqlite")) as store, store:
        for number, data in store.execute("SELECT number, data FROM jobs").fetchall():
            change(job := json.loads(data))
            row = json.dumps(job), job.get("outcome", "waiting"), number
            store.execute("UPDATE jobs SET data = ?, outcome = ? WHERE number = ?", row)


def test_the_next_process_learns_how_a_job_ended_and_adopts_one_that_runs(queue):
    queue("queue", "--jobs-per-device", 3)
    processes = {}
    for name, then in ("early", "exit 7"), ("late", "exit 8"), ("stopped", "true"):
        queue.hold(name, then=then)
        processes[name] = queue.started(name)
    template = processes["early"].parent()
    queue.kill()
    queue.release("early")
    queue.until_gone(processes["early"])
    assert queue.jobs() == ["failed", "running", "running"]
    queue.kill()
    queue("cancel", "stopped")
    queue.release("late")
    queue("wait", status=1)
    assert queue.jobs("status") == [7, 8, -signal.SIGTERM]
    assert queue.jobs("attempts") == [1, 1, 1]
    queue.until_gone(template)
    assert os.listdir(queue.folder / "running") == []


def test_an_adopted_job_keeps_its_device_its_retries_and_its_suspension(queue):
    queue.hold("a", "--retries", 1, then="test $(wc -l < a.starts) = 2")
    queue.add("test -e a.go")
    process = queue.started("a")
    queue.kill()
    assert queue.jobs() == ["running", "waiting"]
    queue("cancel", 2)
    queue("suspend", "a")
    queue.kill()
    assert (queue.jobs()[0], process.status()) == ("suspended", psutil.STATUS_STOPPED)
    queue("resume", "a")
    queue.release("a")
    queue("wait", "a")
    assert queue.jobs("attempts") == [2, 0]


def test_a_jobs_peak_memory_outlives_the_process(unconfigured, machine):
    queue, code = (
        unconfigured,
        "import gpuactors as ga; x = ga.open(); x.zeros(1, 'uint8'); input()",
    )
    queue.add(f'until [ -e go ]; do sleep 0.01; done | {sys.executable} -c "{code}"')
    peak = until(lambda: queue.jobs("peak_memory")[0])
    (template,) = queue.process().children()
    queue.kill()
    Path("go").touch()
    queue.until_gone(template)
    assert queue.jobs("peak_memory")[0] >= peak


def test_time_with_no_process_counts_against_the_run_limit(queue):
    queue.hold("a", "--run-limit", "1h")
    queue.started("a")
    queue.kill()
    edit_jobs(queue, lambda job: job.update(since=job["since"] - 3600))
    queue.until("timed_out")


def test_kills_at_any_instant_run_each_job_once(queue):
    queue("queue", "--jobs-per-device", 4, "--pause")
    Path("jobs.txt").write_text("".join(f"echo {n} >> ran; exit {n % 2}\n" for n in range(400)))
    queue("add", "--file", "jobs.txt")
    queue("queue", "--resume")
    pauses = random.Random(0)
    for _ in range(8):
        process = queue.process()
        time.sleep(pauses.uniform(0, 0.03))  # Only to vary the instant.
        process.kill()
        queue.until_gone(process)
    queue("wait", status=1)
    assert sorted(map(int, Path("ran").read_text().split())) == list(range(400))
    assert queue.jobs("status") == [0, 1] * 200
    assert set(queue.jobs("attempts")) == {1}


def test_an_add_that_is_repeated_takes_effect_once(queue):
    request = {"surroundings": current_surroundings(), "needs": [], "source": None}
    for _ in range(2):
        assert ask("add", token="same", work=(["true"], None, ""), **request) == [1, 1]
        queue.kill()
    queue.until("succeeded")


def test_fifty_shells_add_at_once(queue):
    def add(index):
        with queue.popen("add", "touch", index, stdout=subprocess.PIPE) as process:
            return int(process.communicate(timeout=PATIENCE)[0])

    assert sorted(in_threads(50, add)) == list(range(1, 51))
    queue("wait")
    assert all(Path(str(index)).exists() for index in range(50))


def test_after_a_reboot_the_jobs_that_were_running_are_interrupted(queue):
    queue("queue", "--jobs-per-device", 2)
    for name in "abc":
        queue.hold(name, "--retries", 1)
    template = queue.started("a").parent()
    queue.started("b")
    queue.kill()
    template.kill()
    queue.until_gone(template)
    edit_jobs(queue, lambda job: job.update(boot="earlier"))
    next((queue.folder / "running").iterdir()).unlink()  # It had not reached the disk.
    queue.until("interrupted", "interrupted", "running")


def test_no_job_that_had_begun_is_waiting_in_what_a_power_cut_leaves(queue, monkeypatch):
    Path("cut.py").write_text(
        """if True:
        import contextlib, os, shutil
        from gpuactors.services.queue._server import serve
        from gpuactors.services.queue._store import Store

        @contextlib.contextmanager
        def transaction(store, *, sync, real=Store.transaction):
            with real(store, sync=sync):
                yield
            if sync:
                shutil.copy(f"{store.path}-wal", f"{store.path}-synced")
                print("synced", flush=True)

        Store.transaction = transaction
        """
    )
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
    monkeypatch.setattr(_client, "_ENTRY", "cut:serve")
    line = "echo $$ >> a.starts; exec sleep 1000"
    Path("jobs.txt").write_text("true\n" * 20 + f"{line}\n" + "true\n" * 150)
    queue("add", "--file", "jobs.txt")
    template = queue.started("a").parent()
    queue.kill()
    template.kill()
    queue.until_gone(template)
    assert (queue.folder / "process.log").read_text().count("synced") < 20
    os.replace(queue.folder / "store.sqlite-synced", queue.folder / "store.sqlite-wal")
    edit_jobs(queue, lambda job: job.update(boot="earlier"))
    with contextlib.closing(sqlite3.connect(queue.folder / "store.sqlite")) as store, store:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        store.execute("UPDATE settings SET data = replace(data, ?, 'earlier')", [boot])
    queue("wait", status=1)
    outcomes = queue.jobs()
    assert (outcomes[20], outcomes[-1]) == ("interrupted", "succeeded")
    assert len(Path("a.starts").read_text().split()) == 1


def test_once_a_burst_is_over_a_reboot_leaves_waiting_jobs_alone(queue):
    Path("jobs.txt").write_text("true\n" * 5 + "sleep 1.7; touch up; sleep 1000\ntrue\n")
    queue("add", "--file", "jobs.txt")
    until(Path("up").exists)
    queue.kill()
    with contextlib.closing(sqlite3.connect(queue.folder / "store.sqlite")) as store:
        rows = store.execute("SELECT data FROM settings WHERE name = 'imminent'").fetchall()
    assert not any(json.loads(data)[1] for (data,) in rows)


def test_jobs_go_on_after_their_logs_are_cleared_away(queue):
    queue.hold("a")
    queue.add("echo later")
    queue.started("a")
    shutil.rmtree(queue.folder / "logs")
    queue.release("a")
    queue("wait")
    assert queue("logs", 2) == "later\n"


def test_a_queue_whose_folder_is_removed_starts_no_more(queue):
    queue.hold("a")
    queue.add("touch ran")
    job, process = queue.started("a"), queue.process()
    shutil.rmtree(queue.folder)
    queue.until_gone(process)
    template = job.parent()
    queue.release("a")
    queue.until_gone(template)
    assert (queue.jobs(), Path("ran").exists()) == ([], False)


def test_a_wait_that_was_interrupted_leaves_its_failures_to_the_next(queue):
    queue.add("false")
    until(lambda: ask("wait_for_all", since=0))  # All that such a command gets to ask.
    queue("wait", status=1)
    queue("wait")


def test_a_job_that_is_cancelled_as_it_starts_does_not_run_on(queue):
    queue.add("true")
    queue("wait")
    (template,) = queue.process().children()
    template.suspend()
    try:
        queue.add("sleep 600", "--grace", 0)
        queue.until("succeeded", "running")
        queue("cancel", 2)
    finally:
        template.resume()
    queue.until("succeeded", "cancelled")
    queue.add("true")  # The template has then heard all that came before.
    queue("wait", 3)
    assert not template.children()


def test_a_full_disk_refuses_new_jobs_and_loses_none(queue):
    queue("queue", "--jobs-per-device", 2)
    for name in "abc":
        queue.hold(name)
    queue.started("a")
    runaway, process = queue.started("b"), queue.process()
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # Every write fails, as on a full disk.
    queue("add", "true", status=1)
    assert "cannot write" in queue.stderr
    queue.release("a", "c")
    queue("cancel", "b")
    queue.until_gone(runaway)
    queue.until("succeeded", "cancelled", "waiting")
    assert "cannot write" in queue.jobs("why")[2]
    assert "1 waiting, 1 succeeded, 1 cancelled." in (shown := queue("status"))
    assert "free" in shown.splitlines()[1]
    process.rlimit(resource.RLIMIT_FSIZE, limits)
    queue("wait", "c")
    queue.kill()
    assert queue.jobs() == ["succeeded", "cancelled", "succeeded"]


def test_jobs_wait_while_the_disk_has_no_room_for_their_logs(queue):
    (logs := queue.folder / "logs").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=2", "none", logs]).returncode:
        pytest.skip("no small file system can be mounted here")
    try:
        (logs / "filler").touch()
        queue.add("true")
        until(lambda: "is full" in queue("status"))
        (logs / "filler").unlink()
        queue("wait")
        assert queue.jobs("attempts") == [1]
    finally:
        subprocess.run(["umount", "--lazy", logs], check=True)


def test_the_process_ends_when_idle_and_not_before(queue, monkeypatch):
    Path("hasty.py").write_text(
        "from gpuactors.services.queue import _server\n"
        "_server._IDLE_SECONDS, _server._ATTEND_SECONDS, serve = 0.2, 0.01, _server.serve"
    )
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
    monkeypatch.setattr(_client, "_ENTRY", "hasty:serve")
    monkeypatch.setenv("SECRET", "needed-again")
    queue.add("echo $SECRET > seen; test -e ran")
    monkeypatch.setenv("SECRET", "needed-no-more")
    queue.add("sleep 0.5")
    queue.add("touch ran")
    process = queue.process()
    helpers = process.children()
    for one in process, *helpers:
        queue.until_gone(one)
    assert Path("ran").exists()
    stored = b"".join(path.read_bytes() for path in queue.folder.glob("store*"))
    assert b"needed-no-more" not in stored
    Path("seen").unlink()
    queue("retry", 1)
    queue.until(*["succeeded"] * 3)
    assert Path("seen").read_text() == "needed-again\n"


def test_a_shortage_of_descriptors_does_not_pass_for_a_jobs_end(monkeypatch):
    def adopt(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(_kept, "adopt", adopt)
    assert _kept.is_running(Keeping(folder="", umask=0))


def test_a_process_of_another_release_is_named_and_can_be_ended(queue, monkeypatch):
    queue.hold("a")
    queue.started("a")
    process = queue.process()
    with monkeypatch.context() as patch:
        patch.setattr(_background, "RELEASE", "99.0")
        queue("status", status=1)
    assert f"`kill {process.pid}` and try again. Its jobs will go on." in queue.stderr
    process.terminate()
    queue.until_gone(process)
    assert queue.jobs() == ["running"]


def test_a_store_of_a_later_release_is_refused(queue):
    def set_version(number):
        with contextlib.closing(sqlite3.connect(queue.folder / "store.sqlite")) as store:
            store.execute(f"PRAGMA user_version = {number}")

    set_version(3)
    queue("status", status=1)
    assert "has format version 3" in queue.stderr
    set_version(2)


def test_the_process_leaves_its_callers_session_and_a_wait_outlives_it(queue):
    with queue.popen("status", stdout=subprocess.DEVNULL, start_new_session=True) as first:
        pass
    assert os.getsid(queue.process().pid) != first.pid
    queue.hold("a")
    queue.started("a")
    with queue.popen("wait", "a") as waiter:
        until(lambda: psutil.Process(waiter.pid).net_connections("unix"))
        queue.kill()
        queue.release("a")
    assert waiter.returncode == 0


def test_machines_that_share_a_home_have_queues_of_their_own(queue, monkeypatch):
    queue("wait", queue.add("true"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "uname", lambda: os.uname_result(["Linux", "other", "", "", ""]))
        assert queue.jobs() == []
        queue.kill()


def test_all_is_private_and_nothing_listens_on_a_network(queue):
    queue.hold("a")
    queue.started("a")
    for path in queue.folder, *queue.folder.rglob("*"):
        assert path.is_socket() or not path.stat().st_mode & 0o077, path
    process = queue.process()
    assert not any(one.net_connections("inet") for one in (process, *process.children()))


def test_another_user_gets_nothing_even_past_the_folders_mode(queue):
    if os.getuid():
        pytest.skip("only root can be two users")
    queue.hold("a")
    process = queue.started("a")
    queue.kill()
    (record,) = os.listdir(queue.folder / "running")
    code = """
        import os, socket, sys
        from gpuactors.actors.processes._watched import door_name
        os.chdir(sys.argv[1])
        os.chmod(".", 0o711)
        os.chmod("socket", 0o777)
        os.setuid(61001)
        kind, address = socket.SOCK_SEQPACKET, door_name(sys.argv[2])
        if sys.argv[2] == "socket":
            kind, address = socket.SOCK_STREAM, "socket"
        with socket.socket(socket.AF_UNIX, kind) as peer:
            peer.connect(address)
            assert peer.recv(100) == b""
    """
    run_python(code, queue.folder, record)
    assert queue.jobs() == ["running"]
    run_python(code, queue.folder, "socket")
    assert process.is_running()


def test_a_job_that_passed_its_limit_with_no_process_to_stop_it_has_its_own_outcome(queue):
    queue.hold("a", "--run-limit", 3600, "--retries", 1)
    job = queue.started("a")
    queue.kill()
    queue.release("a")
    queue.until_gone(job)
    until(lambda: b"ended" in next((queue.folder / "running").iterdir()).read_bytes())
    edit_jobs(queue, lambda job: job.update(since=job["since"] - 7200))
    queue("wait")
    assert queue.jobs("attempts") == [1]


@pytest.fixture
def saver(queue):
    """A command that prints each SIGTERM, and exits with 0 once it is released as "a"."""
    Path("saver.py").write_text(
        "import os, pathlib, signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: print('signal'))\n"
        "pathlib.Path('a.starts').write_text(str(os.getpid()))\n"
        "while not os.path.exists('a.go'): time.sleep(0.01)"
    )
    return f"{shlex.quote(sys.executable)} saver.py"


def test_the_next_process_does_not_signal_a_job_that_is_stopping_again(queue, saver):
    queue.add(saver, "--grace", 3600), queue.started("a")
    queue("cancel", 1)
    until(lambda: queue("logs", 1))
    queue.kill()
    edit_jobs(queue, lambda job: job.update(grace=1))
    queue.until("cancelled")
    assert queue("logs", 1) == "signal\n"
    assert os.listdir(queue.folder / "running") == []


@pytest.mark.parametrize("ends_meanwhile", [True, False])
def test_the_next_process_lets_a_stopping_jobs_trap_run(queue, saver, ends_meanwhile):
    queue.add(f"trap 'echo trap; exit 1' TERM; {saver}; true", "--grace", 3600)
    program = queue.started("a")
    queue("cancel", 1)
    until(lambda: queue("logs", 1))
    queue.kill()
    if not ends_meanwhile:
        queue("status")
    queue.release("a")
    queue.until_gone(program)
    queue.until("cancelled")
    assert queue("logs", 1) == "signal\ntrap\n"


def test_a_job_that_saved_at_its_limit_with_no_process_has_timed_out(queue, saver):
    queue.add(saver, "--run-limit", 3600, "--grace", 3600)
    program = queue.started("a")
    queue.kill()
    edit_jobs(queue, lambda job: job.update(since=job["since"] - 7200))
    until(lambda: queue("logs", 1))
    queue.kill()
    queue.release("a")
    queue.until_gone(program)
    queue.until("timed_out")
