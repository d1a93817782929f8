"""The fixtures that control the simulated GPUs, and that fail a test for a breach."""

import os
import sys
from pathlib import Path

import attrs
import pytest

from simulated.machine import VARIABLE, Machine

SIMULATED = VARIABLE in os.environ
TWO_CARDS = "TWO_CARDS_DRIVER" in os.environ
_OWN_MACHINE = pytest.StashKey[Machine]()

if SIMULATED:  # pytest has put a finder of its own first, and a conftest may import the compiler.
    sys.modules["sitecustomize"].install()


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated: uses the fixture `machine` or `simulate`")
    if SIMULATED:
        # Each of xdist's workers gets a machine, so that its tests see only their own processes.
        folder = Path(os.environ[VARIABLE], f"pytest-{os.getpid()}")
        machine = config.stash[_OWN_MACHINE] = Machine(folder)
        os.environ.update(machine.env)


def pytest_itemcollected(item):
    if not {"machine", "simulate"}.isdisjoint(item.fixturenames):
        item.add_marker(pytest.mark.gpu)
        item.add_marker(pytest.mark.simulated)


def pytest_runtest_setup(item):
    if SIMULATED and item.get_closest_marker("hardware"):
        pytest.skip("needs a real GPU")
    if (TWO_CARDS or not SIMULATED) and item.get_closest_marker("simulated"):
        pytest.skip("needs the simulated GPUs of `make test-simulated`")


@pytest.fixture(autouse=True)
def checked_machines(request):
    """The machines that a test uses, this process's first. A breach on any of them fails it."""
    machines = [request.config.stash[_OWN_MACHINE]] if SIMULATED else []
    yield machines
    breaches = [breach for machine in machines for breach in machine.breaches()]
    for machine in machines:
        machine.forget()
    if breaches:
        pytest.fail("\n".join(["The simulated driver logged:", *breaches[:20]]), pytrace=False)


@pytest.fixture
def machine(checked_machines):
    """The `Machine` that this process and its children run on. Changes end with the test.

    This process is `unseen`, so the cards are idle whatever contexts earlier tests have made.
    """
    own = checked_machines[0]
    settings = own.settings
    own.change(unseen=os.getpid())
    yield own
    own.change(**attrs.asdict(settings, recurse=False))


@pytest.fixture
def simulate(checked_machines, tmp_path_factory):
    """`simulate(*cards, **settings)` makes a new `Machine`, for processes given its `env`."""

    def simulate(*cards, **settings):
        checked_machines.append(Machine(tmp_path_factory.mktemp("machine"), *cards, **settings))
        return checked_machines[-1]

    return simulate
