"""A pool of replicas: gathering batches for them, and replacing them."""

import asyncio
import gc
import os
import sys
import threading
import time
import weakref

import cloudpickle
import pytest

import gpuactors as ga
from support import PATIENCE, until

cloudpickle.register_pickle_by_value(sys.modules[__name__])

FOR_EVER = 3600
each_isolation = pytest.mark.parametrize("isolation", ["thread", "process"])


class Model(ga.DeviceService):
    def __init__(self, device_id, version="v1", folder=None):
        self.device, self.version, self.folder = str(device_id), version, folder
        if version == f"broken on {device_id}":
            raise KeyError(version)
        self.note("built")

    def note(self, event):
        if self.folder is not None:
            with open(self.folder / "events", "a") as events:
                print(event, self.version, self.device, file=events)

    def close(self):
        self.note("closed")

    def hold(self, folder):
        (folder / self.device).touch()
        while not (folder / "open").exists():
            time.sleep(0.001)

    def which(self):
        return self.version

    def versions(self):
        yield from [self.version] * 3

    @ga.batched(2)
    def held(self, folders):
        return [self.hold(folder) for folder in folders]

    @ga.batched(4, FOR_EVER)
    def size(self, items):
        return [len(items)] * len(items)

    @ga.batched(16)
    def eager(self, items):
        if "die" in items:
            os._exit(1)
        return [(self.version, len(items))] * len(items)

    @ga.batched(2, FOR_EVER)
    def where(self, failing):
        return [ValueError(one) if one == self.device else self.device for one in failing]

    @ga.batched(9, 0.01, key=len)
    def keyed(self, texts):
        return [texts] * len(texts)


class Unrelated:
    def __init__(self, device_id, *args):
        pass

    def which(self):
        return "unrelated"

    @ga.batched(2, key=bool)
    def size(self, items):
        return [items] * len(items)


class Gated(Model):
    def __init__(self, device_id, version, folder):
        super().__init__(device_id, version, folder)
        self.hold(folder)

    def which(self):
        return f"gated {self.version}"


class Unbuildable(Gated):
    def __init__(self, *args):
        super().__init__(*args)
        raise KeyError("unbuildable")


def results(calls):
    return ga.join_all(calls).result(PATIENCE)


def hold_all(pool, folder):
    pool.broadcast(Model.hold, folder)
    until(lambda: all((folder / name).exists() for name in pool.devices))


@each_isolation
@pytest.mark.parametrize("slots", [1, 16])
def test_batches_fill_while_the_replicas_are_busy_with_no_thread_each(make, isolation, slots):
    pool = make(2, service=Model, isolation=isolation, jobs_per_device=slots)
    threads = threading.active_count()
    calls = [pool.spawn(Model.size, n) for n in range(398)]
    assert results(calls[:396]) == [4] * 396
    assert (threading.active_count(), pool.stats().pending) == (threads, 2)
    pool.close(PATIENCE)
    assert results(calls[396:]) == [2, 2]
    assert sum(device.jobs for device in pool.report().values()) == pool.stats().jobs == 398


def test_a_batch_is_made_only_when_a_replica_is_free(make, tmp_path):
    hold_all(pool := make(2, service=Model), tmp_path)
    calls = []
    for n in range(32):
        calls.append(pool.spawn(Model.eager, n))
        until(pool._dispatcher.is_settled)
    (tmp_path / "open").touch()
    assert results(calls) == [("v1", 16)] * 32


def test_an_idle_replica_does_not_wait_for_anothers_batch(make, tmp_path):
    pool = make(2, service=Model)
    pool.options(device="host:0").spawn(Model.held, tmp_path)
    until((tmp_path / "host:0").exists)
    try:
        assert pool.options(device="host:1").spawn(Model.eager, 0).result(PATIENCE) == ("v1", 1)
    finally:
        (tmp_path / "open").touch()


def test_a_map_and_max_pending_leave_room_for_whole_batches(make):
    large = ga.batched(100, FOR_EVER)(lambda _, items: [len(items)] * len(items))
    pool = make(1, service=Model, max_pending=0, on_full="raise")
    assert results([pool.spawn(large, n) for n in range(100)]) == [100] * 100
    assert list(pool.map(large, range(300))) == [100] * 300


@each_isolation
def test_an_item_may_be_a_call(make, isolation):
    pool = make(1, service=Model, isolation=isolation)
    version = pool.spawn(Model.which)
    assert results([pool.spawn(Model.keyed, version)]) == [["v1"]]
    assert results([pool.spawn(Model.size, version) for _ in range(4)]) == [4] * 4


def test_items_keep_their_device_and_are_retried_elsewhere(make):
    pool = make(2, service=Model, retries=1)
    pinned = [pool.options(device=name).spawn(Model.where, "") for name in pool.devices * 2]
    assert results(pinned) == pool.devices * 2
    assert results([pool.spawn(Model.where, "host:0") for _ in range(4)]) == ["host:1"] * 4


@pytest.mark.parametrize("retries", [0, 1])
def test_an_item_that_kills_its_replica_fails_its_batch_or_is_found_out(make, tmp_path, retries):
    hold_all(pool := make(1, service=Model, isolation="process", retries=retries), tmp_path)
    calls = [pool.spawn(Model.eager, item) for item in ("a", "die", "b")]
    (tmp_path / "open").touch()
    lost = [isinstance(call.exception(PATIENCE), ga.WorkerLostError) for call in calls]
    assert lost == [not retries, True, not retries]


def test_a_job_that_waits_for_a_batch_behind_itself_is_told(make):
    pool = make(1, service=Model)
    waiting = pool.spawn(lambda _: pool.spawn(Model.eager, 0).result())
    assert isinstance(waiting.exception(PATIENCE), ga.DeadlockError)
    nested = ga.batched(2)(lambda _, items: [pool.spawn(Model.which).result()])
    assert isinstance(pool.spawn(nested, 0).exception(PATIENCE), ga.DeadlockError)
    assert pool.spawn(Model.which).result(PATIENCE) == "v1"


@each_isolation
def test_replace_goes_one_device_at_a_time_and_fails_no_job(make, isolation, tmp_path):
    pool = make(2, service=Model, args=("v1", tmp_path), isolation=isolation)

    async def client(replaced):
        while not replaced.done():
            await pool.run(Model.eager, 0)
            await pool.run(Model.which)
        return (await pool.run(Model.eager, 0))[0]

    async def main():
        replaced = pool.replace(args=("v2", tmp_path))
        return await asyncio.gather(replaced, *(client(replaced) for _ in range(8)))

    assert asyncio.run(main()) == [None, *["v2"] * 8]
    assert (tmp_path / "events").read_text().splitlines()[2:] == [
        *("built v2 host:0", "closed v1 host:0", "built v2 host:1", "closed v1 host:1")
    ]


@each_isolation
def test_a_build_that_fails_on_any_device_changes_none(make, isolation):
    pool = make(2, service=Model, isolation=isolation)
    assert isinstance(pool.replace(args=("broken on host:1",)).exception(PATIENCE), KeyError)
    assert set(pool.broadcast(Model.which).result(PATIENCE).values()) == {"v1"}
    pool.replace().result(PATIENCE)
    assert set(pool.broadcast(Model.which).result(PATIENCE).values()) == {"v1"}


@each_isolation
@pytest.mark.parametrize(("first", "expected"), [(Gated, "gated v4"), (Unbuildable, "v4")])
def test_replacements_take_turns_and_build_on_those_that_succeed(
    make, isolation, tmp_path, first, expected
):
    pool = make(1, service=Model, isolation=isolation)
    earlier = pool.replace(first, ("v2", tmp_path))
    assert pool.replace(args=("v3", tmp_path)).cancel()
    last = pool.replace(args=("v4", tmp_path))
    (tmp_path / "open").touch()
    last.result(PATIENCE)
    assert (earlier.exception(0) is None) == (first is Gated)
    assert pool.spawn(Model.which).result(PATIENCE) == expected
    assert ("Gated" in repr(pool)) == (first is Gated)


@each_isolation
def test_an_open_stream_finishes_on_the_old_service(make, isolation, tmp_path):
    pool = make(1, service=Model, args=("v1", tmp_path), isolation=isolation)
    versions = pool.iterate(Model.versions)
    assert next(versions) == "v1"
    pool.replace(args=("v2", tmp_path)).result(PATIENCE)
    assert list(versions) == ["v1"] * 2
    until(lambda: "closed v1" in (tmp_path / "events").read_text())
    assert list(pool.iterate(Model.versions)) == ["v2"] * 3


def test_replace_lets_go_of_the_old_args():
    weights = Model("weights")
    pool, old = ga.Pool("host:0", service=Model, args=(weights,)), weakref.ref(weights)
    del weights
    with pool:
        pool.replace(args=("v2",)).result(PATIENCE)
        until(lambda: gc.collect() is not None and old() is None)


def test_a_restarted_replica_builds_the_new_service(make):
    pool = make(1, service=Model, isolation="process")
    pool.replace(args=("v2",)).result(PATIENCE)
    assert isinstance(pool.spawn(Model.eager, "die").exception(PATIENCE), ga.WorkerLostError)
    assert pool.spawn(Model.which).result(PATIENCE) == "v2"


@each_isolation
def test_the_old_classs_methods_reach_the_new_one_within_its_limits(make, isolation):
    pool = make(1, service=Model, isolation=isolation)
    pool.replace(Unrelated).result(PATIENCE)
    assert pool.spawn(Model.which).result(PATIENCE) == "unrelated"
    assert results([pool.spawn(Model.size, n) for n in range(4)]) == [[0], [1, 2], [1, 2], [3]]


def test_replace_refuses_what_it_cannot_do(make):
    with pytest.raises(TypeError, match="a pool with a service"):
        make(1).replace()
    pool = make(1, service=Model)
    for given in {"service": Model("host:0")}, {"args": "v2"}:
        with pytest.raises(TypeError, match="not "):
            pool.replace(**given)
    pool.close()
    with pytest.raises(ga.ClosedError):
        pool.replace()


@each_isolation
@pytest.mark.parametrize(
    "method",
    [lambda pool: pool.spawn(Model.which), lambda pool: pool.spawn(Model.eager, "x")],
    ids=["plain", "batched"],
)
def test_a_method_that_the_new_class_lacks_fails(isolation, method):
    class Bare(ga.DeviceService):
        version = "v2"

    with ga.Pool("host:0", service=Model, isolation=isolation) as pool:
        pool.replace(Bare).result(PATIENCE)
        with pytest.raises(AttributeError, match="Bare"):
            method(pool).result(PATIENCE)
