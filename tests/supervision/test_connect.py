"""One service for many processes. What every handle promises is in tests/contract."""

import contextlib
import logging
import os
import signal
import stat
import subprocess
import sys
import textwrap
import time
import weakref

import numpy as np
import psutil
import pytest
from supervision.specimens import Diary, Picky, Versioned, Worker

import gpuactors as ga
from gpuactors import _background
from support import PATIENCE, ROOT, free_unused, until

PRELUDE = f"""
import os, pathlib, signal, sys, time
sys.path.insert(0, {str(ROOT / "tests")!r})
import gpuactors as ga
from supervision.specimens import *
folder = pathlib.Path(__file__).parent
"""


@pytest.fixture
def client(connected, tmp_path):
    """Starts a script. It may wait in `input()` for the test to go on."""
    with contextlib.ExitStack() as stack:

        def start(code):
            if not (script := tmp_path / "client.py").exists():
                script.write_text(PRELUDE + textwrap.dedent(code))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen([sys.executable, "-u", script], **pipes))
            stack.callback(process.kill)
            return process

        yield start


def line_from(process):
    return process.stdout.readline().strip()


def finish(process):
    output, _ = process.communicate("\n", PATIENCE)
    assert process.returncode == 0
    return output.strip()


def broker_of(model):
    return psutil.Process(model.stats().pid).parent().parent()


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


# Finding it.


def test_simultaneous_first_callers_build_one_instance_which_closes_after_the_last(
    client, tmp_path
):
    code = """
        print("ready"), input()
        model = ga.connect(Versioned, "host:0", ("v1", folder))
        print(model.stats().pid), input()
        print(model.submit_blocking(Versioned.version))
    """
    clients = [client(code) for _ in range(3)]
    assert [line_from(one) for one in clients] == ["ready"] * 3
    for one in clients:
        print(file=one.stdin, flush=True)
    (pid,) = {line_from(one) for one in clients}
    assert (tmp_path / "building v1").read_text() == pid
    broker = psutil.Process(int(pid)).parent().parent()
    for one in clients:
        assert not (tmp_path / "closed v1").exists()
        assert finish(one) == "v1"
    assert (tmp_path / "closed v1").exists()
    until(lambda: has_ended(broker))


def test_close_gives_up_one_handle_and_a_later_caller_starts_afresh(connected):
    first, second = connected(Worker), connected(Worker)
    assert [one.submit_blocking(Worker.count) for one in (first, second)] == [1, 2]
    for other in {"name": "other"}, {"device": "host:1"}:
        assert connected(Worker, **other).submit_blocking(Worker.count) == 1
    first.close()
    assert second.submit_blocking(Worker.count) == 3
    second.close()
    assert connected(Worker).submit_blocking(Worker.count) == 1


def test_args_must_be_the_first_or_the_present_ones_or_be_left_out(connected):
    model = connected(Diary, args=(np.arange(3), {"a", "b"}))
    model.replace(args=("new",)).result(PATIENCE)
    for args in None, ("new",), (np.arange(3.0), {"b", "a"}):
        assert connected(Diary, args=args).submit_blocking(Diary.read) == ["new"]
    with pytest.raises(ga.ServiceExistsError, match=r"args=\('new',\), not with \('other',\)"):
        connected(Diary, args=("other",))


def test_a_failed_build_raises_its_own_exception_and_the_next_caller_tries_again(connected):
    class Fussy:
        def __init__(self, device_id, code):
            if code:
                raise Picky(code=code)

    with pytest.raises(Picky) as caught:
        connected(Fussy, args=(7,))
    assert caught.value.code == 7
    assert connected(Fussy, args=(0,)).stats().health == "healthy"


def test_a_scripts_classes_are_the_same_in_every_client(client):
    code = """
        import dataclasses

        @dataclasses.dataclass
        class Point:
            x: int

        class Doubler(ga.DeviceService):
            def double(self, point):
                assert isinstance(point, Point)
                return Point(2 * point.x)

            def origin(self):
                return Point(0)

        model = ga.connect(Doubler, "host:0")
        ask = model.submit_blocking
        found = ask(Doubler.origin), ask(Doubler.double, Point(2))
        print(found == (Point(0), Point(4)), model.stats().pid), input()
    """
    first = line_from(builder := client(code))
    assert first.startswith("True")
    assert finish(client(code)) == first
    finish(builder)


@pytest.mark.parametrize(("name", "value"), [("_PYTHON", "3.99"), ("RELEASE", "9.9")])
def test_another_python_or_release_is_refused(connected, monkeypatch, name, value):
    model = connected(Worker)
    monkeypatch.setattr(_background, name, value)
    with pytest.raises(ga.Error, match=f"Worker on host:0 is of gpuactors .* this is .*{value}"):
        connected(Worker)
    assert model.submit_blocking(Worker.count) == 1


def test_only_its_own_user_can_reach_it(connected, tmp_path, monkeypatch):
    broker = broker_of(connected(Worker))
    (folder,) = (tmp_path / "services").iterdir()
    assert {stat.S_IMODE(one.stat().st_mode) for one in (folder, folder.parent)} == {0o700}
    assert not broker.net_connections("inet")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ga.Error, match="another user"):
        connected(Worker)


# Sharing it.


def test_clients_share_batches(connected, client):
    model = connected(Diary)
    calls = [model.spawn(Diary.halve, n) for n in (2, 4, 5)]  # A batch waits until it has four.
    other = client('print(ga.connect(Diary, "host:0").submit_blocking(Diary.halve, 8))')
    assert finish(other) == "(4, 4)"
    assert [call.result(PATIENCE) for call in calls[:2]] == [(1, 4), (2, 4)]
    assert isinstance(calls[2].exception(), ValueError)
    assert model.stats().batch_sizes == {4: 1}


@pytest.mark.parametrize("verb", ["flush_queue", "close"])
def test_a_batch_does_not_wait_to_fill_once_its_client_waits(connected, verb):
    _other, model = connected(Diary), connected(Diary)
    call = model.spawn(Diary.halve, 2)
    getattr(model, verb)(PATIENCE)
    assert call.result(PATIENCE) == (1, 1)


def test_a_batch_does_not_wait_to_fill_once_its_client_exits(client):
    process = client("""
        model = ga.connect(Diary, "host:0")
        model.spawn(Diary.halve, 2).add_done_callback(lambda call: print(call.result()))
    """)
    assert finish(process) == "(1, 1)"


def await_arrival(model, gate):
    """Of its calls at the broker. A replacement goes after them, and fails with no turn there."""
    assert isinstance(model.replace(args=(gate.folder,)).exception(PATIENCE), LookupError)


def test_an_urgent_call_passes_another_clients(connected, gate):
    bulk, urgent = connected(Worker), connected(Worker).options(priority=1)
    calls = [bulk.spawn(gate.hold()), bulk.spawn(Worker.count), bulk.spawn(Worker.count)]
    gate.wait()
    await_arrival(bulk, gate)
    calls.append(urgent.spawn(Worker.count))
    await_arrival(urgent, gate)
    gate.open()
    assert ga.join_all(calls).result(PATIENCE)[1:] == [2, 3, 1]


def test_a_flood_puts_only_a_few_calls_ahead_of_another_clients(connected, gate):
    flooder, other = connected(Worker), connected(Worker)
    held = flooder.spawn(gate.hold())
    gate.wait()
    flood = [flooder.spawn(Worker.count) for _ in range(1000)]
    late = other.spawn(Worker.count)
    await_arrival(other, gate)
    gate.open()
    assert late.result(PATIENCE) <= 4
    ga.join_all([held, *flood]).result(PATIENCE)


def test_a_flood_of_costly_items_puts_only_a_few_batches_ahead(connected, gate):
    dear = ga.batched(100, cost=abs, max_cost=1)(lambda self, items: [self.count()])
    flooder, other = connected(Worker), connected(Worker)
    held = flooder.spawn(gate.hold())
    gate.wait()
    flood = [flooder.spawn(dear, 1) for _ in range(100)]
    until(lambda: len(flooder._target._window.sent) > 2)
    late = other.spawn(Worker.count)
    await_arrival(other, gate)
    gate.open()
    assert late.result(PATIENCE) <= 3
    ga.join_all([held, *flood]).result(PATIENCE)


def test_a_client_does_not_keep_every_batched_function(connected):
    model, sent = connected(Worker), weakref.WeakSet()
    for number in range(400):
        sent.add(add := ga.batched(4)(lambda _, items, *, n=number: [one + n for one in items]))
        assert model.submit_blocking(add, 1) == number + 1
    free_unused()
    assert len(sent) < 200


def test_a_stalled_client_holds_up_no_other(connected, client):
    def chatter(service):
        for _ in range(100):
            logging.getLogger("model").warning("x" * 1000)
        return service.count()

    stalled = client("""
        import logging
        logging.basicConfig(filename=folder / "log")
        model = ga.connect(Worker, "host:0")
        stream = model.iterate(lambda _: iter(range(100)))
        print(next(stream)), input()
        print(sum(stream))
    """)
    assert line_from(stalled) == "0"
    stalled.send_signal(signal.SIGSTOP)
    model = connected(Worker)  # The records are for the older client, and fill its socket.
    assert [model.submit_blocking(chatter) for _ in range(20)] == list(range(1, 21))
    stalled.send_signal(signal.SIGCONT)
    assert finish(stalled) == str(sum(range(100)))


def test_a_dead_clients_calls_are_cancelled_and_its_streams_closed(connected, client, tmp_path):
    dying = client("""
        def endless(service):
            try:
                while True:
                    yield
            finally:
                (folder / "finally").touch()

        def until_cancelled(service):
            (folder / "reached").touch()
            while not time.sleep(0.001):
                ga.check_cancelled()

        model = ga.connect(Worker, "host:0")
        print("built"), input()
        next(stream := model.iterate(endless))
        if not os.fork():  # It keeps the sockets open.
            os._exit(len(sys.stdin.read()))
        calls = model.spawn(until_cancelled), model.spawn(Worker.count)
        input()
    """)
    assert line_from(dying) == "built"
    model = connected(Worker)
    print(file=dying.stdin, flush=True)
    until((tmp_path / "reached").exists)
    dying.kill()
    assert model.spawn(Worker.count).result(PATIENCE) == 1
    until((tmp_path / "finally").exists)
    assert model.stats().restarts == 0


def test_it_closes_when_its_only_client_is_killed(client, tmp_path):
    only = client(
        'm = ga.connect(Versioned, "host:0", ("v1", folder)); print(m.stats().pid), input()'
    )
    broker = psutil.Process(int(line_from(only))).parent().parent()
    only.kill()
    until(lambda: has_ended(broker))
    assert (tmp_path / "closed v1").exists()


def test_a_build_ends_with_the_clients_that_wait_for_it(client, tmp_path):
    (tmp_path / "hold v1").touch()
    only = client('ga.connect(Versioned, "host:0", ("v1", folder))')
    pid = until(lambda: (file := tmp_path / "building v1").exists() and file.read_text())
    broker = psutil.Process(int(pid)).parent().parent()
    only.kill()
    until(lambda: has_ended(broker))
    until(lambda: not psutil.pid_exists(int(pid)))


# Losses.


def test_a_run_limit_costs_another_client_no_call_that_had_not_started(connected):
    hasty, other = connected(Worker, run_limit=1), connected(Worker)  # `close` must fit in it too.
    hung = hasty.spawn(Worker.hang)
    until(lambda: hasty.stats().running)
    assert other.spawn(Worker.count).result(PATIENCE) == 1
    assert isinstance(hung.exception(PATIENCE), TimeoutError)
    assert hasty.stats().restarts == other.stats().restarts == 1
    assert other.submit_blocking(lambda _: time.sleep(1.2)) is None


def test_a_lost_broker_is_replaced_by_one_that_builds_the_latest_instance(
    connected, gate, tmp_path
):
    model = connected(Versioned, args=("v1", tmp_path))
    with ga.connect(Versioned, "host:0") as other:
        other.replace(args=("v2", tmp_path)).result(PATIENCE)
    running, waiting = model.spawn(gate.hold()), model.spawn(Versioned.version)
    gate.wait()
    broker = broker_of(model)
    broker.terminate()  # As when every process is told to stop: that is for the clients to act on.
    broker.kill()
    assert isinstance(running.exception(PATIENCE), ga.WorkerLostError)
    assert waiting.result(PATIENCE) == "v2"
    assert (model.stats().health, model.stats().restarts) == ("healthy", 1)


def test_after_its_restarts_every_handle_closes_and_a_new_one_starts_afresh(connected):
    model, other = connected(Worker, restarts=0), connected(Worker)
    assert isinstance(model.spawn(Worker.crash).exception(PATIENCE), ga.WorkerLostError)
    until(lambda: other.stats().health == "closed")
    with pytest.raises(ga.ClosedError, match="after 0 restarts"):
        other.spawn(Worker.count)
    assert connected(Worker).submit_blocking(Worker.count) == 1


def test_each_log_record_reaches_one_client(connected, caplog):
    first, second = connected(Worker), connected(Worker)
    for handle, text in (second, "one"), (first, "two"):
        handle.submit_blocking(lambda _, text: logging.getLogger("model").warning(text), text)
    until(lambda: "two" in caplog.messages)
    assert caplog.messages == ["one", "two"]


# Without blocking an event loop.


@pytest.mark.parametrize("make", [ga.DeviceHandle, ga.supervise, ga.connect])
async def test_start_returns_while_the_constructor_runs(make, connected, tmp_path):
    (tmp_path / "hold v1").touch()
    starting = ga.start(make, Versioned, "host:0", args=("v1", tmp_path))
    until((tmp_path / "building v1").exists)
    assert not starting.done()
    (tmp_path / "hold v1").unlink()
    async with await starting as model:
        assert await model.run(Versioned.version) == "v1"
    assert (tmp_path / "closed v1").exists()
    with pytest.raises(LookupError):
        await ga.start(make, Versioned, "host:0", args=("broken", tmp_path))


def test_start_may_stand_at_the_top_of_an_imported_module(client, tmp_path):
    (tmp_path / "app.py").write_text(
        "import gpuactors as ga\n"
        "class Model(ga.DeviceService):\n"
        "    answer = lambda self: 42\n"
        "model = ga.start(ga.connect, Model, 'host:0').result()\n"
    )
    assert finish(client("import app; print(app.model.submit_blocking(app.Model.answer))")) == "42"
