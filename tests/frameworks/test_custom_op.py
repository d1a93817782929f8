"""examples/torch_custom_op.py has PyTorch's own gradients, and its use of memory, in every mode."""

import contextlib
import functools
import runpy

import pytest

import gpuactors as ga
from common_kernels import MILLISECOND, ONE, Kernels
from support import PATIENCE, ROOT

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning:torch",
        "ignore::UserWarning:torch",
        "ignore:Attempting to run cuBLAS, but there was no current CUDA context",
    ),
]
torch = pytest.importorskip("torch")


@functools.cache  # An op is registered once.
def load_example():
    return runpy.run_path(str(ROOT / "examples" / "torch_custom_op.py"))


@pytest.fixture
def example():
    load_example()["module_on"].cache_clear()  # Each test's devices are shut down.
    return load_example()


class Model:
    def __init__(self, example, device):
        torch.manual_seed(0)
        place = "cpu" if device == "host:0" else device
        self.swiglu, self.reference = example["swiglu"], example["reference"]
        self.x = torch.randn(37, 24, device=place)
        self.weights = [(torch.randn(24, 48, device=place) / 4).requires_grad_() for _ in range(3)]

    def layer(self, x, weight, op=None):
        return x + (op or self.swiglu)(*(x @ weight).chunk(2, dim=1)).tanh()

    def gradients(self, layer=None):
        loss = functools.reduce(layer or self.layer, self.weights, self.x).square().mean()
        return torch.autograd.grad(loss, self.weights)

    def check(self, gradients):
        """Several times, with new inputs: graphs are recorded only after a run or two."""
        for _ in range(4):
            self.x.normal_()
            found = [gradient.clone() for gradient in gradients()]
            wanted = self.gradients(functools.partial(self.layer, op=self.reference))
            torch.testing.assert_close(found, list(wanted), rtol=1e-4, atol=1e-5)


@pytest.fixture
def model(example, device):
    return Model(example, device)


def test_eagerly(example, model):
    model.check(model.gradients)
    example["main"](str(model.x.device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed(model, reentrant):
    from torch.utils.checkpoint import checkpoint

    def gradients():
        layer = functools.partial(checkpoint, model.layer, use_reentrant=reentrant)
        for weight in model.weights:
            weight.grad = None
        functools.reduce(layer, model.weights, model.x).square().mean().backward()
        return [weight.grad for weight in model.weights]

    model.check(gradients)


@pytest.mark.parametrize("service", [ga.GpuService, ga.DeviceService])
def test_inside_a_service(model, device, kind, service):
    ga.open(device, kind=kind)
    handle = ga.DeviceHandle(service, ga.open(device).device_id)
    model.check(lambda: handle.spawn(lambda _: model.gradients()).result(PATIENCE))


def test_compiled(model):
    layer = torch.compile(model.layer, backend="aot_eager", fullgraph=True)
    model.check(lambda: model.gradients(layer))


@pytest.mark.gpu
def test_captured(example):
    model, graph, side = Model(example, "cuda:0"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model.gradients()
    with torch.cuda.graph(graph):
        found = model.gradients()
    model.check(lambda: (graph.replay(), found)[1])


@pytest.mark.gpu
@pytest.mark.parametrize("registered", [True, False], ids=["as an op", "at a graph break"])
def test_compiled_into_graphs(example, registered):
    class Plain(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            return example["run"]("forward", [gate, up], 1)[0]

        @staticmethod
        def backward(ctx, grad):
            return tuple(example["run"]("backward", [grad, *ctx.saved_tensors], 2))

    model = Model(example, "cuda:0")
    model.swiglu = model.swiglu if registered else torch.compiler.disable(Plain.apply)
    layer = torch.compile(model.layer, mode="reduce-overhead", fullgraph=registered)

    def gradients():
        torch.compiler.cudagraph_mark_step_begin()
        return model.gradients(layer)

    try:
        model.check(gradients)
    finally:
        torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize("service", [ga.GpuService, ga.DeviceService])
def test_a_backward_pass_in_a_call_may_use_buffers(service):
    gpu = ga.open(0)
    saxpy, calls = Kernels(gpu).saxpy, gpu.zeros(4, "float32")

    def count(grad):
        (ones := gpu.empty(4, "float32")).fill(1)
        saxpy.launch(4, 1.0, ones, calls, **ONE)
        saxpy.launch(4, 1.0, calls, doubled := grad.clone(), **ONE)
        assert calls[0].item() == 1
        return doubled

    def step(_):
        (x := torch.ones(4, device="cuda", requires_grad=True)).register_hook(count)
        (x * 1).sum().backward()
        return x.grad.tolist()

    assert ga.DeviceHandle(service, gpu.device_id).spawn(step).result(PATIENCE) == [2] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["default stream", "side stream", "service"])
def test_launches_hold_no_more_memory_than_pytorchs_own_operations(where):
    slow_copy, size = Kernels(ga.open(0)).slow_copy, 1 << 20
    # A process's first tensor is read by Python, and let go on another thread a moment later.
    slow_copy.launch(0, 4, *torch.ones(2, 4, device="cuda"), **ONE).result()

    def peak(_=None):
        x = torch.ones(size // 4, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for _ in range(20):
            slow_copy.launch(MILLISECOND, 4, x, x := torch.empty_like(x), **ONE)
        assert x[0] == 1
        return torch.cuda.max_memory_allocated() - before

    with torch.cuda.stream(torch.cuda.Stream() if where == "side stream" else None):
        in_call = functools.partial(ga.DeviceHandle(ga.GpuService, 0).submit_blocking, peak)
        assert (in_call if where == "service" else peak)() == size


@pytest.mark.gpu
@pytest.mark.parametrize("made_on_default", [True, False])
@pytest.mark.parametrize("owner", ["torch", "cupy", "cupy, in a tensor"])
def test_an_array_from_another_stream_is_not_reused_too_soon(owner, made_on_default):
    cupy, slow_copy = pytest.importorskip("cupy"), Kernels(ga.open(0)).slow_copy
    if owner == "cupy" and not made_on_default:
        pytest.skip("CuPy's pool does not say which stream an array came from")
    side, out = torch.cuda.Stream(), torch.zeros(4, device="cuda")

    @contextlib.contextmanager
    def on(default):
        stream = cupy.cuda.Stream.null if default else cupy.cuda.Stream.from_external(side)
        with torch.cuda.stream(None if default else side), stream:
            yield

    def full(value):
        with on(made_on_default):
            if owner == "torch":
                return torch.full((4,), value, device="cuda")
            array = cupy.full(4, value, "float32")
            return array if owner == "cupy" else torch.from_dlpack(array)

    for _ in range(3):
        x = full(1.0)
        torch.cuda.synchronize()
        with on(not made_on_default):
            call = slow_copy.launch(5 * MILLISECOND, 4, x, out, **ONE)
        del x
        full(2.0)
        call.result()
        assert out.tolist() == [1] * 4
