"""Exit, signals, forks and waits with real kernels."""

import asyncio
import signal

import pytest
import trio

import gpuactors as ga
from support import run_python, until

QUIET = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # Python warns of a fork with threads.

BUMP = """
        def open_bump(device):
            gpu = ga.open(device, kind=KIND)
            kernel = gpu.compile("__global__ void bump(int* n) { *n += 1; }").kernel("bump")
            return gpu, lambda buffer: kernel.launch(buffer, grid=1, block=1)

        def bumped(device):
            gpu, bump = open_bump(device)
            bump(n := gpu.zeros(1, "int32"))
            return n.download().result()[0]
"""


def test_buffers_in_globals_cycles_and_late_finalisers_end_cleanly(run, kind, device):
    program = """
        gpu, bump = open_bump(sys.argv[2])
        class Holder(ga.DeviceService):
            def __init__(self, device_id):
                self.n = gpu.zeros(1, "int32")
            def close(self):
                say("closed", self.n.download().result()[0])
        class Finalised:
            def __del__(self, write=os.write, closed=ga.ClosedError):
                try:
                    self.buffer.download().result()
                except closed:
                    write(1, b"refused")
        n = ga.DeviceHandle(Holder, sys.argv[2]).submit_blocking(lambda holder: holder.n)
        late = Finalised()
        late.buffer, late.cycle = gpu.empty(1000, "float32"), late
        os.outlives_the_library = gpu.zeros(8, "uint8")[2:]
        pending = [bump(n) for _ in range(200)], n.download()
        atexit.register(bump, n)
    """
    assert run(BUMP + program, kind, device) == ["closed 201", "refused"]


def test_a_signal_lets_every_accepted_launch_finish(start, kind, device):
    program = """
        gpu, bump = open_bump(sys.argv[2])
        n, accepted = gpu.zeros(1, "int32"), 0
        class Reader(ga.DeviceService):
            def close(self):
                say(n.download().result()[0])
        ga.DeviceHandle(Reader, sys.argv[2])
        ga.drain_on_signals()
        atexit.register(lambda: say(accepted))
        while True:
            bump(n)
            accepted += 1
            if accepted == 100:
                say("ready")
    """
    process = start(BUMP + program, kind, device)
    process.terminate()
    status, (first, second), errors = process.finish()
    assert (status, first, errors) == (128 + signal.SIGTERM, second, "")


def test_a_kernel_that_never_ends_does_not_hold_up_the_exit(source, kind):
    program = """
        gpu = ga.open("host:0", kind=KIND)
        spin = gpu.compile("__global__ void spin(volatile int* go) { while (!*go) {} }")
        spin.kernel("spin").launch(gpu.zeros(1, "int32"), grid=1, block=1)
        sys.exit(3)
    """
    done = run_python(source(program), kind, env={"GPUACTORS_EXIT_TIMEOUT": "0.2"}, status=3)
    assert done.stderr.startswith("gpuactors: gave up at exit")
    assert "GpuServer on host:0" in done.stderr


def test_a_master_that_only_lists_devices_leaves_its_children_able_to_use_them(run, device):
    program = """
        ga.devices()
        for _ in range(2):
            if os.fork() == 0:
                say(bumped(sys.argv[2]))
                sys.exit()
            assert os.wait()[1] == 0
    """
    assert run(BUMP + program, "channel", device, env=QUIET) == ["1", "1"]


def test_a_child_is_refused_what_it_inherits_and_its_exit_harms_nothing(run, kind, device):
    program = """
        gpu, bump = open_bump(sys.argv[2])
        bump(n := gpu.zeros(1, "int32"))
        if os.fork() == 0:
            for use in lambda: bump(n), n.download, gpu.fence, lambda: gpu.empty(1, "int32"):
                try:
                    say("accepted", use())
                except ga.ClosedError as error:
                    assert "forked" in str(error)
            del n
            say("child", bumped("host:0"))
            sys.exit()
        assert os.wait()[1] == 0
        bump(n)
        say("parent", n.download().result()[0])
    """
    assert run(BUMP + program, kind, device, env=QUIET) == ["child 1", "parent 2"]


@pytest.mark.gpu
def test_a_child_of_a_process_that_used_cuda_is_told_why_it_cannot(run):
    program = """
        bumped("cuda:0")
        if os.fork() == 0:
            try:
                ga.open("cuda:0")
            except ga.Error as error:
                say("fork" in str(error))
            sys.exit()
        assert os.wait()[1] == 0
        say(bumped("cuda:0"))
    """
    assert run(BUMP + program, "channel", env=QUIET) == ["True", "1"]


async def ticks_on_trio(call, tick):
    async def ticker():
        while True:
            await trio.sleep(0.005)
            tick()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ticker)
        await call
        nursery.cancel_scope.cancel()


async def ticks_on_asyncio(call, tick):
    waiting = asyncio.ensure_future(call)
    while not (await asyncio.wait([waiting], timeout=0.005))[0]:
        tick()
    await waiting


each_loop = pytest.mark.parametrize(
    "await_with_ticker",
    [lambda *a: trio.run(ticks_on_trio, *a), lambda *a: asyncio.run(ticks_on_asyncio(*a))],
    ids=["trio", "asyncio"],
)

NAP = """
#ifdef GA_HOST
#include <time.h>
#endif
__global__ void nap() {
#ifndef GA_HOST
  for (unsigned long long start = 0, now = 0; now - start < 500000000; start = start ? start : now)
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
#else
  timespec half_a_second{0, 500000000};
  nanosleep(&half_a_second, nullptr);
#endif
}
"""


@each_loop
def test_a_ticker_goes_on_while_a_task_awaits_a_500_ms_kernel(kind, device, await_with_ticker):
    call = ga.open(device, kind=kind).compile(NAP).kernel("nap").launch(grid=1, block=1)
    ticks = []
    await_with_ticker(call, lambda: ticks.append(call.done()))
    assert ticks.count(False) >= 5  # A blocked loop would have none; an idle machine has 90.


def test_a_slow_python_call_delays_no_completion_of_work_on_the_device(kind, device):
    gpu = ga.open(device, kind=kind)
    call = gpu.compile(NAP).kernel("nap").launch(grid=1, block=1)
    assert gpu.handle.submit_blocking(lambda _: until(call.done))
