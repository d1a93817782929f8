import pytest

from support import run_python

pytest.importorskip("gevent")


def test_with_greenlets_for_threads_every_way_in_is_refused_at_once():
    program = """
        from gevent import monkey
        monkey.patch_all()
        import gpuactors as ga
        for start in (
            lambda: ga.DeviceHandle(ga.DeviceService, "host:0"),
            lambda: ga.DeviceHandle(ga.DeviceService, "host:0", kind="mutex"),
            lambda: ga.open("host:0"),
            lambda: ga.supervise(ga.DeviceService, "host:0"),
            lambda: ga.Pool("host:0"),
            lambda: ga.Pool("host:0", isolation="process"),
        ):
            try:
                start()
            except ga.Error as error:
                print("gevent has replaced" in str(error))
    """
    assert run_python(program).stdout.split() == ["True"] * 6


def test_with_real_threads_a_gpu_works_and_what_cannot_is_refused():
    program = """
        from gevent import monkey
        monkey.patch_all(thread=False)
        import gpuactors as ga
        print(ga.open("host:0").zeros(1, "int32").download().result()[0])
        for start in (
            lambda: ga.supervise(ga.DeviceService, "host:0"),
            lambda: ga.Pool("host:0"),
            lambda: ga.Pool("host:0", isolation="process"),
        ):
            try:
                start()
            except ga.Error as error:
                print("gevent has replaced" in str(error))
    """
    assert run_python(program).stdout.split() == ["0", "True", "True", "True"]
