import numpy as np
import pytest

import gpuactors as ga


def nested(levels, members, keyword="struct"):
    types = (f"{keyword} T{n + 1} {{ T{n} {members}; }};\n" for n in range(levels))
    return "typedef int T0;\n" + "".join(types)


@pytest.mark.parametrize("use", ["__global__ void k(T150* p) {}", "__device__ T150 v;"])
def test_a_type_past_the_stated_depth_is_refused(build, use):
    with pytest.raises(ga.CompileError, match="nested more than 100 levels"):
        build(nested(150, "a") + use)


def test_a_type_within_it_is_launched(host):
    text = nested(99, "a") + f"__global__ void k(T99 v, T99* p) {{ p->{'a.' * 98}a = 7; }}"
    value, out = 1, host.zeros(1, "int32")
    for _ in range(99):
        value = (value,)
    host.compile(text).kernel("k").launch(value, out, grid=1, block=1)
    assert out.download().result().tolist() == [7]


@pytest.mark.parametrize("keyword", ["struct", "union"])
def test_members_that_double_at_each_level_are_not_visited_one_by_one(host, keyword):
    text = nested(24, "a, b", keyword) + "__global__ void k(T24* p) {}"
    for _ in "compiled", "cached":
        kernel = host.compile(text).kernel("k")
        with pytest.raises(ga.LaunchError, match="float32 buffer"):
            kernel.launch(host.zeros(1, "float32"), grid=1, block=1)
    if keyword == "union":
        kernel.launch(host.zeros(1, "int32"), grid=1, block=1).result()


def test_a_dtype_past_the_stated_depth_is_refused(host):
    dtype = np.dtype("int32")
    for _ in range(2000):
        dtype = np.dtype([("a", dtype)])
    with pytest.raises(TypeError, match="nested more than 100 levels"):
        host.empty(1, dtype)
