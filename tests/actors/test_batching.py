import contextvars
import decimal
import functools
import queue

import numpy as np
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
    retried = ga.batched(max_size=3, max_wait=FOR_EVER, on_error="retry_alone")(rows)
    soon = ga.batched(max_size=100, max_wait=0.002)(rows)


@pytest.fixture
def model():
    return ga.DeviceHandle(Model, "test:0")


def outcomes(model, items, method=Model.double):
    calls = [model.spawn(method, item) for item in items]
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
        calls += [other.spawn(Model.double, 5), other.spawn(Model.double, 7)]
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
def test_a_batch_that_raises_or_miscounts_fails_whole_and_runs_once(model, item, error):
    assert outcomes(model, [1, item, 3]) == [error] * 3
    assert model.utilities == [[1, item, 3]]


def test_retry_alone_runs_the_items_again_singly_and_counts_that(model):
    assert outcomes(model, [1, "poison", 3], Model.retried) == [2, KeyError, 6]
    assert model.utilities == [[1, "poison", 3], [1], ["poison"], [3]]
    stats = model.stats()
    assert (stats.requests, stats.failures, stats.batch_sizes) == (3, 1, {1: 3, 3: 1})


def test_a_batch_sees_no_callers_context_variables(model):
    tenant = contextvars.ContextVar("tenant", default="nobody")
    tenant.set("first")
    assert model.submit_blocking(ga.batched(1, 0)(lambda _, items: [tenant.get()]), 0) == "nobody"


@pytest.mark.parametrize("reorder", [list.sort, list.reverse])
def test_a_list_that_is_reordered_in_place_fails_its_batch(model, reorder):
    method = ga.batched(3, FOR_EVER)(lambda _, items: reorder(items) or items)
    assert outcomes(model, "cab", method) == [ValueError] * 3


def test_items_may_be_replaced_in_place(model):
    @ga.batched(3, FOR_EVER)
    def next_up(_, items):
        items[:] = [item + 1 for item in items]
        return items

    assert outcomes(model, [1, 2, 3], next_up) == [2, 3, 4]


def test_check_cancelled_raises_in_a_batch_once_all_its_callers_have_gone(model):
    asked, answers = queue.Queue(), queue.Queue()

    @ga.batched(2, FOR_EVER)
    def patient(_, items):
        while True:
            ga.check_cancelled()
            answers.put("going on")
            asked.get(timeout=PATIENCE)

    calls = [model.spawn(patient, n) for n in range(2)]
    for call in calls:
        answers.get(timeout=PATIENCE)
        call.cancel()
        asked.put(None)
    assert all(isinstance(call.exception(PATIENCE), ga.CancelledError) for call in calls)
    assert answers.empty()


def test_a_services_older_batch_runs_before_a_younger_one_of_another_method(model):
    older = model.spawn(Model.double, 1)
    assert model.submit_blocking(Model.soon, 2) == 4
    assert (older.result(0), model.utilities) == (2, [[1], [2]])


def test_a_device_command_runs_after_the_items_accepted_before_it():
    gpu = ga.open("host:0")
    buffer, model = gpu.zeros(1, "int32"), ga.DeviceHandle(Model, "host:0")
    read = ga.batched(2, FOR_EVER)(lambda _, items: [int(b.download().result()[0]) for b in items])
    call = model.spawn(read, buffer)
    until(lambda: model._target.runner.mailbox.is_gathering)
    buffer.fill(7)
    assert (call.result(PATIENCE), buffer.download().result()[0]) == (0, 7)


def test_a_device_fault_fails_the_batch_without_a_second_try(model):
    assert outcomes(model, [1, "fault", 3], Model.retried) == [ga.DeviceFaultError] * 3
    assert len(model.utilities) == 1


def test_a_fault_fails_a_gathering_batch(model, fault):
    call = model.spawn(Model.double, 1)
    model.options(priority=1).submit_blocking(str)
    fault(model)
    assert isinstance(call.exception(PATIENCE), ga.DeviceFaultError)


def test_cancelled_items_are_dropped_and_their_places_filled(model):
    first, second = (model.spawn(Model.double, n) for n in (1, 2))
    model.options(priority=1).submit_blocking(str)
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
        lambda handle: handle.submit_blocking(str),
    ],
    ids=["flush", "close", "exclusive", "shutdown", "call"],
)
def test_only_an_urgent_call_overtakes_a_gathering_batch(model, send):
    call = model.spawn(Model.double, 1)
    model.options(priority=1).submit_blocking(str)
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

    with pytest.raises(TypeError, match="pass it one item"):
        model.submit(Model.double, 1, 2)
    with pytest.raises(TypeError, match="is async"):
        ga.batched(2, 0.1)(rows)
    for size, wait in (0, 1), (1, -1), (1, float("inf")):
        with pytest.raises(ValueError, match="max_"):
            ga.batched(size, wait)


@pytest.mark.parametrize(
    "options", [{"key": 1}, {"cost": len}, {"max_cost": 1}, {"cost": len, "max_cost": 0}], ids=repr
)
def test_bad_keys_and_costs_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=r"key|cost"):
        ga.batched(2, **options)


def test_current_batch_works_in_a_direct_call_and_nowhere_else():
    counted = ga.batched(2)(lambda _, a, b, *, c: [(len(ga.current_batch()), a, b, c)])
    assert counted(None, 1, 2, c=3) == (1, [1], [2], 3)
    with pytest.raises(RuntimeError, match="only inside"):
        ga.current_batch()


def test_gathered_items_beyond_one_batch_keep_their_room():
    handle = ga.DeviceHandle(Model, "test:0", max_pending=4, on_full="raise")
    apart = ga.batched(2, FOR_EVER, key=int)(Model.rows)
    for accepted in range(6):
        handle.options(priority=1).submit_blocking(str)  # The runner has gathered the earlier ones.
        handle.spawn(apart, accepted)
        until(lambda n=accepted: handle._target.runner.batches.size > n)
    with pytest.raises(ga.OverloadedError):
        handle.spawn(apart, 6)


@pytest.mark.parametrize("max_wait", [1e12, 10**400, decimal.Decimal(FOR_EVER)], ids=type)
def test_any_finite_wait_leaves_the_runner_serving(model, max_wait):
    call = model.spawn(ga.batched(2, max_wait)(Model.rows), 4)
    assert model.options(priority=1).submit_blocking(lambda _: call.done()) is False
    model.flush_queue(PATIENCE)
    assert call.result(0) == 8


@pytest.mark.parametrize("rows", [{"logits": 1}, {1}, (1,), "a", b"a", None], ids=repr)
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


def test_a_list_that_is_sorted_and_then_padded_is_an_error_too():
    class Padding(ga.DeviceService):
        @ga.batched(max_size=2, max_wait=PATIENCE)
        def lengths(self, texts):
            texts.sort(key=len)
            texts += [""] * 6
            return [len(text) for text in texts][:2]

    handle = ga.DeviceHandle(Padding, "test:0")
    for call in [handle.spawn(Padding.lengths, text) for text in ("long", "a")]:
        assert "reordered" in str(call.exception(PATIENCE))


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.frameworks)])
@pytest.mark.parametrize("length", [2, 8])
def test_rows_outlast_an_array_that_the_next_batch_reuses(library, length):
    arrays = pytest.importorskip(library)
    out, made = arrays.zeros((length, 1)), []

    class Reusing(ga.DeviceService):
        @ga.batched(max_size=2, max_wait=PATIENCE)
        def echo(self, numbers):
            out[0], out[1] = numbers
            return out if length == 2 else out[:2]

        @ga.batched(max_size=1, max_wait=0)
        def fresh(self, _):
            made.append(np.from_dlpack(rows := arrays.zeros((1, 1))).ctypes.data)
            return rows

    handle = ga.DeviceHandle(Reusing, "test:0")
    rows = ga.join_all([handle.spawn(Reusing.echo, n) for n in range(4)]).result(PATIENCE)
    assert [row.tolist() for row in rows] == [[0], [1], [2], [3]]
    assert np.asarray(handle.submit_blocking(Reusing.fresh, 0)).ctypes.data == made[0]


ROWS_OF_VIEWS = {
    "views": (list, lambda row: row),
    "tuples": (lambda out: list(zip(out, range(4), strict=True)), lambda row: row[0]),
    "dicts": (lambda out: [{"y": view} for view in out], lambda row: row["y"]),
    "lists": (lambda out: [[view] for view in out], lambda row: row[0]),
}


@pytest.mark.parametrize(("rows_of", "view_in"), ROWS_OF_VIEWS.values(), ids=ROWS_OF_VIEWS)
@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.frameworks)])
@pytest.mark.parametrize("is_kept", [True, False])
def test_views_among_the_rows_are_copied_only_if_their_array_is_kept(
    channel, library, rows_of, view_in, is_kept
):
    arrays = pytest.importorskip(library)
    kept, made = arrays.zeros((4, 1)), []

    @ga.batched(4, max_wait=PATIENCE)
    def fill(_, items):
        out = kept if is_kept else arrays.zeros((4, 1))
        out[:, 0] = arrays.asarray(items)
        made.append(np.from_dlpack(out).ctypes.data)
        return rows_of(out)

    rows = ga.join_all([channel.spawn(fill, n) for n in range(8)]).result(PATIENCE)
    assert [int(view_in(row)[0]) for row in rows] == list(range(8))
    assert (np.from_dlpack(view_in(rows[0])).ctypes.data != made[0]) == is_kept
