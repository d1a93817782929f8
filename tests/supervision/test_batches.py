"""In another process, calls share a batch only if each gets what it was sent with."""

import sys

import cloudpickle
import pytest

import gpuactors as ga
from support import PATIENCE

cloudpickle.register_pickle_by_value(sys.modules[__name__])

SCALE = 1


class Model(ga.DeviceService):
    @ga.batched(2, max_wait=PATIENCE)
    def batch_of(self, items):
        return [(SCALE, items)] * len(items)

    @ga.batched(2, max_wait=0.5)
    def size(self, items):
        return [len(items)] * len(items)


MAKERS = {
    "supervised": lambda: ga.supervise(Model, "host:0"),
    "pool": lambda: ga.Pool("host:0", service=Model, isolation="process"),
    "connected": lambda: ga.connect(Model, "host:0"),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_calls_with_different_run_limits_share_no_batch(make):
    with make() as model:
        views = model, model.options(run_limit=PATIENCE)
        calls = [views[n % 2].spawn(Model.batch_of, n) for n in range(4)]
        assert [call.result(PATIENCE)[1] for call in calls] == [[0, 2], [1, 3]] * 2


def test_clients_with_different_run_limits_share_no_batch():
    with ga.connect(Model, "host:0") as a, ga.connect(Model, "host:0", run_limit=PATIENCE) as b:
        calls = [client.spawn(Model.size, None) for client in (a, b)]
        assert [call.result(PATIENCE) for call in calls] == [1, 1]


@pytest.mark.parametrize("kind", ["supervised", "pool"])
def test_each_call_sees_the_scripts_globals_as_they_were(kind, monkeypatch):
    with MAKERS[kind]() as model:
        calls = [model.spawn(Model.batch_of, 0)]
        monkeypatch.setitem(globals(), "SCALE", 2)
        calls += [model.spawn(Model.batch_of, n) for n in (1, 2)]
        calls[1].result(PATIENCE)
        assert calls[0].done(), "a later call passed it"
    assert [call.result() for call in calls] == [(1, [0]), (2, [1, 2]), (2, [1, 2])]
