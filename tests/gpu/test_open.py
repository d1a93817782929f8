import gc
import pickle
import weakref

import numpy as np
import pytest

import gpuactors as ga
from common_kernels import ONE, Kernels
from support import gpu_count, in_threads, refused, run_python


def test_threads_share_a_device_through_every_kind(device, kind):
    gpu = ga.open(device, kind=kind)
    add, total = Kernels(gpu).add, gpu.zeros(100, "int32")
    in_threads(8, lambda index: [add.launch(100, index, total, **ONE) for _ in range(200)])
    assert total.download().result().tolist() == [200 * 28] * 100
    assert gpu.stats().launches == 1600


async def test_a_download_can_be_awaited(device, kind):
    async with ga.open(device, kind=kind) as gpu:
        assert (await gpu.upload([1, 2, 3]).download()).tolist() == [1, 2, 3]
    assert gpu.stats().health == "closed"


def test_every_name_of_a_device_opens_one_server(monkeypatch):
    monkeypatch.setenv("GPUACTORS_DEVICE", "host:0")
    buffer = ga.open("host").upload([7])
    for name in None, "host:0", ga.DeviceId("host", 0):
        target = ga.open(name).zeros(1, buffer.dtype)
        buffer.copy_to(target)
        assert target._context is buffer._context


@pytest.mark.gpu
def test_ordinals_and_uuids_name_one_server():
    first = ga.devices()[0]
    bare = first.uuid.removeprefix("GPU-")
    names = 0, "0", "cuda", "cuda:0", "auto", first.uuid, first.uuid[:12], bare, f"MIG-{bare}"
    assert len({ga.open(name)._context for name in names}) == 1
    assert (ga.open(0).name, ga.open(0).memory) == (first.name, first.memory)


def test_auto_takes_a_gpu_if_there_is_one():
    assert str(ga.open("auto").device_id) == ("cuda:0" if gpu_count() else "host:0")


@pytest.mark.parametrize("name", ["cuda:99", 99, -1, "tpu:0", "cuda:x", "", "GPU-00000000-ffff"])
def test_a_device_that_is_not_there_is_named_in_the_error(name):
    with pytest.raises(ga.DeviceNotFoundError, match=r"cuda:|host:|driver"):
        ga.open(name)


def test_without_a_visible_gpu_only_auto_falls_back():
    program = """
        import gpuactors as ga
        assert ga.devices() == []
        assert str(ga.open("auto").device_id) == "host:0"
        try:
            ga.open()
        except ga.DeviceNotFoundError as error:
            print(error)
    """
    env = {"CUDA_VISIBLE_DEVICES": "", "GPUACTORS_DEVICE": ""}
    assert "host:0" in run_python(program, env=env).stdout


def test_a_later_open_joins_or_names_the_conflict():
    ga.open("host:0", streams="single", kind="mutex")
    assert ga.open("host:0").handle.is_blocking
    ga.open("host:0", streams="single", batching=True)
    for option in {"streams": 2}, {"batching": False}, {"kind": "channel"}:
        with pytest.raises(ValueError, match="already"):
            ga.open("host:0", **option)


@pytest.mark.parametrize("streams", [0, 9, "many", True, 1.5])
def test_bad_streams_are_refused(streams):
    with pytest.raises(ValueError, match="streams"):
        ga.open("host:0", streams=streams)


def test_bad_source_gives_its_own_line_and_leaves_the_device_usable(gpu):
    with pytest.raises(ga.CompileError, match=r"[(:]3[):]") as caught:
        gpu.compile("\n\n__global__ void k() { nonsense; }")
    assert "nonsense" in caught.value.log
    assert gpu.upload([1]).download().result().tolist() == [1]


def test_closing_finishes_work_and_then_refuses_it(device, kind):
    gpu = ga.open(device, kind=kind)
    put, out = Kernels(gpu).put, gpu.empty(4, "int32")
    put.launch(4, 5, out, **ONE)
    pending = out.download()
    gpu.close()
    assert pending.done()
    assert pending.result().tolist() == [5] * 4
    assert gpu.stats().live_bytes == 0
    for late in out.download, gpu.fence, lambda: put.launch(4, 5, out, **ONE):
        with pytest.raises(ga.ClosedError):
            late()
    with refused("E1009", "closed"):
        Kernels(ga.open(device)).put.launch(4, 5, out, **ONE)


def test_device_objects_refuse_to_be_pickled(host):
    for thing in host, host.zeros(1, "int8"), Kernels(host).put:
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(thing)


def test_exclusive_comes_after_earlier_device_work(device, kind):
    gpu = ga.open(device, kind=kind)
    x = gpu.zeros(1, "float32")
    launch = Kernels(gpu).slow_copy.launch(20_000_000, 1, x, x, **ONE)
    assert gpu.handle.exclusive(launch.done)
    inside = gpu.handle.exclusive(lambda: gpu.upload([4.0]).download().result())
    np.testing.assert_array_equal(inside, [4.0])


@pytest.mark.gpu
@pytest.mark.parametrize("own", [False, True])
def test_the_callers_own_context_is_put_back(kind, own):
    from cuda.bindings import driver as cu

    def work(_):
        cu.cuInit(0)
        mine = cu.cuCtxCreate(None, 0, 0)[1] if own else None
        before = int(cu.cuCtxGetCurrent()[1])
        gpu = ga.open("cuda:0", kind=kind)
        out = gpu.empty(4, "int32")
        Kernels(gpu).put.launch(4, 3, out, **ONE)
        assert out.download().result().tolist() == [3] * 4
        inside = gpu.handle.submit_blocking(lambda _: int(cu.cuCtxGetCurrent()[1]))
        after = int(cu.cuCtxGetCurrent()[1])
        if mine is not None:
            cu.cuCtxDestroy(mine)
        return before, inside, after

    ((before, inside, after),) = in_threads(1, work)
    assert (bool(before), after) == (own, before)
    assert inside not in (0, before)


def test_importing_starts_no_thread_and_loads_no_cuda():
    run_python("""
        import os, sys
        import gpuactors
        assert len(os.listdir("/proc/self/task")) == 1
        assert "libcuda" not in open("/proc/self/maps").read()
        assert not {"numpy", "cuda.bindings", "trio", "torch", "cupy"} & set(sys.modules)
    """)


def test_a_closed_device_is_collected(device, kind):
    with ga.open(device, kind=kind) as gpu:
        Kernels(gpu).put.launch(1, 1, gpu.zeros(1, "int32"), **ONE)
        backend = weakref.ref(gpu._context.backend)
    del gpu
    ga.shutdown()
    gc.collect()
    assert backend() is None
