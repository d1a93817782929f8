"""`pool.command`, and the hooks that `gpuactors run` has."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import gpuactors as ga
from gpuactors.actors.processes import _family
from gpuactors.actors.processes._template import Template
from gpuactors.services.pool._control import JobControl
from gpuactors.services.pool._fresh import _placement
from support import PATIENCE, python_command, until


def sh(text, *args):
    return ["sh", "-c", text, "sh", *map(str, args)]


def pid_in(path):
    return int(until(lambda: path.exists() and path.read_text().strip()))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def saves_on(name, folder, wrapper=""):
    """A program under a shell. At the signal, it saves once the file `go` exists."""
    code = f"""
        import os, pathlib, signal, sys, time
        folder = pathlib.Path(sys.argv[1])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.{name}])
        (folder / "pid").write_text(str(os.getpid()))
        signal.sigwait([signal.{name}])
        while not (folder / "go").exists():
            time.sleep(0.001)
        (folder / "saved").touch()
    """
    return sh(f'echo $$ > "$4/shell"; {wrapper} "$@"; true', *python_command(code, folder))


@pytest.fixture
def pool(make):
    return make(2, isolation="job")


def test_a_command_gets_its_device_environment_and_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("KEPT", "kept")
    monkeypatch.setenv("DROPPED", "dropped")
    pool, log = make(["host:3"], isolation="job"), tmp_path / "a.log"
    log.write_text("earlier\n")
    text = 'echo "$GPUACTORS_DEVICE [$CUDA_VISIBLE_DEVICES] $KEPT [$DROPPED] $A $1"; pwd >&2; cat'
    env = {"A": "é", "DROPPED": None, "CUDA_VISIBLE_DEVICES": "0,1"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")  # As if `env` began as a copy.
    done = pool.command(sh(text, "$A *"), log=log, env=env, cwd=tmp_path).result()
    assert (done.args, done.returncode) == (sh(text, "$A *"), 0)
    assert log.read_text() == f"earlier\nhost:3 [] kept [] é $A *\n{tmp_path}\n"


def test_a_job_is_given_its_number_a_port_and_its_share_of_the_cores(make, tmp_path, monkeypatch):
    monkeypatch.setattr(_placement, "_cores", lambda: 12)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MASTER_PORT", "29500")
    pool, logs = make(2, isolation="job"), [tmp_path / name for name in "abc"]
    text = "echo $GPUACTORS_JOB $OMP_NUM_THREADS $MASTER_PORT $PET_MASTER_PORT"
    side_by_side = sh(f"{text}; until [ -s a -a -s b ]; do sleep 0.01; done")
    for call in [pool.command(side_by_side, log=log, cwd=tmp_path) for log in logs[:2]]:
        call.result()
    pool.command(sh(text), log=logs[2], env={"OMP_NUM_THREADS": "5", "MASTER_PORT": "7"}).result()
    a, b, c = (log.read_text().split() for log in logs)
    assert (a[:2], b[:2], c) == (["1", "6"], ["2", "6"], ["3", "5", "7", "7"])
    assert a[2] == a[3] != b[2] == b[3]
    threads = pool.options(gpus=2).spawn(lambda _: os.environ["OMP_NUM_THREADS"])
    assert threads.result() == ["3", "3"]


def test_torchrun_is_told_to_give_its_ranks_the_whole_grace(pool, tmp_path):
    argv = ["printenv", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]
    pool.options(grace="5m").command(argv, log=tmp_path / "log").result()
    assert (tmp_path / "log").read_text() == "300\n"


def test_a_command_starts_with_no_signal_blocked_or_ignored_and_no_descriptor(pool, tmp_path):
    pool.command(["grep", "^Sig[BI]", "/proc/self/status"], log=tmp_path / "signals").result()
    masks = (tmp_path / "signals").read_text().split()[1::2]
    assert [int(mask, 16) & (1 << 31) - 1 for mask in masks] == [0, 0]
    pool.command(["ls", "/proc/self/fd"], log=tmp_path / "files").result()
    assert (tmp_path / "files").read_text().split() == ["0", "1", "2", "3"]


def test_each_failure_is_its_own_jobs_alone(pool):
    calls = [pool.command(argv) for argv in (sh("exit 3"), sh("kill -9 $$"), ["no such"], ["true"])]
    status, killed, missing, fine = (call.exception() for call in calls)
    assert (type(status), status.returncode) == (subprocess.CalledProcessError, 3)
    assert killed.returncode == -signal.SIGKILL
    assert (type(missing), missing.filename) == (FileNotFoundError, "no such")
    assert fine is None


def test_a_template_that_is_short_of_descriptors_keeps_its_jobs(pool, tmp_path):
    text = 'echo $PPID > "$1/template"; until [ -e "$1/go" ]; do sleep 0.01; done'
    running = pool.command(sh(text, tmp_path))
    template = psutil.Process(pid_in(tmp_path / "template"))
    used = set(map(int, os.listdir(f"/proc/{template.pid}/fd")))
    limit = sorted(set(range(1000)) - used)[1]  # Room for a request's socket alone.
    template.rlimit(psutil.RLIMIT_NOFILE, (limit, limit))
    pool.command(["true"]).exception()
    (tmp_path / "go").touch()
    assert running.result().returncode == 0


def test_a_job_has_retries_of_its_own(pool, tmp_path):
    log = tmp_path / "log"
    fails = pool.options(retries=2).options(priority=1)
    assert fails.command(sh("echo $GPUACTORS_DEVICE; false"), log=log).exception()
    assert log.read_text().split() == ["host:0", "host:1", "host:0"]


def test_a_daemon_does_not_outlive_its_command(pool, tmp_path, caplog):
    text = "cd /; env -i setsid sleep 600 > /dev/null 2>&1 & echo $!"
    pool.command(sh(text), log=tmp_path / "pid").result()
    assert is_gone(pid_in(tmp_path / "pid"))
    until(lambda: "left sleep running as a daemon, which was killed" in caplog.text)


@pytest.mark.parametrize("wrapper", ["", "setsid", "nohup"])
@pytest.mark.parametrize("status", [0, 3])
def test_work_in_the_background_is_waited_for_and_can_fail_the_job(pool, tmp_path, wrapper, status):
    work = f"until [ -e go ]; do sleep 0.01; done; touch done; exit {status}"
    text = f'{wrapper} sh -c "$1" > /dev/null 2>&1 & echo $$'
    call = pool.command(sh(text, work), log=tmp_path / "pid", cwd=tmp_path)
    shell = pid_in(tmp_path / "pid")
    until(lambda: not psutil.pid_exists(shell))
    with pytest.raises(TimeoutError):
        call.result(0.2)
    (tmp_path / "go").touch()
    error = call.exception()
    assert (tmp_path / "done").exists()
    assert "in the background, which exited with status 3" in str(error) if status else not error


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_background_command_that_fails_just_after_its_script_fails_the_job(pool, shell):
    text = "(while kill -0 $$; do sleep 0.01; done; exit 3) 2> /dev/null & true"
    with pytest.raises(ga.Error, match="in the background, which exited with status 3"):
        pool.command([shell, "-c", text]).result()


def test_a_helper_that_ends_badly_with_its_program_fails_nothing(pool):
    code = """
        import os, subprocess
        subprocess.Popen(["sh", "-c", "read never"], stdin=subprocess.PIPE)
        os._exit(0)
    """
    pool.command(python_command(code)).result()


def test_what_idles_in_the_background_past_the_grace_fails_the_job(pool, tmp_path):
    with pytest.raises(ga.Error, match="left sleep idle in the background"):
        pool.options(grace=0.1).command(sh("sleep 600 & echo $!"), log=tmp_path / "pid").result()
    assert is_gone(pid_in(tmp_path / "pid"))


def test_only_a_job_that_leaves_processes_costs_a_look_at_the_whole_machine(
    pool, tmp_path, monkeypatch
):
    swept, kill_all = [], _family.kill_all
    monkeypatch.setattr(
        _family, "kill_all", lambda pid, tag: (swept.append(pid), kill_all(pid, tag))
    )
    neighbour = pool.command(sh("echo $$; exec sleep 600"), log=tmp_path / "neighbour")
    pid_in(tmp_path / "neighbour")
    pool.command(sh("true & true | true; wait")).result()
    pool.spawn(lambda _: subprocess.call(["true"])).result()
    assert swept == []

    def leave_a_grandchild(_):
        argv = sh("cd /; setsid sleep 600 > /dev/null 2>&1 & echo $!")
        return os.getpid(), int(subprocess.check_output(argv))

    job, grandchild = pool.spawn(leave_a_grandchild).result()
    assert (swept, is_gone(grandchild)) == ([job], True)
    assert not is_gone(pid_in(tmp_path / "neighbour"))
    neighbour.cancel()
    assert type(neighbour.exception()) is ga.CancelledError


@pytest.mark.parametrize("how", ["command", "under timeout", "function"])
def test_a_cancelled_program_may_save_after_its_shell_has_died(pool, tmp_path, how):
    argv = saves_on("SIGTERM", tmp_path, "timeout 600" if how == "under timeout" else "")
    call = pool.spawn(lambda _: subprocess.call(argv)) if how == "function" else pool.command(argv)
    pid_in(tmp_path / "pid")
    assert not call.cancel()
    until(lambda: is_gone(pid_in(tmp_path / "shell")))
    (tmp_path / "go").touch()
    assert type(call.exception()) is ga.CancelledError
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize("how", ["cancel", "signal"])
def test_a_program_that_is_stopped_before_its_start_is_known_may_save(
    pool, tmp_path, monkeypatch, how
):
    await_start, is_stopped = Template.await_start, threading.Event()

    def await_late(*args):
        assert is_stopped.wait(PATIENCE)
        return await_start(*args)

    monkeypatch.setattr(Template, "await_start", await_late)
    (tmp_path / "go").touch()
    call = pool.command(saves_on("SIGTERM", tmp_path))
    pid_in(tmp_path / "pid")
    call.cancel() if how == "cancel" else JobControl(pool).stop_jobs(signal.SIGTERM)
    is_stopped.set()
    assert call.exception() is not None
    assert (tmp_path / "saved").exists()


def test_a_command_that_ignores_sigterm_is_killed_and_its_neighbour_is_not(make, tmp_path):
    pool = make(1, isolation="job", jobs_per_device=2)
    neighbour = pool.command(sh('until [ -e "$1" ]; do sleep 0.01; done', tmp_path / "go"))
    stuck = pool.options(run_limit=0.2, grace=0.05).command(sh("trap '' TERM; sleep 600"))
    with pytest.raises(TimeoutError, match=r"on host:0 ran past its limit of 0\.2 s"):
        stuck.result()
    (tmp_path / "go").touch()
    assert neighbour.result().returncode == 0


def test_no_job_is_left_after_its_parent_is_killed(tmp_path):
    code = """
        import sys, gpuactors as ga
        pool = ga.Pool("host:0", isolation="job")
        pool.command(["sh", "-c", "setsid sleep 600 & echo $!; wait"], log=sys.argv[1]).result()
    """
    with subprocess.Popen(python_command(code, tmp_path / "pid")) as parent:
        try:
            pid_in(tmp_path / "pid")
            family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        finally:
            parent.kill()
    assert len(family) == 3
    until(lambda: all(map(is_gone, family)))


def test_no_job_is_left_after_its_parent_and_the_template_are_killed_together(tmp_path):
    code = """
        import sys, gpuactors as ga
        pool = ga.Pool(["host:0", "host:1"], isolation="job")
        call = pool.command(["sh", "-c", "sleep 600 & echo $! > $0; wait", sys.argv[1]])
        while pool.command(["test", "-s", sys.argv[1]]).exception():
            pass
        print(flush=True)
        call.result()
    """
    with subprocess.Popen(python_command(code, tmp_path / "pid"), stdout=subprocess.PIPE) as parent:
        try:
            parent.stdout.readline()
            template, *jobs = psutil.Process(parent.pid).children(recursive=True)
            parent.send_signal(signal.SIGSTOP)
            template.kill()
        finally:
            parent.kill()
    assert len(jobs) == 2
    until(lambda: all(is_gone(job.pid) for job in jobs))


def test_a_template_that_dies_takes_its_jobs_and_is_replaced(pool, tmp_path):
    call = pool.command(sh("echo $$; exec sleep 600"), log=tmp_path / "pid")
    pid = pid_in(tmp_path / "pid")
    template = psutil.Process(pid).ppid()
    assert psutil.Process(template).ppid() == os.getpid()
    pool.command(["true"]).result()  # So the template has told the pool of the first.
    os.kill(template, signal.SIGKILL)
    with pytest.raises(ga.WorkerLostError, match="template"):
        call.result()
    assert is_gone(pid)
    assert pool.command(["true"]).result().returncode == 0


@pytest.mark.parametrize(
    ("argv", "options", "kind", "words"),
    [
        ("python train.py", {}, TypeError, "shlex.split"),
        (["true"], {"env": {"CUDA_VISIBLE_DEVICES": "99"}}, ValueError, "the pool sets"),
        ([], {}, ValueError, "program"),
        (["echo", 0.1], {}, TypeError, "0.1"),
        (["echo", "a\0"], {}, ValueError, "NUL"),
        (["true"], {"env": {"A": 1}}, TypeError, "env"),
        (["true"], {"env": {"A=": "1"}}, ValueError, "A="),
        (["true"], {"env": ["A=1"]}, TypeError, "dict"),
        (["true"], {"cwd": "no such"}, NotADirectoryError, "no such"),
        (["true"], {"log": Path("no such", "log")}, FileNotFoundError, "no such"),
        (["true"], {"log": "."}, IsADirectoryError, "folder"),
        (["true"], {"log": sys.stdout}, TypeError, "log"),
    ],
)
def test_a_bad_command_is_refused_at_the_call(make, argv, options, kind, words):
    with pytest.raises(kind, match=words):
        make(1).command(argv, **options)


def test_a_signal_is_passed_on_and_nothing_more_starts(make, tmp_path):
    control = JobControl(pool := make(1, isolation="job", retries=3))
    running = pool.command(saves_on("SIGTERM", tmp_path))
    waiting = pool.command(["touch", tmp_path / "started"])
    pid_in(tmp_path / "pid")
    control.stop_intake()
    control.stop_jobs(signal.SIGTERM)
    assert type(waiting.exception()) is ga.CancelledError
    until(lambda: is_gone(pid_in(tmp_path / "shell")))
    (tmp_path / "go").touch()
    assert running.exception().returncode == -signal.SIGTERM
    assert (tmp_path / "saved").exists()
    assert type(pool.command(["touch", tmp_path / "started"]).exception()) is ga.CancelledError
    assert not (tmp_path / "started").exists()


def test_kill_ends_a_job_that_is_still_saving(pool, tmp_path):
    control = JobControl(pool)
    call = pool.command(saves_on("SIGINT", tmp_path))
    pid = pid_in(tmp_path / "pid")
    control.stop_jobs(signal.SIGINT)
    control.kill()
    assert type(call.exception()) is ga.CancelledError
    assert is_gone(pid)
