"""Suspending a job's processes, on the host and on the simulated GPUs."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpuactors import Error
from gpuactors.actors.processes import Family
from gpuactors.services.cuda._usage import PeakMemory, gpu_usage
from gpuactors.services.host._memory_limit import available_memory
from gpuactors.services.pool._suspension import NotSuspendable, Suspension
from simulated.machine import GIB, MIB, Card, Process
from support import PATIENCE, python_command, until

NO_TAG = 1 << 60
HELD = GIB + 300 * MIB
# It holds 1 GiB, has a fork as a loader would, and answers each line through the driver.
JOB = """
    import os, signal, sys
    from cuda.bindings import driver as cu
    def open_gpu():
        cu.cuInit(0)
        cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
        assert not int(cu.cuMemAlloc(1 << 30)[0])
    exec(sys.argv[1])
    if not os.fork():
        signal.pause()
    while print("running", flush=True) or sys.stdin.readline():
        cu.cuDeviceGetCount()
"""


class Job:
    def __init__(self, code, record, cards):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(python_command(JOB, code), start_new_session=True, **pipes)
        self.arguments = str(record), self.process.pid, NO_TAG, cards
        self.suspension = Suspension(*self.arguments)

    def processes(self):
        main = psutil.Process(self.process.pid)
        return [main, *main.children(recursive=True)]

    def stopped(self):
        return {one.status() == psutil.STATUS_STOPPED for one in self.processes()}

    def assert_runs(self):
        assert self.stopped() == {False}
        print(file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "running\n"


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(code="open_gpu()", cards=()):
        jobs.append(job := Job(code, tmp_path / "record", list(cards)))
        assert job.process.stdout.readline() == "running\n"
        return job

    yield start
    for job in jobs:
        with job.process:
            for one in job.processes():
                with contextlib.suppress(psutil.NoSuchProcess):  # It went with its parent.
                    one.kill()


@pytest.fixture
def job(machine, start):
    return start(cards=[machine.uuid(0)])


def test_on_the_host_every_process_stops_even_beneath_a_supervisor_of_the_jobs_own(start):
    job = start(
        "import gpuactors as ga; s = ga.supervise(ga.DeviceService, 'host:0');s.submit_blocking(id)"
        "\ncu.cuDeviceGetCount = int"  # There may be no driver.
    )
    assert job.suspension.suspend() == 0
    (template,) = (one for one in job.processes() if one.status() != psutil.STATUS_STOPPED)
    assert [one.status() for one in template.children()] == [psutil.STATUS_STOPPED]
    assert job.suspension.resume()
    job.assert_runs()


@pytest.mark.parametrize("pids", ["own", "hidden", "host"])
def test_a_job_leaves_its_card_and_comes_back_only_once_there_is_room(machine, job, pids):
    machine.change(pids=pids, others=[Process(card=0, memory=2 * GIB)])
    free = gpu_usage(machine.uuid(0)).free
    needed = job.suspension.suspend()
    assert HELD <= needed < 2 * GIB
    assert (job.stopped(), gpu_usage(machine.uuid(0)).free) == ({True}, free + HELD)
    machine.change(others=[Process(card=0, memory=7 * GIB)])
    assert not job.suspension.resume()
    assert "which has 1.0 GiB" in job.suspension.obstacle
    assert job.stopped() == {True}
    machine.change(others=[Process(card=0, memory=2 * GIB)])
    assert job.suspension.resume()
    job.assert_runs()
    assert gpu_usage(machine.uuid(0)).free == free


def test_a_job_that_filled_its_card_resumes_and_each_step_can_be_repeated(machine, job):
    machine.change(others=[Process(card=0, memory=gpu_usage(machine.uuid(0)).free)])
    assert job.suspension.suspend() == job.suspension.suspend() == HELD
    assert job.stopped() == {True}
    assert job.suspension.resume()
    assert job.suspension.resume()
    job.assert_runs()
    assert machine.checkpoint_steps() == ["lock", "checkpoint", "restore", "unlock"]


def test_a_job_that_has_not_opened_its_gpu_is_only_stopped(machine, start):
    job = start("cu.cuInit(0)", [machine.uuid(0), machine.uuid(1)])
    assert (job.suspension.suspend(), job.stopped()) == (0, {True})
    assert job.suspension.resume()
    job.assert_runs()


SECOND = "r, w = os.pipe()\nif not os.fork(): open_gpu(); os.write(w, b'x'); signal.pause()\n"
SHARES = "import gpuactors as ga; kept = ga.share(ga.open('cuda:0').zeros(1 << 20, 'uint8'))"
NCCL = "open_gpu(); open('/proc/self/comm', 'w').write('pt_nccl_watchdg')"


@pytest.mark.parametrize(
    ("code", "cards", "reason"),
    [
        ("open_gpu(); cu.cuMemAllocManaged(8, 1)", 1, "managed memory"),
        (SECOND + "os.read(r, 1); open_gpu()", 1, "several processes"),
        (SHARES, 1, "shares GPU memory"),
        (NCCL, 1, "NCCL"),
        ("open_gpu()", 2, "several GPUs"),
    ],
    ids=["managed", "processes", "shares", "nccl", "cards"],
)
def test_what_cannot_be_restored_is_refused_before_the_lock(machine, start, code, cards, reason):
    machine.change(pids="hidden")
    job = start(code, map(machine.uuid, range(cards)))
    with pytest.raises(NotSuspendable, match=reason):
        job.suspension.suspend()
    job.assert_runs()
    assert machine.checkpoint_steps() == []


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"driver": 12040}, "driver 570"),
        ({"nvml": False}, "NVML cannot start"),
        ({"others": [Process(card=0, name="nvidia-cuda-mps-server")]}, "MPS"),
        ({"checkpoints": "time out"}, "did not come to a pause"),
        ({"checkpoints": "refuse"}, "answered CUDA_ERROR_NOT_SUPPORTED"),
        (
            {
                "cards": (Card(memory=1 << 50),),
                "others": [Process(card=0, memory=1 << 49)],
                "pids": "hidden",
            },
            "the host has",
        ),
    ],
)
def test_a_job_goes_on_if_the_machine_cannot_suspend_it(machine, job, settings, reason):
    machine.change(**settings)
    with pytest.raises(NotSuspendable, match=reason):
        job.suspension.suspend()
    job.assert_runs()


def test_a_job_that_the_driver_loses_is_reported(machine, job):
    job.suspension.suspend()
    machine.change(checkpoints="lose")
    with pytest.raises(Error, match="could not restore the job: CUDA_ERROR_OPERATING_SYSTEM"):
        job.suspension.resume()


@pytest.mark.parametrize("helper_too", [False, True])
@pytest.mark.parametrize(("step", "call"), [("suspend", "checkpoint"), ("resume", "restore")])
def test_a_job_survives_the_death_of_whoever_was_moving_it(machine, job, step, call, helper_too):
    if step == "resume":
        job.suspension.suspend()
    machine.change(checkpoints="stall")
    code = f"from gpuactors.services.pool._suspension import *; Suspension{job.arguments}.{step}()"
    with subprocess.Popen(python_command(code), start_new_session=True) as caller:
        until(lambda: call in machine.checkpoint_steps())
        (helper,) = psutil.Process(caller.pid).children()
        os.killpg(caller.pid, signal.SIGKILL)
    if helper_too:
        helper.kill()
    with ThreadPoolExecutor() as threads:
        resumed = threads.submit(job.suspension.resume)
        machine.change(checkpoints="work")
        assert resumed.result(PATIENCE)
    job.assert_runs()
    assert machine.checkpoint_steps() == ["lock", "checkpoint", "restore", "unlock"]


def test_a_job_goes_on_if_the_driver_crashes_the_helper(machine, job):
    machine.change(checkpoints="stall")
    with ThreadPoolExecutor() as threads:
        suspended = threads.submit(job.suspension.suspend)
        until(lambda: "checkpoint" in machine.checkpoint_steps())
        (helper,) = (one for one in psutil.Process().children() if "_help" in str(one.cmdline()))
        helper.kill()
        machine.change(checkpoints="work")
        assert isinstance(suspended.exception(PATIENCE), NotSuspendable)
    job.assert_runs()


@pytest.mark.parametrize("pids", ["own", "hidden", "host"])
def test_a_jobs_peak_leaves_out_other_programs_and_outlasts_its_memory(machine, start, pids):
    machine.change(pids=pids, others=[Process(card=0, memory=2 * GIB)])
    peak = PeakMemory([machine.uuid(0)])
    job = start()
    is_own = Family(job.process.pid, NO_TAG).includes
    assert peak.sample(is_own) == HELD
    job.processes()[1].kill()
    job.process.kill()
    until(lambda: job.processes()[0].status() == psutil.STATUS_ZOMBIE)
    assert peak.sample(is_own) == HELD


def test_memory_that_nvml_has_not_yet_listed_is_not_put_down_to_a_job(machine):
    peak = PeakMemory([machine.uuid(0)])
    machine.change(others=[Process(card=0), Process(card=0, pid=4_100_001, kind="hidden")])
    assert peak.sample(lambda _: False) == 0


def test_a_job_with_no_gpu_has_no_peak():
    assert PeakMemory([]).sample(bool) is None


def test_the_hosts_room_is_within_its_control_groups_limit(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    write({"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB\n", "proc/self/cgroup": "0::/a/b"})
    write({"sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/b/memory.current": "1"})
    assert available_memory(str(tmp_path)) == 8192
    limits = {"max": "5000", "current": "4000", "stat": "anon 3500\ninactive_file 500\n"}
    write({f"sys/fs/cgroup/a/memory.{name}": text for name, text in limits.items()})
    assert available_memory(str(tmp_path)) == 1500
