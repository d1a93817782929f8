"""What a process for each job costs: PyTorch's start with `preload`, and queues of commands."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import table
from measure import expect

import gpuactors as ga

EIGHT = [f"host:{i}" for i in range(8)]
SHORT_COMMAND = "echo done"
# Four interpreters import PyTorch. With this many cores they do so at once, and don't compete.
CORES_TO_OVERLAP = 8


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def warm_starts(bench):
    where = "cuda" if bench.on_gpu else "cpu"
    # Text, so that every contender runs the same, and no worker imports this module.
    program = f"import torch; assert torch.ones(4, device={where!r}).sum().item() == 4"

    def job(_):
        exec(program)

    def new_interpreter():
        return timed(lambda: subprocess.run([sys.executable, "-c", program], check=True))

    def after_a_crash(handle):
        def crash_then_ask():
            lost = handle.spawn(lambda _: os._exit(1)).exception()
            expect(type(lost), ga.WorkerLostError, "the crash's error")
            handle.submit_blocking(job)

        return timed(crash_then_ask)

    def restart_of_interpreter():
        with ga.supervise(ga.GpuService, bench.device) as handle:
            return after_a_crash(handle)

    overlaps = len(os.sched_getaffinity(0)) >= CORES_TO_OVERLAP
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4 if overlaps else 1) as threads:
        steps = (
            lambda: stack.enter_context(ga.Pool(bench.device, isolation="job", preload=["torch"])),
            lambda: stack.enter_context(
                ga.supervise(ga.GpuService, bench.device, restarts=None, preload=["torch"])
            ),
            new_interpreter,
            restart_of_interpreter,
        )
        pool, handle, cold_job, cold_restart = threads.map(lambda step: step(), steps)
        jobs = [timed(lambda: pool.spawn(job).result()) for _ in range(3)]
        restarts = [after_a_crash(handle) for _ in range(3)]
    for row, warm, cold in (
        (table.FRESH_JOB, jobs, cold_job),
        (table.RESTART, restarts, cold_restart),
    ):
        bench.add(row, table.OURS, statistics.median(warm), "s")
        bench.add(row, table.INTERPRETER, cold, "s")
    if overlaps:
        bench.note("Each new interpreter was timed while three others imported PyTorch.")


def short_commands(bench):
    """Each contender is a whole program, which gives every command a shell and a log."""
    count = bench.scaled(200)
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, whatever this environment says.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}

        def run(argv, line):
            logs = Path(tempfile.mkdtemp(dir=folder))
            lines = "".join(line.format(number) + "\n" for number in range(count))
            options = {"cwd": logs, "env": env, "capture_output": True, "text": True}
            took = timed(lambda: subprocess.run(argv, input=lines, check=True, **options))
            done = sum("done" in log.read_text().splitlines() for log in logs.glob("*.log"))
            expect(done, count, "the number of finished logs")
            return took

        devices = [word for device in EIGHT for word in ("--device", device)]
        ours = sys.executable, "-m", "gpuactors", "run", "-", *devices, "--logs", "."
        contenders = {table.OURS: lambda: run(ours, SHORT_COMMAND)}
        if shutil.which("parallel"):
            theirs = "parallel", "-j8", "--joblog", "journal"
            contenders[table.PARALLEL] = lambda: run(theirs, SHORT_COMMAND + " > {}.log 2>&1")
        else:
            bench.note("GNU parallel is not installed.")
        bench.compare(table.SHORT_COMMANDS, contenders, "s", rounds=3)
        with idle_processes(bench.scaled(2000)):
            bench.compare(table.CROWDED_COMMANDS, contenders, "s", rounds=3)


@contextlib.contextmanager
def idle_processes(count):
    """As many as a large server has. They end with their input, so they never outlive this."""
    script = 'exec 3<&0; for _ in $(seq "$0"); do cat <&3 & done; echo started; wait'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script, str(count)], **pipes) as shell:
        expect(shell.stdout.readline(), b"started\n", "the idle processes' report")
        yield


def many_commands(bench):
    for contender, count in (table.THOUSAND, 1_000), (table.OURS, 10_000):
        argv = [sys.executable, __file__, str(bench.scaled(count))]
        seconds, size = json.loads(subprocess.check_output(argv))
        bench.add(table.COMMAND_TIME, contender, seconds * 1e3, "ms")
        bench.add(table.COMMAND_MEMORY, contender, size / 1024, "KiB")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def cost_per_command(count):
    """Seconds and bytes for each of that many commands, which all wait in the queue at once."""
    with ga.Pool(EIGHT, isolation="job") as pool, tempfile.TemporaryDirectory() as folder:
        ga.join_all([pool.command(["true"]) for _ in range(32)]).result()
        gate = Path(folder, "gate")
        holds = ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.01; done', gate]
        holder = pool.options(gpus=len(EIGHT)).command(holds)
        before, start = resident_bytes(), time.perf_counter()
        calls = [pool.command(["true"]) for _ in range(count)]
        gate.touch()
        holder.result()
        size = resident_bytes() - before
        expect({call.result().returncode for call in calls}, {0}, "the statuses")
        return (time.perf_counter() - start) / count, max(size, 1) / count


if __name__ == "__main__":
    print(json.dumps(cost_per_command(int(sys.argv[1]))))
