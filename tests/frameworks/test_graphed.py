"""A graphed function gives what the function gives. Without a GPU, graphs are imitated."""

import collections
import copy
import dataclasses
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuactors as ga
from support import GPU

torch = pytest.importorskip("torch")
nn, same = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.frameworks
ENOUGH = 6  # Calls, after which any steady function is replayed.


@pytest.fixture(
    autouse=True, params=["cpu", pytest.param(GPU, marks=[pytest.mark.gpu, pytest.mark.hardware])]
)
def where(request, monkeypatch):
    if request.param == "cpu":
        from emulated_graphs import emulate

        emulate(monkeypatch)
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def rand(where):
    return lambda *shape: torch.randn(shape).to(where)


@pytest.fixture
def model(where):
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2)
    return nn.Sequential(*layers).to(where)


class Counted:
    """A graphed function that tells how often its Python ran."""

    def __init__(self, function, **options):
        self.runs = 0

        def counting(*args, **kwargs):
            self.runs += 1
            return function(*args, **kwargs)

        self.function, self.graphed = function, ga.graphed(counting, **options)

    def check(self, *args, **kwargs):
        """Its results are the function's, and in the end come from a graph."""
        for _ in range(ENOUGH):
            runs = self.runs
            same(self.graphed(*args, **kwargs), self.function(*args, **kwargs))
        assert self.runs == runs


def test_each_call_has_its_effects_once_and_its_results_are_kept(rand):
    total, inputs = rand(3).zero_(), [rand(3) for _ in range(8)]
    add = Counted(lambda x: total.add_(x) * 2)
    results = [add.graphed(x) for x in inputs]
    same(torch.stack(results), torch.stack(inputs).cumsum(0) * 2)
    assert add.runs == 2


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Batch:
    values: object
    scale: float


def test_tensors_may_be_nested_and_plain_arguments_count(rand):
    def function(batch, *, more):
        product = batch.values * batch.scale
        return Batch({"a": [product, Pair(product, more[0].max(0))], "b": more[1]}, 1.5)

    graphed = ga.graphed(function)
    for scale in [2, 2.0, -0.0, 0.0, 3] * 3:
        batch, more = Batch(rand(3), scale), (rand(2, 2), rand(1))
        found, wanted = graphed(batch, more=more), function(batch, more=more)
        same(found.values, wanted.values)
        product, pair = found.values["a"]
        assert product.signbit().equal(wanted.values["a"][0].signbit())
        assert (pair.left is product, found.values["b"] is more[1], found.scale) == (
            True,
            True,
            1.5,
        )
        same(pair.right.indices, wanted.values["a"][1].right.indices)


def test_a_result_that_is_the_functions_state_is_kept_too(rand, monkeypatch):
    monkeypatch.setattr("gpuactors.services.frameworks._graphs._function._MAX_CREDIT", 40)
    total = rand(8).zero_()
    graphed = ga.graphed(lambda n: total.add_(1)[:n])
    results = [graphed(n) for n in [1, 1, 1, *range(2, 9)]]
    assert [result[0].item() for result in results] == list(range(1, 11))


@pytest.mark.parametrize("pad_rows", [False, True])
def test_what_it_puts_into_an_argument_arrives(rand, pad_rows):
    def function(features, *, batch):
        features.update(doubled=features.pop("x") * 2)
        batch.values = batch.values + 1
        return features["doubled"] + 1

    counted = Counted(function, pad_rows=pad_rows)
    for _ in range(ENOUGH):
        features, batch = {"x": (x := rand(3))}, Batch(y := rand(3), 1.0)
        found = counted.graphed(features, batch=batch)
        same((found, features, batch.values), (x * 2 + 1, {"doubled": x * 2}, y + 1))
    assert counted.runs == 2 + pad_rows


def test_a_method_may_be_overridden_and_its_instance_copied(rand):
    class Base:
        shift = None

        @ga.graphed
        def forward(self, x):
            return x + self.shift

    class Derived(Base):
        def forward(self, x):
            return super().forward(x) * 2

    one, x = Derived(), rand(3)
    for _ in range(2):
        one, one.shift = copy.copy(one), rand(3)
        same([one.forward(x) for _ in range(ENOUGH)], [(x + one.shift) * 2] * ENOUGH)


@torch.no_grad()
def test_an_attribute_that_hides_its_classs_default_is_noticed(rand):
    class Masked(nn.Module):
        mask = None

        def forward(self, x):
            return x * 2 if self.mask is None else x * self.mask

    forward, x = Counted(masked := Masked()), rand(3)
    forward.check(x)
    masked.mask = rand(3)
    forward.check(x)


def test_a_later_hook_on_a_gradient_is_noticed(rand):
    weight, x = rand(3).requires_grad_(), rand(3)
    gradient = Counted(lambda x: torch.autograd.grad((weight * x).sum(), weight))
    for _ in range(3):
        gradient.check(x)
        weight.register_hook(lambda grad: grad * 2)


def test_graphs_start_afresh_when_their_memory_is_fragmented(rand, monkeypatch):
    from gpuactors.services.frameworks._graphs import _stream

    double = Counted(lambda x: x * 2)
    double.check(rand(1))
    with monkeypatch.context() as patch:
        patch.setattr(_stream.CaptureStream, "is_fragmented", lambda _: True)
        double.check(rand(2))
    assert len(double.graphed._recent) == 1
    double.check(rand(1))


def test_a_tensor_that_takes_the_place_of_none_is_noticed(rand):
    bias, x = None, rand(3)
    add = Counted(lambda x: x + 1 if bias is None else x + bias)
    add.check(x)
    bias = rand(3)
    add.check(x)


@pytest.mark.parametrize("kind", [torch.Tensor, nn.Parameter, type("Own", (torch.Tensor,), {})])
@torch.no_grad()
def test_other_memory_under_the_same_tensor_is_noticed(rand, kind):
    whole, x = rand(8), rand(4)
    shift = whole[:4].as_subclass(kind)
    add = Counted(lambda x: (x + shift).as_subclass(torch.Tensor))
    for memory in whole[:4], whole[4:], rand(4):
        shift.data = memory
        add.check(x)


def test_layouts_and_dtypes_count(rand):
    double = Counted(lambda x: x * 2)
    for x in rand(4, 4), rand(4, 4).T, rand(4, 8)[:, ::2], rand(4).expand(4, 4), rand(4, 4).int():
        double.check(x)
    double.check(rand())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("pad_rows", [False, True])
def test_an_argument_that_it_changes_is_changed(rand, mode, pad_rows):
    graphed = ga.graphed(lambda x, y: x.add_(y) * 2, pad_rows=pad_rows)
    with mode():
        for _ in range(ENOUGH):
            x, y = rand(3, 2), rand(3, 2)
            wanted = x + y
            same((graphed(x, y), x), (wanted * 2, wanted))


def test_a_write_shows_through_an_argument_that_shares_the_memory(rand):
    state = rand(4)
    through_view, through_state = (
        Counted(lambda a, b: a.add_(1) + b),
        Counted(lambda x: state.add_(1) + x),
    )
    for _ in range(ENOUGH):
        through_view.graphed(rand(4), rand(4))
        through_state.graphed(rand(4))
    x = rand(4)
    same(through_view.graphed(x, x[:]), x * 2)
    same(through_state.graphed(state), state * 2)


@torch.no_grad()
def test_changed_and_replaced_weights_are_noticed(model, rand, where):
    forward, x = Counted(model.eval()), rand(5, 4)
    for change in (
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: setattr(model[0], "weight", nn.Parameter(rand(8, 4))),
        lambda: setattr(model[0].bias, "data", rand(8)),
        lambda: setattr(model[1], "running_mean", rand(8)),
        lambda: model.__setitem__(2, nn.Tanh()),
        lambda: model.append(nn.Linear(2, 2).to(where).eval()),
        lambda: model.load_state_dict(
            {k: v * 2 for k, v in model.state_dict().items()}, assign=True
        ),
        lambda: model[0].register_forward_hook(lambda _, args, out: out + 1),
    ):
        change()
        forward.check(x)


global_model = None


@torch.no_grad()
def test_a_rebound_attribute_variable_or_global_is_noticed(rand, where):
    class Owner:
        def helper(self, x):
            return self.models["a"](x) + self.shift

        @ga.graphed
        def forward(self, x):
            return self.helper(x) * scale + global_model(x)

    global global_model
    owner, x, scale = Owner(), rand(2, 4), rand(4)
    global_model, owner.models, owner.shift = nn.Tanh(), {"a": nn.Linear(4, 4).to(where)}, rand(4)
    for turn in range(5):
        scale = rand(4) if turn == 1 else scale
        owner.shift = rand(4) if turn == 2 else owner.shift
        owner.models["a"] = nn.Linear(4, 4).to(where) if turn == 3 else owner.models["a"]
        global_model = nn.ReLU() if turn == 4 else global_model
        for _ in range(ENOUGH):
            same(owner.forward(x), owner.helper(x) * scale + global_model(x))


@torch.no_grad()
@pytest.mark.parametrize("way", ["entry", "class", "slot", "getattr", "module", "hidden"])
def test_a_tensor_is_followed_wherever_it_is_kept(rand, where, way):
    class Holder:
        pass

    holder, table, batch, x = Holder(), {}, Batch(None, 1.0), rand(4)
    hidden = collections.deque([None], 1)
    linear = lambda _: nn.Linear(4, 4).to(where)  # noqa: E731
    put, function = {
        "entry": (lambda t: table.update(a=t), lambda key: x + table.get(key, 1)),
        "class": (lambda t: setattr(Holder, "shift", t), lambda _: x + Holder.shift),
        "slot": (lambda t: setattr(batch, "values", t), lambda _: x + batch.values),
        "getattr": (lambda t: setattr(holder, "a1", t), lambda k: x + getattr(holder, k + "1")),
        "module": (lambda t: setattr(holder, "a1", linear(t)), lambda k: vars(holder)[k + "1"](x)),
        "hidden": (hidden.append, lambda _: x + hidden[0]),
    }[way]
    counted, old = Counted(function), []
    if way == "entry":
        counted.check("b")
    for _ in range(3):
        put(rand(4))
        counted.check("a")
        old.append((*vars(holder).values(), *vars(Holder).values(), *table.values(), batch.values))


def test_another_threads_gradients_are_left_alone(model, rand):
    weight, x = model.eval()[0].weight, rand(5, 4)

    def forward(x):
        with ThreadPoolExecutor(1) as other:
            other.submit(setattr, weight, "grad", spare.pop()).result()
        return model(x)

    spare, graphed = collections.deque([rand(8, 4), rand(8, 4)]), ga.graphed(forward)
    with torch.no_grad():
        graphed(x), graphed(x)
        weight.grad = own = rand(8, 4)
        graphed(x)
    assert weight.grad is own


def test_the_search_for_what_it_reaches_stays_out_of_libraries(model):
    from gpuactors.services.frameworks._graphs._reach import Reach

    reach = Reach([lambda x: torch.nn.functional.relu(copy.copy(model)(x)) * pytest.approx(1)])
    assert (len(reach._read), len(reach.leaves)) == (1, 6)


@torch.no_grad()
def test_a_model_that_no_name_leads_to_is_watched_too(model, rand):
    hidden = weakref.ref(model.eval())
    forward, x = Counted(lambda x: hidden().forward(x)), rand(5, 4)
    forward.check(x)
    model[0].weight = nn.Parameter(rand(8, 4))
    forward.check(x)


@torch.no_grad()
def test_train_and_eval_each_keep_their_graph(model, rand):
    twin, forward, x = copy.deepcopy(model), Counted(model), rand(5, 4)
    for turn in range(12):
        torch.manual_seed(turn)
        found = [forward.graphed(x) for _ in range(2) if model.train(turn % 2 == 0)]
        torch.manual_seed(turn)
        same(found, [twin.train(turn % 2 == 0)(x) for _ in range(2)])
    same(model.state_dict(), twin.state_dict())
    assert forward.runs == 4


def test_a_function_that_sets_the_mode_still_sets_it(model, rand):
    evaluate, x = ga.graphed(torch.no_grad()(lambda x: model.eval()(x))), rand(5, 4)
    for turn in range(2 * ENOUGH):
        model.train(turn % 3 == 0)
        evaluate(x)
        assert not model.training


def test_grad_and_autocast_modes_count(model, rand, where):
    forward, x = Counted(model.eval()), rand(5, 4)
    for mode in torch.inference_mode, torch.no_grad, torch.enable_grad:
        with mode():
            forward.check(x)
            assert forward.graphed(x).requires_grad == (mode is torch.enable_grad)
    if where != "cpu":
        for dtype in torch.float16, torch.bfloat16, torch.float16:
            with torch.autocast("cuda", dtype):
                forward.check(x)
            model[0].weight.data.mul_(2)


def test_backward_from_outside_is_right_or_refused(model, rand):
    model[3].p, x = 0.0, rand(5, 4)
    twin, graphed = copy.deepcopy(model), ga.graphed(model)
    for _ in range(ENOUGH):
        graphed(x).square().sum().backward()
        twin(x).square().sum().backward()
    same(model[0].weight.grad, twin[0].weight.grad)
    model.eval()
    for _ in range(ENOUGH):
        with pytest.raises(RuntimeError, match=r"Call backward\(\) inside"):
            graphed(x).sum().backward()
        graphed(leaf := rand(5, 4).requires_grad_()).sum().backward()
        assert leaf.grad is not None


OPTIMISERS = {
    "adam": lambda p: torch.optim.Adam(p, 0.01, eps=1e-3),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3, fused=True),
    "sgd": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9),
}


def training_step(model, optimiser):
    def step(x, y):
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        return loss

    return step


@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.parametrize("period", [1, 7, 100])
def test_a_training_step_follows_its_scheduler(model, rand, name, period):
    batches, outcomes = [(rand(6 + i % 2, 4), rand(6 + i % 2, 2)) for i in range(24)], []
    for is_graphed in False, True:
        own = copy.deepcopy(model)
        optimiser = OPTIMISERS[name](own.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimiser, period, 0.8)
        step, losses = Counted(training_step(own, optimiser)), []
        torch.manual_seed(1)
        for x, y in batches:
            losses.append((step.graphed if is_graphed else step.function)(x, y))
            scheduler.step()
        gradients = [parameter.grad for parameter in own.parameters()]
        outcomes.append((losses, own.state_dict(), gradients, optimiser.param_groups[0]["lr"]))
    same(*outcomes, atol=1e-4, rtol=1e-4)
    assert step.runs <= 8


def test_one_call_may_take_several_steps(model, rand):
    batches, outcomes = [(rand(6, 4), rand(6, 2)), (rand(3, 4), rand(3, 2))], []
    for wrap in (lambda step: step), ga.graphed:
        own = copy.deepcopy(model)
        step = training_step(own, OPTIMISERS["fused"](own.parameters()))
        one, both = wrap(step), wrap(lambda batches, step=step: [step(*b) for b in batches])
        torch.manual_seed(1)
        outcomes.append([(one(*batches[0]), both(batches)) for _ in range(ENOUGH)])
    same(*outcomes, atol=1e-4, rtol=1e-4)


def test_a_loaded_checkpoint_and_a_frozen_layer_are_noticed(model, rand):
    x, y, outcomes = rand(6, 4), rand(6, 2), []
    for wrap in (lambda step: step), ga.graphed:
        own = copy.deepcopy(model)
        optimiser = OPTIMISERS["adam"](own.parameters())
        step = wrap(training_step(own, optimiser))
        torch.manual_seed(1)
        own[0].requires_grad_(False)
        for turn in range(5 * ENOUGH):
            if turn == ENOUGH:
                own[0].requires_grad_(True)
            if turn == 2 * ENOUGH:
                saved = copy.deepcopy(optimiser.state_dict())
            if turn == 3 * ENOUGH:
                optimiser.load_state_dict(saved)
            if turn == 4 * ENOUGH:
                optimiser.param_groups[0]["weight_decay"] = 0.5
            step(x, y)
        outcomes.append(own.state_dict())
    same(*outcomes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("keep", [None, lambda grad: grad, torch.Tensor.detach])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_and_a_kept_one_is_not_overwritten(model, rand, set_to_none, keep):
    model[3].p, batches, outcomes = 0.0, [rand(4 + i % 2, 4) for i in range(30)], []
    for is_graphed in False, True:
        own, kept = copy.deepcopy(model), []
        backward = Counted(lambda x, own=own: own(x).square().mean().backward())
        for index, x in enumerate(batches):
            (backward.graphed if is_graphed else backward.function)(x)
            if index % 3 == 2:
                kept.append((keep or torch.clone)(own[0].weight.grad))
                own.zero_grad(set_to_none)
        outcomes.append(kept)
    same(*outcomes)
    assert keep or backward.runs < 16


def test_random_numbers_are_the_eager_ones(rand, where):
    generator, x = torch.Generator(torch.device(where).type), rand(50)
    draw = Counted(lambda x: (torch.rand_like(x), x.clone().normal_(generator=generator)))
    found = []
    for function in draw.function, draw.graphed:
        torch.manual_seed(3), generator.manual_seed(4)
        found.append([(function(x), torch.rand_like(x)) for _ in range(ENOUGH)])
    same(*found, atol=0, rtol=0)
    assert draw.runs == 2
    for _ in range(ENOUGH):
        generator = torch.Generator(where).manual_seed(4)
        same(draw.graphed(x)[1], found[0][0][0][1])


@torch.inference_mode()
def test_a_few_padded_graphs_serve_every_size(rand, where):
    table = nn.Embedding(10, 4).to(where)
    embed = Counted(lambda ids, shift, by: table(ids - 1) * by + shift, pad_rows=True)
    shift, by = rand(1, 1, 4), rand()
    batches = [torch.randint(1, 11, (rows, 3)).to(where) for rows in [*range(70), *range(70)]]
    found = [embed.graphed(ids, shift, by) for ids in batches]
    same(found, [embed.function(ids, shift, by) for ids in batches])
    assert embed.runs == 2 * 12 + 1


def test_padding_refuses_what_has_no_rows(rand):
    with pytest.raises(ValueError, match=r"same number of rows, and these have \[3, 4\]"):
        ga.graphed(torch.matmul, pad_rows=True)(rand(3, 4), rand(4, 4))
    with pytest.raises(ValueError, match=r"has the shape \(\)"):
        ga.graphed(torch.sum, pad_rows=True)(rand(4, 4))
    transpose = ga.graphed(lambda x: x.T * 1, pad_rows=True)
    for _ in range(ENOUGH):
        transpose(rand(4, 4))
    with pytest.raises(ValueError, match=r"has the shape \(4, 3\)"):
        transpose(rand(3, 4))


def test_more_shapes_than_it_keeps_are_right_and_seldom_captured(rand, monkeypatch):
    from gpuactors.services.frameworks._graphs import _function, _graph

    monkeypatch.setattr(_function, "MAX_GRAPHS", 4)
    monkeypatch.setattr(_function, "_MAX_CREDIT", 20 * _function._CALLS_PER_TRY)
    made, capture = [], _graph.Graph.capture
    monkeypatch.setattr(
        _graph.Graph, "capture", lambda *args: made.append(weakref.ref(args[0])) or capture(*args)
    )
    weight = rand(4, 4)
    graphed, inputs = ga.graphed(lambda x: x @ weight), [rand(1 + i % 9, 4) for i in range(300)]
    same([graphed(x) for x in inputs], [x @ weight for x in inputs])
    assert sum(graph() is not None for graph in made) == 4 < len(made) < 40


def test_many_threads_may_share_one(model, rand):
    graphed, inputs = (
        ga.graphed(model.eval(), pad_rows=True),
        [rand(1 + i % 7, 4) for i in range(200)],
    )
    with ThreadPoolExecutor(8) as threads, torch.no_grad():
        found = list(threads.map(torch.no_grad()(lambda x: graphed(x)), inputs))
        same(found, [model(x) for x in inputs])


@pytest.mark.parametrize("line", ["x.sum().item()", "x.nonzero()"])
def test_what_cannot_be_captured_raises_with_its_line_and_harms_nothing(rand, line):
    total, x = rand(3).zero_(), rand(3)

    def function(x):
        total.add_(1).add_(torch.rand_like(x), alpha=0)
        if "item" in line:
            return x.sum().item()
        return x.nonzero()

    graphed = ga.graphed(function)
    graphed(x)
    for _ in range(2):
        with pytest.raises(ga.Error, match=r"test_graphed.py, line \d+") as caught:
            graphed(x)
        assert str(caught.value).endswith(line)
    assert total.tolist() == [1, 1, 1]
    assert torch.rand_like(x).max() < 1
    Counted(lambda x: x * 2).check(x)


def test_state_that_a_replay_would_not_advance_is_refused(model, rand):
    state, x, y = {"h": rand(4)}, rand(6, 4), rand(6, 2)
    optimiser, history = OPTIMISERS["sgd"](model.parameters()), []
    scheduler, step = (
        torch.optim.lr_scheduler.StepLR(optimiser, 50),
        training_step(model, optimiser),
    )
    for function, words in (
        (lambda: state.update(h=state["h"] + 1), r"keeps a tensor(?s:.*)state.update"),
        (lambda: history.append(x * 2), r"keeps a tensor(?s:.*)history.append"),
        (lambda: (step(x, y), scheduler.step()), "Step the scheduler outside"),
    ):
        graphed = ga.graphed(function)
        for _ in range(3):
            graphed()
        with pytest.raises(ga.Error, match=words):
            graphed()
    same(history, [x * 2] * 3)
    assert scheduler.last_epoch == 3


@torch.no_grad()
def test_replaced_weights_and_a_dropped_function_are_let_go(model, rand):
    forward, old = ga.graphed(model.eval()), weakref.ref(model[0].weight)
    for rows in [2, 3] * ENOUGH:
        forward(rand(rows, 4))
    model[0].weight = nn.Parameter(rand(8, 4))
    forward(rand(2, 4))
    gc.collect()
    assert old() is None


@torch.no_grad()
def test_it_nests_and_pickles(model, rand):
    inner, x = ga.graphed(model.eval()), rand(5, 4)
    outer = Counted(lambda x: inner(x) + 1)
    outer.check(x)
    model[0].weight = nn.Parameter(rand(8, 4))
    outer.check(x)
    same(pickle.loads(pickle.dumps(inner))(x), model(x))


def test_bad_arguments_are_refused(rand):
    with pytest.raises(TypeError, match="a model or a function"):
        ga.graphed("model")
    with pytest.raises(TypeError, match="True or False"):
        ga.graphed(len, pad_rows=32)
    with pytest.raises(TypeError, match="cannot take or return a bytearray"):
        ga.graphed(lambda x, _: x)(rand(1), bytearray())
