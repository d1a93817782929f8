import asyncio
import concurrent.futures
import operator
import os
import threading

import pytest

import gpuactors as ga
from support import PATIENCE


@pytest.mark.parametrize("isolation", ["thread", "process", "job"])
def test_it_serves_run_in_executor_and_map(make, isolation):
    executor = make(["host:3"], isolation=isolation).executor()

    async def main():
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(executor, lambda: str(ga.open().device_id))

    assert isinstance(executor, concurrent.futures.Executor)
    assert asyncio.run(main()) == "host:3"
    assert list(executor.map(operator.mul, [1, 2], [3, 4])) == [3, 8]
    assert executor.submit(dict, fn=1, gpu=2).result() == {"fn": 1, "gpu": 2}
    assert isinstance(executor.submit(int, "x").exception(), ValueError)


def test_it_has_the_options_of_its_view(make):
    executor = make(2, isolation="job").options(gpus=2).executor()
    assert executor.submit(lambda: os.environ["RANK"]).result() == ["0", "1"]


def test_only_a_future_that_has_not_started_can_be_cancelled(make, gate):
    pool = make(1)
    executor = pool.executor()
    running = executor.submit(lambda: (gate(None), ga.check_cancelled(), "done")[-1])
    waiting = executor.submit(pytest.fail, "it ran")
    gate.reached()
    assert (running.running(), waiting.running()) == (True, False)
    assert (running.cancel(), waiting.cancel(), waiting.cancelled()) == (False, True, True)
    assert pool.stats().running[0].endswith("<lambda>")
    gate.open()
    assert not concurrent.futures.wait([running, waiting], PATIENCE).not_done
    assert running.result() == "done"


def test_shutdown_waits_for_its_own_jobs_and_leaves_the_pool_open(make, gate):
    pool = make(1)
    executor = pool.executor()
    running, waiting = executor.submit(gate, None, 7), executor.submit(int)
    gate.reached()
    waiting.add_done_callback(lambda _: threading.Thread(target=gate.open).start())
    executor.shutdown(cancel_futures=True)
    assert (running.result(0), waiting.cancelled()) == (7, True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)
    assert pool.spawn(lambda _: 1).result() == 1


def test_it_keeps_a_pool_that_nothing_else_does():
    with ga.Pool("host:0").executor() as executor:
        assert executor.submit(abs, -1).result() == 1
