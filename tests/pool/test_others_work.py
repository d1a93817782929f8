"""Jobs beside other programs on a GPU. Unless a test is marked, the GPUs and NVML are stand-ins."""

import types

import pynvml
import pytest

import gpuactors as ga
from gpuactors.services.cuda import _usage
from gpuactors.services.pool._control import JobControl
from gpuactors.services.pool._fresh import _dispatcher, _others
from support import PATIENCE, until

GIB = 1 << 30


@pytest.fixture
def used(monkeypatch):
    """The bytes that other programs hold of two GPUs of 80 GiB, by UUID."""
    used = {"GPU-0": 0, "GPU-1": 0}

    def memory(uuid):
        return types.SimpleNamespace(total=81 * GIB, free=80 * GIB - used[uuid])

    def unsupported(uuid):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    nvml = types.SimpleNamespace(
        NVMLError=pynvml.NVMLError,
        nvmlDeviceGetHandleByUUID=str,
        nvmlDeviceGetMemoryInfo=memory,
        nvmlDeviceGetUtilizationRates=unsupported,
        nvmlDeviceGetComputeRunningProcesses=lambda uuid: (
            [types.SimpleNamespace(pid=1)] * bool(used[uuid])
        ),
    )
    monkeypatch.setattr(_usage, "_started", lambda: nvml)
    monkeypatch.setattr(
        _dispatcher, "device_info", lambda id: ga.DeviceInfo(id, "A", f"GPU-{id.index}", 80 * GIB)
    )
    return used


def card_of(runner, log):
    """Queue a command, and give a function that waits for it and says which GPU it saw."""
    call = runner.command(["printenv", "CUDA_VISIBLE_DEVICES"], log=log)
    return lambda: call.result() and log.read_text().strip()


def test_memory_counts_what_other_programs_hold(used, make, tmp_path):
    used.update({"GPU-0": 60 * GIB, "GPU-1": 30 * GIB})
    pool = make(["cuda:0", "cuda:1"], isolation="job")
    assert card_of(pool.options(memory=40 * GIB), tmp_path / "a")() == "GPU-1"
    large = card_of(pool.options(memory=80 * GIB), tmp_path / "b")
    assert card_of(pool, tmp_path / "c")()  # A job that asks for no memory does not wait.
    assert not (tmp_path / "b").exists()
    used["GPU-0"] = 1 << 20
    assert large() == "GPU-0"


def test_a_job_can_be_kept_off_a_gpu_until_others_leave_it(used, make, tmp_path):
    used.update({"GPU-0": GIB, "GPU-1": GIB})
    control = JobControl(make(["cuda:0", "cuda:1"], isolation="job"))
    control.wait_for_idle_gpus()
    card = card_of(control, tmp_path / "log")
    until(lambda: control.busy_gpus() == ["cuda:0", "cuda:1"])
    used["GPU-1"] = 0
    assert card() == "GPU-1"


def test_the_pools_own_jobs_are_not_taken_for_others_work(used):
    others = _others.OthersWork(ga.DeviceInfo(ga.DeviceId("cuda", 0), "A", "GPU-0", 80 * GIB))
    for now, (in_use, set_aside, theirs) in enumerate(
        [(8, 0, 8), (8, 20, 8), (28, 20, 8), (50, 20, 30), (2, 20, 2), (0, 0, 0), (20, 20, 0)]
    ):
        used["GPU-0"] = in_use * GIB
        others.refresh(now, bool(set_aside), set_aside * GIB, 0)
        assert others.memory == theirs * GIB
    assert not others.is_busy


def test_without_nvml_the_pool_says_so_once_and_goes_by_the_totals(used, make, monkeypatch, caplog):
    def missing():
        raise _usage.NvmlUnavailable("NVML cannot start")

    monkeypatch.setattr(_usage, "_started", missing)
    pool = make(["cuda:0", "cuda:1"], isolation="job")
    for _ in range(2):
        assert pool.options(memory=80 * GIB).command(["true"]).result().returncode == 0
    assert ["NVML cannot start" in record.message for record in caplog.records] == [True]


@pytest.mark.gpu
def test_nvml_sees_a_workers_memory():
    info = ga.devices()[0]
    with ga.supervise(ga.GpuService, info.id) as other:
        other.submit_blocking(lambda s: setattr(s, "held", s.gpu.zeros(GIB, "uint8")))
        usage = _usage.gpu_usage(info.uuid, info.name)
    assert usage.free <= info.memory - GIB, (usage, info)
    assert abs(usage.total - info.memory) < 2 * GIB, (usage, info)


@pytest.mark.parametrize("memory", [0, 40 * GIB])
def test_a_retry_does_not_wait_for_a_gpu_that_another_program_holds(used, make, tmp_path, memory):
    used["GPU-1"] = 60 * GIB
    pool = make(["cuda:0", "cuda:1"], isolation="job", retries=1).options(memory=memory)
    if not memory:
        JobControl(pool).wait_for_idle_gpus()
    call = pool.command(["sh", "-c", "echo $CUDA_VISIBLE_DEVICES; false"], log=tmp_path / "log")
    assert call.exception(PATIENCE).returncode == 1
    assert (tmp_path / "log").read_text().split() == ["GPU-0", "GPU-0"]
