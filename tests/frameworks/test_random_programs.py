"""Random programs in which PyTorch or CuPy, on side streams, shares arrays with launches."""

import contextlib
import warnings

import numpy as np
import pytest

import gpuactors as ga
from common_kernels import SOURCE
from random_programs import LENGTH, SIZES, VERBS, Devices, Machine, check_random_programs

pytestmark = pytest.mark.frameworks
THEIRS = 0, len(SIZES)  # The key of an array that the library allocated.


def load(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip(name)


class TorchOnCpu:
    def __init__(self):
        self.module = load("torch")
        self.streams = [None]

    def using(self, stream):
        return contextlib.nullcontext()

    def zeros(self):
        return self.module.zeros(LENGTH, dtype=self.module.int32)

    def delay(self, cycles):
        pass

    def follow(self, later, earlier):
        pass

    def wait(self, stream):
        pass


class Torch(TorchOnCpu):
    def __init__(self):
        self.module = load("torch")
        self.cuda = self.module.cuda
        self.streams = [self.cuda.default_stream(), self.cuda.Stream(), self.cuda.Stream()]

    def using(self, stream):
        return self.cuda.stream(stream)

    def zeros(self):
        return self.module.zeros(LENGTH, dtype=self.module.int32, device="cuda")

    def delay(self, cycles):
        self.cuda._sleep(cycles)

    def follow(self, later, earlier):
        later.wait_stream(earlier)

    def wait(self, stream):
        stream.synchronize()


class Cupy:
    def __init__(self):
        self.module = load("cupy")
        stream = self.module.cuda.Stream
        self.streams = [stream.null, stream(non_blocking=True), stream(non_blocking=True)]
        self.slow_copy = self.module.RawKernel(SOURCE, "slow_copy")

    def using(self, stream):
        return stream

    def zeros(self):
        return self.module.zeros(LENGTH, "int32")

    def delay(self, cycles):
        self.slow_copy((1,), (1,), (np.int64(cycles), np.int32(0), None, None))

    def follow(self, later, earlier):
        later.wait_event(earlier.record())

    def wait(self, stream):
        stream.synchronize()


class WithLibrary(Machine):
    """The program orders the library's streams among themselves, and nothing else."""

    verbs = VERBS | {"by_library": 8, "export": 3, "drop_export": 1, "switch_stream": 2}
    slots = len(SIZES) + 1

    def __init__(self, devices, library):
        super().__init__(devices)
        self.library, self.stream = library, library.streams[1 % len(library.streams)]
        with library.using(self.stream):
            self.arrays = {THEIRS: library.zeros()}
        self.model[THEIRS], self.exported_on = np.zeros(LENGTH, "int32"), {}

    def take(self, step):
        if step.verb not in ("hold", "switch_stream") and self.arrays.keys() & {
            step.source,
            step.target,
        }:
            # A call has a stream of its own, and work on a shared array waits until it is issued.
            step = step._replace(inside=None, verb=self.verb_for_shared(step))
            self.release()
        with self.library.using(self.stream):
            super().take(step)

    def verb_for_shared(self, step):
        if THEIRS not in (step.source, step.target):
            return "launch" if step.verb in ("raw", "ranked_calls") else step.verb
        if step.verb == "copy" and step.source != step.target:
            return "copy_with_theirs"
        return "by_library" if step.verb in ("by_library", "copy") else "launch"

    def operands(self, step):
        if THEIRS not in (step.source, step.target):
            return super().operands(step)
        ours = step.target if step.source == THEIRS else step.source
        x, y = super().operands(step._replace(source=ours, target=ours))
        theirs = self.arrays[THEIRS]
        return (theirs[step.here], y) if step.source == THEIRS else (x, theirs[step.there])

    def copy_with_theirs(self, step):
        x, y = self.operands(step)
        self.model[step.target][step.there] = self.model[step.source][step.here]
        if step.target == THEIRS:
            self.send(step, lambda: x.copy_to(y))
        else:
            self.send(step, lambda: self.gpus[0].upload(x).copy_to(y) if step.lazy else y.write(x))

    def by_library(self, step):
        if step.target not in self.arrays:
            self.export(step)
        self.library.delay(step.cycles)
        for array in self.arrays[step.target], self.model[step.target]:
            part = array[step.there]
            part *= 3
            part += step.k

    def export(self, step):
        if step.target not in self.arrays:
            self.finish_sending()
            self.release()
            self.arrays[step.target] = self.library.module.from_dlpack(self.buffers[step.target])
            self.exported_on[step.target] = self.stream

    def drop_export(self, step):
        if step.target in self.exported_on:
            if self.exported_on.pop(step.target) is not self.stream:
                self.library.wait(self.stream)  # The manual asks for this.
            del self.arrays[step.target]

    def renew(self, step):
        self.drop_export(step)
        super().renew(step)

    def switch_stream(self, step):
        stream = self.library.streams[step.k % len(self.library.streams)]
        self.library.follow(stream, self.stream)
        self.stream = stream

    def check(self):
        with self.library.using(self.stream):
            self.finish_sending()
            self.release()
            for key, array in self.arrays.items():
                found, wanted = array[:LENGTH].tolist(), self.model[key][:LENGTH].tolist()
                assert found == wanted, f"the model differs at the end, in array {key}"
            super().check()


@pytest.mark.parametrize(
    ("device", "library"),
    [
        ("host:0", TorchOnCpu),
        pytest.param("cuda:0", Torch, marks=pytest.mark.gpu),
        pytest.param("cuda:0", Cupy, marks=pytest.mark.gpu),
    ],
)
def test_random_programs_with_shared_arrays_equal_a_sequential_model(device, library, kind):
    library, devices = library(), Devices([ga.open(device, kind=kind)], kind == "channel")
    check_random_programs(lambda: WithLibrary(devices, library), 40 if kind == "channel" else 15)
