"""What the tests of training through the back end share."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphconv.torch.backend import compile_graph
from graphconv.torch.compiling import pipeline
from graphconv.torch.compiling.planned import PlannedStage
from tests.torch.cases import assert_close

TOLERANCE = 3e-5


def compiled(model, dynamic=False, fullgraph=True, **options):
    return torch.compile(model, backend=compile_graph, fullgraph=fullgraph, dynamic=dynamic, options=options)


def first_tensor(result):
    return result if isinstance(result, torch.Tensor) else result[0]


def state_after_backward(model, x, *others, call=None, dtype=None):
    """The result, the gradients and the buffers, by name."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_()
    with torch.autocast(x.device.type, dtype, dtype is not None):
        y = first_tensor((model if call is None else call)(x, *others))
    target = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y.device)
    (y - target).square().sum().backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    buffers = {name: each for name, each in model.named_buffers() if each.any()}
    return {"result": y, "input": x.grad, **gradients, **buffers}


def assert_within_twice_eagers_error(model, x, *others, dtype=torch.bfloat16, draws=3, **settings):
    """Each parameter's, against float64. That of one with few elements strays, so there are several draws."""
    twin, wide, fast = copy.deepcopy(model), copy.deepcopy(model).double(), compiled(model, **settings)
    ours, theirs = collections.Counter(), collections.Counter()
    for draw in range(draws):
        x = torch.empty_like(x).normal_(generator=torch.Generator(x.device).manual_seed(draw))
        exact = state_after_backward(wide, x.double(), *(each.double() for each in others))
        eager = state_after_backward(twin, x, *others, dtype=dtype)
        found = state_after_backward(model, x, *others, call=fast, dtype=dtype)
        assert found.keys() == exact.keys()
        for squares, state in ((ours, found), (theirs, eager)):
            squares.update({name: (state[name] - exact[name]).square().sum().item() for name in exact})
    misses = {
        name: (ours[name] ** 0.5, theirs[name] ** 0.5) for name in ours if not ours[name] <= 4 * theirs[name]
    }
    assert not misses, misses


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Composed(nn.Module):
    """Any function of an input and some layers, whose norms have random parameters."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        for layer in self.layers:
            if "Norm" in type(layer).__name__:
                for tensor in (*layer.parameters(), *filter(torch.is_floating_point, layer.buffers())):
                    nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        return self.function(x, *self.layers)


def conv(inputs=8, outputs=8, **keywords):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **keywords)


def unet():
    def forward(x, first, batch, down, instance, up, group, last):
        skip = F.relu(batch(first(x)), inplace=True)
        low = F.leaky_relu(instance(down(skip)), 0.1)
        joined = torch.cat([up(F.interpolate(low, scale_factor=2)), skip], 1)
        return last(F.silu(group(joined)))

    return Composed(
        forward, conv(bias=False), nn.BatchNorm2d(8), conv(stride=2, bias=False),
        nn.InstanceNorm2d(8, affine=True), conv(), nn.GroupNorm(4, 16), conv(16),
    )  # fmt: skip


def assert_as_eager(model, x, device, fast=compiled, tolerance=TOLERANCE):
    exact = state_after_backward(copy.deepcopy(model).double(), x.double())
    model.to(device)
    found = state_after_backward(model, x.to(device), call=fast(model))
    assert found.keys() == exact.keys()
    for name, expected in exact.items():
        assert_close(found[name], expected, tolerance)


@pytest.fixture
def stages():
    """Those that ran, of both passes."""
    seen = []

    def note(run, arguments):
        seen.append(run)
        return run(arguments)

    token = pipeline.observer.set(note)
    with torch.autograd.set_multithreading_enabled(False):
        yield seen
    pipeline.observer.reset(token)


def plans_among(stages):
    return [run.last_plan for run in stages if isinstance(run, PlannedStage)]
