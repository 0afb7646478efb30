"""The back end takes its elementwise and composite operations from the table of decompositions."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphconv.torch as gct
from graphconv.ir import elementary
from graphconv.ir.table import ROWS, composite, elementwise
from tests.torch.cases import assert_close, checked_runners, kinds_of, strict_and_fresh  # noqa: F401
from tests.torch.test_backend import Around, assert_as_eager, compiled, for_inference  # noqa: F401


def between(function):
    return Around(lambda x, first, second: second(function(first(x), x)))


def in_place(h, x):
    h -= x
    h /= x.abs() + 1
    h **= 2
    return F.leaky_relu(F.elu_(h.neg_().clamp_(None, -0.1), 0.5), 0.2, True)


SPELLINGS = {
    "functions": lambda h, x: torch.subtract(torch.sin(h), other=torch.div(x, 3, rounding_mode=None)),
    "methods": lambda h, x: h.cos().mul(x).clip(min=x, max=None).pow(3),
    "operators": lambda h, x: -(abs(h) ** 1.5) / operator.add(x * x, 1),
    "reflected": lambda h, x: (1 - h) * 2 / (2**x + 1) + h.__rsub__(x) + 1 / (1 + h.exp()),
    "in place": in_place,
    "neutral numbers": lambda h, x: sum([h / 1, 1 * x, 0 - h * x, 1 / (x * x + 1)]),
    "activations": lambda h, x: (
        F.glu(
            torch.cat([F.softplus(F.logsigmoid(h), beta=2), F.hardtanh(F.hardswish(h + x, True), -0.2)], 1), 1
        )
        + F.prelu(h, x[0, :, 0, 0])
    ),
    "alpha": lambda h, x: torch.rsub(h.sub_(x, alpha=2), 3, alpha=0.5).add(2, alpha=4),
    "out": lambda h, x: torch.mul(h, x, out=torch.empty(2, 8, 6, 6, dtype=x.dtype)),
    "masks": lambda h, x: torch.where((x > 0) & ~(x >= 1), h, 0.5) * (x < 2) + h.masked_fill(x < -1, 3),
    "numpy's names": lambda h, x: torch.concatenate([h.clip(-1, 1), x], axis=2).mean(axis=3, keepdims=True),
    "decomposed": lambda h, x: torch.lerp(h, x, 0.3).addcmul(h, x, value=2) + F.selu(h) + F.tanhshrink(h),
    "stack, flip, repeat": lambda h, x: torch.stack([h, x.flip(1, -1)], 3).flatten(2, 3).repeat(2, 1, 1, 2),
    "reductions": lambda h, x: (
        h.amax(1, True) + h.sum((2, 3), True) + h.std() + h.min(2, True).values + x.max()
    ),
    "variance and mean": lambda h, x: x + torch.mul(*torch.var_mean(h, 1, keepdim=True)),
    "l2 norm": lambda h, x: F.normalize(h, dim=1) + h / h.norm(1, 1, True) + h.norm(3) + h.norm(float("inf")),
    "layer norm": lambda h, x: F.layer_norm(h.permute(0, 2, 3, 1), [8], x[0, :, 0, 0]).permute(0, 3, 1, 2),
    "rms norm": lambda h, x: F.rms_norm(h, [6], eps=1e-6) * torch.rsqrt(h.pow(2).mean(1, True) + 1e-6),
    "softmax": lambda h, x: h.softmax(1) + h.log_softmax(-1),
    "products": lambda h, x: (
        F.linear(h @ x, x[0, 0], x[1, 0, 0]) + torch.einsum("ncab,cd->ndab", h, x[0, :, :2, :4].flatten(1))
    ),
    "fills": lambda h, x: torch.cat(
        [torch.zeros_like(h), h, h.new_ones(2, 8, 1, 6), torch.full_like(x, 3)], 2
    ),
    "padding": lambda h, x: F.pad(
        F.pad(F.pad(h, (1, 2, 0, 1), "circular"), [1] * 4, "replicate"), (1, -1), value=2
    ),
    "rows": lambda h, x: F.avg_pool1d(F.max_pool1d(h.flatten(2), 2), 2).view(2, 8, 3, 3),
    "resizing": lambda h, x: F.interpolate(
        F.interpolate(h, 4, mode="area"), scale_factor=1.7, mode="bilinear", recompute_scale_factor=True
    ),
    "a padded mask": lambda h, x: F.pad(h, (1, 1), value=1) * F.pad(x > 0, (1, 1), value=2),
    "roll": lambda h, x: h.roll((1, -8, 2), (2, -1, 0)) + x.roll(3, 1),
    "global maximum": lambda h, x: x * F.adaptive_max_pool2d(h, 1) + F.adaptive_max_pool3d(h, 1),
    "adaptive maximum": lambda h, x: F.adaptive_max_pool2d(h, (2, 3)),
    "not a number": lambda h, x: torch.nan_to_num(x.log(), 2) * h + x.sqrt().isnan(),
    "composite": lambda h, x: F.pixel_shuffle(torch.cat([h, x, x, h], 1), upscale_factor=2),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.sampled
def test_every_spelling_stays_in_the_plan(name):
    model = between(SPELLINGS[name])
    assert_as_eager(compiled(model), model, torch.randn(2, 8, 6, 6))
    assert len(gct.plans()) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda h, x: h + torch.round(h * 0 + x, decimals=1),
        lambda h, x: h + torch.div(h * 0 + x, 0.3, rounding_mode="floor"),
        lambda h, x: h * ((h * 0 + x > 0) + (x > 1)),
        lambda h, x: F.adaptive_max_pool2d(h, 4),
    ],
)
def test_arguments_that_a_row_lacks_are_left_to_pytorch(function):
    model = between(function)
    assert_as_eager(compiled(model), model, torch.randn(2, 8, 6, 6))
    assert len(checked_runners()) == 2


def test_a_new_row_reaches_pytorch():
    model = between(lambda h, x: F.channel_shuffle(torch.sinh(h) + x.sinh().sinh_() * 1e-3, 2))
    x, before = torch.rand(2, 8, 6, 6), dict(ROWS)
    try:

        @elementwise(torch=["sinh"])
        def sinh(input):
            return (elementary.exp(input) - elementary.exp(-input)) / 2

        @composite(torch=["channel_shuffle"])
        def channel_shuffle(graph, input, groups):
            grouped = graph.reshape(input, (input.shape[0], groups, input.shape[1] // groups, -1))
            return graph.reshape(graph.permute(grouped, (0, 2, 1, 3)), input.shape)

        assert_as_eager(compiled(model), model, x)
    finally:
        ROWS.clear()
        ROWS.update(before)
    assert len(gct.plans()) == 1


@pytest.mark.parametrize("autocast", [False, True])
def test_results_have_pytorchs_types_and_roundings(autocast, device):
    def mixed(x, first, second):
        h = first(x).half()
        wide, scale = x.float(), first.bias[0].float()
        narrowed = h.clone().add_(wide)
        return (
            h + wide,
            h * h.bfloat16(),
            h * scale,
            narrowed,
            narrowed.float(),
            (h + 1).pow(2),
            scale.half() * 2,
        )

    model, x = Around(mixed).to(device), torch.randn(2, 8, 6, 6, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        results, expected = compiled(model)(x), model(x)
    assert [each.dtype for each in results] == [each.dtype for each in expected]
    for pair in zip(results, expected, strict=True):
        assert_close(*pair, 1e-2)
    assert torch.equal(results[3].float(), results[4])
    assert len(gct.plans()) == 1


def dac_snake(x, alpha):
    shape = x.shape
    x = x.reshape(shape[0], shape[1], -1)
    x = x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)
    return x.reshape(shape)


def snake(x, alpha):
    alpha = alpha.unsqueeze(0)[..., None]
    return x + torch.sin(alpha * x) ** 2 / alpha


class Activated(nn.Module):
    def __init__(self, activation, shape):
        super().__init__()
        self.conv, self.activation = nn.Conv1d(16, 16, 3, padding=1), activation
        self.alpha = nn.Parameter(torch.rand(shape) + 0.5)

    def forward(self, x):
        return self.activation(self.conv(x), self.alpha)


@pytest.mark.parametrize("cache_weights", [False, True])
@pytest.mark.parametrize(
    ("activation", "shape"), [(lambda x, _: F.elu(x), 1), (snake, 16), (dac_snake, (1, 16, 1))]
)
def test_elu_and_snake_run_inside_the_convolutions_node(activation, shape, cache_weights, device):
    model, x = Activated(activation, shape).to(device), torch.randn(2, 16, 40, device=device)
    fast = compiled(model, cache_weights=cache_weights)
    assert_as_eager(fast, model, x)
    (plan,) = gct.plans()
    # The convolution writes the result. Only DAC's reciprocal of alpha may be worked out beforehand.
    assert kinds_of(plan)[-1] != "elementwise"
    assert kinds_of(plan).count("elementwise") <= (activation is dac_snake and not cache_weights)
    model.alpha.mul_(2)
    assert_as_eager(fast, model, x)
