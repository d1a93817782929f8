"""A generator's step ends with its work, also on a stream that the generator has chosen."""

import warnings

import pytest

import gpuactors as ga

pytestmark = [pytest.mark.frameworks, pytest.mark.gpu, pytest.mark.hardware]
CYCLES = 200_000_000


def with_torch(_):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(2):
            torch.cuda._sleep(CYCLES)
            yield stream.query


def with_cupy(_):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cupy = pytest.importorskip("cupy")
    source = f"for (long long start = clock64(); clock64() < start + {CYCLES};);"
    sleep = cupy.RawKernel(f'extern "C" __global__ void pause() {{ {source} }}', "pause")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(2):
            sleep((1,), (1,), ())
            yield lambda: stream.done


@pytest.mark.parametrize("steps", [with_torch, with_cupy])
@pytest.mark.parametrize("make", [ga.Pool, lambda device: ga.DeviceHandle(ga.GpuService, device)])
def test_an_item_arrives_after_the_work_on_its_stream(make, steps):
    with make("cuda:0") as target:
        assert [is_done() for is_done in target.iterate(steps)] == [True, True]
