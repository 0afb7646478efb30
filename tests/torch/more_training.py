"""Further cases of training through the back end, each of which takes seconds: `make test-models`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import jacobian

import graphconv.torch as gct
from graphconv.torch.compiling import whole_calls
from graphconv.torch.compiling.training import pooling
from tests.torch.cases import assert_close, strict_and_fresh  # noqa: F401
from tests.torch.gradients import (
    TOLERANCE,
    Composed,
    assert_as_eager,
    assert_within_twice_eagers_error,
    compiled,
    conv,
    plans_among,
    state_after_backward,
    unet,
)
from tests.torch.gradients import fresh_dynamo as fresh_dynamo
from tests.torch.gradients import stages as stages


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)], ids=str
)
def test_under_autocast_gradients_are_as_good_as_pytorchs(dtype, device):
    model = unet().to(device, memory_format=torch.channels_last)
    assert_within_twice_eagers_error(model, torch.randn(8, 8, 16, 16, device=device), dtype=dtype)


def test_upsampling_before_a_convolution_is_never_stored(device, stages):
    def forward(x, image, row):
        x = image(F.interpolate(x, scale_factor=(2, 3)))
        x = F.interpolate(x.view(2, 4, -1), scale_factor=2.0).tanh()  # which no convolution follows
        return row(F.interpolate(x, size=2 * x.shape[-1], mode="nearest-exact"))

    model = Composed(forward, nn.Conv2d(8, 4, (3, 2), padding=(1, 0)), nn.Conv1d(4, 4, 5, padding=1))
    assert_as_eager(model, torch.randn(2, 8, 3, 4), device)
    nodes = [node.target for run in stages for node in run.stage.nodes]
    assert nodes.count(whole_calls.interpolate) == 1


def test_a_bias_before_a_norm_has_zeros_for_its_gradient(device):
    model = nn.Sequential(conv(), nn.InstanceNorm2d(8), conv(), nn.BatchNorm2d(8).eval()).to(device)
    state = state_after_backward(model, torch.randn(2, 8, 8, 8, device=device), call=compiled(model))
    assert not state["0.bias"].any()
    assert state["2.bias"].all()


@pytest.mark.parametrize(
    ("size", "geometry"),
    [((9, 8), (3, 2, 1)), ((7, 10), ((2, 3), (3, 2), 0, 1, True)), ((4, 5, 6), (2, 2)), ((6, 6), (2, 1, 1))],
)
def test_max_pooling_gives_each_gradient_to_the_first_maximum(size, geometry, device, stages):
    pool = getattr(F, f"max_pool{len(size)}d")
    model = Composed(lambda x: pool(x, *geometry))
    assert_as_eager(model, torch.randint(3, (2, 3, *size)).float(), device)
    assert pooling.max_pool_gradient in {node.target for run in stages for node in run.stage.nodes}


def test_frozen_norms_and_those_without_parameters(device):
    def forward(x, first, frozen, plain, flat):
        return flat(plain(F.relu6(frozen(first(x)))).flatten(1)[:, ::9])

    layers = conv(), nn.BatchNorm2d(8), nn.GroupNorm(2, 8, affine=False), nn.BatchNorm1d(15, momentum=0.3)
    model = Composed(forward, *layers)
    model.layers[1].eval()
    assert_as_eager(model, torch.randn(8, 8, 4, 4), device, tolerance=2e-4)


def test_pytorch_gets_the_saved_tensors_in_the_order_that_it_traced(device, monkeypatch):
    """Plans save channels-last images for a channels-first model."""

    def checking_strides(module, examples, settings):
        assert "graphconv_whole" not in module.code  # which Inductor could not fuse

        def run(*arguments):
            assert [each.stride() for each in arguments] == [each.stride() for each in examples]
            return module(*arguments)

        return run

    monkeypatch.setattr("graphconv.torch.compiling.leftovers.compile_with_inductor", checking_strides)

    def forward(x, first, second, norm):
        return norm(torch.erfinv(second(torch.erfinv(first(x).tanh() / 2)).tanh() / 2))

    model = Composed(forward, conv(), conv(), nn.GroupNorm(2, 8))
    assert_as_eager(model, torch.randn(2, 8, 8, 8), device)


def test_sizes_that_vary(device):
    model = unet().to(device)
    fast = compiled(model, dynamic=True)
    for shape in ((2, 8, 6, 6), (3, 8, 12, 10)):
        assert_as_eager(model.cpu(), torch.randn(shape), device, lambda _: fast)


def test_converted_layers_keep_their_algorithm(device, stages):
    model = gct.convert(nn.Sequential(conv(), nn.Tanh(), conv()), algorithm="winograd")
    assert_as_eager(model, torch.randn(2, 8, 8, 8), device)
    variants = [row.variant for plan in plans_among(stages) for row in plan.explain() if row.chosen]
    assert len(variants) == 6
    assert all(variant.startswith("winograd") for variant in variants)


def test_cached_weights_follow_the_optimizer(device):
    model, x = nn.Sequential(conv()).to(device), torch.randn(2, 8, 8, 8, device=device)
    fast, optimizer = compiled(model, cache_weights=True), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        (y := fast(x)).square().mean().backward()
        assert_close(y, model(x), TOLERANCE)
        optimizer.step()
    assert len(gct.plans()) == 2


def test_a_vectorised_jacobian(device):
    model = nn.Sequential(conv(), nn.GroupNorm(2, 8), nn.ReLU(), nn.Conv2d(8, 1, 2)).to(device)
    x = torch.randn(1, 8, 3, 3, device=device)
    found, expected = (jacobian(each, x, vectorize=True) for each in (compiled(model), model))
    assert_close(found, expected, TOLERANCE)


def batched_gradients(early, late, x):
    """Those of a sum are expanded."""
    sums = late.sum((0, 2, 3)) + early.sum()
    return torch.autograd.grad(sums, x, torch.eye(8, device=x.device), is_grads_batched=True)[0]


def by_compiled_autograd(early, late, x):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        late.sum().backward()
    return x.grad


@pytest.mark.parametrize("differentiate", [batched_gradients, by_compiled_autograd])
def test_other_backward_passes_through_a_result_that_came_from_another(differentiate, device):
    model = Composed(lambda x, first, second: (early := first(x).tanh(), second(early)), conv(), conv()).to(
        device
    )
    x = torch.randn(2, 8, 3, 3, device=device)
    copies = (x.clone().requires_grad_() for _ in range(2))
    found, expected = (
        differentiate(*call(own), own) for call, own in zip((compiled(model), model), copies, strict=True)
    )
    assert_close(found, expected, TOLERANCE)


def test_a_write_to_a_returned_view_of_an_argument_is_followed(device):
    model = Composed(lambda x, layer: (view := x.unsqueeze(0), layer(view * 2)), conv()).to(device)
    for call in (compiled(model), model):
        leaf = torch.ones(8, 3, 3, device=device, requires_grad=True)
        call(x := leaf.clone())[0].mul_(3)
        x.sum().backward()
        assert (leaf.grad == 3).all()


def test_under_a_workspace_limit_both_passes_keep_it():
    """Its tiling meets the sums of a norm, two of whose axes move together."""
    x = torch.randn(2, 8, 48, 48)
    assert_as_eager(unet(), x, "cpu")
    limit = max(plan._schedule.workspace.size for plan in gct.plans()) * 4 // 5
    gct.clear_caches()
    assert_as_eager(unet(), x, "cpu", lambda model: compiled(model, workspace_limit=limit))
    assert max(plan._schedule.workspace.size for plan in gct.plans()) <= limit
