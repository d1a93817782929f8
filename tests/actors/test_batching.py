import decimal
import functools

import pytest

import gpuactors as ga
from support import PATIENCE, held, until

FOR_EVER = 3600


class Model(ga.DeviceService):
    def __init__(self, device_id):
        self.batches = []

    def utilities(self):
        return self.batches

    def rows(self, items):
        self.batches.append(list(items))
        if "poison" in items:
            raise KeyError("poison")
        if "fault" in items:
            raise ga.DeviceFaultError("lost")
        return [ValueError(i) if i == "bad" else i * 2 for i in items if i != "dropped"]

    double = ga.batched(max_size=3, max_wait=FOR_EVER)(rows)
    soon = ga.batched(max_size=100, max_wait=0.002)(rows)


@pytest.fixture
def model():
    return ga.DeviceHandle(Model, "test:0")


def outcomes(model, items):
    calls = [model.spawn(Model.double, item) for item in items]
    return [type(e) if (e := call.exception(PATIENCE)) else call.result() for call in calls]


def test_a_full_batch_runs_as_one_call_and_each_caller_gets_its_row(model):
    assert outcomes(model, range(6)) == [0, 2, 4, 6, 8, 10]
    assert model.utilities == [[0, 1, 2], [3, 4, 5]]
    assert model.stats().calls == 2


def test_queued_items_gather_by_method_service_and_cast(model):
    other = ga.DeviceHandle(Model, "test:0", name="other")
    cast = model.seen_as(lambda service: service)
    with held(model):
        calls = [h.spawn(Model.double, n) for n, h in enumerate([model, model, other, cast, model])]
        calls += [other.spawn(Model.double, 5), other.spawn(str), other.spawn(Model.double, 7)]
    model.flush_queue(PATIENCE)
    assert all(call.exception(0) is None for call in calls)
    assert (model.utilities, other.utilities) == ([[0, 1, 4], [3]], [[2, 5, 7]])


def test_a_part_batch_runs_after_its_wait(model):
    assert model.submit_blocking(Model.soon, 4) == 8


def test_items_from_many_threads_reach_their_own_callers(model, background):
    def client(first):
        return all(model.submit_blocking(Model.soon, n) == 2 * n for n in range(first, 160, 8))

    assert all(future.result(PATIENCE) for future in [background(client, n) for n in range(8)])
    assert sorted(item for batch in model.utilities for item in batch) == [*range(160)]


def test_a_returned_exception_fails_only_its_row(model):
    assert outcomes(model, [1, "bad", 3]) == [2, ValueError, 6]
    assert len(model.utilities) == 1


@pytest.mark.parametrize(("item", "error"), [("poison", KeyError), ("dropped", ValueError)])
def test_a_batch_that_raises_or_miscounts_is_run_again_singly(model, item, error):
    assert outcomes(model, [1, item, 3]) == [2, error, 6]
    assert model.utilities == [[1, item, 3], [1], [item], [3]]


def test_a_device_fault_fails_the_batch_without_a_second_try(model):
    assert outcomes(model, [1, "fault", 3]) == [ga.DeviceFaultError] * 3
    assert len(model.utilities) == 1


def test_a_fault_fails_a_gathering_batch(model, fault):
    call = model.spawn(Model.double, 1)
    model.submit_blocking(str)
    fault(model)
    assert isinstance(call.exception(PATIENCE), ga.DeviceFaultError)


def test_cancelled_items_are_dropped_and_their_places_filled(model):
    first, second = (model.spawn(Model.double, n) for n in (1, 2))
    model.submit_blocking(str)
    assert first.cancel()
    assert outcomes(model, [3, 4]) == [6, 8]
    assert (second.result(), model.utilities) == (4, [[2, 3, 4]])


@pytest.mark.parametrize(
    "send",
    [
        ga.DeviceHandle.flush_queue,
        ga.DeviceHandle.close,
        lambda handle: handle.exclusive(list),
        lambda handle: ga.shutdown(),
    ],
    ids=["flush", "close", "exclusive", "shutdown"],
)
def test_other_calls_overtake_a_gathering_batch_until_something_sends_it(model, send):
    call = model.spawn(Model.double, 1)
    model.submit_blocking(str)
    until(lambda: model.stats().pending == 1)
    assert not call.done()
    send(model)
    assert call.result(0) == 2


def test_a_batched_method_called_directly_takes_one_item(model):
    assert model.submit_blocking(lambda service: service.double(2)) == 4


@pytest.mark.parametrize("kind", ["mutex", "reentrant"])
def test_the_lock_kinds_refuse_a_batched_method(kind):
    with pytest.raises(TypeError, match='kind="channel"'):
        ga.DeviceHandle(Model, "test:0", kind=kind).submit(Model.double, 1)


def test_bad_batching_is_refused(model):
    async def rows(self, items):
        pass

    with pytest.raises(TypeError, match="one item"):
        model.submit(Model.double, 1, 2)
    with pytest.raises(TypeError, match="is async"):
        ga.batched(2, 0.1)(rows)
    for size, wait in (0, 1), (1.5, 1), (1, -1), (1, float("inf")):
        with pytest.raises(ValueError, match="max_"):
            ga.batched(size, wait)


@pytest.mark.parametrize("max_wait", [1e12, 10**400, decimal.Decimal(FOR_EVER)], ids=type)
def test_any_finite_wait_leaves_the_runner_serving(model, max_wait):
    call = model.spawn(ga.batched(2, max_wait)(Model.rows), 4)
    assert model.options(timeout=PATIENCE).submit_blocking(lambda _: call.done()) is False
    model.flush_queue(PATIENCE)
    assert call.result(0) == 8


@pytest.mark.parametrize("rows", [{"logits": 1}, {1}, "a", b"a", None], ids=repr)
def test_a_result_that_is_not_rows_in_order_is_refused(model, rows):
    with pytest.raises(TypeError, match="a list with a row for each item"):
        model.submit_blocking(ga.batched(1, 0)(lambda _, items: rows), 0)


def test_a_decorator_above_batched_draws_a_warning(caplog):
    def logged(method):
        return functools.wraps(method)(lambda *args: method(*args))

    class Decorated(Model):
        above = logged(ga.batched(2, 0)(Model.rows))
        below = ga.batched(2, 0)(logged(Model.rows))

    assert ga.DeviceHandle(Decorated, "test:0").submit_blocking(Decorated.above, 1) == 2
    assert until(lambda: caplog.messages) == [
        "Decorated.above will run one item at a time. Put @ga.batched above its other decorators."
    ]
