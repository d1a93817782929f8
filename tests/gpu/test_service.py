import numpy as np
import pytest

import gpuactors as ga
from common_kernels import MILLISECOND, ONE, Kernels
from gpuactors.testing import fail_next_launch, paused
from support import PATIENCE, refused


class Doubler(ga.GpuService):
    def __init__(self, device_id, log=None):
        self.kernels, self.log = Kernels(self.gpu), log
        self.state = self.gpu.upload(np.ones(4, "float32"))

    def double(self):
        self.kernels.saxpy.launch(4, 1.0, self.state, self.state, **ONE)
        return "doubled"

    def close(self):
        if self.log is not None:
            self.log.append(self.state.download().result().tolist())


def test_a_call_ends_with_its_device_work_while_the_runner_goes_on(kind):
    gpu = ga.open("host:0", kind=kind)
    handle = ga.DeviceHandle(Doubler, "host:0")
    with paused(gpu):
        calls = [handle.spawn(Doubler.double) for _ in range(3)]
        handle.flush_queue()
        assert (gpu.stats().launches, [call.done() for call in calls]) == (3, [False] * 3)
    assert ga.join_all(calls).result(PATIENCE) == ["doubled"] * 3


def test_a_service_closes_before_its_device(device, kind):
    log = []
    ga.DeviceHandle(Doubler, device, kind=kind, args=(log,)).submit(Doubler.double)
    ga.shutdown(device)
    assert log == [[2] * 4]


def test_an_inserted_service_gets_its_gpu_and_an_upstream_one_is_refused():
    class Bare(ga.GpuService):
        def __init__(self):
            pass

    class Early(ga.GpuService):
        stage = ga.Stage.UPSTREAM

    assert ga.DeviceHandle.insert(Bare(), "host").submit_blocking(lambda s: s.gpu.name)
    with pytest.raises(TypeError, match="DOWNSTREAM"):
        ga.DeviceHandle(Early, "host")


def foreign_copy(service, source, target):
    """A copy that the library knows nothing of."""
    if service.gpu.device_id.backend == "host":
        import ctypes

        ctypes.memmove(target, source, 16)
    else:
        from cuda.bindings import driver

        assert not driver.cuMemcpyDtoDAsync(target, source, 16, int(service.stream))[0]


def test_using_orders_foreign_work_against_buffers(device, kind):
    gpu = ga.open(device, kind=kind)
    slow_copy, handle = Kernels(gpu).slow_copy, ga.DeviceHandle(ga.GpuService, device)
    x, y, z, before = (gpu.zeros(4, "float32") for _ in range(4))
    addresses = x.address, y.address

    def work(service):
        with service.using(reads=x, writes=[y]):
            foreign_copy(service, *addresses)

    for value in range(1, 6):
        slow_copy.launch(MILLISECOND, 4, gpu.upload(np.full(4, value, "float32")), x, **ONE)
        slow_copy.launch(MILLISECOND, 4, y, before, **ONE)
        handle.submit(work)
        slow_copy.launch(0, 4, y, z, **ONE)
        assert (before[0].download().result(), z[0].download().result()) == (value - 1, value)


def test_using_refuses_junk_and_misuse(host):
    handle, out = ga.DeviceHandle(ga.GpuService, "host:0"), host.zeros(1, "int32")
    service = handle.submit_blocking(lambda s: s)

    def use(service, buffer):
        with service.using(reads=[buffer]):
            raise AssertionError("the body ran")

    with pytest.raises(RuntimeError, match="inside"):
        use(service, out)
    with refused("E1005"):
        handle.submit_blocking(use, np.zeros(1))
    fail_next_launch(host)
    Kernels(host).put.launch(1, 1, out, **ONE)
    with refused("E1020"):
        handle.submit_blocking(use, out)


@pytest.mark.gpu
def test_cuda_core_accepts_the_stream():
    core = pytest.importorskip("cuda.core")

    def handle_in_core(service):
        device = core.Device(0)
        device.set_current()
        return int(device.create_stream(service.stream).handle), int(service.stream)

    theirs, ours = ga.DeviceHandle(ga.GpuService, 0).submit_blocking(handle_in_core)
    assert theirs == ours != 0


def test_a_refused_launch_fails_the_call_that_made_it(kind):
    handle = ga.DeviceHandle(Doubler, "host:0", kind=kind)
    fail_next_launch(ga.open("host:0"))
    with refused("E1020", "saxpy"):
        handle.submit_blocking(Doubler.double)
    assert handle.submit_blocking(lambda service: service.gpu.fence().result()) is None


def test_a_call_that_raises_while_writing_fails_the_readers(device, kind):
    gpu = ga.open(device, kind=kind)
    read, written = gpu.upload([1]), gpu.upload([2])

    def produce(service):
        with service.using(reads=read, writes=written):
            raise KeyError("halfway")

    with pytest.raises(KeyError):
        ga.DeviceHandle(ga.GpuService, device).submit_blocking(produce)
    with pytest.raises(ga.Error, match="KeyError: 'halfway'"):
        written.download().result()
    written.fill(3)
    assert [b.download().result().item() for b in (read, written)] == [1, 3]
    gpu.fence().result()


def test_rows_that_view_pinned_memory_are_copied_only_once_the_device_has_filled_it(device):
    class OnDevice:
        """Stands for a view of a kept tensor, whose copy is in its stream's order."""

        def __init__(self, base=None):
            self.base = base

        def __dlpack__(self): ...
        def __dlpack_device__(self):
            return 2, 0

        def clone(self):
            return OnDevice()

    class Model(ga.GpuService):
        def __init__(self, device_id):
            self.values, self.kept = self.gpu.zeros(1 << 22, "int32"), OnDevice()
            self.pinned = self.gpu.pinned(1 << 22, "int32")

        @ga.batched(1)
        def rows(self, items):
            self.values.fill(items[0])
            self.values.download(self.pinned)
            return [(self.pinned[-1:], OnDevice(self.kept))]

        @ga.batched(1)
        def whole(self, items):
            self.rows.__wrapped__(self, items)
            return self.pinned[-1:]

        def direct(self):
            return [self.rows(4)[0][0], self.whole(5), self.rows(6)[0][0]]

    with ga.DeviceHandle(Model, device) as model:
        rows = ga.join_all([model.spawn(Model.rows, n) for n in (1, 2, 3)]).result(PATIENCE)
        assert [(int(last[0]), other.base) for last, other in rows] == [
            (n, None) for n in (1, 2, 3)
        ]
        assert model.submit_blocking(Model.direct) == [4, 5, 6]


@pytest.mark.parametrize(
    "rows_of", [lambda out: out[:1], lambda out: [out[0]]], ids=["one", "list"]
)
@pytest.mark.parametrize("is_kept", [True, False])
def test_views_of_a_buffer_are_copied_only_if_it_is_kept(device, rows_of, is_kept):
    made = []

    class Model(ga.GpuService):
        def __init__(self, device_id):
            self.kept = self.gpu.zeros((2, 1), "int32")

        @ga.batched(1)
        def echo(self, items):
            out = self.kept if is_kept else self.gpu.zeros((2, 1), "int32")
            out.fill(items[0])
            made.append(out.address)
            return rows_of(out)

    with ga.DeviceHandle(Model, device) as model:
        rows = ga.join_all([model.spawn(Model.echo, n) for n in (1, 2, 3)]).result(PATIENCE)
        assert [row.item() for row in rows] == [1, 2, 3]
        assert (rows[0].address != made[0]) == is_kept
