"""Whole programs: exit, Ctrl-C, fork and type checking."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import PATIENCE, ROOT, run_python, until

PRELUDE = """
import os, signal, sys, threading, time
import gpuactors as ga
"""


def run(code, *args, **options):
    return run_python(PRELUDE + textwrap.dedent(code), *args, **options)


@pytest.fixture(params=["thread", "process"])
def isolation(request):
    return request.param


def test_pool_that_is_never_closed_drains_at_exit(isolation, tmp_path):
    done = run(
        """
        class Writer:
            def __init__(self, device_id, path):
                self.file = open(path, "a", buffering=1)
            def write(self, n, after=None):
                time.sleep(0.002)
                self.file.write(f"{n}\\n")
            def close(self):
                self.write(-1)
                self.file.close()

        _, isolation, path = sys.argv
        ga.actors.lowlevel.exit_hooks._SECONDS_BEFORE_NOTICE = 1000  # However slow the machine is.
        pool = ga.Pool(["host:0", "host:1"], service=Writer, args=(path,), isolation=isolation)
        for n in range(0, 100, 2):
            pool.spawn(Writer.write, n + 1, pool.spawn(Writer.write, n))
        """,
        isolation,
        tmp_path / "log",
    )
    assert done.stderr == ""
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == [-1, -1, *range(100)]


def test_stuck_job_is_named_and_does_not_hold_up_the_exit(isolation):
    done = run(
        """
        def stuck(gpu):
            time.sleep(1000)

        pool = ga.Pool("host:0", isolation=sys.argv[1])
        calls = [pool.spawn(stuck) for _ in range(3)]
        sys.exit(7)
        """,
        isolation,
        env={"GPUACTORS_EXIT_TIMEOUT": "0.5"},
        status=7,
    )
    assert "the pool of host:0: running stuck, with 2 jobs waiting" in done.stderr


def test_a_signal_to_a_drained_driver_reaches_its_job_once_and_starts_no_other():
    done = run(
        """
        ga.drain_on_signals()
        script = f"trap 'echo saved; exit' TERM; kill {os.getpid()}; while :; do sleep .05; done"
        with ga.Pool("host:0", isolation="job", retries=1) as pool:
            pool.command(["sh", "-c", script])
            pool.command(["echo", "started"]).result()
        """,
        status=None,
    )
    assert (done.stdout, done.returncode != 0) == ("saved\n", True)


@pytest.mark.parametrize("isolation", ["process", "job"])
def test_a_pool_at_the_top_of_a_module_starts_no_pool_in_its_children(isolation, tmp_path):
    (tmp_path / "app.py").write_text(
        textwrap.dedent(f"""
        import gpuactors as ga
        print("imported", flush=True)
        def double(gpu, n):
            return 2 * n
        pool = ga.Pool("host:0", isolation="{isolation}")
        """)
    )
    use = "sys.path[:0] = sys.argv[1:]; import app; print(app.pool.spawn(app.double, 2).result())"
    assert run(use, tmp_path).stdout == "imported\n4\n"


def test_ctrl_c_keeps_finished_results_and_leaves_no_process():
    done = run(
        """
        def job(gpu, n):
            time.sleep(1000 if n in (0, 5) else 0)
            return n * n

        def press():
            while pool.stats().jobs < 6:
                time.sleep(0.001)
            os.killpg(0, signal.SIGINT)  # As a terminal does.

        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with ga.Pool(["host:0", "host:1"], isolation="process") as pool:
                children = pool.broadcast(lambda _: os.getpid())
                children.result()
                results = pool.map(job, range(50))
                threading.Thread(target=press).start()
                list(results)
        except KeyboardInterrupt:
            print(results.finished(), pool.stats().health)
            print([os.path.exists(f"/proc/{pid}") for pid in children.result().values()])
        """
    )
    assert done.stdout == "[(1, 1), (2, 4), (3, 9), (4, 16)] closed\n[False, False]\n"
    assert done.stderr == ""


def test_killed_program_leaves_no_process():
    done = run(
        """
        pool = ga.Pool("host:0", isolation="process")
        print(pool.spawn(lambda _: os.getpid()).result(), flush=True)
        pool.spawn(lambda _: time.sleep(1000))
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        status=-9,
    )

    def is_gone():
        try:
            return ") Z " in Path(f"/proc/{int(done.stdout)}/stat").read_text()
        except OSError:
            return True

    until(is_gone)


def test_ctrl_c_at_any_instant_leaves_the_pool_working():
    done = run(
        """
        def interrupt(nth):
            def trace(frame, event, _):
                nonlocal nth
                frame.f_trace_opcodes = True
                if frame.f_code.co_name == "__del__":
                    return None
                if (nth := nth - 1) == 0:
                    raise KeyboardInterrupt
                return trace
            sys.settrace(trace)

        def map_two():
            assert sorted(pool.map(same, range(2), ordered=False)) == [0, 1]

        def spawn_two():
            first = pool.options(priority=1, memory=1).spawn(same, 1)
            pool.spawn(same, first).cancel()

        same, instants = lambda gpu, n: n, 0
        sys.unraisablehook = lambda _: None
        with ga.Pool(["host:0", "host:1"]) as pool:
            # One use at a time, since the cost grows with the square of a use's length.
            for use in spawn_two, pool.stats, lambda: pool.broadcast(same, 1).result(), map_two:
                for nth in range(1, 100_000, 3):
                    try:
                        interrupt(nth)
                        use()
                        if sys.gettrace():
                            break
                    except KeyboardInterrupt:
                        pass
                    finally:
                        sys.settrace(None)
                    assert pool.spawn(same, nth).result(60) == nth
                instants += nth
        print(instants)
        """
    )
    assert 500 < int(done.stdout) < 99_000


def test_forked_child_is_refused_and_harms_nothing(isolation):
    done = run(
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with ga.Pool("host:0", isolation=sys.argv[1]) as pool:
            results = pool.map(lambda _, n: n, range(3))
            if not os.fork():
                for use in lambda: pool.spawn(id), pool.stats, pool.close, results.__next__:
                    try:
                        use()
                    except ga.ClosedError as error:
                        print("forked" in str(error), flush=True)
                sys.exit()
            print(os.wait()[1], list(results))
        """,
        isolation,
    )
    assert (done.stdout, done.stderr) == ("True\n" * 4 + "0 [0, 1, 2]\n", "")


def test_type_checker_sees_result_types(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(
        textwrap.dedent("""
        from typing import assert_type
        from gpuactors import Call, Gpu
        import gpuactors as ga

        class Model:
            def size(self, text: str) -> int:
                return len(text)

        def job(gpu: Gpu, n: int) -> float:
            return n / 2

        async def main() -> None:
            with ga.Pool() as pool, ga.Pool(["host:0", 1], service=Model) as models:
                assert_type(pool.spawn(job, 1), Call[float])
                assert_type(pool.spawn(job, models.spawn(Model.size, "a")), Call[float])
                assert_type(await models.run(Model.size, "a"), int)
                assert_type(list(pool.options(priority=1).map(job, [1])), list[float])
                assert_type(next(pool.map(job, [1], return_failures=True)), float | ga.JobFailure)
                assert_type([n async for n in models.map(Model.size, ["a"])], list[int])
                assert_type(pool.broadcast(job, 1), Call[dict[str, float]])
                pool.map(job, ["a"])  # type: ignore
                models.spawn(job, 1)  # type: ignore
        """)
    )
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "user.py"],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT / "tests" / "_typing")},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout


SCRIPT_WITH_WORKERS = """
import functools, multiprocessing, sys
import gpuactors as ga

@functools.lru_cache(8)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def job(gpu, fn):
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as workers:
        return workers.map(fn, [10]), fibonacci(50)

def main(fn):
    with ga.Pool("host:0", isolation=sys.argv[2]) as pool:
        print(pool.spawn(job, fn).result())
"""


def run_script(path, ending, *args):
    path.write_text(SCRIPT_WITH_WORKERS + ending)
    return subprocess.check_output([sys.executable, path, *args], text=True, timeout=PATIENCE)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("kind", ["job", "process"])
def test_a_jobs_own_workers_find_the_scripts_functions(tmp_path, method, kind):
    ending = 'if __name__ == "__main__":\n    main(fibonacci)'
    assert run_script(tmp_path / "sweep.py", ending, method, kind) == "([55], 12586269025)\n"


@pytest.mark.parametrize("ending", ["main(abs)", "main(abs)\n{}", "{}\nmain(abs)"])
def test_a_jobs_own_workers_import_no_script_that_would_run_again(tmp_path, ending):
    ending = ending.format('if __name__ == "__main__":\n    pass')
    printed = run_script(tmp_path / "sweep.py", ending, "spawn", "job")
    assert printed == "([10], 12586269025)\n"
