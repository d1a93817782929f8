"""How much of a GPU other programs hold.

A container hides which process is whose, so this goes by totals. While none of the pool's jobs is
on the GPU, all that is in use is others'. Beside a job, they are taken to hold what they held
before, or more if more is in use than the jobs set aside.
"""

from __future__ import annotations

import math

from ...cuda._usage import NvmlUnavailable, gpu_usage
from ...gpu._devices import DeviceInfo

RECHECK_SECONDS = 0.25
# An idle GPU shows a little memory in use. No CUDA context is this small.
_NOISE_BYTES = 64 << 20


class OthersWork:
    """One GPU's. The pool's threads use it under the lock.

    Attributes:
        memory: The bytes that other programs hold.
        is_busy: Whether one was using the GPU when the pool last had no job there.
    """

    def __init__(self, device: DeviceInfo) -> None:
        assert device.uuid is not None
        self._name, self._total = (device.uuid, device.name), device.memory
        self.memory, self.is_busy = 0, False
        self._before = 0  # What they held when the pool last had no job there.
        self._read_at, self._last_start = -math.inf, -1

    def refresh(self, now: float, has_jobs: bool, set_aside: int, last_start: int) -> None:
        """`last_start` changes with each job, since a reading from before that one is stale."""
        if now - self._read_at < RECHECK_SECONDS and (has_jobs or last_start == self._last_start):
            return
        self._read_at = now
        try:
            usage = gpu_usage(*self._name)
        except NvmlUnavailable:
            self.memory, self.is_busy, self._last_start = 0, False, last_start
            return
        used = self._total - usage.free
        used = used if used > _NOISE_BYTES else 0
        if has_jobs:
            self._before = min(self._before, used)
        else:
            self._before, self.is_busy, self._last_start = used, usage.is_busy, last_start
        self.memory = max(self._before, used - set_aside)
