"""Measure gpuactors beside its peers, check every result, and print a table.

Each group runs in a process of its own. The exit status is 1 if a group failed or gave a wrong
result; a missed target or a peer that is not installed is only reported.
"""

import argparse
import contextlib
import faulthandler
import importlib
import importlib.metadata
import json
import math
import multiprocessing
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import table
from measure import Bench

import gpuactors as ga

# A group is a module, a function of it, and that function's further arguments.
GROUPS = {
    "steps": ("steps", "ordinary_steps"),
    "wait": ("steps", "launch_and_wait"),
    "solver": ("solver", "conjugate_gradient"),
    "fairness": ("fairness", "sharing_a_card"),
    "halos": ("halos", "heat_steps"),
    "programs": ("programs", "kernel_programs"),
    "models": ("models", "serving"),
    "compiled": ("models", "against_compile"),
    "trainings": ("trainings", "eight_trainings"),
    "reserved": ("reserved", "beside_products"),
    "training": ("libraries", "training_memory"),
    "lending": ("libraries", "lending"),
    "large-outputs": ("libraries", "large_outputs"),
    "launches": ("launches", "ours"),
    "c": ("launches", "c"),
    "bindings": ("launches", "python_peer", "cuda.bindings", "bindings"),
    "core": ("launches", "python_peer", "cuda.core", "core"),
    "cupy": ("launches", "python_peer", "CuPy", "cupy"),
    "torch": ("launches", "python_peer", "PyTorch", "torch"),
    "triton": ("launches", "python_peer", "Triton", "triton"),
    "gpu-triton": ("triton_launches", "sustained"),
    "executor": ("launches", "python_peer", "executor", "executor"),
    "await": ("launches", "awaiting"),
    "blocking": ("handles", "blocking"),
    "supervised": ("handles", "supervised"),
    "busy-cores": ("handles", "busy_cores"),
    "kinds": ("handles", "kinds"),
    "scaling": ("handles", "scaling"),
    "copies": ("copies", "copies"),
    "graph": ("graph", "searches"),
    "idle": ("idle", "cpu_use"),
    "import": ("idle", "import_time"),
    "serving": ("serving", "rows"),
    "connected": ("connected", "one_model_for_four"),
    "requests": ("serving", "request_costs"),
    "pools": ("pools", "rows"),
    "warm-starts": ("jobs", "warm_starts"),
    "short-commands": ("jobs", "short_commands"),
    "many-commands": ("jobs", "many_commands"),
    "queue-answers": ("job_queue", "answers"),
    "queue-jobs": ("job_queue", "short_jobs"),
    "queue-hand-over": ("job_queue", "hand_over_and_idle"),
    "cluster-rate": ("cluster", "rate"),
    "cluster-growth": ("cluster", "growth"),
    "sharing": ("workers", "sharing"),
    "hand-overs": ("workers", "hand_overs"),
    "tensors": ("workers", "tensors"),
    "items": ("workers", "items"),
}
NEED_A_GPU = {"gpu-triton", "c", "bindings", "core", "cupy", "torch", "triton", "executor"}
NEED_A_GPU |= {"compiled", "training", "lending", "large-outputs"}
# Importing PyTorch takes longer than most groups do, so these fork from a process that has.
WITH_PYTORCH = {"gpu-triton", "steps", "fairness", "reserved", "torch", "triton", "serving"}
WITH_PYTORCH |= {"models", "compiled", "trainings", "training"}
FULL_SIZE_ONLY = {"serving", "connected", "pools", "warm-starts", "cluster-rate", "cluster-growth"}
# The groups behind the geometric mean, which `--only whole` stands for.
WHOLE = "programs", "solver", "halos", "graph", "reserved", "models", "trainings"
PACKAGES = "gpuactors numpy trio cuda-bindings cuda-core cupy-cuda12x cupy-cuda13x torch triton"


def work(group, options, path, log):
    """Be one group's process."""
    os.setpgid(0, 0)
    with log.open("w") as output:
        for descriptor in 1, 2:
            os.dup2(output.fileno(), descriptor)
    module, function, *arguments = GROUPS[group]
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    with path.open("w") as records:
        bench = Bench(options.device, options.quick, options.graph, records)
        with bench.part(None):
            measure = getattr(importlib.import_module(module), function)
            if function == "rows":
                for row in measure(bench.device):
                    bench.add(**row)
            else:
                measure(bench, *arguments)


def run_group(group, options, folder, limit):
    """The records of a group's process, and one more if it crashed or ran out of time."""
    records, log = Path(folder, f"{group}.jsonl"), Path(folder, f"{group}.log")
    records.touch()
    log.touch()
    processes = multiprocessing.get_context("forkserver" if group in WITH_PYTORCH else "spawn")
    processes.set_forkserver_preload(["torch"])
    child = processes.Process(target=work, args=(group, options, records, log))
    child.start()
    try:
        child.join(limit)
        ending = child.exitcode and f"exit status {child.exitcode}"
        if ending is None:
            ending = f"stopped after {limit:.3g} s"
            os.kill(child.pid, signal.SIGUSR1)  # Asks where its threads are.
            time.sleep(0.2)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.kill()  # It may not have made its process group yet.
        child.join()
    found = [json.loads(line) for line in records.read_text().splitlines()]
    if ending:
        detail = f"{log.read_text(errors='replace')}\n{ending}"
        found.append({"part": None, "absent": False, "detail": detail})
    return found


def describe_machine(gpu):
    versions = {"Python": platform.python_version()}
    for package in PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        versions["driver"] = subprocess.check_output(query, text=True, timeout=10).split()[0]
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "gpu": gpu,
        "cpu": next(names, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "system": f"{platform.system()} {platform.release()}",
        "versions": versions,
    }


def run_all(options, machine):
    rows, notes, losses, seconds = [], [], [], {}
    groups = options.only or [g for g in GROUPS if not (options.quick and g in FULL_SIZE_ONLY)]
    if not options.device.startswith("cuda") and (left := [g for g in groups if g in NEED_A_GPU]):
        notes.append(f"Left out, for want of a GPU: {', '.join(left)}.")
        groups = [group for group in groups if group not in left]

    def results():
        return {
            "device": options.device,
            "quick": options.quick,
            "verdicts": table.verdicts(rows),
            "rows": rows,
            "notes": list(dict.fromkeys(notes)),
            "losses": losses,
            "seconds": seconds,
            "machine": machine,
        }

    with tempfile.TemporaryDirectory() as folder:
        end = time.perf_counter() + options.total_limit
        for group in groups:
            if sys.stderr.isatty():
                print(f"measuring {group}", file=sys.stderr)
            start = time.perf_counter()
            limit = max(min(options.time_limit, end - start), 0)
            for record in run_group(group, options, folder, limit):
                if "row" in record:
                    rows.append(record)
                elif "note" in record:
                    notes.append(record["note"])
                else:
                    losses.append(
                        record | {"part": "/".join(filter(None, [group, record["part"]]))}
                    )
            seconds[group] = time.perf_counter() - start
            write(results(), options.json)  # So that a run which is cut off keeps these.
    return results()


def write(results, path):
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")


def group_names(text):
    names = [name for part in text.split(",") for name in (WHOLE if part == "whole" else [part])]
    if unknown := [name for name in names if name not in GROUPS]:
        raise argparse.ArgumentTypeError(
            f"no group {unknown[0]!r}. Choose from {', '.join(GROUPS)}."
        )
    return names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="auto", help="by default the first GPU, or else the host")
    add("--only", type=group_names, metavar="GROUP,...", help=", ".join(["whole", *GROUPS]))
    add("--json", type=Path, metavar="FILE", help="write every figure and traceback here")
    add("--graph", type=Path, metavar="FILE", help="an edge list; by default a generated grid")
    add("--quick", action="store_true", help="tiny sizes, to see that the benchmarks work")
    add("--time-limit", type=float, default=180, metavar="SECONDS", help="for each group")
    add("--total-limit", type=float, default=math.inf, metavar="SECONDS", help="for all groups")
    options = parser.parse_args()
    if options.graph and not options.graph.is_file():
        parser.error(f"there is no file {options.graph}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent}")

    gpus = {str(gpu.id): gpu.name for gpu in ga.devices()}
    if options.device == "auto":
        options.device = next(iter(gpus), "host:0")
    if options.device not in gpus and not re.fullmatch("host:[0-9]+", options.device):
        parser.error(f"there is no {options.device}. Choose from {', '.join([*gpus, 'host:0'])}.")
    results = run_all(options, describe_machine(gpus.get(options.device)))
    write(results, options.json)
    print(table.printed(results))
    return int(any(not loss["absent"] for loss in results["losses"]))


if __name__ == "__main__":
    sys.exit(main())
