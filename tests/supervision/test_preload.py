"""Children that are forked from a template."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import gpuactors as ga
from support import PATIENCE, python_command, until


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module that can be imported, and gives its name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(code, name="preloaded"):
        (tmp_path / f"{name}.py").write_text(code)
        return name

    return write


def supervised(**options):
    return ga.supervise(ga.DeviceService, "host:0", **options)


def test_a_restart_imports_nothing_again_and_the_template_ends_with_the_handle(module):
    with supervised(preload=[module("import os; pid = os.getpid()")]) as handle:
        template, first = handle.submit_blocking(
            lambda _: (sys.modules["preloaded"].pid, os.getpid())
        )
        with pytest.raises(ga.WorkerLostError, match="exited with status 7"):
            handle.submit_blocking(lambda _: os._exit(7))
        assert handle.submit_blocking(lambda _: sys.modules["preloaded"].pid) == template != first
        assert handle.submit_blocking(lambda _: os.getpid()) != first
    assert not psutil.pid_exists(template)


@pytest.mark.parametrize("isolation", ["process", "job"])
def test_a_pools_workers_share_one_template_but_no_seed(module, isolation):
    def report(_):
        import random

        import numpy as np

        return sys.modules["preloaded"].pid, os.getpid(), random.random(), np.random.rand()

    name = module("import os, random, numpy.random; pid = os.getpid()")
    with ga.Pool(["host:0", "host:1"], isolation=isolation, preload=[name]) as pool:
        a, b = pool.broadcast(report).result().values()
    assert [x == y for x, y in zip(a, b, strict=True)] == [True, False, False, False]
    assert not psutil.pid_exists(a[0])


def test_a_fork_leaves_signals_to_the_parent_and_outlives_no_template():
    with supervised(preload=["json"]) as handle:
        child, template = handle.submit_blocking(lambda _: (os.getpid(), os.getppid()))
        for pid in child, template:
            os.kill(pid, signal.SIGTERM)
        assert handle.submit_blocking(lambda _: os.getpid()) == child
        with pytest.raises(ga.WorkerLostError, match="template"):
            handle.submit_blocking(lambda _: (os.kill(template, signal.SIGKILL), signal.pause()))
        assert handle.submit_blocking(lambda _: os.getppid()) != template


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        ("import no_such_module", ModuleNotFoundError, "no_such_module"),
        ("import os; os._exit(3)", ga.WorkerLostError, "preloads preloaded exited with status 3"),
        ("import sys; sys.exit(3)", ga.Error, "3"),
    ],
)
@pytest.mark.parametrize("isolation", [None, "job"])
def test_a_module_that_cannot_be_imported_fails_the_start(module, isolation, code, kind, words):
    def start(**options):
        return ga.Pool("host:0", isolation=isolation, **options)

    with pytest.raises(kind, match=words):
        (start if isolation else supervised)(preload=[module(code)])


def test_start_limit_covers_the_imports(module):
    before = psutil.Process().children()
    with pytest.raises(TimeoutError, match=r"preloads preloaded .* start_limit"):
        supervised(preload=[module("import time; time.sleep(600)")], start_limit=0.2)
    assert psutil.Process().children() == before


def test_a_template_that_is_still_importing_ends_with_its_parent(module, tmp_path):
    mark = tmp_path / "pid"
    module(f"import os, time; print(os.getpid(), file=open({str(mark)!r}, 'w')); time.sleep(600)")
    code = "import gpuactors as ga; ga.supervise(ga.DeviceService, 'host:0', preload=['preloaded'])"
    with subprocess.Popen(python_command(code), cwd=tmp_path) as parent:
        try:
            template = psutil.Process(int(until(lambda: mark.exists() and mark.read_text())))
        finally:
            parent.kill()
    until(lambda: not template.is_running() or template.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    "driver", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)], ids=str
)
def test_a_module_that_starts_cuda_is_refused_by_name(module, tmp_path, driver):
    library = "libcuda.so.1"
    if driver == "stand-in":
        library = str(tmp_path / library)
        source = """
            static int status = 3;
            extern "C" int cuInit(int) { return status = 0; }
            extern "C" int cuDeviceGetCount(int*) { return status; }
        """
        build = ["c++", "-xc++", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
        subprocess.run(build, input=source, text=True, check=True, timeout=PATIENCE)
    loads = module(f"import ctypes; driver = ctypes.CDLL({library!r})", "loads_cuda")
    starts = module("import loads_cuda; loads_cuda.driver.cuInit(0)", "starts_cuda")
    with pytest.raises(ValueError, match=r"^starts_cuda cannot be preloaded"):
        supervised(preload=[loads, starts, "json"])


@pytest.mark.parametrize(
    ("preload", "kind"),
    [("torch", TypeError), ([os], TypeError), (["a b"], ValueError), ([".a"], ValueError)],
)
def test_preload_takes_a_list_of_full_names(preload, kind):
    with pytest.raises(kind, match="preload"):
        supervised(preload=preload)
    with pytest.raises(kind, match="preload"):
        ga.Pool("host:0", isolation="job", preload=preload)


def test_a_file_that_an_import_opened_gets_every_write_once(module, tmp_path):
    name = module(f"file = open({str(tmp_path / 'out')!r}, 'a'); file.write('import ')")
    with ga.Pool("host:0", isolation="job", preload=[name]) as pool:
        list(pool.map(lambda _, n: sys.modules["preloaded"].file.write(f"job{n} "), range(2)))
    assert (tmp_path / "out").read_text() == "import job0 job1 "


@pytest.mark.frameworks
def test_a_job_can_use_openmp_after_an_import_has(module):
    pytest.importorskip("torch")
    name = module("import torch; torch.set_num_threads(2); x = torch.ones(1 << 20) * 2")
    with ga.Pool("host:0", isolation="job", preload=[name]) as pool:
        job = pool.options(run_limit=PATIENCE).spawn(lambda _: int(sys.modules[name].x.sum()))
        assert job.result() == 2 << 20
