import threading

import pytest

import gpuactors as ga
from support import PATIENCE


class Sized:
    """No base class is needed."""

    def __init__(self, device_id, size=0):
        self.device_id, self.size, self.built_on = device_id, size, threading.current_thread()


def instance(handle):
    return handle.submit_blocking(lambda service: service)


def test_there_is_one_instance_per_device_type_and_name(kind, ledger):
    keys = [(Sized, "a:0", None), (Sized, "a:1", None), (Sized, "b:0", None)]
    keys += [(Sized, "a:0", "named"), (ledger, "a:0", None)]
    first, second = (
        [instance(ga.DeviceHandle(cls, device, name=name, kind=kind)) for cls, device, name in keys]
        for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == len(keys)


def test_a_service_is_built_by_its_owner_from_its_device_and_args(kind):
    handle = ga.DeviceHandle(Sized, "test:3", args=(5,), kind=kind)
    service = instance(handle)
    assert (str(service.device_id), service.size) == ("test:3", 5)
    assert service.built_on is handle.submit_blocking(lambda _: threading.current_thread())


def test_racing_threads_build_a_service_once(kind, background):
    built, line = [], threading.Barrier(8)

    class Once:
        def __init__(self, device_id):
            built.append(self)

    def find(index):
        line.wait(PATIENCE)
        return instance(ga.DeviceHandle(Once, f"test:{index}", kind=kind))

    for index in range(10):
        found = {f.result(PATIENCE) for f in [background(find, index) for _ in range(8)]}
        assert found == set(built[index:])
    assert len(built) == 10


def test_a_slow_constructor_holds_up_no_other_device(kind, background):
    entered, leave = threading.Event(), threading.Event()

    class Slow:
        def __init__(self, device_id):
            entered.set()
            leave.wait(PATIENCE)

    slow = background(ga.DeviceHandle, Slow, "test:0", kind=kind)
    assert entered.wait(PATIENCE)
    ga.DeviceHandle(Sized, "test:1", kind=kind)
    assert not slow.done()
    leave.set()
    slow.result(PATIENCE)


@pytest.mark.parametrize("error", [OSError, ga.ClosedError])
def test_a_failed_constructor_raises_once_and_the_next_handle_tries_again(kind, error):
    attempts = []

    class Flaky:
        def __init__(self, device_id):
            attempts.append(self)
            if len(attempts) == 1:
                raise error("not yet")

    with pytest.raises(error, match="not yet"):
        ga.DeviceHandle(Flaky, "test:0", kind=kind)
    assert instance(ga.DeviceHandle(Flaky, "test:0")) is attempts[1]


def test_a_constructor_may_make_other_services_but_not_itself(kind):
    class Outer:
        def __init__(self, device_id):
            self.inner = instance(ga.DeviceHandle(Sized, device_id, args=(2,)))
            with pytest.raises(ga.DeadlockError, match="itself"):
                ga.DeviceHandle(Outer, device_id)

    assert instance(ga.DeviceHandle(Outer, "test:0", kind=kind)).inner.size == 2


def test_args_that_differ_from_the_first_are_refused(kind):
    first = instance(ga.DeviceHandle(Sized, "test:0", args=(5,), kind=kind))
    assert instance(ga.DeviceHandle(Sized, "test:0")) is first
    assert instance(ga.DeviceHandle(Sized, "test:0", args=(5,))) is first
    with pytest.raises(ga.ServiceExistsError, match=r"args=\(5,\)"):
        ga.DeviceHandle(Sized, "test:0", args=(6,))


def test_insert_registers_an_instance_unless_there_is_one(kind):
    mine = Sized(None)
    assert instance(ga.DeviceHandle.insert(mine, "test:0", kind=kind)) is mine
    with pytest.raises(ga.ServiceExistsError, match="Sized on test:0"):
        ga.DeviceHandle.insert(Sized(None), "test:0")
    assert instance(ga.DeviceHandle(Sized, "test:0")) is mine


def test_the_first_handle_fixes_the_devices_options_until_shutdown(kind, ledger):
    other = "mutex" if kind == "channel" else "channel"
    first = ga.DeviceHandle(Sized, "test:0", kind=kind, max_pending=8)
    assert ga.DeviceHandle(ledger, "test:0").is_blocking == first.is_blocking
    for conflict in {"kind": other}, {"max_pending": 9}, {"on_full": "raise"}:
        with pytest.raises(ValueError, match="already has"):
            ga.DeviceHandle(ledger, "test:0", **conflict)
    ga.shutdown("test:0")
    assert ga.DeviceHandle(Sized, "test:0", kind=other).is_blocking != first.is_blocking


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (ga.DeviceNotFoundError, {"device": "gpu"}),
        (ga.DeviceNotFoundError, {"device": "cuda:-1"}),
        (TypeError, {"device": None}),
        (TypeError, {"service": Sized(None)}),
        (TypeError, {"args": 5}),
        (TypeError, {"name": []}),
        (ValueError, {"kind": "lock"}),
        (ValueError, {"max_pending": 0}),
        (ValueError, {"on_full": "drop"}),
    ],
)
def test_a_bad_request_is_refused_before_anything_starts(error, changes):
    threads = set(threading.enumerate())
    with pytest.raises(error):
        ga.DeviceHandle(**{"service": Sized, "device": "test:0", **changes})
    assert set(threading.enumerate()) <= threads
