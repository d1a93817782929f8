"""The queue, through its command: answers, short jobs, hand-overs and idleness."""

import contextlib
import itertools
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import table
from jobs import SHORT_COMMAND, timed
from measure import expect

from gpuactors.services.queue._job import QueuedJob
from gpuactors.services.queue._store import Store

# `tsp -w` waits only for the last job.
SPOOL_AND_WAIT = """
while read -r line; do tsp {}; done
tsp -w; while tsp | grep -q ' running '; do :; done
"""


class Queue:
    """A new one, with its process already started."""

    def __init__(self, folder, device, finished):
        self.folder = Path(folder, os.uname().nodename)
        self._env = {**os.environ, "GPUACTORS_QUEUE": folder}
        # An installed package has its bytecode, whatever this environment says.
        self._env |= {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        self._write_history(finished)
        self("queue", "--device", device)

    def __call__(self, *words, lines=None):
        argv = [sys.executable, "-m", "gpuactors", *map(str, words)]
        return subprocess.check_output(argv, input=lines, env=self._env, text=True)

    def pid(self):
        return int(self("queue").rpartition("process:")[2])

    def end_process(self):
        os.kill(self.pid(), signal.SIGKILL)

    def _write_history(self, count):
        """Running that many would take minutes."""
        self.folder.mkdir(0o700)
        past = {"command": "python train.py", "outcome": "succeeded", "status": 0, "seconds": 1.0}
        with contextlib.closing(Store(self.folder)) as store, store.transaction(sync=True):
            store.save(QueuedJob(number=n, ended=n, **past) for n in range(1, count + 1))


@contextlib.contextmanager
def new_queue(device, finished=0):
    with tempfile.TemporaryDirectory() as folder:
        queue = Queue(folder, device, finished)
        try:
            yield queue
        finally:
            queue.end_process()


def answers(bench):
    def measure(queue, add_row, status_row):
        bench.compare(
            add_row, {table.OURS: lambda: 1e3 * timed(lambda: queue("add", "true"))}, "ms"
        )
        bench.compare(status_row, {table.OURS: lambda: 1e3 * timed(lambda: queue("status"))}, "ms")

    with new_queue("host:0") as queue:
        measure(queue, table.ADD, table.STATUS)
        queue.end_process()
        bench.add(table.FIRST_ADD, table.OURS, 1e3 * timed(lambda: queue("add", "true")), "ms")
    finished, waiting = bench.scaled(100_000), bench.scaled(10_000)
    with new_queue("host:0", finished) as queue:
        holder = queue("add", "sleep", 60).strip()
        queue("add", "--file", "-", lines="true\n" * waiting)
        expect(
            f"{waiting:,} waiting, {finished:,} succeeded" in queue("status"), True, "the totals"
        )
        measure(queue, table.LONG_ADD, table.LONG_STATUS)
        queue("queue", "--pause")
        queue("cancel", holder)


def short_jobs(bench):
    for row, slots in (table.QUEUED_COMMANDS, 8), (table.QUEUED_SINGLY, 1):
        compare_with_task_spooler(bench, row, slots)


def compare_with_task_spooler(bench, row, slots):
    """From the first line's adding to the last one's end. Both servers are running already."""
    count = bench.scaled(500)
    lines = f"{SHORT_COMMAND}\n" * count

    def finished(logs):
        expect(sum(log.read_text() == "done\n" for log in logs), count, "the number of logs")

    def ours(queue, lines):
        took = timed(lambda: (queue("add", "--file", "-", lines=lines), queue("wait")))
        finished(sorted((queue.folder / "logs").iterdir())[-count:])
        return took

    def task_spooler(command):
        with tempfile.TemporaryDirectory() as folder:
            env = {**os.environ, "TMPDIR": folder, "TS_SOCKET": f"{folder}/socket"}

            def shell(script):
                options = {"env": env, "text": True, "stdout": subprocess.DEVNULL}
                subprocess.run(["sh", "-c", script], input=lines, check=True, **options)

            shell(f"tsp -S {slots}")
            try:
                took = timed(lambda: shell(SPOOL_AND_WAIT.format(command)))
            finally:
                shell("tsp -K")
            finished(Path(folder).glob("ts-out.*"))
            return took

    with new_queue(",".join(f"host:{n}" for n in range(slots))) as queue:
        contenders = {table.OURS: lambda: ours(queue, lines)}
        contenders["lines that need bash"] = lambda: ours(queue, lines.replace("\n", ";\n"))
        if shutil.which("tsp"):
            contenders[table.SPOOLER] = lambda: task_spooler('bash -c "$line"')
            contenders[f"{table.SPOOLER}, with no shell"] = lambda: task_spooler("$line")
        else:
            bench.note("Debian's task-spooler is not installed.")
        bench.compare(row, contenders, "s", rounds=3)


def hand_over_and_idle(bench):
    with new_queue(bench.device) as queue:
        line = "echo $EPOCHREALTIME; sleep 0.05; echo $EPOCHREALTIME\n"
        queue("add", "--file", "-", lines=line * 12)
        queue("wait")
        logs = sorted((queue.folder / "logs").iterdir())
        spans = [list(map(float, log.read_text().replace(",", ".").split())) for log in logs]
        gaps = [start - end for (_, end), (start, _) in itertools.pairwise(spans)]
        bench.add(table.NEXT_JOB, table.OURS, 1e3 * statistics.median(gaps), "ms")

        pid, seconds = queue.pid(), bench.scaled(3.0)
        before = cpu_seconds(pid)
        time.sleep(seconds)
        bench.add(table.IDLE_QUEUE, table.OURS, 100 * (cpu_seconds(pid) - before) / seconds, "%")


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
