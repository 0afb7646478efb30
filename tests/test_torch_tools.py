"""Converted layers under PyTorch's other tools, which must see what they see of PyTorch's own layers."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import graphconv.torch as gct
from tests.torch_cases import assert_close, strict_and_fresh  # noqa: F401


@pytest.fixture(params=[nn.Conv2d, nn.ConvTranspose2d])
def case(request, device):
    """PyTorch's layer, a converted copy and an input."""
    theirs = request.param(4, 6, 3, stride=2, padding=1, device=device)
    x = torch.randn(2, 4, 5, 4, device=device, requires_grad=True)
    return theirs, gct.convert(copy.deepcopy(theirs)), x


def test_a_gradient_without_memory_gives_zeros(case):
    _, ours, x = case
    gradients = torch.autograd.grad(ours(x).sgn().sum(), [x, *ours.parameters()])
    assert [gradient.count_nonzero().item() for gradient in gradients] == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients_match(case):
    *layers, x = case
    batch = torch.randn(3, *layers[0](x).shape, device=x.device)
    expected, results = (
        torch.autograd.grad(layer(x), [x, *layer.parameters()], batch, is_grads_batched=True)
        for layer in layers
    )
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


def test_the_flop_counter_counts_the_same(case):
    *layers, x = case
    counts = []
    for layer in layers:
        with FlopCounterMode(display=False) as counter:
            layer(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[1] == counts[0] > 0


def test_a_layer_whose_forward_was_replaced_is_left_alone():
    layer = nn.Conv2d(4, 4, 3)
    layer.forward = lambda x, scale: scale * x
    (row,) = gct.explain(gct.convert(layer, (torch.randn(1, 4, 5, 5), 2)))
    assert type(layer) is nn.Conv2d
    assert (row.converted, row.reason) == (False, "its forward has been replaced, and may compute anything")
