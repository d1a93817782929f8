"""What carries over from a job pool on one machine."""

import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import pytest

import gpuactors as ga
import held_jobs as held
from gpuactors.services.gpu._devices import device_info
from support import PATIENCE, until

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def place(gpu):
    return os.environ["WORKER"], str(gpu.device_id)


def test_every_worker_offers_its_devices_by_its_own_name(pair, make):
    pool = make(pair)
    expected = {pair.device(w, d): (w, d) for w in "ab" for d in ("host:0", "host:1")}
    assert pool.broadcast(place).result() == expected
    assert pool.options(device=pair.device("b", "host:1")).spawn(place).result() == ("b", "host:1")
    named = make(pair, ["host:3", pair.device("b", "host:5")])
    places = ("a", "host:3"), ("b", "host:3"), ("b", "host:5")
    assert sorted(named.devices) == [pair.device(*place) for place in places]


def test_nothing_of_ours_listens(pair, make):
    def ports():
        family = {os.getpid(), *(one.pid for one in psutil.Process().children(recursive=True))}
        return {
            s.laddr for s in psutil.net_connections() if s.status == "LISTEN" and s.pid in family
        }

    before = ports()
    make(pair).command(held.argv("x"))
    held.started("x")
    assert ports() == before
    assert {address.ip for address in before} == {"127.0.0.1"}


def test_results_errors_and_arguments_cross(pair, make):
    class Odd(Exception):
        pass

    def fail(gpu):
        raise Odd("no")

    pool, large = make(pair), np.arange(1 << 20)
    doubled = pool.spawn(lambda gpu, x: gpu.upload(x).download().result() * 2, large)
    assert pool.spawn(lambda _, x: x.sum(), doubled).result() == 2 * large.sum()
    assert list(pool.map(lambda _, n: n + 1, range(6))) == [1, 2, 3, 4, 5, 6]
    error = pool.spawn(fail).exception()
    assert type(error) is Odd
    assert "in fail" in str(error.__cause__)
    assert "On the Dask worker" in error.__notes__[-1]
    with pytest.raises(TypeError, match="cannot be sent"):
        pool.spawn(lambda _: threading.Lock()).result()
    with pytest.raises(ga.WorkerLostError, match="status 3"):
        pool.spawn(lambda _: os._exit(3)).result()
    with pytest.raises(TypeError, match="makes a generator"):
        pool.spawn(lambda _: (n for n in range(2))).result()
    with pytest.raises(TypeError, match="makes a generator"):
        pool.iterate(lambda _: iter([1]))


def test_a_jobs_own_modules_are_imported_only_in_its_process(pair, make, monkeypatch):
    Path("own_module.py").write_text("class Score: pass\ndef train(gpu): return Score()")
    monkeypatch.syspath_prepend(os.getcwd())
    import own_module

    assert type(make(pair).spawn(own_module.train).result()) is own_module.Score
    assert not any(pair.client.run(lambda: "own_module" in sys.modules).values())


def test_several_gpus_are_those_of_one_machine(pair, make):
    pool = make(pair)
    pool.options(device=pair.device("a")).command(held.argv("x"))
    pool.options(device=pair.device("b", "host:1")).command(held.argv("y"))
    held.started("x"), held.started("y")
    both = pool.options(gpus=2).spawn(lambda gpu: (*place(gpu), os.environ["RANK"]))
    until(lambda: pool.stats().pending == 1)
    held.release("y")
    assert both.result() == [("b", "host:0", "0"), ("b", "host:1", "1")]
    with pytest.raises(ValueError, match="2 devices of the largest worker"):
        pool.options(gpus=3)
    error = pool.options(gpus=2).spawn(lambda _: 1 / int(os.environ["RANK"])).exception()
    assert type(error) is ZeroDivisionError
    assert "In rank 0 of" in error.__notes__[0]


def test_a_job_has_its_workers_variables_and_those_named_for_it(pair, make, monkeypatch):
    monkeypatch.setenv("SECRET", "of the submitter")
    pool = make(pair, [pair.device("a")])
    script = "echo $WORKER ${SECRET-none} $NAMED $GPUACTORS_DEVICE $PWD"
    pool.command(["sh", "-c", script], log="log", env={"NAMED": "yes"}).result()
    assert Path("log").read_text() == f"a none yes host:0 {os.getcwd()}\n"
    assert pool.spawn(lambda _: os.environ.get("SECRET")).result() is None


def test_a_log_comes_back_whole_and_while_the_job_runs(pair, make):
    pool = make(pair)
    call = pool.command(held.argv("x"), log="x.log")
    until(lambda: Path("x.log").exists() and Path("x.log").read_text() == "begun\n")
    assert not call.done()
    with pytest.raises(subprocess.CalledProcessError) as caught:
        pool.command(["sh", "-c", "seq 3000000; printf '\\377' >&2; exit 4"], log="y.log").result()
    assert caught.value.returncode == 4
    expected = "".join(f"{n}\n" for n in range(1, 3_000_001)).encode() + b"\xff"
    assert Path("y.log").read_bytes() == expected


def test_a_job_whose_log_cannot_be_written_has_not_succeeded(pair, make):
    with pytest.raises(OSError, match=r"was lost.*No space"):
        make(pair).command(["echo", "result"], log="/dev/full").result()


def test_output_and_log_records_reach_this_process(pair, make, capfd, caplog):
    def talk(gpu):
        print("to stdout")
        print("to stderr", file=sys.stderr)
        logging.getLogger("training").warning("loss %d", 7)

    make(pair).spawn(talk).result()
    out, err = capfd.readouterr()
    assert ("to stdout" in out, "to stderr" in err, "to stderr" in out) == (True, True, False)
    until(lambda: "loss 7" in caplog.text)


def test_cancel_and_run_limit_signal_the_job_and_give_it_its_grace(pair, make):
    pool = make(pair)
    saver = ["bash", "-c", f"trap 'echo saved; exit' TERM; {held.line('x')}"]
    call = pool.command(saver, log="x.log")
    _, pid = held.started("x")
    call.cancel()
    assert isinstance(call.exception(PATIENCE), ga.CancelledError)
    assert held.is_gone(pid)
    assert "saved" in Path("x.log").read_text()

    def stubborn(gpu):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Event().wait()

    with pytest.raises(TimeoutError, match="ran past its limit"):
        pool.options(run_limit=1, grace=0.1).spawn(stubborn).result()


def test_priority_memory_and_retries_carry_over(pair, make):
    pool = make(pair, [pair.device("a")], jobs_per_device=2, retries=1)
    with pytest.raises(ga.OutOfMemoryError, match="could never start"):
        pool.options(memory=1 << 50)
    large = pool.options(memory=device_info(ga.DeviceId("host", 0)).memory * 2 // 3)
    large.command(held.argv("x"))
    held.started("x")
    calls = [
        large.options(priority=n).command(["sh", "-c", f"echo {n} >> order; exit {n}"])
        for n in (0, 1)
    ]
    until(lambda: pool.stats().pending == 2)
    held.release("x")
    assert [call.exception() is None for call in calls] == [True, False]
    assert Path("order").read_text().split() == ["1", "1", "0"]


def test_a_missing_folder_or_program_is_named(pair, make):
    pool = make(pair, [pair.device("a")])
    with pytest.raises(FileNotFoundError, match=r"(?s)has no folder /no/such/folder.*worker \S+-a"):
        pool.command(["true"], cwd="/no/such/folder").result()
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        pool.command(["no-such-program"]).result()


def test_what_no_worker_can_offer_is_refused_and_leaves_nothing(pair, make):
    with pytest.raises(ga.DeviceNotFoundError, match=r"worker \S+ cannot be used.*cuda:99"):
        make(pair, "cuda:99")
    with pytest.raises(ga.DeviceNotFoundError, match="no worker is that of elsewhere/host:0"):
        make(pair, "elsewhere/host:0")
    with pytest.raises(ImportError, match="no_such_module"):
        make(pair, preload=["no_such_module"])
    with pytest.raises(ValueError, match='cluster needs isolation="job"'):
        ga.Pool("host:0", cluster=pair.client)
    with pytest.raises(TypeError, match=r"distributed\.Client"):
        ga.Pool("host:0", isolation="job", cluster=pair.address)
    until(lambda: not any(psutil.Process(one.pid).children() for one in pair.workers.values()))


def test_workers_keep_no_descriptor_of_a_job_or_a_closed_pool(pair, make):
    def pipes_and_files():
        paths = [p for one in pair.workers.values() for p in Path(f"/proc/{one.pid}/fd").iterdir()]
        return sum(word in os.path.realpath(path) for path in paths for word in ("pipe:", "memfd"))

    before, pool = pipes_and_files(), make(pair)
    ga.join_all([pool.command(["true"]) for _ in range(20)]).result()
    pool.command(held.argv("x"))
    _, pid = held.started("x")
    pool.close(cancel=True)
    assert held.is_gone(pid)
    until(lambda: pipes_and_files() <= before)


def test_a_worker_with_a_long_job_does_not_look_idle(pair, make):
    call = make(pair).command(held.argv("x"))
    until(lambda: any(pair.client.processing().values()))
    tasks = [pair.client.submit(abs, -1, workers=[name], pure=False) for name in "ab"]
    assert [task.result(PATIENCE) for task in tasks] == [1, 1]
    held.release("x")
    call.result()
    until(lambda: not any(pair.client.processing().values()))


def test_a_machine_that_is_not_there_is_named_even_beside_one_that_is(pair, make, caplog):
    pool = make(pair, [pair.device("a"), "elsewhere/host:0"])
    until(lambda: "no worker is that of elsewhere/host:0" in caplog.text)
    assert pool.devices == [pair.device("a")]
