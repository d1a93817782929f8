"""A GPU service for the tests, with a kernel that asserts."""

import threading

import gpuactors as ga
from gpuactors import testing
from support import until

SOURCE = """
#include <cassert>
extern "C" __global__ void twice(int n, int* out) {
  assert(n >= 0);
  *out = 2 * n;
}
"""


class Checker(ga.GpuService):
    def __init__(self, device_id):
        self.twice = self.gpu.compile(SOURCE).kernel("twice")
        self.out = self.gpu.empty(1, "int32")

    def launch(self, n):
        self.twice.launch(n, self.out, grid=1, block=1)

    def double(self, n):
        self.launch(n)
        return int(self.out.download().result()[0])

    @ga.batched(max_size=3, max_wait=3600)
    def double_each(self, items):
        return [self.double(n) for n in items]

    def launch_on_a_stopped_device(self):
        self.pause = testing.paused(self.gpu)
        self.pause.__enter__()
        self.launch(1)

    def fault_when_there_is(self, path):
        def fault():
            until(path.exists)
            testing.inject_fault(self.gpu)

        threading.Thread(target=fault).start()
