import asyncio
import threading
import weakref

import numpy as np
import pytest
import trio
import trio.testing

import gpuactors as ga
from common_kernels import MILLISECOND, ONE, Kernels
from gpuactors import ops
from gpuactors.testing import fail_next_launch, paused
from support import PATIENCE, held, in_threads, refused, until

CONFIG = ga.LaunchConfig(**ONE)


def lazy(kernel, *args):
    return kernel.builder().push_args(*args).finalize(CONFIG)


def commands(gpu):
    gpu.fence().result()
    return until(lambda: gpu._context.idle_mark() + 1)


def test_nothing_is_sent_until_asked_and_then_as_often_as_asked(gpu, kernels):
    out = gpu.zeros(2, "int32")
    builder = kernels.add.builder().push_arg(2).push_args(5, out)
    assert not hasattr(builder, "sync")
    step = builder.finalize(CONFIG)
    builder.push_arg("later")
    assert out.download().result().tolist() == [0, 0]
    in_threads(4, lambda _: step.sync())
    assert out.download().result().tolist() == [20, 20]


def test_finalize_checks_and_finalize_unchecked_does_not(gpu, kernels):
    out = gpu.zeros(1, "float32")
    builder = kernels.put.builder().push_args(1, 0x40000000, out)
    with refused("E1004"):
        builder.finalize(CONFIG)
    with refused("E1011", "LaunchConfig"):
        builder.finalize((1, 32))
    builder.finalize_unchecked(CONFIG).sync()
    assert out.download().result().tolist() == [2.0]
    with refused("E1020", "put"):
        builder.finalize_unchecked(ga.LaunchConfig(grid=1, block=4096)).sync()
    assert gpu.stats().health == "healthy"


@pytest.mark.parametrize("streams", ["per_thread", "round_robin", "single", 2])
def test_a_chain_of_device_steps_is_one_command(device, streams):
    gpu = ga.open(device, streams=streams)
    a, b, add = gpu.empty(3, "int32"), gpu.empty(3, "int32"), Kernels(gpu).add
    chain = ops.write(a, [1, 2, 3]).then(ops.fill(b, 0))
    for _ in range(100):
        chain = chain.then(lazy(add, 3, 1, a))
    chain = chain.then(ops.download(b).zip(ops.copy(a, b).then(ops.download(b))))
    before = commands(gpu)
    old, new = chain.sync()
    assert (old.tolist(), new.tolist()) == ([0, 0, 0], [101, 102, 103])
    assert commands(gpu) - before == 2  # With the fence that counts them.


def test_python_steps_compose_with_device_steps(gpu):
    a, other = gpu.upload([1, 2]), ga.open("host:5").upload([0, 0])
    total = ops.download(a).map(sum).then(lambda n: ops.fill(a, n)).then(ops.copy(a, other))
    both = total.then(ops.download(other).map(list).zip(ops.download(a).map(len)))
    assert both.sync() == ([3, 3], 2)
    assert both.spawn().result() == ([6, 6], 2)


def test_a_failed_step_stops_what_follows(host):
    out, ran = host.zeros(1, "int32"), []
    with pytest.raises(ZeroDivisionError):
        ops.download(out).map(lambda _: 1 // 0).then(ops.fill(out, 1)).map(ran.append).sync()
    with pytest.raises(TypeError, match="use map"):
        ops.download(out).then(lambda _: 5).sync()
    assert (out.download().result().tolist(), ran) == ([0], [])
    later = host.zeros(1, "int32")
    fail_next_launch(host)
    with refused("E1020"):
        lazy(Kernels(host).put, 1, 1, out).then(ops.fill(later, 1)).sync()
    with refused("E1020"):
        later.download().result()


def test_an_operation_can_be_awaited_on_every_kind_and_loop(device, kind):
    gpu = ga.open(device, kind=kind)
    out = gpu.zeros(1, "int32")
    chain = lazy(Kernels(gpu).add, 1, 2, out).then(ops.download(out)).map(np.ndarray.item)

    async def main():
        return await chain

    assert (trio.run(main), asyncio.run(main())) == (2, 4)


async def test_awaiting_does_not_block_the_loop_on_a_full_mailbox():
    gpu = ga.open("host:0", max_pending=1)
    out, seen = gpu.zeros(1, "int32"), []

    async def fill(value):
        seen.append((await ops.fill(out, value).then(ops.download(out))).item())

    async with trio.open_nursery() as nursery:
        with held(gpu.handle):
            for value in range(5):
                nursery.start_soon(fill, value)
            await trio.testing.wait_all_tasks_blocked()
            assert (gpu.stats().pending, seen) == (1, [])
    assert sorted(seen) == list(range(5))


def test_an_owned_launch_holds_its_resources_and_hands_them_back(host):
    step, resource = lazy(Kernels(host).put, 0, 0, None), threading.Event()
    assert step.owning(resource).sync() is resource
    alive = weakref.ref(resource)
    with paused(host):
        step.owning(resource).spawn()
        del resource
        host.handle.flush_queue()
        assert alive() is not None
    until(lambda: alive() is None)


def test_an_operation_reports_its_time_on_the_device(gpu, kernels):
    x = gpu.upload(np.float32([3]))
    value, seconds = (
        lazy(kernels.slow_copy, 10 * MILLISECOND, 1, x, x).then(ops.download(x)).timed().sync()
    )
    assert value.tolist() == [3]
    assert 0.001 < seconds < PATIENCE
    with refused("E1023"):
        ops.download(x).map(len).timed()


def test_an_operation_refuses_a_buffer_that_was_freed_since(gpu):
    out = gpu.zeros(1, "int32")
    steps = ops.fill(out, 1), ops.download(out), ops.write(out, [1])
    out.free()
    for step in steps:
        with refused("E1008"):
            step.spawn()


def test_a_graph_replays_as_one_message_and_keeps_its_buffers(gpu, kernels):
    source, inner, out = np.zeros(2, "int32"), gpu.empty(2, "int32"), gpu.empty(2, "int32")
    chain = ops.fill(inner, 0)
    for value in range(300):
        chain = chain.then(lazy(kernels.add if value % 3 else kernels.put, 2, value, inner))
    echo = gpu.empty(2, "int32")
    tail = (
        ops.copy(inner, out)
        .then(ops.download(out))
        .zip(ops.write(echo, source).then(ops.download(echo)))
    )
    graph = gpu.record(chain.then(tail))
    inner.free()
    del chain, tail, inner
    before = commands(gpu)
    for value in range(3):
        source[:] = value
        assert [part.tolist() for part in graph.sync()] == [[297 + 298 + 299] * 2, [value] * 2]
    assert commands(gpu) - before == 4
    assert gpu.stats().batched_launches == 900


def test_other_threads_launch_and_free_beside_recording_and_replay(gpu, kernels):
    add = kernels.add

    def work(index):
        out = gpu.zeros(1, "int32")
        for _ in range(30):
            if index % 2:
                gpu.record(lazy(add, 1, 1, out).then(lazy(add, 1, 1, out))).spawn()
            else:
                add.launch(1, 2, out, **ONE)
                add.launch(1, 2, gpu.zeros(1, "int32"), **ONE)
        return out.download().result().item()

    assert in_threads(4, work) == [60] * 4


def test_a_failed_recording_leaves_the_device_usable(gpu):
    out = gpu.upload([1])
    with refused("E1023", "Python"):
        gpu.record(ops.download(out).map(len))
    with refused("E1009"):
        ga.open("host:5").record(ops.download(out))
    assert gpu.record(ops.download(out)).sync().tolist() == [1]


def test_a_step_sees_what_an_earlier_one_downloaded(gpu):
    array, source, target = np.zeros(2, "int64"), gpu.upload([5, 6]), gpu.zeros(2, "int64")
    chain = ops.download(source, out=array).then(ops.write(target, array[::-1]))
    assert chain.then(ops.download(target)).sync().tolist() == [6, 5]


def test_later_stages_run_inline_inside_exclusive(kind):
    gpu = ga.open("host:0", kind=kind)
    out = gpu.upload([1])
    chain = ops.download(out).then(lambda a: ops.fill(out, a[0] + 1)).then(ops.download(out))
    assert gpu.handle.exclusive(chain.sync).tolist() == [2]


def test_a_stage_that_waits_for_a_lock_holds_up_no_callback():
    gpu, gate = ga.open("host:0", kind="mutex"), ga.open("host:1")
    out, signal = gpu.zeros(1, "int32"), gate.zeros(1, "int32")
    fill = ops.fill(out, 4)

    def meanwhile():
        with paused(gate):
            waiting = ops.download(signal).then(fill).spawn()
        assert ops.download(signal).map(len).spawn().result(PATIENCE) == 1
        assert not waiting.done()
        return waiting

    gpu.handle.exclusive(lambda: in_threads(1, lambda _: meanwhile()))[0].result(PATIENCE)
    assert out.download().result().tolist() == [4]


@pytest.mark.parametrize("verb", ["map", "then"])
def test_an_async_function_is_refused_as_a_step(host, verb):
    async def step(_):
        pass

    with pytest.raises(TypeError, match="is async"):
        getattr(ops.download(host.zeros(1, "int8")), verb)(step)


LONG = 100_000


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_chain_of_any_length_is_joined_without_copying_its_steps(host, side):
    out = host.zeros(1, "int32")
    chain = one = lazy(Kernels(host).add, 1, 1, out)
    for _ in range(LONG - 1):
        chain = chain.then(one) if side == "left" else one.then(chain)
    assert len(chain._items) == 3
    assert chain.then(ops.download(out)).sync().item() == LONG


@pytest.mark.parametrize("with_python", [False, True])
def test_zips_nest_to_any_depth(host, with_python):
    one = ops.fill(host.zeros(1, "int32"), 1)
    nest = one = one.map(str) if with_python else one
    for _ in range(5000):
        nest = nest.zip(one).then(lambda v: one.owning(v)) if with_python else nest.zip(one)
    value, depth = nest.sync(), 0
    while isinstance(value, tuple):
        value, depth = value[0], depth + 1
    assert depth == 5000


@pytest.mark.parametrize("inside_a_call", [False, True])
def test_an_operation_may_loop_through_then(host, inside_a_call):
    step = ops.fill(host.zeros(1, "int32"), 1)

    def loop(n):
        return step.then(lambda _: loop(n - 1)) if n else step.map(lambda _: "ended")

    run = loop(5000).sync
    assert (host.handle.exclusive(run) if inside_a_call else run()) == "ended"


def test_a_failure_passes_down_a_long_chain_of_python_steps(host):
    chain = ops.download(host.zeros(1, "int32")).map(lambda _: 1 // 0)
    for _ in range(LONG):
        chain = chain.map(str)
    with pytest.raises(ZeroDivisionError):
        chain.sync()


def test_a_time_out_names_the_command(host):
    out = host.zeros(1, "int32")
    with paused(host):
        sent = {"add": Kernels(host).add.launch(1, 1, out, **ONE), "download": out.download()}
        for name, call in sent.items():
            with pytest.raises(TimeoutError, match=f"{name}.* on host:0"):
                call.result(0)


def test_a_write_sees_an_earlier_download_into_any_view_of_its_memory(gpu):
    x, y, out = gpu.upload([1, 2], "int32"), gpu.zeros(2, "int32"), np.zeros(2, "int32")
    chain = ga.ops.download(x, out).then(ga.ops.write(y, memoryview(out)))
    assert chain.then(ga.ops.download(y)).sync().tolist() == [1, 2]
