"""A batch's rows outlast the memory that the next batch reuses, however they were made from it."""

import numpy as np
import pytest

import gpuactors as ga
from support import GPU, PATIENCE

pytestmark = pytest.mark.frameworks

ROUTES = {
    "detach": lambda out: out.detach(),
    "slice": lambda out: out[:2],
    "slice of detach": lambda out: out.detach()[:2],
    "data": lambda out: out.data,
    "numpy": lambda out: out.numpy(),
    "numpy of slice": lambda out: out[:2].numpy(),
    "slice of numpy": lambda out: out.numpy()[:2],
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def echoed(make_rows, device="test:0"):
    class Echo(ga.DeviceService):
        @ga.batched(2, max_wait=PATIENCE)
        def echo(self, items):
            return make_rows(items)

    with ga.DeviceHandle(Echo, device) as handle:
        rows = ga.join_all([handle.spawn(Echo.echo, n) for n in range(4)]).result(PATIENCE)
    assert [int(row[0]) for row in rows] == [0, 1, 2, 3]
    return rows


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("as_list", [False, True], ids=["whole", "list"])
@pytest.mark.parametrize("inference", [False, True], ids=["plain", "inference"])
@pytest.mark.parametrize("is_kept", [False, True], ids=["new", "kept"])
def test_a_tensors_rows_are_copied_only_if_it_is_kept(torch, route, as_list, inference, is_kept):
    with torch.inference_mode(inference):
        kept, made = torch.zeros(2, 1), []

    @torch.inference_mode(inference)
    def make_rows(items):
        out = kept if is_kept else torch.zeros(2, 1)
        out[:, 0] = torch.tensor(items)
        made.append(out.data_ptr())
        return list(route(out)) if as_list else route(out)

    assert (np.asarray(echoed(make_rows)[0]).ctypes.data != made[0]) == is_kept


@pytest.mark.parametrize("borrow", ["from_numpy", "from_dlpack", "numpy"])
def test_rows_over_another_librarys_memory_are_copied(torch, borrow):
    kept = np.zeros((2, 1))

    def make_rows(items):
        kept[:, 0] = items
        return np.from_dlpack(kept) if borrow == "numpy" else getattr(torch, borrow)(kept)

    assert not np.shares_memory(np.asarray(echoed(make_rows)[0]), kept)


def test_sparse_tensors_are_rows_too(torch):
    rows = echoed(lambda items: [torch.tensor([n]).to_sparse() for n in items])
    assert rows[0].is_sparse


def test_a_direct_call_works_inside_a_transform(torch):
    square = ga.batched(1)(lambda _, items: torch.stack(items) ** 2)
    assert torch.func.grad(lambda x: square(None, x))(torch.tensor(3.0)) == 6
    assert torch.vmap(lambda x: square(None, x))(torch.arange(3)).tolist() == [0, 1, 4]


def test_a_view_that_is_in_every_row_is_copied_once(torch):
    kept = torch.zeros(4)

    def make_rows(items):
        view = kept[:2]
        return [(item, view) for item in items]

    first, second, *_ = echoed(make_rows)
    assert first[1] is second[1]
    assert first[1].data_ptr() != kept.data_ptr()


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_rows_over_a_kept_buffer_are_copied(library):
    arrays = pytest.importorskip(library)
    with ga.open(GPU) as gpu:
        kept = gpu.zeros((2, 1), "int32")

        def make_rows(items):
            kept.write(np.array(items, "int32")[:, None])
            return arrays.from_dlpack(kept)

        assert int(echoed(make_rows)[0][0]) == 0
