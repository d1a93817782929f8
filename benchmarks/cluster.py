"""Jobs on a Dask cluster of four workers on loopback, which have four host devices each."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import table
from jobs import timed
from measure import expect

import gpuactors as ga

WORKERS, DEVICES = 4, [f"host:{n}" for n in range(4)]
JOB_SECONDS = 0.2


@contextlib.contextmanager
def local_client(workers, processes=True):
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            host="127.0.0.1",
            dashboard_address=None,
            # Without a dashboard the scheduler still serves HTTP, by default on port 8787.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            protocol="tcp://",  # Dask's in-process transport probes a public address.
            n_workers=workers,
            threads_per_worker=1,
            processes=processes,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def seconds_for(pool, argv, count):
    def run():
        calls = [pool.command(argv) for _ in range(count)]
        expect({call.result().returncode for call in calls}, {0}, "the statuses")

    return timed(run)


def seconds_of_run(address, count):
    """From its first job's start to its last one's end; and of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "-m", "gpuactors", "run", "-", "--logs", folder]
        argv += ["--scheduler", address, "--device", ",".join(DEVICES)]
        options = {"input": f"sleep {JOB_SECONDS}\n" * count, "capture_output": True, "text": True}
        whole = timed(lambda: subprocess.run(argv, check=True, **options))
        _, *events = map(json.loads, Path(folder, "journal.jsonl").read_text().splitlines())
    expect([one.get("outcome") for one in events].count("succeeded"), count, "the successes")
    return events[-1]["time"] - events[0]["time"], whole


def rate(bench):
    count = bench.scaled(1000)
    ideal = count * JOB_SECONDS / (WORKERS * len(DEVICES))
    with local_client(WORKERS) as client:
        with ga.Pool(DEVICES, isolation="job", cluster=client) as pool:
            seconds = seconds_for(pool, ["sleep", str(JOB_SECONDS)], count)
        bench.add(table.CLUSTER_RATE, table.OURS, 100 * ideal / seconds, "%")
        seconds, whole = seconds_of_run(client.scheduler.address, count)
        bench.add(table.CLUSTER_RUN_RATE, table.OURS, 100 * ideal / seconds, "%")
        bench.add(table.CLUSTER_RUN_START, table.OURS, whole - seconds, "s")


def growth(bench):
    with local_client(WORKERS) as client, ga.Pool(DEVICES, isolation="job", cluster=client) as pool:
        seconds_for(pool, ["true"], bench.scaled(64))
        for contender, count in (table.THOUSAND, 1_000), (table.OURS, 10_000):
            seconds = seconds_for(pool, ["true"], count := bench.scaled(count))
            bench.add(table.CLUSTER_COST, contender, 1e3 * seconds / count, "ms")
