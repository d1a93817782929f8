"""Real models as graphs, and graphs among other services, jobs and libraries."""

import copy
import gc
import runpy
import threading
from pathlib import Path

import pytest

import gpuactors as ga
from common_kernels import SOURCE
from support import GPU, PATIENCE, run_python

torch = pytest.importorskip("torch")
nn, same = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.frameworks
ON_A_CARD = pytest.mark.gpu, pytest.mark.hardware
anywhere = pytest.mark.parametrize("device", ["host:0", pytest.param(GPU, marks=ON_A_CARD)])


def on_a_card(test):
    return ON_A_CARD[0](ON_A_CARD[1](test))


def draws(where, seed, wrap, meet=lambda: None):
    """Numbers from before, inside and between the calls of a function, and from a saved state."""
    torch.manual_seed(seed)
    meet()
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).to(where)
    forward, found = wrap(torch.no_grad()(model.forward)), []
    for _ in range(6):
        meet()
        found.append(forward(torch.randn(4, 8, device=where)))
    with torch.random.fork_rng([] if where == "cpu" else [where]):
        meet()
        found.append(torch.rand(4, 8, device=where))
    found.append(torch.rand(4, 8, device=where))
    return torch.stack(found).tolist()


@anywhere
@pytest.mark.parametrize("place", ["jobs", "services"])
def test_each_that_seeds_gets_the_numbers_that_it_gets_alone(device, place):
    where, meet = device.replace("host:0", "cpu"), threading.Barrier(4, timeout=PATIENCE).wait
    alone = [draws(where, seed, lambda function: function) for seed in range(4)]

    def work(_, seed):
        return draws(where, seed, ga.graphed, meet)

    if place == "jobs":
        with ga.Pool(device, jobs_per_device=4) as pool:
            assert list(pool.map(work, range(4))) == alone
    else:
        handles = [ga.DeviceHandle(ga.GpuService, device, name=n, runner="own") for n in "abcd"]
        assert ga.join_all([h.spawn(work, n) for n, h in enumerate(handles)]).result() == alone


def test_services_keep_their_own_numbers_in_a_fork_too():
    code = """
        import os, torch, gpuactors as ga
        def keeps_its_numbers(tag):
            handles = [ga.DeviceHandle(ga.DeviceService, "host:0", name=tag + n) for n in "ab"]
            for seed, handle in enumerate(handles):
                handle.submit_blocking(lambda _: torch.manual_seed(seed) and None)
            alone = torch.rand(1, generator=torch.Generator().manual_seed(0))
            print(bool(handles[0].submit_blocking(lambda _: torch.rand(1)) == alone), flush=True)
        keeps_its_numbers("parent")
        if not os.fork():
            keeps_its_numbers("child")
            os._exit(0)
        os.wait()
    """
    assert run_python(code).stdout == "True\nTrue\n"


def test_jobs_that_do_not_seed_do_not_repeat_each_other():
    with ga.Pool("host:0", jobs_per_device=2) as pool:
        pool.spawn(lambda _: torch.manual_seed(0) and None).result()
        assert len(set(pool.map(lambda *_: torch.rand(2).sum().item(), range(8)))) == 8


@anywhere
def test_the_example_trains_each_as_it_would_alone(device, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "eight_trainings.py"))
    example["main"](device)
    assert "the same losses alone: True" in capsys.readouterr().out


@on_a_card
def test_captures_fail_no_neighbour():
    stop, weight = threading.Event(), torch.ones(64, 64, device=GPU)

    def neighbour(_, act):
        while not stop.is_set():
            act()

    acts = (
        lambda: torch.rand(8, device=GPU).sum().item(),
        torch.cuda.synchronize,
        lambda: (torch.empty(1 << 24, device=GPU), torch.cuda.empty_cache()),
        lambda: torch.ones(1 << 10).pin_memory().to(GPU, non_blocking=True),
        lambda: (weight.clone().requires_grad_() @ weight).sum().backward(),
    )
    with ga.Pool(GPU, jobs_per_device=len(acts)) as pool:
        calls = [pool.spawn(neighbour, act) for act in acts]
        try:
            forward = ga.graphed(lambda x: nn.functional.dropout(x @ weight, 1e-9))
            for rows in [*range(1, 20)] * 3:
                assert forward(torch.ones(rows, 64, device=GPU)).mean().item() == 64
        finally:
            stop.set()
        ga.join_all(calls).result()


@on_a_card
@pytest.mark.parametrize(
    "act",
    [
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x + torch.ones(4).to(x.device),
        lambda x: x + torch.tensor([1.0], device=x.device),
        lambda x: x * torch.rand(()),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().synchronize(),
        lambda x: torch.manual_seed(0) and None,
    ],
)
def test_a_failed_capture_leaves_the_function_and_the_process_whole(act):
    x = torch.ones(4, device=GPU)
    graphed = ga.graphed(lambda x, acts: act(x) if acts else x + torch.rand_like(x))
    graphed(x, True)
    with pytest.raises(ga.Error, match=r"line \d+: lambda x: "):
        graphed(x, True)
    assert len({graphed(x, False).sum().item() for _ in range(4)}) == 4
    del graphed
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.ones(1).pin_memory().to(GPU).item() == 1


@on_a_card
def test_graphs_share_their_memory_and_give_it_back():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(GPU) >> 20

    x = torch.ones(16 << 20, device=GPU)
    before, graphed = reserved(), ga.graphed(lambda x: x * 2 + 1)
    for missing in [*range(20)] * 3:
        assert graphed(x[missing:])[-1].item() == 3
    assert reserved() - before < 5 * 64
    del graphed
    assert reserved() - before <= 4


@on_a_card
def test_each_stream_has_its_order_and_its_scratch():
    weight = torch.eye(512, device=GPU)
    graphed, found = ga.graphed(lambda x: x @ weight @ weight), []
    torch.cuda.synchronize()
    for value, stream in enumerate([torch.cuda.Stream(GPU) for _ in range(3)] * 20):
        with torch.cuda.stream(stream):
            found.append(graphed(torch.full((512, 512), float(value), device=GPU)).mean())
    torch.cuda.synchronize()
    assert torch.stack(found).tolist() == list(range(60))


@on_a_card
def test_our_launches_are_replayed_in_order_with_their_buffers():
    gpu = ga.open(GPU)
    add, buffer = gpu.compile(SOURCE).kernel("add"), gpu.zeros(4, "int32")

    def function(x):
        add.launch(4, 1, x, grid=1, block=32)
        add.launch(4, 2, buffer, grid=1, block=32)
        return x * 2

    graphed, x = ga.graphed(function), torch.zeros(4, dtype=torch.int32, device=GPU)
    for turn in range(1, 9):
        buffer.fill(turn)
        assert graphed(x).tolist() == [2 * turn] * 4
        assert buffer.download().result().tolist() == [turn + 2] * 4
    buffer.free()
    with pytest.raises(ga.LaunchError, match="freed"):
        graphed(x)


@on_a_card
def test_bert_answers_with_its_own_class_and_trains_with_the_eager_dropout():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    )
    model = transformers.BertForSequenceClassification(config).to(GPU).eval()
    batches = [torch.randint(1, 99, (1 + i % 4, 16), device=GPU) for i in range(16)]
    for ids in batches:
        ids[:, -3:] = 0
    graphed = ga.graphed(model, pad_rows=True)
    with torch.inference_mode():
        for ids in batches:
            given = {"input_ids": ids, "attention_mask": ids != 0, "output_hidden_states": True}
            found, wanted = graphed(**given), model(**given)
            assert type(found) is type(wanted)
            same((found.logits, found[1]), (wanted.logits, wanted[1]), atol=1e-4, rtol=1e-4)

    def losses(wrap):
        own = copy.deepcopy(model).train()
        optimiser = torch.optim.AdamW(own.parameters(), 1e-4)

        def step(ids):
            loss = own(input_ids=ids, attention_mask=ids != 0, labels=ids[:, 0] % 2).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        torch.manual_seed(0)
        return list(map(wrap(step), batches * 2))

    same(losses(ga.graphed), losses(lambda step: step), atol=1e-3, rtol=1e-3)


@on_a_card
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_recurrent_model_trains_with_a_scaled_loss(is_mixed):
    x = torch.randn(5, 3, 8, device=GPU)

    def losses(wrap):
        torch.manual_seed(0)
        model, scaler = nn.LSTM(8, 8, 2).to(GPU), torch.amp.GradScaler(init_scale=16)
        optimiser = torch.optim.Adam(model.parameters(), 0.01, fused=True)

        def step(x):
            optimiser.zero_grad()
            with torch.autocast("cuda", enabled=is_mixed):
                loss = model(x)[0].float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            return loss.detach()

        return list(map(wrap(step), [x] * 8))

    same(losses(ga.graphed), losses(lambda step: step), atol=1e-2, rtol=1e-2)
