"""Results and gradients lie in memory as PyTorch's do, whatever views they were made from."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._prims_common import suggest_memory_format

import graphconv.torch as gct
from graphconv.torch.memory_orders import suggests_channels_last
from tests.marks import quick
from tests.torch.cases import TOLERANCES, assert_close, in_float64, strict_and_fresh  # noqa: F401


def permuted(tensor, order):
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def channels_last(tensor):
    return permuted(tensor, [0, *range(2, tensor.ndim), 1])


def like_an_image(tensor):
    """As `image.permute(2, 0, 1).unsqueeze(0)`, if there is one sample."""
    if len(tensor) > 1:
        return channels_last(tensor)
    return permuted(tensor[0], [*range(1, tensor.ndim - 1), 0]).unsqueeze(0)


def some_view(tensor, draw):
    """The same values."""
    views = [
        lambda: tensor,
        lambda: channels_last(tensor),
        lambda: like_an_image(tensor),
        lambda: permuted(tensor, draw.sample(range(tensor.ndim), tensor.ndim)),
        lambda: torch.stack([tensor, tensor], -1)[..., 1],
        lambda: channels_last(torch.cat([tensor, tensor], 1))[:, tensor.shape[1] :],
        lambda: torch._neg_view(channels_last(-tensor)),
    ]
    return draw.choice(views)()


def drawn_layer(draw, device, channels=None, rank=None):
    rank, transposed = rank or draw.choice([1, 2, 2, 3]), draw.random() < 0.35
    taps = [draw.choice([1, 3]) for _ in range(rank)]
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(
        channels or draw.choice([1, 3, 8]), draw.choice([1, 4]), taps, draw.choice([1, 1, 2]),
        [size // 2 for size in taps], bias=draw.random() < 0.5, device=device,
    )  # fmt: skip
    layer.weight.data = some_view(layer.weight.data, draw).resolve_neg()
    return layer


def drawn_input(layer, draw):
    space = [draw.choice([1, 5, 5]) for _ in layer.kernel_size]
    x = torch.randn(draw.choice([1, 1, 2]), layer.in_channels, *space).to(layer.weight)
    x = some_view(x, draw)
    return (x[0] if draw.random() < 0.2 else x).detach().requires_grad_()


def through(functions, layer, x):
    function = getattr(functions, f"conv{'_transpose' * layer.transposed}{len(layer.kernel_size)}d")
    return function(x, layer.weight, layer.bias, layer.stride, layer.padding)


def strides_that_matter(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def test_the_order_is_read_from_strides_as_pytorch_reads_it():
    draw, answers = random.Random(0), set()
    for _ in range(1000):
        tensor = some_view(torch.empty([draw.choice([1, 1, 2, 3]) for _ in range(draw.choice([4, 5]))]), draw)
        expected = suggest_memory_format(tensor) != torch.contiguous_format
        assert suggests_channels_last(tensor.shape, tensor.stride()) == expected
        answers.add(expected)
    assert answers == {False, True}


def test_a_permuted_image_can_be_viewed_after_its_convolution(device):
    layer = nn.Conv2d(3, 8, 3, device=device)
    image = torch.randn(9, 7, 3, device=device).permute(2, 0, 1)
    expected = in_float64(layer, image).view(-1)
    gct.convert(layer)
    for x in image, image.unsqueeze(0):
        assert_close(layer(x).view(-1), expected)
        assert_close(through(gct, layer, x).view(-1), expected)


@pytest.mark.parametrize("seed", quick(30, range(80)))
def test_a_drawn_layer_gives_pytorchs_values_and_strides(seed, device):
    draw = random.Random(seed)
    dtype = draw.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
    theirs = drawn_layer(draw, device).to(dtype)
    ours = gct.convert(copy.deepcopy(theirs), cache_weights=True)
    ours.weight.data = theirs.weight.data  # a copy has no gaps, and so other strides
    x, exact = drawn_input(theirs, draw), copy.deepcopy(theirs).cpu().double()
    expected = theirs(x)
    dy = some_view(torch.randn_like(expected), draw)
    wide = x.detach().cpu().double().requires_grad_()
    exact.weight.data = exact.weight.data.clone(memory_format=torch.contiguous_format)
    values = exact(wide), *torch.autograd.grad(exact(wide), (wide, exact.weight), dy.cpu().double())
    try:
        forms = torch.autograd.grad(expected, (x, theirs.weight), dy)
    except RuntimeError as error:  # PyTorch's CPU kernels fail on a few orders of weights with one channel
        assert "grad_weight" in str(error)  # noqa: PT017
        forms = ()

    for y in ours(x), through(gct, ours, x):
        gradients = torch.autograd.grad(y, (x, ours.weight), dy)
        assert y.stride() == expected.stride()
        for gradient, form in zip(gradients, forms, strict=False):
            assert strides_that_matter(gradient) == strides_that_matter(form)
        for result, value in zip((y, *gradients), values, strict=True):
            # One sum alone may cancel, so the scale is at least that of its terms.
            assert (result.cpu() - value).norm() <= TOLERANCES[dtype] * max(value.norm(), 1)
    with torch.no_grad():
        assert ours(x).stride() == expected.stride()
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert through(gct, ours, mode.from_tensor(x)).stride() == expected.stride()


@pytest.mark.parametrize("seed", range(15))
def test_a_drawn_model_passes_its_order_on_as_pytorchs_does(seed, device):
    draw = random.Random(seed)
    layers = [drawn_layer(draw, device, rank=2)]
    for _ in range(2):
        layers += [nn.SiLU(), drawn_layer(draw, device, layers[-1].out_channels, 2)]
    theirs, x = nn.Sequential(*layers), drawn_input(layers[0], draw)
    ours = gct.convert(copy.deepcopy(theirs))
    with torch.autocast(device, torch.bfloat16, enabled=seed % 3 == 0):
        y, expected = ours(x), theirs(x)
    assert (y.stride(), y.dtype) == (expected.stride(), expected.dtype)
    torch.testing.assert_close(y, expected, rtol=0, atol=10 * TOLERANCES[y.dtype])


@pytest.mark.parametrize("shape", [(2, 4, 3, 3, 3), (2, 4, 20, 20, 20), (0, 4, 3, 3, 3)])
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_volumes_follow_the_kernel_that_pytorch_would_take(shape, place):
    x, w = channels_last(torch.randn(shape, device=place)), torch.randn(4, 4, 3, 3, 3, device=place)
    for part in x, x[:1]:
        assert gct.conv3d(part, w).stride() == F.conv3d(part, w).stride()


def test_a_compiled_step_has_the_same_strides(device):
    layer = nn.Conv2d(1, 8, 3, device=device).to(memory_format=torch.channels_last)
    compiled = torch.compile(
        gct.convert(copy.deepcopy(layer)), backend="aot_eager", dynamic=True, fullgraph=True
    )
    for size in 7, 9:
        x = torch.randn(2, 1, size, 6, device=device, requires_grad=True)
        y, expected = compiled(x), layer(x)
        assert y.stride() == expected.stride()
        assert_close(*(torch.autograd.grad(result.square().sum(), x)[0] for result in (y, expected)))
