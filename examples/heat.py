"""Heat spreading through a plate that is cut into strips, one for each device.

Each step computes a strip's two edge rows first, and sends them to its neighbours while the rest is
computed. The answer is compared with one device's, bit for bit.

python examples/heat.py                        # every GPU, else four host devices
python examples/heat.py --split 4              # one GPU as four devices
python examples/heat.py --picture heat.png     # needs matplotlib
"""

import argparse
import contextlib
import itertools
import sys

import numpy as np

import gpuactors as ga
from gpuactors.testing import split_gpu

# `old` has one more row than `rows` on either side. The first and last columns stay as they are.
SOURCE = """
__global__ void relax(int width, const float* old, float* rows) {
  int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  size_t i = size_t(blockIdx.x) * width + column;
  const float* at = old + width + i;
  bool inside = column > 0 && column < width - 1;
  rows[i] = inside ? (at[-1] + at[1] + at[-width] + at[width] + 4 * at[0]) / 8 : at[0];
}
"""
BLOCK = 128
FEWEST_ROWS = 3  # Two edges, and something between them.


class Strip:
    """Rows of the plate on one device. The first and last are halos: copies of a neighbour's."""

    def __init__(self, device, rows):
        self.gpu = ga.open(device)
        self.kernel = self.gpu.compile(SOURCE).kernel("relax")
        self.old, self.new = self.gpu.upload(rows), self.gpu.upload(rows)
        self.last, self.width = len(rows) - 2, rows.shape[1]

    def relax(self, start, stop):
        # Regions promise that the kernel stays inside them, so work on other rows need not wait.
        old, new = self.old.region(start - 1, stop + 1), self.new.region(start, stop)
        grid = stop - start, -(-self.width // BLOCK)
        self.kernel.launch(self.width, old, new, grid=grid, block=BLOCK)


def solve(plate, devices, steps):
    """The plate after so many steps. Its border is held at its first temperature."""
    cuts = np.linspace(1, len(plate) - 1, len(devices) + 1).astype(int)
    strips = [
        Strip(device, plate[start - 1 : stop + 1])
        for device, (start, stop) in zip(devices, itertools.pairwise(cuts), strict=True)
    ]
    for _ in range(steps):  # Nothing in this loop waits for a device.
        for strip in strips:
            with strip.gpu.priority(1):  # The neighbours need these rows.
                strip.relax(1, 2)
                strip.relax(strip.last, strip.last + 1)
        for upper, lower in itertools.pairwise(strips):
            upper.new[-2].copy_to(lower.new[0])
            lower.new[1].copy_to(upper.new[-1])
        for strip in strips:
            strip.relax(2, strip.last)
            strip.old, strip.new = strip.new, strip.old
    downloads = [strip.old[1:-1].download() for strip in strips]
    return np.vstack([plate[0], *(call.result() for call in downloads), plate[-1]])


def first_plate(size):
    """At 20 degrees, with a hot ring and a hot bar that each cross several strips."""
    y, x = np.mgrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    ring = abs(np.hypot(x - 0.36, y - 0.42) - 0.22) < 0.035
    bar = (abs(x + 0.25 * y - 0.93) < 0.04) & (abs(y - 0.55) < 0.33)
    return np.where(ring | bar, 100, 20).astype("float32")


def draw(before, after, devices, steps, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panels, height = figure.subplots(1, 2, sharey=True), len(before) / len(devices)
    titles = "At first", f"After {steps:,} steps"
    for axes, plate, title in zip(panels, (before, after), titles, strict=True):
        image = axes.imshow(plate, cmap="inferno", vmin=20, vmax=100)
        axes.set(title=title, xticks=[])
        axes.set_yticks((np.arange(len(devices)) + 0.5) * height, devices)
        axes.tick_params(length=0)
        for cut in range(1, len(devices)):
            axes.axhline(cut * height, color="white", linestyle="--", linewidth=0.6)
    figure.colorbar(image, label="°C")
    figure.savefig(path, bbox_inches="tight")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", action="append", help="give it once for each strip")
    where.add_argument("--split", type=int, metavar="N", help="use the first GPU as N devices")
    parser.add_argument("--size", type=int, default=256, help="rows, and columns")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--picture", metavar="FILE")
    options = parser.parse_args()
    names = options.device or [str(gpu.id) for gpu in ga.devices()]
    given = contextlib.nullcontext(names or [f"host:{index}" for index in range(4)])
    with given if options.split is None else split_gpu(options.split) as devices:
        if options.size < (least := FEWEST_ROWS * len(devices) + 2) or options.steps < 0:
            parser.error(f"--size must be {least} or more for these devices, and --steps 0 or more")
        plate = first_plate(options.size)
        answer = solve(plate, devices, options.steps)
        if not np.array_equal(answer, solve(plate, devices[:1], options.steps)):
            sys.exit("error: the answer differs from one device's")
    print(f"{', '.join(devices)}: equal to one device's answer; hottest {answer.max():.2f} °C")
    if options.picture:
        draw(plate, answer, devices, options.steps, options.picture)


if __name__ == "__main__":
    try:
        main()
    except (ga.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
