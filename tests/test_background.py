"""Finding or starting a user's background process."""

import concurrent.futures
import os
import select
import tomllib
from pathlib import Path

import psutil
import pytest

from gpuactors import _background as background

SERVER = """
import os, select
from gpuactors import _background

def serve(listener):
    "Ends when its last caller has gone."
    callers = []
    while True:
        for ready in select.select([listener, *callers], [], [])[0]:
            if ready is not listener:
                callers.remove(ready)
            elif caller := listener.accept():
                callers.append(caller)
        if not callers:
            return

def as_another_release(listener):
    _background.RELEASE = "0.0.1"
    serve(listener)

def as_another_python(listener):
    _background._PYTHON = "3.4"
    serve(listener)

def fail(listener):
    raise ValueError("no good")
"""


@pytest.fixture
def connect(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    folder = background.private_folder(str(tmp_path / ("long" * 40)))
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    return lambda entry="serve", **options: background.connect(
        folder, f"server:{entry}", what="the server", variables=variables, **options
    )


def test_simultaneous_callers_share_one_process_that_is_no_child_of_theirs(connect):
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        peers = list(threads.map(lambda _: connect(), range(8)))
    (pid,) = {background.credentials(peer)[0] for peer in peers}
    assert psutil.Process(pid).ppid() != os.getpid()
    for peer in peers:
        peer.close()


def test_a_caller_that_meets_an_ending_process_is_served(connect):
    for _ in range(10):
        with connect() as peer:
            assert psutil.pid_exists(background.credentials(peer)[0])
            assert not select.select([peer], [], [], 0)[0]


def test_a_caller_is_told_the_process_though_that_is_slow_to_begin(connect, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time; os.register_at_fork(after_in_child=lambda: time.sleep(0.3))"
    )
    with connect() as peer:
        assert psutil.pid_exists(background.credentials(peer)[0])


def test_another_release_is_refused_with_what_to_do(connect):
    with pytest.raises(background.Unreachable, match=r"gpuactors 0\.0\.1 .*`kill \d+`"):
        connect("as_another_release")


def test_another_python_is_refused_only_where_it_matters(connect):
    with (
        connect("as_another_python", same_python=False),
        pytest.raises(background.Unreachable, match=r"Python 3\.4"),
    ):
        connect()


def test_a_process_that_cannot_start_says_why(connect):
    with pytest.raises(background.Unreachable, match="did not start: ValueError: no good"):
        connect("fail")


def test_the_folder_is_closed_to_others(tmp_path):
    tmp_path.chmod(0o755)
    assert os.stat(background.private_folder(str(tmp_path))).st_mode & 0o777 == 0o700


def test_the_release_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    assert project["project"]["version"] == background.RELEASE
