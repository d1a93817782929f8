"""Writes values.pickle. Run it with release 0.1.0 installed, never with a later one."""

import pickle
from pathlib import Path

import gpuactors as ga


def values():
    with ga.Pool(["host:0"]) as pool:
        pool.spawn(lambda gpu: None).result()
    gpu = ga.open("host:0")
    gpu.zeros(1, "int32").download().result()
    return {
        "errors": [
            ga.LaunchError("too few arguments", "E1001"),
            ga.DeviceFaultError("host:0 faulted", "trap", ("scale",)),
            ga.CompileError("it does not compile", "the log"),
            ga.WorkerLostError("the worker died"),
            ga.OutOfMemoryError("no room"),
            ga.ClosedError("closed"),
        ],
        "failure": ga.JobFailure(item=7, error=KeyError("x"), device="host:0", attempts=3),
        "device": ga.DeviceId("host", 1),
        "config": ga.LaunchConfig(grid=4, block=64, shared_bytes=128),
        "pool": pool.stats(),
        "report": pool.report(),
        "handle": gpu.handle.stats(),
        "gpu": gpu.stats(),
    }


if __name__ == "__main__":
    Path(__file__).with_name("values.pickle").write_bytes(pickle.dumps(values()))
