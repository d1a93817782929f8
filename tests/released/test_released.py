"""What was written against release 0.1.0 keeps working.

programs/ holds the code of that release's manual, a file for each page, and values.pickle is what
make_values.py wrote under it. Neither is ever edited to suit a later release.
"""

import pickle
from pathlib import Path

import pytest

import gpuactors as ga
from support import assert_page_runs

HERE = Path(__file__).parent


@pytest.mark.parametrize("program", sorted(HERE.glob("programs/*.txt")), ids=lambda p: p.stem)
def test_a_documented_program_still_runs(program, tmp_path):
    assert_page_runs(program.read_text(), tmp_path)


@pytest.fixture(params=["loaded", "saved again"])
def values(request):
    loaded = pickle.loads((HERE / "values.pickle").read_bytes())
    return loaded if request.param == "loaded" else pickle.loads(pickle.dumps(loaded))


def test_pickled_errors_keep_their_class_and_details(values):
    launch, fault, build, *plain = values["errors"]
    assert (type(launch), launch.code) == (ga.LaunchError, "E1001")
    assert "too few arguments" in str(launch)
    assert (type(fault), fault.cause, fault.suspects) == (ga.DeviceFaultError, "trap", ("scale",))
    assert (type(build), build.log) == (ga.CompileError, "the log")
    assert [(type(error), str(error)) for error in plain] == [
        (ga.WorkerLostError, "the worker died"),
        (ga.OutOfMemoryError, "no room"),
        (ga.ClosedError, "closed"),
    ]


def test_pickled_values_keep_their_fields(values):
    failure = values["failure"]
    assert (failure.item, failure.device, failure.attempts) == (7, "host:0", 3)
    assert failure.error.args == ("x",)
    assert values["device"] == ga.DeviceId("host", 1)
    assert values["config"] == ga.LaunchConfig(grid=4, block=64, shared_bytes=128)
    assert (values["pool"].health, values["pool"].jobs) == ("closed", 1)
    assert values["report"]["host:0"].jobs == 1
    assert values["handle"].health == values["gpu"].health == "healthy"


def test_fields_added_since_have_a_value(values):
    for value in (*values.values(), values["report"]["host:0"]):
        for field in getattr(type(value), "__attrs_attrs__", ()):
            assert hasattr(value, field.name), f"{type(value).__name__}.{field.name}"
