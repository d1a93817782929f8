"""A pool's services, on threads."""

import pytest
from pool.sample_jobs import Counter, Plain

import gpuactors as ga
from support import PATIENCE


def test_service_is_built_once_per_device_and_is_the_pools_own(make):
    log = []
    pool, other = make(2, service=Counter, args=(log,)), make(1, service=Counter, args=([],))
    list(pool.map(Counter.add, [1] * 40))
    assert sum(pool.broadcast(Counter.add, 0).result().values()) == 40
    assert other.spawn(Counter.add, 0).result() == 0
    assert ga.DeviceHandle(Counter, "host:0", args=([],)).submit_blocking(Counter.add, 0) == 0
    pool.close()
    assert sorted(log) == ["built host:0", "built host:1", "closed host:0", "closed host:1"]


def test_service_that_cannot_be_built_fails_the_pool_and_closes_the_rest():
    class Picky(Counter):
        def __init__(self, device_id, log):
            if device_id.index == 1:
                raise OSError("no weights")
            super().__init__(device_id, log)

    log = []
    with pytest.raises(OSError, match="no weights"):
        ga.Pool(["host:0", "host:1"], service=Picky, args=(log,))
    assert log == ["built host:0", "closed host:0"]


def test_close_raises_what_a_services_close_does():
    class Stubborn(Plain):
        def close(self):
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"), ga.Pool("host:0", service=Stubborn):
        pass


def test_pool_fills_the_batches_of_a_batched_method(make):
    class Model(Plain):
        @ga.batched(max_size=4, max_wait=PATIENCE)
        def double(self, items):
            return [(2 * item, len(items)) for item in items]

    pool = make(1, service=Model, jobs_per_device=4)
    assert list(pool.map(Model.double, range(8))) == [(2 * n, 4) for n in range(8)]
