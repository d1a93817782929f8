"""Drive GPUs safely and fast from Python threads and tasks.

Importing this starts no thread and loads no CUDA library.
"""

import importlib
import sys as _sys
import typing

from gpuactors import services as services

# The script, or the module after -m. The command imports what each subcommand needs, which for most
# is little. Any other program gets the exit and fork handlers here, ahead of its own.
_program = _sys.orig_argv[-len(_sys.argv) :] if _sys.argv[:1] == ["-m"] else _sys.argv
if "".join(map(str, _program[:1])).rpartition("/")[2] != "gpuactors":
    from gpuactors._stored import keep_old_names as _keep_old_names
    from gpuactors.actors import *
    from gpuactors.services import _hooks as _hooks

    _keep_old_names()

if typing.TYPE_CHECKING:
    from gpuactors import ops as ops
    from gpuactors.services.gpu import *
    from gpuactors.services.pool import *
    from gpuactors.services.trace import *
else:
    # The services are imported on first use: NumPy alone takes longer than all the rest.
    __all__ = [
        "Binding",
        "Buffer",
        "DeviceInfo",
        "DeviceReport",
        "DispatchPlan",
        "Gpu",
        "GpuProperties",
        "GpuServer",
        "GpuService",
        "GpuStats",
        "JobFailure",
        "Kernel",
        "KernelAttributes",
        "KernelParameter",
        "LaunchBuilder",
        "LaunchConfig",
        "Module",
        "Operation",
        "PlanResult",
        "Pool",
        "PoolStats",
        "RawPointer",
        "Results",
        "Shared",
        "TileMem",
        "TritonKernel",
        "devices",
        "graphed",
        "open",
        "ops",
        "share",
        "strided",
        "trace",
    ]
    __all__ += getattr(_sys.modules.get("gpuactors.actors"), "__all__", [])

    def __getattr__(name):
        if name == "ops":
            return importlib.import_module("gpuactors.ops")
        if name in __all__:
            for package in ("gpu", "pool", "trace"):
                module = importlib.import_module(f"gpuactors.services.{package}")
                if name in module.__all__:
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'gpuactors' has no attribute {name!r}")

    def __dir__():
        return __all__
