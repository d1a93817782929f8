"""A kernel that kills the process is named first."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, resource, sys
import gpuactors as ga

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cpu = ga.open("host:0")
source = "__global__ void risky(int* x, long at) { if (blockIdx.x == 2) x[at] = 1; }"
kernel = cpu.compile(source).kernel("risky")
kernel.launch(cpu.zeros(1, "int32"), int(sys.argv[1]), grid=3, block=1).result()
ctypes.string_at(0)
"""


def run(index, *flags):
    command = [sys.executable, *flags, "-c", PROGRAM, str(index)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("flags", [(), ("-X", "faulthandler")], ids=["alone", "faulthandler"])
def test_a_bad_address_names_the_kernel(flags):
    result = run(1 << 50, *flags)
    assert result.returncode == -signal.SIGSEGV
    assert result.stderr.count("risky(int*, long) crashed in block [2,0,0]: a bad address") == 1
    assert ("Fatal Python error" in result.stderr) == bool(flags)


def test_a_crash_elsewhere_blames_no_kernel():
    result = run(0)
    assert result.returncode == -signal.SIGSEGV
    assert "kernel" not in result.stderr
