import numpy as np
import pytest

import gpuactors as ga
from common_kernels import MILLISECOND, ONE, Kernels
from gpuactors.testing import paused
from support import PATIENCE, held, in_threads, refused

RECORD = np.dtype([("a", "i1"), ("b", "f8"), ("c", "u2", 3)], align=True)


def read(buffer):
    return buffer.download().result(PATIENCE)


@pytest.mark.parametrize("nbytes", [0, 1, 4097, 2**20, 2**20 + 1, 40 * 2**20 + 3])
def test_bytes_come_back_unchanged_at_every_size(gpu, nbytes):
    data = np.random.default_rng(nbytes).integers(256, size=nbytes, dtype=np.uint8)
    assert np.array_equal(read(gpu.upload(data)), data)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12.0).reshape(3, 4).T,
        np.arange(10)[::-2],
        np.arange(4, dtype=">i4"),
        np.float32(2.5),
        np.array([1 + 2j], "complex64"),
        np.array([(1, 2.0, (3, 4, 5))], RECORD),
        np.array([1, 2], "datetime64[s]"),
        [[True, False]],
    ],
    ids=["transposed", "reversed", "big-endian", "scalar", "complex", "record", "time", "list"],
)
def test_upload_keeps_the_values_and_the_shape(gpu, array):
    back = read(gpu.upload(array))
    assert back.shape == np.shape(array)
    assert np.array_equal(back, array)


@pytest.mark.parametrize("count", [16, 3_000_000])
def test_the_source_may_change_once_upload_or_write_returns(gpu, count):
    source = np.full(count, 1, "int32")
    first, second = gpu.upload(source), gpu.empty(count, "int32")
    source[:] = 2
    second.write(source)
    source[:] = 3
    assert (set(np.unique(read(first))), set(np.unique(read(second)))) == ({1}, {2})


def test_a_borrowed_upload_returns_at_once_and_keeps_its_array(host):
    with paused(host):
        buffer = host.upload(np.full(3_000_000, 7, "int32"), borrow=True)
        np.zeros(3_000_000, "int32").fill(1)
    assert (read(buffer) == 7).all()


def test_more_small_copies_than_the_staging_holds_all_arrive(gpu):
    rows = [np.full(2**17, index, "int64") for index in range(40)]
    with held(gpu.handle):
        calls = [gpu.upload(row, borrow=True).download() for row in rows]
    assert np.array_equal([call.result() for call in calls], rows)


def test_large_copies_from_several_threads_do_not_mix(gpu):
    def round_trip(index):
        data = np.arange(1_500_000) * (index + 1)
        return all(np.array_equal(read(gpu.upload(data)), data) for _ in range(3))

    assert in_threads(4, round_trip) == [True] * 4


def test_pinned_arrays_copy_both_ways_and_outlive_the_device(gpu):
    up, down = gpu.pinned((3, 500_000), "float32"), gpu.pinned((3, 500_000), "float32")
    up[:] = np.random.default_rng(0).random(up.shape)
    assert gpu.upload(up).download(out=down).result() is down
    gpu.close()
    assert np.array_equal(up, down)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[("uint8", 200), ("int16", -2), ("int16", 258), ("float16", 1.5), ("float32", 0.1)],
        *[("float64", 0.1), ("int64", -(2**40)), ("bool", True), ("complex128", 1 - 2j)],
        (RECORD, (1, 2.5, (3, 4, 5))),
    ],
)
def test_fill_sets_its_slice_and_nothing_else(gpu, dtype, value):
    buffer, expected = gpu.zeros(1003, dtype), np.zeros(1003, dtype)
    buffer[1:1000].fill(value)
    expected[1:1000] = value
    assert np.array_equal(read(buffer), expected)


@pytest.mark.parametrize(
    "key", [1, -1, slice(1, None), slice(-2, 99), slice(3, 1), (1, 2), (2, slice(1, 3)), (0, 1, 2)]
)
def test_slices_match_numpys(gpu, key):
    array = np.arange(60).reshape(3, 4, 5)
    part = gpu.upload(array)[key]
    assert part.shape == array[key].shape
    assert np.array_equal(read(part), array[key])


def test_parts_that_are_not_contiguous_or_not_there_are_refused(host):
    buffer = host.zeros((4, 4), "int8")
    for key in slice(None, None, 2), slice(None, None, -1), (slice(None), slice(2)):
        with pytest.raises(ValueError, match="contiguous"):
            buffer[key]
    for key in 4, -5, (0, 0, 0), "a", 1.0, (slice(None), 0):
        with pytest.raises(IndexError):
            buffer[key]


def test_views_share_memory(gpu):
    buffer = gpu.zeros((2, 2), "float32")
    buffer.view("uint16").reshape(-1)[1:2].fill(0x3F80)
    assert read(buffer).tolist() == [[1, 0], [0, 0]]
    with pytest.raises(ValueError, match="whole number"):
        buffer.view("complex128")


@pytest.mark.parametrize(("start", "to"), [(0, 1), (1, 0), (0, 0)])
def test_an_overlapping_copy_moves_like_memmove(gpu, start, to):
    array = np.arange(100_001)
    buffer = gpu.upload(array)
    buffer[start : start + 100_000].copy_to(buffer[to : to + 100_000])
    array[to : to + 100_000] = array[start : start + 100_000].copy()
    assert np.array_equal(read(buffer), array)


def test_wrong_copies_are_refused(gpu):
    buffer = gpu.zeros((2, 3), "int32")
    with refused("E1004", "float64", "int32"):
        buffer.write(np.zeros((2, 3)))
    with refused("E1004"):
        buffer.write([[0.5] * 3] * 2)
    with refused("E1021", "(3, 2)", "(2, 3)"):
        buffer.write(np.zeros((3, 2), "int32"))
    with refused("E1021"):
        buffer.copy_to(gpu.zeros(5, "int32"))
    with refused("E1005"):
        buffer.copy_to(np.zeros((2, 3), "int32"))
    with refused("E1017"):
        buffer.download(out=np.zeros((3, 2), "int32").T)
    with refused("E1018"):
        buffer.download(out=np.frombuffer(bytes(24), "int32"))
    with refused("E1003", "1.5"):
        buffer.fill(1.5)
    with refused("E1002"):
        buffer.fill(2**31)
    buffer.write([[1, 2, 3], [4, 5, 6]])
    assert read(buffer).sum() == 21


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("uint8", [1, 256]),
        ("uint8", [-1, 1]),
        ("uint8", [np.array([1, 300])]),
        ("int64", [1, 2**63]),
        ("uint64", [1, 2**64]),
        ("float16", [1, 70_000]),
        ("float32", [np.nan, -1e300]),
    ],
)
def test_a_list_that_does_not_fit_the_dtype_is_refused(host, dtype, values):
    buffer = host.zeros(2, dtype)
    with refused("E1002", dtype):
        buffer.write(values)
    assert read(buffer).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("uint64", [1, 2**64 - 1]),
        ("int8", [-128, 127]),
        ("int8", [True, False]),
        ("float16", [65_504, -np.inf]),
        ("complex64", [1, 2j]),
        ("int8", []),
    ],
)
def test_a_list_that_fits_is_written_exactly(host, dtype, values):
    buffer = host.zeros(len(values), dtype)
    buffer.write(values)
    assert read(buffer).tolist() == values


def test_a_bool_is_not_an_index(host):
    with pytest.raises(IndexError):
        host.zeros(2, "int8")[True]


@pytest.mark.parametrize(("sizes", "shape"), [([2, 3], (2, 3)), ([2], (2,)), (2, (2,))])
def test_an_array_may_be_a_shape(host, sizes, shape):
    assert host.empty(np.array(sizes), "int8").shape == shape


def test_bad_shapes_and_dtypes_are_refused(host):
    with pytest.raises(ValueError, match="negative"):
        host.empty(-1, "int8")
    for shape, dtype in (1.5, "int8"), (1, object), (1, "nonsense"), (1, None):
        with pytest.raises(TypeError):
            host.empty(shape, dtype)
    with pytest.raises(TypeError, match="download"):
        host.upload(host.zeros(1, "int8"))


def test_a_dropped_buffer_lives_until_its_kernel_ends(host):
    with paused(host):
        launch = Kernels(host).put.launch(16, 1, host.empty(16, "int32"), **ONE)
        host.handle.flush_queue()
        assert (host.stats().live_bytes, launch.done()) == (64, False)
    host.fence().result()
    assert host.stats().live_bytes == 0


def test_free_spares_earlier_work_and_refuses_later(gpu, kernels):
    x, y = gpu.upload(np.ones(4, "float32")), gpu.zeros(4, "float32")
    view = x[:2]
    kernels.slow_copy.launch(5 * MILLISECOND, 4, x, y, **ONE)
    x.free()
    x.free()
    gpu.zeros(4, "float32")
    assert read(y).tolist() == [1] * 4
    for late in view.download, lambda: x.fill(0), lambda: y.copy_to(x):
        with refused("E1008"):
            late()


def test_memory_behind_a_raw_pointer_outlives_the_launches_sent_before_its_free(host):
    kernels, y = Kernels(host), host.zeros(4, "float32")
    x = host.upload(np.ones(4, "float32"))
    pointer = ga.RawPointer(x.address)
    with paused(host):
        kernels.slow_copy.launch(0, 4, pointer, y, **ONE)
        del x
        host.handle.flush_queue()
        assert host.stats().live_bytes == 32
    assert read(y).tolist() == [1] * 4


def test_a_buffer_still_in_the_queue_cannot_be_used_inline(gpu):
    late = []
    with held(gpu.handle):
        call = gpu.handle.spawn(lambda _: late.pop().download())
        late.append(gpu.zeros(1, "int8"))
    with refused("E1019"):
        call.result()


def test_a_buffer_is_a_sequence_of_its_rows(host):
    first, second = rows = host.upload([[1, 2], [3, 4]])
    assert (read(first).tolist(), read(second).tolist()) == ([1, 2], [3, 4])
    assert [one.item() for one in reversed(rows[1])] == [4, 3]
    assert list(rows[:0]) == []


@pytest.mark.parametrize("batching", [True, False])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 6, 8, 12, 16, 24, 32])
def test_fills_are_exact_at_every_alignment_and_width(device, batching, width):
    gpu, pattern = ga.open(device, batching=batching), np.arange(1, width + 1, dtype="uint8")
    cases = [(start, count) for start in range(17) for count in (0, 1, 16, 259)]
    model = np.zeros((len(cases), 32 + 272 * width), "uint8")
    rows = gpu.upload(model)
    with held(gpu.handle):
        for index, (start, count) in enumerate(cases):
            part = np.s_[index, start : start + count * width]
            rows[part].view(f"V{width}").fill(np.void(pattern.tobytes()))
            model[part] = np.tile(pattern, count)
    np.testing.assert_array_equal(read(rows), model)


@pytest.mark.parametrize("batching", [True, False])
def test_copies_are_exact_at_every_alignment(device, batching):
    gpu, data = ga.open(device, batching=batching), np.random.default_rng(0).bytes(4200)
    data, starts = np.frombuffer(data, "uint8"), (0, 1, 2, 4, 8, 16)
    cases = [(a, b, n) for a in starts for b in starts for n in (1, 2, 12, 24, 48, 4112)]
    model = np.zeros((len(cases), len(data)), "uint8")
    source, copied, written = gpu.upload(data), gpu.upload(model), gpu.upload(model)
    downloads = []
    with held(gpu.handle):
        for index, (start, to, count) in enumerate(cases):
            part, place = np.s_[start : start + count], np.s_[index, to : to + count]
            source[part].copy_to(copied[place])
            written[place].write(data[part])
            downloads.append((source[part].download(), data[part]))
            model[place] = data[part]
    np.testing.assert_array_equal(read(copied), model)
    np.testing.assert_array_equal(read(written), model)
    assert all(np.array_equal(call.result(), expected) for call, expected in downloads)


def test_a_variable_takes_a_plain_number(gpu):
    module = gpu.compile("__constant__ float dt; __device__ int n;")
    dt, n = module.variable("dt"), module.variable("n")
    dt.write(0.5)
    ga.ops.write(n, 3).sync()
    assert (dt.item(), n.item()) == (0.5, 3)
    for code, buffer, wrong in ("E1004", n, 0.5), ("E1002", n, 2**31), ("E1002", dt, 1e300):
        with refused(code):
            buffer.write(wrong)
    with refused("E1021"):
        gpu.zeros(2, "float32").write(0.5)
