"""Commands sent from an event loop to a full mailbox."""

import asyncio
import threading

import numpy as np
import pytest
import trio

import gpuactors as ga
from common_kernels import ONE, Kernels
from support import held, until

LARGE = 1 << 19


@pytest.mark.parametrize(
    ("run", "sleep"), [(lambda main: asyncio.run(main()), asyncio.sleep), (trio.run, trio.sleep)]
)
def test_a_task_sends_past_a_full_mailbox_in_order_and_the_loop_goes_on(run, sleep):
    gpu = ga.open("host:0", max_pending=1)
    add, x, y = Kernels(gpu).add, gpu.zeros(LARGE, "int32"), gpu.zeros(LARGE, "int32")

    async def main():
        with held(gpu.handle):  # Only this task can let the runner go.
            y.fill(9)
            x.write(array := np.ones(LARGE, "int32"))
            array[:] = 0
            add.launch(1, 2, x, **ONE)
            x.copy_to(y)
            download = y.download()
            await sleep(0)
        return await download

    assert run(main)[:2].tolist() == [3, 1]


def test_a_task_that_never_awaits_is_held_back():
    gpu = ga.open("host:0", max_pending=2)
    add, x, sent = Kernels(gpu).add, gpu.zeros(1, "int32"), []

    async def flood():
        sent.extend(add.launch(1, 1, x, **ONE) for _ in range(500))

    with held(gpu.handle):
        (thread := threading.Thread(target=asyncio.run, args=(flood(),))).start()
        until(lambda: len(sent) == 66)
        assert gpu.stats().pending == 66
    thread.join()
    assert x.download().result().item() == 500


async def test_a_task_is_refused_by_a_mailbox_that_raises():
    gpu = ga.open("host:0", max_pending=1, on_full="raise")
    x = gpu.handle.submit_blocking(lambda _: gpu.zeros(1, "int32"))
    with held(gpu.handle):
        x.fill(1)
        with pytest.raises(ga.OverloadedError):
            await x.download()
