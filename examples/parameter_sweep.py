"""Sweep the time step of a heat-equation solver over several devices.

Steps above 0.5 are unstable, and the kernel traps when it sees the solution blow up. That poisons
its process, so the pool replaces that worker, and the sweep goes on.

    python examples/parameter_sweep.py                  # every GPU
    python examples/parameter_sweep.py host:0 host:1    # no GPU needed
"""

import sys

import numpy as np

import gpuactors as ga

SOURCE = """
extern "C" __global__ void step(int n, double dt, const double* u, double* next) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  next[i] = u[i] + dt * (u[(i + n - 1) % n] - 2 * u[i] + u[(i + 1) % n]);
  if (fabs(next[i]) > 10) __trap();
}
"""
CELLS, DURATION = 512, 60
TIME_STEPS = [0.05, 0.1, 0.75, 0.2, 0.25, 0.3, 0.4, 0.5]


class Solver(ga.GpuService):
    """Built once in each worker, and again after a fault."""

    def __init__(self, device_id: ga.DeviceId) -> None:
        self.step = self.gpu.compile(SOURCE).kernel("step")
        self.start = (np.arange(CELLS) < CELLS // 2).astype("float64")
        decay = 4 * np.sin(np.pi * np.fft.rfftfreq(CELLS)) ** 2
        self.exact = np.fft.irfft(np.fft.rfft(self.start) * np.exp(-decay * DURATION))

    def trial(self, dt: float) -> float:
        """The largest error after solving with this time step."""
        u, scratch = self.gpu.upload(self.start), self.gpu.empty(CELLS, "float64")
        for _ in range(round(DURATION / dt)):
            self.step.launch(CELLS, dt, u, scratch, grid=CELLS // 128, block=128)
            u, scratch = scratch, u
        return float(np.abs(u.download().result() - self.exact).max())


def main(devices: list[str]) -> None:
    with ga.Pool(devices or "all", service=Solver, isolation="process") as pool:
        trials = pool.options(run_limit=60).map(Solver.trial, TIME_STEPS, return_failures=True)
        for dt, outcome in zip(TIME_STEPS, trials, strict=True):
            if isinstance(outcome, ga.JobFailure):
                print(f"dt {dt:4}: {type(outcome.error).__name__} on {outcome.device}")
            else:
                print(f"dt {dt:4}: error {outcome:.2e}")
    for name, device in pool.report().items():
        print(f"{name}: jobs {device.jobs}, failures {device.failures}, restarts {device.restarts}")


if __name__ == "__main__":
    main(sys.argv[1:])
