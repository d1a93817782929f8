import re
import subprocess
import sys

import numpy as np
import pytest

from support import PATIENCE, ROOT


def error_in_numpy(dt):
    u = start = (np.arange(512) < 256).astype("float64")
    for _ in range(round(60 / dt)):
        u = u + dt * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
    rates = 2 - 2 * np.cos(2 * np.pi * np.arange(512) / 512)
    return np.abs(u - np.fft.ifft(np.fft.fft(start) * np.exp(-60 * rates)).real).max()


def test_sweep_survives_its_faulting_trial(device):
    devices = ["host:0", "host:1"] if device == "host:0" else []
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "parameter_sweep.py", *devices],
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    errors = {float(dt): float(e) for dt, e in re.findall(r"dt +(\S+): error (\S+)", done.stdout)}
    assert len(errors) == 7
    assert errors == pytest.approx({dt: error_in_numpy(dt) for dt in errors}, rel=0.01)
    assert "dt 0.75: DeviceFaultError" in done.stdout
    assert sum(map(int, re.findall(r"restarts (\d+)", done.stdout))) == 1
