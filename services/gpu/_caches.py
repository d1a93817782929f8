"""Which CPUs share a last-level cache, for the runner to stay near its main sender."""

from __future__ import annotations

import collections
import os
from collections.abc import Collection
from pathlib import Path

_SYSFS = Path("/sys/devices/system/cpu")


def caches_to_follow() -> list[int]:
    if os.environ.get("GPUACTORS_FOLLOW_SENDER", "").strip().lower() in ("0", "no", "off", "false"):
        return []
    return read_caches(_SYSFS, os.sched_getaffinity(0))


def read_caches(root: Path, allowed: Collection[int]) -> list[int]:
    """A number for each CPU's cache, or -1 where the runner should not go.

    Empty if there is nothing to choose between. A cache with a single allowed CPU is no place to
    go, since the sender is on it.
    """
    sharers = collections.defaultdict(list)
    for cpu in sorted(allowed):
        try:
            levels = (root / f"cpu{cpu}" / "cache").glob("index*")
            last = max(levels, key=lambda level: int((level / "level").read_text()))
            sharers[(last / "shared_cpu_list").read_text().strip()].append(cpu)
        except (OSError, ValueError):
            return []  # Sandboxes and some virtual machines do not say.
    groups = [cpus for cpus in sharers.values() if len(cpus) > 1]
    if len(sharers) < 2 or not groups:
        return []
    numbers = {cpu: number for number, cpus in enumerate(groups) for cpu in cpus}
    return [numbers.get(cpu, -1) for cpu in range(max(allowed) + 1)]
