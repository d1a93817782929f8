"""A PyTorch model in a supervised child."""

import os

import pytest

import gpuactors as ga

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks


class Table(ga.GpuService):
    def __init__(self, device_id):
        self.where = "cpu" if device_id.backend == "host" else str(device_id)
        self.rows = torch.arange(10.0, device=self.where).reshape(5, 2)

    def around_call(self):
        return torch.inference_mode()

    def pick(self, index):
        """On a GPU, an index out of range trips an assert in PyTorch's kernel."""
        return torch.nn.functional.embedding(torch.tensor([index], device=self.where), self.rows)

    def look_up(self, index):
        return self.pick(index).cpu()

    def forget(self, index):
        self.pick(index)


def test_tensors_cross_and_calls_are_wrapped(device):
    with ga.supervise(Table, device) as table:
        assert table.submit_blocking(Table.look_up, 1).tolist() == [[2, 3]]
        assert table.submit_blocking(lambda _: torch.is_inference_mode_enabled())
        large = torch.rand(1 << 20)
        assert torch.equal(table.submit_blocking(lambda _, x: x + 1, large), large + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [Table.look_up, Table.forget], ids=["seen by torch", "unseen"])
def test_good_bad_good_with_a_device_assert(bad):
    with ga.supervise(Table, "cuda:0") as table:
        first = table.submit_blocking(lambda _: os.getpid())
        assert table.submit_blocking(Table.look_up, 1).tolist() == [[2, 3]]
        with pytest.raises(TypeError, match="in GPU memory"):
            table.submit_blocking(Table.pick, 1)
        with pytest.raises(ga.DeviceFaultError):
            table.submit_blocking(bad, 99)
        assert table.submit_blocking(Table.look_up, 2).tolist() == [[4, 5]]
        assert table.submit_blocking(lambda _: os.getpid()) != first
