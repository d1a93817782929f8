import collections
import concurrent.futures
import itertools
import json
import os
import sys
import threading
import types

import numpy as np
import pytest

import gpuactors as ga
from gpuactors.services.trace import _trace
from gpuactors.testing import fail_next_launch, inject_fault, paused
from support import PATIENCE, run_python

SOURCE = """
extern "C" __global__ void spin(int rounds, unsigned* x) {
  unsigned v = x[0];
  for (int i = 0; i < rounds; ++i) v = (v ^ (v >> 7)) * 2654435761u + 1;
  x[0] = v;
}
"""


class Worker:
    def __init__(self, device_id):
        pass

    def work(self):
        return 7

    def fail(self):
        raise KeyError("no")

    def hold(self, started, release):
        started.set()
        assert release.wait(PATIENCE)


class Recorded:
    """A trace file, checked for what a viewer needs. Each slice gains its `group` and `row`."""

    def __init__(self, path):
        whole = json.loads(path.read_text())
        self.about, self.events = whole["otherData"], whole["traceEvents"]
        names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in self.events if e["ph"] == "M"}
        self.slices = [e for e in self.events if e["ph"] == "X"]
        self.work = [e for e in self.slices if e["cat"] != "send"]
        rows = collections.defaultdict(list)
        for e in self.slices:
            e["group"], e["row"] = names[e["pid"], None], names[e["pid"], e["tid"]]
            e["start"], e["end"] = round(e["ts"] * 1000), round((e["ts"] + e["dur"]) * 1000)
            assert 0 <= e["start"] <= e["end"]
            rows[e["tid"]].append(e)
        for row in rows.values():
            for a, b in itertools.pairwise(sorted(row, key=lambda e: e["start"])):
                assert a["end"] <= b["start"] or (a["cat"] == "call" and b["end"] <= a["end"])
        self.sends = {e["bind_id"]: e for e in self.slices if e.get("flow_out")}
        arrivals = [e for e in self.work if e.get("flow_in")]
        assert sorted(e["bind_id"] for e in arrivals) == sorted(self.sends)
        assert all(self.send_of(e)["start"] <= e["start"] for e in arrivals)

    def named(self, name):
        return [e for e in self.work if e["name"] == name]

    def send_of(self, work):
        return self.sends[work["bind_id"]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


def spinner(gpu):
    kernel, x = gpu.compile(SOURCE).kernel("spin"), gpu.zeros(1, "uint32")
    gpu.fence().result()
    return lambda rounds=1: kernel.launch(rounds, x, grid=1, block=1)


def on_thread(name, fn):
    thread = threading.Thread(target=fn, name=name)
    thread.start()
    thread.join()


def test_calls_and_commands_have_arrows_from_their_senders(device, kind, path):
    gpu = ga.open(device, kind=kind)
    spin, worker = spinner(gpu), ga.DeviceHandle(Worker, device)
    with ga.trace(path):
        on_thread("launcher", spin)
        on_thread("asker", lambda: worker.submit_blocking(Worker.work))
        gpu.upload(np.ones(4)).download().result()
    trace = Recorded(path)
    (launch,), (call,) = trace.named("spin"), trace.named("Worker.work")
    assert (launch["group"], launch["row"].split()[0]) == (device, "stream")
    place = (device, "downstream runner") if kind == "channel" else ("callers", "asker")
    assert (call["group"], call["row"]) == place
    assert call["args"]["service"] == f"Worker on {device}"
    senders = {e["name"]: trace.send_of(e)["row"] for e in trace.work}
    main = threading.current_thread().name
    assert senders == {"spin": "launcher", "Worker.work": "asker", "upload": main, "download": main}
    assert trace.about == {"dropped": 0, "unfinished": []}


def test_a_command_lasts_as_long_as_the_device_says(gpu, path):
    builder = gpu.compile(SOURCE).kernel("spin").builder()
    builder = builder.push_args(1_000_000, gpu.zeros(1, "uint32"))
    operation = builder.finalize(ga.LaunchConfig(grid=1, block=1)).timed()
    with ga.trace(path):
        _, seconds = operation.sync()
    (launch,) = Recorded(path).named("spin")
    assert launch["dur"] == pytest.approx(seconds * 1e6, abs=0.01)
    assert launch["dur"] > 100  # No device does a million dependent steps faster.


def test_the_end_waits_for_work_that_was_sent_and_batching_then_resumes(device, kind, path):
    gpu = ga.open(device, kind=kind, streams="round_robin" if kind == "mutex" else None)
    spin = spinner(gpu)
    with ga.trace(path):
        for _ in range(300):
            spin()
    assert len(Recorded(path).named("spin")) == 300
    if kind == "channel":
        started, release = threading.Event(), threading.Event()
        gpu.handle.submit(Worker.hold, started, release)
        for _ in range(64):
            spin()
        release.set()
        gpu.fence().result()
        assert gpu.stats().batched_launches


def test_a_services_launch_is_sent_from_inside_its_call(gpu, path):
    spin = spinner(gpu)

    class Model(ga.GpuService):
        def step(self):
            spin()

    model = ga.DeviceHandle(Model, gpu.device_id)
    with ga.trace(path):
        model.submit_blocking(Model.step)
    trace = Recorded(path)
    (launch,), (call,) = trace.named("spin"), trace.named(Model.step.__qualname__)
    send = trace.send_of(launch)
    assert launch["row"].startswith("stream")
    assert send["tid"] == call["tid"]
    assert call["start"] <= send["start"] <= call["end"]
    model.close()


def test_large_copies_have_rows_of_their_own(gpu, path):
    with ga.trace(path):
        gpu.upload(np.zeros(32 << 20, "uint8")).download().result()
    rows = {e["name"]: e["row"] for e in Recorded(path).work}
    assert rows == {"upload": "uploads", "download": "downloads"}


def test_devices_that_open_and_close_in_the_block_are_covered(device, kind, path):
    before = ga.open("host:1", kind=kind)
    with ga.trace(path):
        spinner(before)()
        ga.shutdown("host:1")
        for _ in range(2):
            with ga.open(device, kind=kind) as gpu:
                spinner(gpu)()
        spinner(ga.open("host:2"))()
    groups = collections.Counter(e["group"] for e in Recorded(path).named("spin"))
    assert groups == {"host:1": 1, device: 2, "host:2": 1}


def test_traces_that_race_with_opens_and_closes_leave_nothing_behind(path):
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            with ga.open("host:0") as gpu:
                gpu.zeros(4, "int32")

    with concurrent.futures.ThreadPoolExecutor() as threads:
        churning = threads.submit(churn)
        try:
            for _ in range(50):
                with ga.trace(path):
                    ga.open("host:1").zeros(4, "int32")
                trace = Recorded(path)
                assert [e["group"] for e in trace.work].count("host:1") == 1
                assert trace.about == {"dropped": 0, "unfinished": []}
        finally:
            stop.set()
        churning.result()


def test_only_the_blocks_own_work_is_in_it(gpu, path):
    spin = spinner(gpu)
    for count in (3, 2):
        spin().result()
        with ga.trace(path):
            for _ in range(count):
                spin()
        assert len(Recorded(path).work) == count


@pytest.mark.parametrize("closes", [False, True])
def test_it_keeps_the_first_events_and_counts_the_rest(device, closes, path, caplog):
    gpu = ga.open(device)
    spin, worker = spinner(gpu), ga.DeviceHandle(Worker, device)
    with ga.trace(path, max_events=10):
        for _ in range(30):
            worker.submit_blocking(Worker.work)
            spin().result()
        if closes:
            gpu.close()
    trace = Recorded(path)
    assert (len(trace.work), trace.about["dropped"]) == (10, 50)
    assert trace.named("spin")
    assert trace.named("Worker.work")
    assert "50 dropped" in trace.events[-1]["name"]
    assert "50 were dropped" in caplog.text


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_it_is_written_when_the_block_raises(gpu, error, path):
    spin = spinner(gpu)

    def program():
        with ga.trace(path):
            spin().result()
            raise error

    with pytest.raises(error):
        program()
    assert Recorded(path).named("spin")


def test_failed_and_running_calls_say_so(path):
    worker = ga.DeviceHandle(Worker, "any:0")
    started, release = threading.Event(), threading.Event()
    with ga.trace(path):
        assert isinstance(worker.spawn(Worker.fail).exception(), KeyError)
        held = worker.spawn(Worker.hold, started, release)
        assert started.wait(PATIENCE)
    release.set()
    held.result()
    outcomes = {e["name"]: e["args"]["outcome"] for e in Recorded(path).work}
    assert outcomes == {"Worker.fail": "raised KeyError", "Worker.hold": "still running"}


def test_a_stuck_device_delays_the_end_only_so_long(kind, path, monkeypatch, caplog):
    monkeypatch.setattr(_trace, "_CATCH_UP_SECONDS", 0)
    gpu = ga.open("host:0", kind=kind)
    spin = spinner(gpu)
    with paused(gpu), ga.trace(path):
        late = spin()
    assert Recorded(path).about["unfinished"] == ["host:0"]
    assert "had not ended on host:0" in caplog.text
    late.result()


def test_it_leaves_failures_for_their_sender(host, path):
    spin = spinner(host)
    fail_next_launch(host)
    with ga.trace(path):
        spin()
    with pytest.raises(ga.LaunchError):
        host.fence().result()


def test_work_before_a_fault_is_kept(host, path):
    spin = spinner(host)
    with ga.trace(path):
        spin().result()
        inject_fault(host)
    trace = Recorded(path)
    assert (len(trace.named("spin")), trace.about["unfinished"]) == (1, [])


def test_it_works_inside_a_call(device, kind, path):
    gpu = ga.open(device, kind=kind)
    spin = spinner(gpu)

    def traced(_):
        with ga.trace(path):
            spin()

    gpu.handle.submit_blocking(traced)
    assert len(Recorded(path).named("spin")) == 1


async def test_an_async_call_comes_from_its_loops_thread(kind, path):
    worker = ga.DeviceHandle(Worker, "any:0", kind=kind)
    with ga.trace(path):
        assert await worker.run(Worker.work) == 7
    trace = Recorded(path)
    (call,) = trace.work
    assert (call["group"], trace.send_of(call)["group"]) == ("any:0", "callers")


def test_a_profiler_of_new_threads_keeps_working(path):
    seen = []

    def profiler(frame, event, _):
        seen.append(frame.f_code.co_name)

    def target():
        pass

    threading.setprofile(profiler)
    try:
        with ga.trace(path):
            on_thread("profiled", target)
        assert threading.getprofile() is profiler
    finally:
        threading.setprofile(None)
    assert "target" in seen


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"path": "missing/run.json"}, FileNotFoundError, "cannot write a trace.*missing/run.json"),
        ({"path": "."}, IsADirectoryError, "cannot write a trace"),
        ({"path": 1}, TypeError, "PathLike"),
        ({}, ValueError, "somewhere to go"),
        ({"path": "run.json", "max_events": 0}, ValueError, "max_events"),
        ({"path": "run.json", "max_events": 1.5}, TypeError, "max_events"),
    ],
)
def test_bad_arguments_fail_on_entry(arguments, error, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=words), ga.trace(**arguments):
        pytest.fail("the block ran")
    assert os.listdir() == []
    with ga.trace("run.json"):
        pass
    assert Recorded(tmp_path / "run.json").work == []


def test_a_full_disk_is_an_error_but_does_not_hide_the_blocks_own(caplog):
    with pytest.raises(OSError, match="/dev/full"), ga.trace("/dev/full"):
        pass
    with pytest.raises(KeyError), ga.trace("/dev/full"):
        raise KeyError
    assert "the trace was not written" in caplog.text


def test_nesting_is_refused_and_harms_nothing(host, path, tmp_path):
    spin, other = spinner(host), tmp_path / "other.json"
    other.write_text("precious")
    with ga.trace(path):
        with pytest.raises(RuntimeError, match="already running"), ga.trace(other):
            pass
        spin()
    assert Recorded(path).named("spin")
    assert other.read_text() == "precious"


def test_a_forked_child_leaves_its_parents_trace_alone_and_can_make_its_own(path, tmp_path):
    code = """
        import os, sys
        import gpuactors as ga

        with ga.trace(sys.argv[1]):
            ga.open("host:0").zeros(4, "int32").download().result()
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
            else:
                with ga.trace(sys.argv[2]):
                    ga.open("host:1").zeros(4, "int32")
    """
    run_python(code, path, tmp_path / "child.json")
    assert {e["group"] for e in Recorded(path).work} == {"host:0"}
    assert {e["group"] for e in Recorded(tmp_path / "child.json").work} == {"host:1"}


def fake_nvtx(monkeypatch, name, push, pop):
    ranges = []
    functions = {push: lambda text, **_: ranges.append(text), pop: lambda **_: ranges.append("end")}
    for library in ("nvtx", "torch", "torch.cuda.nvtx", "cupy", "cupy.cuda.nvtx"):
        monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.setitem(sys.modules, name.partition(".")[0], types.SimpleNamespace())
    monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**functions))
    return ranges


@pytest.mark.parametrize(
    "library",
    [
        ("nvtx", "push_range", "pop_range"),
        ("torch.cuda.nvtx", "range_push", "range_pop"),
        ("cupy.cuda.nvtx", "RangePush", "RangePop"),
    ],
)
def test_calls_are_nvtx_ranges_only_when_asked(library, kind, path, monkeypatch):
    ranges = fake_nvtx(monkeypatch, *library)
    worker = ga.DeviceHandle(Worker, "any:0", kind=kind)
    with ga.trace(nvtx=True):
        ranges.clear()
        worker.submit_blocking(Worker.work)
        worker.spawn(Worker.fail).exception()
    with ga.trace(path):
        worker.submit_blocking(Worker.work)
    assert ranges == ["Worker.work", "end", "Worker.fail", "end"]


def test_nvtx_with_no_library_says_what_to_install(path, monkeypatch):
    def without_cuda(_):
        raise RuntimeError("NVTX functions not installed")

    fake_nvtx(monkeypatch, "torch.cuda.nvtx", "range_push", "range_pop")
    sys.modules["torch.cuda.nvtx"].range_push = without_cuda
    with pytest.raises(ImportError, match=r"gpuactors\[nvtx\]"), ga.trace(path, nvtx=True):
        pass
    assert not path.exists()


def test_the_real_nvtx_package_works_beside_a_file(gpu, path):
    pytest.importorskip("nvtx")
    with ga.trace(path, nvtx=True):
        assert gpu.handle.submit_blocking(Worker.work) == 7
    assert Recorded(path).named("Worker.work")
