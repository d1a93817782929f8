"""PyTorch's current stream is read and switched by private functions, which may change."""

import importlib.util
import re
from pathlib import Path

import pytest

import gpuactors as ga
from support import GPU

pytestmark = pytest.mark.frameworks


def test_pytorch_declares_the_private_functions_as_they_are_called():
    """A build for the CPU lacks them, but its stubs have them."""
    if (spec := importlib.util.find_spec("torch")) is None:
        pytest.skip("needs PyTorch")
    stubs = Path(spec.origin).with_name("_C").joinpath("__init__.pyi").read_text()

    def parameters(name):
        return re.findall(r"(\w+):", re.search(rf"def {name}\((.*?)\)", stubs, re.DOTALL)[1])

    assert parameters("_cuda_setStream") == ["stream_id", "device_index", "device_type"]
    assert parameters("_cuda_getCurrentStream") == ["device"]
    assert parameters("_cuda_getCurrentRawStream") == ["device"]
    assert parameters("_has_Standard_Deleter") == ["storage_ptr"]
    assert parameters("_storage_Use_Count") == ["storage_ptr"]
    trees = Path(spec.origin).with_name("_inductor").joinpath("cudagraph_trees.py").read_text()
    assert '_stash_obj_in_tls("tree_manager_containers"' in trees
    assert "self.tree_manager = " in trees
    source = Path(spec.origin).with_name("cuda").joinpath("__init__.py").read_text()
    assert "\n_initialized = False" in source


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_call_has_its_services_stream_and_then_puts_back_the_callers():
    torch = pytest.importorskip("torch")
    handle = ga.DeviceHandle(ga.GpuService, GPU, kind="mutex")
    with torch.cuda.stream(outer := torch.cuda.Stream(GPU)):
        inside, own = handle.submit_blocking(lambda s: (torch.cuda.current_stream(), s.stream))
        assert (inside.cuda_stream, torch.cuda.current_stream()) == (int(own), outer)
