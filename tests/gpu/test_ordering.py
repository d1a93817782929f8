"""Random programs from several threads, against NumPy running them one step at a time."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import gpuactors as ga
from common_kernels import MILLISECOND, ONE, Kernels
from gpuactors.testing import paused
from support import PATIENCE, held, until

BUFFERS, THREADS, LENGTH = 3, 4, 16
LARGE = 300_000  # Elements: enough to go by the copy streams.
STEP = st.fixed_dictionaries(
    {
        "verb": st.sampled_from(
            ["launch"] * 4 + ["burst", "raw", "copy", "fill", "write", "read", "renew", "whole"]
        ),
        "thread": st.integers(0, THREADS - 1),
        "source": st.integers(0, BUFFERS - 1),
        "target": st.integers(0, BUFFERS - 1),
        "starts": st.tuples(st.integers(0, LENGTH // 2), st.integers(0, LENGTH // 2)),
        "count": st.integers(1, LENGTH // 2),
        "k": st.integers(0, 1000),
        "cycles": st.sampled_from([0, 0, MILLISECOND // 4]),
    }
)
SEEDED = {"derandomize": True, "deadline": None, "suppress_health_check": list(HealthCheck)}


class Machine:
    def __init__(self, gpu, mix):
        self.gpu, self.mix = gpu, mix
        self.model = [np.zeros(size, "uint32") for size in (LENGTH, LENGTH, LARGE)]
        self.buffers = [gpu.zeros(len(array), "uint32") for array in self.model]
        self.addresses = [buffer.address for buffer in self.buffers]
        self.reads = []

    def step(self, verb, source, target, starts, count, k, cycles, thread):
        if verb in ("launch", "burst", "raw") and source == target:
            source = (source + 1) % BUFFERS  # One kernel's own reads and writes have no order.
        here, there = (slice(start, start + count) for start in starts)
        x, y = self.buffers[source][here], self.buffers[target][there]
        model_x, model_y = self.model[source][here], self.model[target][there]
        if verb == "raw" and self.addresses[source]:
            x = ga.RawPointer(self.addresses[source] + 4 * here.start)
        if verb in ("launch", "burst", "raw"):
            for i in range(20 if verb == "burst" else 1):
                self.mix.launch(0 if i else cycles, count, k + i, x, y, **ONE)
                model_y[:] = model_y * 31 + model_x + k + i
        elif verb == "copy":
            x.copy_to(y)
            model_y[:] = model_x.copy()
        elif verb == "fill":
            y.fill(k)
            model_y[:] = k
        elif verb == "write":
            model_y[:] = np.arange(count) + k
            y.write(model_y)
        elif verb == "whole":
            self.model[target][:] = k
            self.buffers[target].write(self.model[target].copy(), borrow=True)
        elif verb == "read":
            self.read(source)
        else:
            self.buffers[target].free()
            self.model[target][:] = self.addresses[target] = 0
            self.buffers[target] = self.gpu.zeros(len(self.model[target]), "uint32")

    def read(self, index):
        self.reads.append((self.buffers[index].download(), self.model[index].copy()))

    def agrees(self):
        for index in range(BUFFERS):
            self.read(index)
        self.gpu.fence().result()
        return all(np.array_equal(call.result(), expected) for call, expected in self.reads)


def check_random_programs(gpu, examples, **options):
    mix = Kernels(gpu).slow_mix
    with contextlib.ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(THREADS)]

        @settings(**SEEDED, max_examples=examples, **options)
        @given(program=st.lists(STEP, min_size=8, max_size=30), backlog=st.booleans())
        def check(program, backlog):
            machine = Machine(gpu, mix)
            # The threads take turns, which fixes the order of acceptance. The device does not.
            with held(gpu.handle) if backlog and gpu._context.queues else contextlib.nullcontext():
                for step in program:
                    threads[step["thread"]].submit(machine.step, **step).result()
            assert machine.agrees()

        check()


@pytest.mark.parametrize(
    ("kind", "streams"),
    [
        ("channel", "per_thread"),
        ("channel", "round_robin"),
        ("channel", "single"),
        ("mutex", 3),
        ("reentrant", "round_robin"),
    ],
)
def test_random_programs_equal_a_sequential_model(device, kind, streams):
    gpu = ga.open(device, kind=kind, streams=streams)
    check_random_programs(gpu, 60)
    assert gpu.stats().batched_launches > 0 or kind != "channel" or streams == "round_robin"


def test_random_programs_notice_a_missing_stream_wait(device):
    gpu = ga.open(device, streams="round_robin")
    gpu._context.client.skip_waits()
    # Hypothesis calls a race that it cannot repeat flaky, and wraps the failure.
    with pytest.raises((AssertionError, ExceptionGroup)) as caught:
        check_random_programs(gpu, 300, phases=[Phase.generate], report_multiple_bugs=False)
    assert "agrees" in repr(getattr(caught.value, "exceptions", caught.value))


@pytest.mark.parametrize("batching", [True, False])
def test_a_backlog_of_mixed_launches_gives_the_same_bits(device, batching):
    gpu = ga.open(device, batching=batching)
    kernels, random = Kernels(gpu), np.random.default_rng(1)
    out, model = gpu.zeros(500, "int32"), np.zeros(500, "int32")
    with held(gpu.handle):
        for n, value, puts, grid, block in random.integers(
            1, [500, 99, 9, 5, 99], (3001, 5)
        ).tolist():
            kernel = kernels.put if puts == 1 else kernels.add
            kernel.launch(n, value, out, grid=grid, block=block, shared_bytes=value)
            model[:n] = value if puts == 1 else model[:n] + value
    assert np.array_equal(out.download().result(), model)
    assert (gpu.stats().batched_launches > 2900) == batching


def test_a_lone_launch_is_not_held_back_for_a_batch(gpu, kernels):
    for _ in range(20):
        kernels.put.launch(0, 0, None, **ONE).result()
    assert (gpu.stats().launches, gpu.stats().batched_launches) == (20, 0)


def test_work_that_does_not_conflict_overlaps(device):
    gpu = ga.open(device, streams="round_robin")
    source = """
    __global__ void meet(const int* flags, int me, int* met) {
      volatile int* f = const_cast<int*>(flags);
      f[me] = 1;
      for (long long start = clock64(); !f[1 - me] && clock64() - start < 20000000000;) {}
      *met = f[1 - me];
    }"""
    meet, flags = gpu.compile(source).kernel("meet"), gpu.zeros(2, "int32")
    met = [gpu.zeros(1, "int32") for _ in range(2)]
    gpu.fence().result()
    for me in range(2):
        meet.launch(flags, me, met[me], grid=1, block=1)
    assert [one.download().result().item() for one in met] == [1, 1]


def test_a_job_does_not_wait_for_the_device_work_of_jobs_beside_it(host):
    put, out = Kernels(host).put, host.zeros(1, "int32")
    host.fence().result()
    with ga.Pool("host:0", jobs_per_device=2) as pool, paused(host):
        stuck = pool.spawn(lambda _: put.launch(1, 1, out, **ONE) and None)
        until(lambda: host.stats().in_flight)
        assert pool.spawn(lambda gpu: gpu.empty(1, "int8").size).result(PATIENCE) == 1
        assert not stuck.done()
    assert out.download().result().item() == 1
