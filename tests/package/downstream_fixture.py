"""An application's own tests. check_wheel.py runs them against the installed wheel."""

import sys
from pathlib import Path

import gpuactors as ga


def test_the_fixture_gives_a_device_that_runs_kernels(fresh_gpu):
    source = "#include <cuda/std/array>\n__global__ void count(int* x) { x[threadIdx.x] += 1; }"
    x = fresh_gpu.upload([1, 2, 3], "int32")
    fresh_gpu.compile(source).kernel("count").launch(x, grid=1, block=3)
    assert x.download().result().tolist() == [2, 3, 4]


def test_the_library_and_the_application_each_keep_their_own_packages():
    assert all(getattr(ga, name) for name in ga.__all__)
    assert Path(ga.__file__).is_relative_to(sys.prefix)
    assert not {"actors", "services"} & sys.modules.keys()

    import actors
    import services

    assert actors.OWNER == services.OWNER == "the application"
