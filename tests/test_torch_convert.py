"""graphconv.torch.convert: what it keeps, what it chooses, and that cached weights are never stale."""

import copy
import gc
import io
import pickle
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import graphconv as gcv
import graphconv.torch as gct
from graphconv.torch import caches, choosing, modules, timing
from tests.torch_cases import assert_close, kinds_of, strict_and_fresh  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def small_model():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Dropout(0.1), nn.ReLU(),
        nn.Conv2d(8, 8, 1), nn.ConvTranspose2d(8, 4, 2, 2),
    )  # fmt: skip


def on_graphconv(model):
    """By the layers' classes, which the report must agree with."""
    found = {
        name: modules.options_of(module) is not None
        for name, module in model.named_modules()
        if modules.is_convolution(module)
    }
    assert found == {row.layer: row.converted for row in gct.explain(model)}
    return [name for name, is_ours in found.items() if is_ours]


def in_float64(layer, x):
    return copy.deepcopy(layer).cpu().double()(x.cpu().double())


def doubling_hook(module, inputs, output):
    return 2 * output


@pytest.fixture
def clock(monkeypatch):
    """Runs each contender once, and answers with the next of the times given: (graphconv's, PyTorch's)."""
    answers = []

    def seconds_per_call(contenders, devices):
        for contender in contenders:
            contender.prepare()
            contender.call()
        return answers.pop(0)

    monkeypatch.setattr(choosing, "seconds_per_call", seconds_per_call)
    monkeypatch.setattr(choosing, "device_seconds_per_call", seconds_per_call)
    yield answers
    assert not answers


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(4, 8, 4, padding="same", dilation=3),
        lambda: nn.Conv1d(4, 8, 4, padding="same", padding_mode="replicate"),
        lambda: nn.Conv2d(4, 8, 3, padding=(1, 2), padding_mode="reflect", bias=False),
        lambda: nn.Conv2d(4, 8, 3, stride=2, padding=1, groups=2, padding_mode="circular"),
        lambda: nn.Conv3d(4, 8, (1, 3, 3), padding="valid"),
        lambda: nn.ConvTranspose1d(4, 8, 3, stride=2, output_padding=1),
        lambda: nn.ConvTranspose2d(4, 8, 3, padding=1, dilation=2, groups=2),
        lambda: nn.ConvTranspose3d(4, 8, 2, stride=2),
        lambda: parametrizations.weight_norm(nn.Conv1d(4, 8, 3)),
    ],
)
@pytest.mark.parametrize("cache_weights", [False, True])
def test_a_converted_layer_computes_the_same(make, cache_weights):
    layer = make()
    x = torch.randn(2, 4, *[9] * len(layer.kernel_size))
    expected = in_float64(layer, x)
    gct.convert(layer, cache_weights=cache_weights)
    with torch.no_grad():
        assert_close(layer(x), expected)
        assert_close(layer(x[0]), expected[0])
    assert len(gct.plans()) == 2


def test_output_size_and_changed_attributes_are_followed():
    rising, tiling = gct.convert(nn.ConvTranspose2d(4, 4, 3, stride=2)), nn.Conv2d(4, 4, 3, padding=1)
    x, plain = torch.randn(1, 4, 5, 5), copy.deepcopy(tiling)
    assert rising(x, output_size=(12, 11)).shape == (1, 4, 12, 11)
    gct.convert(tiling)(x)
    tiling.padding_mode = plain.padding_mode = "circular"
    assert_close(tiling(x), in_float64(plain, x))


def test_parameters_keys_and_hooks_are_kept():
    model, x = small_model().eval(), torch.randn(2, 3, 8, 8)
    hook = model[0].register_forward_hook(doubling_hook)
    parameters, keys, expected = list(model.parameters()), list(model.state_dict()), in_float64(model, x)
    assert gct.convert(model) is model
    assert on_graphconv(model) == ["0", "4", "5"]
    assert isinstance(model[0], nn.Conv2d)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert_close(model(x), expected)
    hook.remove()
    assert not torch.allclose(model(x).double(), expected)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_model_that_has_run_is_copied_with_weights_of_its_own(duplicate):
    model, x = gct.convert(small_model().eval(), tolerance=2e-5, cache_weights=True), torch.randn(2, 3, 8, 8)
    with torch.no_grad():
        expected = model(x)
        twin = duplicate(model)
        assert torch.equal(twin(x), expected)
        twin[0].weight.neg_()
        assert_close(twin(x), in_float64(twin, x))
        assert torch.equal(model(x), expected)
    assert gct.explain(twin) == gct.explain(model)
    assert modules.options_of(twin[0]) == modules.options_of(model[0])


def test_a_parametrization_can_be_removed_and_its_copies_are_left_alone():
    layer, x = parametrizations.weight_norm(nn.Conv1d(4, 8, 3)), torch.randn(2, 4, 9)
    earlier = copy.deepcopy(layer)
    parametrize.remove_parametrizations(gct.convert(layer), "weight")
    assert type(layer) is modules.Conv1d
    assert modules.options_of(earlier) is None
    assert_close(layer(x), in_float64(earlier, x))


def test_subclasses_are_left_and_named():
    class Standardized(nn.Conv2d):
        pass

    model = gct.convert(nn.Sequential(Standardized(3, 3, 1), nn.Conv2d(3, 3, 1)))
    assert on_graphconv(model) == ["1"]
    assert "Standardized is a subclass" in repr(gct.explain(model))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_graphconv_cannot_do_goes_to_pytorch():
    layer, x = gct.convert(nn.Conv2d(3, 4, 3)), torch.randn(2, 3, 8, 8)
    expected = in_float64(layer, x)
    assert_close(torch.func.vmap(layer)(x), expected)
    assert "graphconv::" not in str(torch.jit.trace(layer, x, check_trace=False).graph)
    assert "graphconv" not in str(torch.export.export(layer, (x,), strict=False).graph)
    assert layer.to("meta")(x.to("meta")).shape == expected.shape
    assert not gct.plans()


def test_torch_compile_traces_a_converted_model_whole():
    model, x = gct.convert(small_model().eval(), cache_weights=True), torch.randn(2, 3, 8, 8)
    with torch.no_grad():
        assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), in_float64(model, x))
    assert len(gct.plans()) == 3


def test_each_layer_goes_where_it_is_faster(clock):
    clock += [(1.0, 2.0), (2.0, 1.0), (1.0, 1.01), (3.0, 4.0)]
    model = gct.convert(small_model(), torch.randn(2, 3, 8, 8))
    assert on_graphconv(model) == ["0"]
    assert type(model[4]) is nn.Conv2d
    first = gct.explain(model)[0]
    assert (first.seconds, first.torch_seconds, first.reason) == (1, 2, "2.00 times PyTorch's speed")


def test_a_model_that_is_slower_as_a_whole_stays_on_pytorch(clock):
    clock += [(1.0, 2.0)] * 3 + [(5.0, 4.0)]
    model = gct.convert(gct.convert(small_model()), (torch.randn(2, 3, 8, 8),))
    assert on_graphconv(model) == []
    assert "the whole model" in gct.explain(model)[0].reason


@pytest.mark.gpu
def test_on_a_gpu_the_smallest_gains_are_given_up_for_the_hosts_sake(clock):
    clock += [(1e-5, 3e-5), (1e-5, 2e-5), (1e-5, 4e-5)]
    clock += [(9.0, 7.0, 8.0, 10.0)]  # with 3, 2, 1 and 0 layers moved
    model = gct.convert(small_model().cuda(), torch.randn(2, 3, 8, 8, device="cuda"))
    assert on_graphconv(model) == ["0", "5"]
    assert "took 9.00 s with all such layers, and 7.00 s with 2 of them" in gct.explain(model)[1].reason


def test_a_misspelt_algorithm_is_refused_without_an_example():
    with pytest.raises(gcv.GraphConvError, match="algorithm 'vinograd' is unknown: did you mean 'winograd'"):
        gct.convert(small_model(), algorithm="vinograd")


def test_equal_layers_are_timed_once_and_unreached_ones_not_at_all(clock):
    clock += [(1.0, 2.0)] * 2
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)))
    model.append(nn.Identity())[-1].spare = nn.Conv2d(4, 4, 3, padding=1)
    assert on_graphconv(gct.convert(model.eval(), {"input": torch.randn(1, 4, 8, 8)})) == ["0", "1", "2"]


def test_a_layer_that_the_algorithm_does_not_fit_stays_with_the_reason(clock):
    model = gct.convert(nn.Conv2d(4, 4, 3, stride=2), torch.randn(1, 4, 8, 8), algorithm="winograd")
    assert on_graphconv(model) == []
    assert "stride" in gct.explain(model)[0].reason


@pytest.mark.parametrize(("training", "plans"), [(False, 3), (True, 8)])
def test_real_timing_leaves_the_model_as_it_was(training, plans, device):
    model, x = small_model().to(device).train(training), torch.randn(2, 3, 8, 8, device=device)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.autocast(device, torch.bfloat16):
        gct.convert(model, x)
    assert len(gct.plans()) == plans
    assert all(row.seconds > 0 and row.torch_seconds > 0 for row in gct.explain(model))
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.training == training
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_layers_whose_weights_come_from_hooks_are_timed_and_keep_their_buffers():
    model = nn.Sequential(
        nn.utils.weight_norm(nn.Conv1d(4, 4, 3)), nn.utils.spectral_norm(nn.Conv1d(4, 4, 3))
    )
    model.register_buffer("expanded", torch.zeros(1).expand(4))
    before = model[1].weight_u.clone()
    gct.convert(model, torch.randn(2, 4, 9))
    assert all(row.seconds for row in gct.explain(model))
    assert torch.equal(model[1].weight_u, before)


class Stateful(nn.Module):
    """Its first call initialises a parameter, resizes one buffer and replaces another."""

    def __init__(self):
        super().__init__()
        self.conv, self.observer = nn.Conv2d(4, 4, 1), nn.Module()
        self.observer.register_buffer("peaks", torch.zeros(0))
        self.register_buffer("ramp", None)
        self.has_run = False

    def forward(self, features):
        x = features.pop().relu_()
        if not self.has_run:
            self.has_run, self.ramp = True, torch.arange(x.shape[-1])
            self.conv.weight.data.div_(x.std())
            self.observer.peaks.resize_(4).copy_(x.amax((0, 2, 3)))
        return self.conv(x + self.ramp)


def test_what_a_model_remembers_of_its_example_is_forgotten(clock):
    clock += [(1.0, 2.0)] * 2
    model, example, x = Stateful(), torch.randn(2, 4, 8, 8), torch.randn(2, 4, 5, 5)
    twin, features = copy.deepcopy(model), [example]
    assert on_graphconv(gct.convert(model, (features,))) == ["conv"]
    assert len(features) == 1
    assert example.min() < 0
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert_close(model([x.clone()]), twin([x.clone()]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_converts_and_trains(reentrant, clock):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    clock += [(1.0, 2.0)] * 3
    model, x = Checkpointed(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)), torch.randn(2, 3, 8, 8)
    exact = copy.deepcopy(model).double()
    assert on_graphconv(gct.convert(model, x)) == ["0", "1"]
    model(x).square().sum().backward()
    exact(x.double()).square().sum().backward()
    for parameter, expected in zip(model.parameters(), exact.parameters(), strict=True):
        assert_close(parameter.grad, expected.grad)


def test_the_clock_counts_the_hosts_time():
    contenders = [timing.Contender(lambda: None, lambda: time.sleep(0.003))]
    assert timing.seconds_per_call(contenders, [torch.device("cpu")])[0] >= 0.003


@pytest.mark.gpu
def test_a_layers_clock_leaves_out_the_hosts_time_on_a_gpu():
    contenders = [timing.Contender(lambda: None, lambda: time.sleep(0.1))]
    assert timing.device_seconds_per_call(contenders, torch.device("cuda"))[0] < 0.05


def test_a_model_that_fails_on_its_example_is_unchanged():
    model = gct.convert(small_model())
    with pytest.raises(RuntimeError, match="channels"):
        gct.convert(model, torch.randn(2, 5, 8, 8))
    assert on_graphconv(model) == ["0", "4", "5"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gct.convert(torch.relu), "expected a torch.nn.Module"),
        (lambda: gct.explain(None), "expected a torch.nn.Module"),
        (lambda: gct.convert(small_model(), 3), "give a tensor"),
        (lambda: gct.convert(small_model(), [torch.randn(2, 3, 8, 8)]), "is a list"),
        (lambda: gct.convert(small_model(), cache_weights="yes"), "True or False"),
        (lambda: gct.convert(small_model(), workspace_limit="lots"), "not a size"),
        (lambda: gct.convert(small_model(), torch.randn(2, 3, 8, 8), algorithm="vinograd"), "unknown"),
        (lambda: gct.convert(nn.LazyConv2d(3, 3)), "run it once"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(gcv.GraphConvError, match=message):
        call()


def step_of(**keywords):
    def step(layer):
        for parameter in layer.parameters():
            parameter.grad = torch.randn_like(parameter)
        torch.optim.Adam(layer.parameters(), lr=0.1, **keywords).step()

    return step


class NegatingThroughData(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.neg_()


def other_state(layer):
    return {name: torch.randn_like(tensor) for name, tensor in layer.state_dict().items()}


CHANGES = {
    "optimiser": step_of(foreach=False),
    "foreach optimiser": step_of(foreach=True),
    "fused optimiser": step_of(fused=True),
    "optimiser that uses data": lambda layer: NegatingThroughData(layer.parameters()).step(),
    "load_state_dict": lambda layer: layer.load_state_dict(other_state(layer)),
    "assigned state": lambda layer: layer.load_state_dict(other_state(layer), assign=True),
    "to and back": lambda layer: layer.to(torch.bfloat16).to(torch.float32),
    "in place": lambda layer: nn.init.normal_(layer.weight),
    "bias alone": lambda layer: nn.init.normal_(layer.bias),
    "new data": lambda layer: setattr(layer.bias, "data", torch.randn_like(layer.bias)),
    "another view": lambda layer: setattr(layer.weight, "data", layer.weight.data.transpose(2, 3)),
}


def assert_follows(change, device, **options):
    layer = gct.convert(nn.Conv2d(16, 16, 3).to(device), algorithm="winograd_2x2", **options)
    x = torch.randn(2, 16, 12, 12, device=device)
    with torch.no_grad():
        before = layer(x)
        change(layer)
        assert_close(layer(x), in_float64(layer, x))
        assert not torch.equal(layer(x), before)


@pytest.mark.parametrize("change", CHANGES)
def test_cached_weights_are_never_stale(change):
    assert_follows(CHANGES[change], "cpu", cache_weights=True)


@pytest.mark.gpu
def test_cached_weights_follow_a_fused_step_on_a_gpu():
    assert_follows(CHANGES["fused optimiser"], "cuda", cache_weights=True)


def test_by_default_a_write_through_data_is_seen(device):
    assert_follows(lambda layer: layer.weight.data.neg_(), device)


def test_clearing_the_caches_shows_cached_weights_a_write_through_data():
    assert_follows(lambda layer: (layer.weight.data.neg_(), gct.clear_caches()), "cpu", cache_weights=True)


def test_cached_filters_are_transformed_once_and_go_with_their_model():
    layer, x = (
        gct.convert(nn.Conv2d(16, 16, 3), algorithm="winograd", cache_weights=True),
        torch.randn(2, 16, 20, 20),
    )
    with torch.no_grad():
        layer(x)
        (plan,) = gct.plans()
        step_of(fused=True)(nn.Linear(2, 2))
        layer(x)
        assert gct.plans() == [plan]
        assert plan.constant_bytes > layer.weight.nbytes
        assert "winograd_filter" not in kinds_of(plan)
    del layer
    gc.collect()
    assert not gct.plans()


def test_layers_that_share_a_weight_keep_a_plan_each():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)), torch.randn(2, 4, 5, 5)
    model[1].weight = model[0].weight
    gct.convert(model, cache_weights=True)
    with torch.no_grad():
        model(x)
        first, second = gct.plans()
        model[1].bias = nn.Parameter(torch.randn(4))
        assert_close(model(x), in_float64(model, x))
    assert [(plan is first, plan is second) for plan in gct.plans()] == [(True, False), (False, False)]


def test_counting_steps_disturbs_no_optimiser():
    with torch.no_grad():
        gct.convert(nn.Conv2d(4, 4, 1), cache_weights=True)(torch.randn(2, 4, 5, 5))
    used = nn.Parameter(torch.ones(1))
    used.grad = torch.ones(1)
    torch.optim.SGD([used, *nn.LazyLinear(3).parameters()], lr=0.5).step()
    assert used.item() == 0.5


def test_shapes_beyond_the_limit_read_the_weights_on_each_call(monkeypatch):
    monkeypatch.setattr(caches, "MOST_PLANS_OF_WEIGHTS", 2)
    layer = gct.convert(nn.Conv2d(16, 16, 3), cache_weights=True)
    with torch.no_grad():
        for size in (8, 9, 10, 11) * 2:
            x = torch.randn(1, 16, size, size)
            assert_close(layer(x), in_float64(layer, x))
    assert sorted(plan.constant_bytes >= layer.weight.nbytes for plan in gct.plans()) == [0, 0, 1, 1]


def test_weights_made_in_inference_mode_are_not_cached():
    with torch.inference_mode():
        assert_follows(CHANGES["in place"], "cpu", cache_weights=True)


def test_cached_weights_follow_autocast():
    layer, x = gct.convert(nn.Conv2d(16, 16, 3), cache_weights=True), torch.randn(2, 16, 12, 12)
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            rounded = layer(x)
        assert rounded.dtype == torch.bfloat16
        assert_close(rounded, in_float64(layer, x), 6e-3)
        assert_close(layer(x), in_float64(layer, x))
    assert all(plan.constant_bytes for plan in gct.plans())


def test_a_model_saved_by_the_first_release_loads_whole():
    """The fixture holds a layer of each class, converted with these options."""
    model = torch.load(Path(__file__).parent / "fixtures" / "converted_model_v1.pt", weights_only=False)
    assert on_graphconv(model) == list("012345")
    for layer in model:
        options, cache_weights = modules.options_of(layer)
        assert (options.algorithm, options.tolerance, options.workspace_limit) == ("-direct", 1e-4, 1 << 20)
        assert cache_weights
        x = torch.randn(1, 2, *[4] * len(layer.kernel_size))
        assert_close(layer(x), in_float64(layer, x), 1e-4)
