"""Work waits only for what it conflicts with: other threads' backlogs, regions, read-only views."""

import contextlib
import threading

import numpy as np
import pytest

import gpuactors as ga
from common_kernels import ONE, Kernels
from gpuactors.testing import fail_next_launch, paused
from support import PATIENCE, refused, until

GATE = """
__global__ void gate(unsigned long long flag, int* held) {
  volatile int* is_open = reinterpret_cast<int*>(flag);
  for (long long start = clock64(); !*is_open && clock64() - start < 200000000000;) {}
}"""


def on_a_new_thread(fn):
    results = []
    thread = threading.Thread(target=lambda: results.append(fn()))
    thread.start()
    thread.join(PATIENCE)
    return results[0]


@contextlib.contextmanager
def gated(gpu):
    """Gives a function that launches a kernel on a buffer, which runs until the block ends."""
    gate, flag = gpu.compile(GATE).kernel("gate"), np.zeros(1, "int32")
    gpu.fence().result()
    try:
        yield lambda buffer: gate.launch(flag.ctypes.data, buffer, grid=1, block=1)
    finally:
        flag[0] = 1
        on_a_new_thread(gpu.fence).result(PATIENCE)  # This thread may have no room.


def test_a_full_backlog_neither_refuses_nor_delays_another_thread():
    gpu = ga.open("host:0", max_pending=64, on_full="raise")
    add, mine, theirs = Kernels(gpu).add, gpu.zeros(1, "int32"), gpu.zeros(1, "int32")
    sent = 0

    def is_backed_up():
        nonlocal sent
        with contextlib.suppress(ga.OverloadedError):
            while True:
                add.launch(1, 1, mine, grid=1, block=1)
                sent += 1
        return gpu.stats().in_flight > 4000

    with gated(gpu) as hold:
        held = hold(mine)
        until(is_backed_up)
        call = on_a_new_thread(lambda: (add.launch(1, 5, theirs, **ONE), theirs.download())[1])
        assert call.result(PATIENCE) == 5
        assert not held.done()
    assert mine.item() == sent


def test_a_ninth_thread_gets_an_idle_stream(host):
    put, outs = Kernels(host).put, [host.zeros(1, "int32") for _ in range(2)]
    with gated(host) as hold:
        held = hold(outs[0])
        for value in range(20):
            on_a_new_thread(lambda v=value: put.launch(1, v, outs[1], **ONE)).result(PATIENCE)
        assert not held.done()


def test_an_urgent_command_passes_its_own_threads_work_unless_they_conflict(host):
    put, busy, free = Kernels(host).put, host.zeros(1, "int32"), host.zeros(1, "int32")
    with gated(host) as hold:
        hold(busy)
        with host.priority(1):
            put.launch(1, 1, free, **ONE).result(PATIENCE)
            conflicting = put.launch(1, 2, busy, **ONE)
        with pytest.raises(TimeoutError):
            conflicting.result(0.02)


@pytest.mark.parametrize(
    ("first", "second", "overlaps"),
    [
        (lambda b: b.region(0, 4), lambda b: b.region(4, 8), True),
        (lambda b: b.region(0, 4)[:1], lambda b: b.region(3, 8), False),
        (lambda b: b.region(0, 5), lambda b: b.region(4, 8), False),
        (lambda b: b[:4], lambda b: b.region(4, 8), False),
        (lambda b: b.region(0, 4), lambda b: b[4:], False),
        (lambda b: b.readonly(), lambda b: b.readonly()[2:], True),
        (lambda b: b.readonly(), lambda b: b, False),
        (lambda b: b.region(0, 4).readonly(), lambda b: b.region(4, 8), True),
    ],
)
def test_kernels_on_one_buffer_overlap_only_as_promised(host, first, second, overlaps):
    put, buffer, other = Kernels(host).put, host.zeros(8, "int32"), host.zeros(1, "int32")
    with gated(host) as hold:
        hold(first(buffer))
        call = on_a_new_thread(lambda: put.launch(0, 0, second(buffer), **ONE))
        if overlaps:
            call.result(PATIENCE)
        else:
            on_a_new_thread(lambda: put.launch(0, 0, other, **ONE)).result(PATIENCE)
            assert not call.done()


def test_a_readonly_view_and_its_parts_refuse_writes(gpu):
    buffer, other = gpu.upload(np.arange(4)), gpu.zeros(4, "int64")
    view = buffer.readonly()
    for target in view, view[:], view.region(0, 4), view.reshape(4), view.view("int64"):
        for write in (
            lambda t: t.fill(0),
            lambda t: t.write(np.arange(4)),
            lambda t: other.copy_to(t),
            lambda t: ga.ops.fill(t, 0),
            lambda t: ga.ops.write(t, [0] * 4),
            lambda t: ga.ops.copy(other, t),
        ):
            with refused("E1018"):
                write(target)
    buffer[:1].fill(9)
    assert view.download().result().tolist() == [9, 1, 2, 3]


def test_a_region_is_exported_where_it_lies_and_a_readonly_view_as_readonly(host):
    buffer = host.upload(np.arange(8))
    np.from_dlpack(buffer.region(2, 4))[:] = 0
    seen = np.from_dlpack(buffer.readonly())
    assert (seen.tolist(), seen.flags.writeable) == ([0, 1, 0, 0, 4, 5, 6, 7], False)


def test_a_failure_in_a_region_concerns_only_that_region(host):
    buffer = host.zeros(8, "int32")
    fail_next_launch(host)
    with refused("E1020"):
        Kernels(host).put.launch(4, 1, buffer.region(0, 4), **ONE).result()
    assert buffer.region(4, 8).download().result().tolist() == [0] * 4
    with refused("E1020"):
        buffer.region(3, 8).download().result()
    buffer.region(0, 4).fill(2)
    assert buffer.download().result().tolist() == [2] * 4 + [0] * 4


def test_failures_in_two_regions_spare_what_is_between_and_clear_one_by_one(host):
    buffer, put = host.zeros(6, "int32"), Kernels(host).put
    first, between, last = (buffer.region(start, start + 2) for start in (0, 2, 4))
    for region in first, last:
        fail_next_launch(host)
        assert put.launch(2, 1, region, **ONE).exception() is not None
    first.fill(2)
    assert [r.download().exception() is None for r in (first, between, last)] == [True, True, False]
    last.fill(3)
    assert buffer.download().result().tolist() == [2, 2, 0, 0, 3, 3]


def test_a_fence_ends_after_the_refused_commands_before_it(host):
    put, out = Kernels(host).put, host.zeros(1, "int32")
    fail_next_launch(host)
    with paused(host):
        calls = [put.launch(1, 1, out, **ONE) for _ in range(50)]
        fence = host.fence()
    assert fence.exception(PATIENCE) is not None
    assert all(call.done() for call in calls)
