"""torch.compile's graphconv back end: where it cuts a model into plans, and that the results are eager's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import graphconv.torch as gct
from benchmarks.models import DiffusionBlock, ResNetBlock, UNet3d, with_random_norms
from graphconv.torch.backend import compile_graph
from tests.torch.cases import assert_close, checked_runners, kinds_of, strict_and_fresh  # noqa: F401

# Errors add up over the layers.
NETWORK_TOLERANCE = 3e-5


@pytest.fixture(autouse=True)
def for_inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Around(nn.Module):
    """Any function of an input and two convolutions."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        return self.function(x, self.first, self.second)


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend=compile_graph, fullgraph=True, dynamic=dynamic, options=options)


def assert_as_eager(fast, model, x, tolerance=NETWORK_TOLERANCE):
    given, exact = x.clone(), x.cpu().double()
    results, expected = fast(given), copy.deepcopy(model).cpu().double()(exact)
    if isinstance(results, torch.Tensor):
        results, expected = [results], [expected]
    for result, reference in zip([*results, given], [*expected, exact], strict=True):
        assert_close(result, reference, tolerance)


def attention(x):
    tokens = x.view(*x.shape[:2], -1).transpose(1, 2)
    return F.scaled_dot_product_attention(tokens, tokens, tokens).transpose(1, 2).reshape(x.shape)


def writes_in_place(x, first, second):
    h = first(x)
    alias, before = h.contiguous(), h + 1
    F.relu(h, inplace=True)
    h += x
    h.mul_(0.3)
    return second(alias), before, h, alias


def changes_its_input_midway(x, first, second):
    h = first(x)
    x[:, :4].zero_()
    return second(h + x)


def changes_a_result_through_a_view(x, first, second):
    h = first(x)
    h.flatten(2)[..., 0] = 5
    return second(h)


def returns_equal_values_apart(x, first, second):
    h = first(x)
    same = h / 1.0
    same[0] = 0
    return h, same


def reshapes_a_result_in_place(x, first, second):
    h = first(second(x).relu())
    flat = h.view(2, -1) + 1
    return flat, h.transpose_(1, 3).unsqueeze_(0)


def writes_through_a_dropout(x, first, second):
    h = first(x)
    F.dropout(h, training=False).relu_()
    F.dropout(x, training=False).transpose(2, 3).add_(h)
    return second(h)


def elementwise(x, first, second):
    h = 0.5 * F.gelu(first(x), approximate="tanh") - 0.25
    h = torch.cat(
        [h.sigmoid() * h.tanh(), F.leaky_relu(h, 0.2), F.relu6(h) / 3, F.hardtanh(h), h.clamp(min=0)], 0
    )
    return second(F.dropout(F.silu(h).tanh(), training=False).to(x.dtype).clone())


def resampling(x, first, second):
    h = F.max_pool2d(F.pad(first(x), (1, 2, 0, 1), mode="reflect"), 3, 2, 1, ceil_mode=True)
    h = F.interpolate(F.avg_pool2d(h, 2, 1, 1, count_include_pad=False), size=x.shape[2:], mode="bilinear")
    return second(F.instance_norm(h) * F.adaptive_avg_pool2d(h, 1))


# Each with the number of plans that it takes.
FUNCTIONS = {
    "attention": (lambda x, first, second: second(F.silu(attention(first(x).relu()))), 2),
    "a branch of PyTorch's": (lambda x, f, s: s(f(x) + F.silu(s.bias).exp()[:, None, None]), 1),
    "unsupported arguments": (lambda x, f, s: s(F.interpolate(f(x), scale_factor=2, mode="bicubic")), 2),
    "add with alpha": (lambda x, first, second: second(torch.add(first(x), x, alpha=2)), 1),
    "unbatched": (lambda x, first, second: second(first(x)[0]), 1),
    "no convolution": (lambda x, first, second: x.relu() + 1, 0),
    "input in place": (lambda x, first, second: second(first(x) + x.relu_()), 1),
    "writes in place": (writes_in_place, 1),
    "changes its input midway": (changes_its_input_midway, 1),
    "changes a result through a view": (changes_a_result_through_a_view, 1),
    "returns equal values apart": (returns_equal_values_apart, 1),
    "reshapes a result in place": (reshapes_a_result_in_place, 1),
    "squeeze and excite": (lambda x, f, s: (h := f(x)) * s(h.mean((2, -1), keepdim=True)).sigmoid(), 1),
    "another mean": (lambda x, f, s: s(x * f(x).mean((1, 3), keepdim=True)), 1),
    "writes through a dropout": (writes_through_a_dropout, 1),
    "vmap": (lambda x, first, second: torch.vmap(lambda x: first(x).relu())(x[None]), 0),
    "nearest by a fraction": (lambda x, f, s: F.interpolate(f(x), scale_factor=2.05), 1),
    "elementwise": (elementwise, 1),
    "resampling": (resampling, 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled
def test_plans_are_as_large_as_they_can_be_and_match_eager(name):
    function, plans = FUNCTIONS[name]
    model = Around(function)
    assert_as_eager(compiled(model), model, torch.randn(2, 8, 10, 10))
    assert len(checked_runners()) == plans


def test_tangents_are_left_to_pytorch(monkeypatch):
    monkeypatch.setenv("PYTORCH_JIT", "0")  # or make_dual spends seconds on scripting

    def tangent(x, first, second):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(first(forward_ad.make_dual(x, x * x))).tangent

    model = Around(tangent)
    assert_as_eager(compiled(model), model, torch.randn(2, 8, 10, 10))


def test_arguments_may_overlap_where_the_traced_ones_did_not():
    layer, x = nn.Conv2d(8, 8, 1), torch.randn(2, 8, 4, 4)

    def doubles_one(x, other):
        h = layer(x)
        other.mul_(2)
        return h.relu()

    fast, expected = compiled(doubles_one), layer(x).relu()
    fast(x, x.clone())
    assert_close(fast(x, x[:]), expected)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_a_diffusion_block_is_one_plan_in_eagers_memory_format(order, device):
    model = with_random_norms(DiffusionBlock(32, 32)).to(device, memory_format=order)
    x = torch.randn(2, 32, 12, 12, device=device).to(memory_format=order)
    fast = compiled(model)
    assert_as_eager(fast, model, x)
    assert fast(x).stride() == model(x).stride()
    (plan,) = gct.plans()
    assert plan.profile(repeats=1).total_seconds > 0


def test_a_3d_unet_is_one_plan():
    model = with_random_norms(UNet3d((4, 8)))
    assert_as_eager(compiled(model), model, torch.randn(1, 1, 8, 8, 8))
    assert len(gct.plans()) == 1


def test_a_converted_model_is_one_plan_too():
    model = gct.convert(with_random_norms(ResNetBlock([8] * 3, (3, 3))))
    assert_as_eager(compiled(model), model, torch.randn(2, 8, 10, 10))
    assert len(gct.plans()) == 1


def test_by_default_a_write_through_data_is_seen():
    model, x = with_random_norms(ResNetBlock([8] * 3, (3, 3))), torch.randn(2, 8, 10, 10)
    fast = compiled(model)
    fast(x)
    model.conv1.weight.data.neg_()
    assert_as_eager(fast, model, x)


def test_cached_weights_take_in_batch_norms_and_belong_to_one_model(device):
    models = [with_random_norms(ResNetBlock([16] * 3, (3, 3))).to(device) for _ in range(3)]
    x, spare = torch.randn(2, 16, 12, 12, device=device), models.pop()
    fast = [compiled(model, cache_weights=True) for model in models]
    for pair in zip(fast, models, strict=True):
        assert_as_eager(*pair, x)
    assert ["norm_coefficients" in plan.dag or "elementwise" in kinds_of(plan) for plan in gct.plans()] == [
        False
    ] * 2
    models[0].bn2.load_state_dict(spare.bn2.state_dict())
    assert_as_eager(fast[0], models[0], x)
    assert len(gct.plans()) == 2


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_shapes_need_new_plans_and_no_new_trace(dynamic):
    model = nn.Sequential(Around(resampling), nn.BatchNorm2d(8), nn.ReLU6()).eval()
    fast = compiled(model, dynamic)
    for shape in (2, 8, 10, 12), (3, 8, 12, 14):
        assert_as_eager(fast, model, torch.randn(shape))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_eager(fast, model, torch.randn(4, 8, 14, 16))
    assert len(gct.plans()) == 3


@pytest.mark.parametrize("cache_weights", [False, True])
def test_autocast_gives_eagers_types(cache_weights, device):
    block = DiffusionBlock(32, 32)
    model = with_random_norms(nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), block, nn.GroupNorm(4, 32)))
    model, x = model.to(device), torch.randn(2, 32, 12, 12, device=device)
    exact = model(x)
    with torch.autocast(device, torch.bfloat16):
        result, expected = compiled(model, cache_weights=cache_weights)(x), model(x)
    assert result.dtype == expected.dtype
    assert_close(result, exact, 1e-2)
    assert len(gct.plans()) == 1


def test_changes_of_type_stay_inside_a_plan(device):
    def mixed(x, first, second):
        with torch.autocast(device, torch.bfloat16):
            h = second(first(x) + x)
        return first(h.to(torch.float32)), h.half().float()

    model, x = Around(mixed).to(device), torch.randn(2, 8, 10, 10, device=device)
    results = compiled(model)(x)
    for result, expected in zip(results, model(x), strict=True):
        assert result.dtype == expected.dtype
        assert_close(result, expected, 1e-2)
    assert torch.equal(results[1], results[1].bfloat16().float())
    assert len(gct.plans()) == 1


@pytest.mark.parametrize("cache_weights", [False, True])
def test_numbers_that_float16_does_not_hold_leave_a_model_in_one_plan(cache_weights, device):
    model = Around(lambda x, f, s: F.group_norm(s(f(x) * 0.2 + x) / 3 - 0.1, 2)).to(device, torch.float16)
    x = torch.randn(2, 8, 10, 10, device=device, dtype=torch.float16)
    assert_as_eager(compiled(model, cache_weights=cache_weights), model, x, 2e-3)
    assert len(gct.plans()) == 1


def test_a_number_that_keeps_changing_needs_no_plan_for_each_value(device):
    layer, x = nn.Conv2d(8, 8, 1).to(device), torch.randn(2, 8, 4, 4, device=device)

    def step(x, size, count):
        return (layer(size * layer(x)) - size) / count

    fast = compiled(step)
    for size, count in (0.1, 2), (0.2, 3), (0.3, 4), (1.0, 4), (2.0, -5):
        assert_close(fast(x, size, count), step(x, size, count))
    assert torch.equal(fast(x, 0.5, 0), step(x, 0.5, 0))
    assert len(gct.plans()) <= 3  # for the first numbers, and for any; PyTorch 2.11 traces once more


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"tolerence": 1e-3}}, "'tolerence' is unknown"),
        ({"mode": "fastest"}, "'fastest' is unknown"),
    ],
)
def test_unknown_settings_are_explained(keywords, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(Around(resampling), backend=compile_graph, **keywords)(torch.randn(2, 8, 10, 10))


@pytest.mark.gpu
def test_a_cuda_graph_keeps_the_cached_weights_that_it_captured():
    model = with_random_norms(ResNetBlock([16] * 3, (3, 3))).cuda()
    x, fast, graph = (
        torch.randn(2, 16, 12, 12, device="cuda"),
        compiled(model, cache_weights=True),
        torch.cuda.CUDAGraph(),
    )
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    gct.clear_caches()
    x.normal_()
    graph.replay()
    assert_close(y, model(x), NETWORK_TOLERANCE)
