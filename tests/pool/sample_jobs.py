"""Jobs and services that several of the pool's test files use."""

import gpuactors as ga
from support import until


def where(gpu, *_):
    return str(gpu.device_id)


def boom(gpu, *_):
    raise KeyError("boom")


def until_cancelled(gpu, started):
    started.set()
    until(ga.check_cancelled)


class Plain:
    def __init__(self, device_id):
        self.device_id = device_id


class Counter(ga.DeviceService):
    def __init__(self, device_id, log):
        self.device_id, self.log, self.count = device_id, log, 0
        log.append(f"built {device_id}")

    def add(self, k):
        self.count += k
        return self.count

    def close(self):
        self.log.append(f"closed {self.device_id}")
