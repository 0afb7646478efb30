"""The stride-1 3×3 layers of pretrained timm/resnet18.a1_in1k, on the activations of a photograph."""

import functools

import pytest
import torch
import torch.nn.functional as F

import graphconv as gcv
from graphconv.core.dtypes import DType
from tests.harness import CLASSES, conv_error, conv_graph, laid_out
from tests.pretrained import resnet_weights

pytestmark = pytest.mark.pretrained

# Activations after a ReLU have long tails, and each error follows the size of its own result or tile.
LARGEST_OVER_L2 = 30


def photograph():
    """Chelsea the cat, by Stefan van der Walt (CC0), as scikit-image ships it."""
    from skimage import data

    image = torch.from_numpy(data.chelsea()[:, 75:375].copy()).permute(2, 0, 1)[None] / 255
    image = F.interpolate(image, size=224, mode="bicubic", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (image - mean) / deviation


@functools.cache
def layers():
    """The input and the weight of each stride-1 3×3 convolution, by name."""
    weights, found = resnet_weights(18), {}

    def conv_norm(x, conv, norm, stride=1):
        w = weights[f"{conv}.weight"]
        if w.shape[-1] == 3 and stride == 1:
            found[conv] = (x.numpy(), w.numpy())
        statistics = (weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2), *statistics)

    x = F.max_pool2d(conv_norm(photograph(), "conv1", "bn1", stride=2).relu(), 3, stride=2, padding=1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        hidden = conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        skip = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = (conv_norm(hidden, f"{block}.conv2", f"{block}.bn2") + skip).relu()

    label = int(F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).argmax())
    assert 281 <= label <= 285, "the network must see one of ImageNet's cats"
    assert len(found) == 13
    return found


def errors(name, device, choose_for, algorithm):
    dtype, tolerance = CLASSES[name]
    for layer, arrays in layers().items():
        x, w = (array.astype(DType(dtype).numpy) for array in arrays)
        x = laid_out(x, channels_last=True)
        choice = gcv.plan(
            conv_graph(x, w, padding=1), device=choose_for, tolerance=tolerance, algorithm=algorithm
        )._schedule.choices[0]
        yield (
            layer,
            choice.variant,
            conv_error(x, w, device, tolerance=tolerance, algorithm=choice.variant)[0],
        )


def assert_all_within(measured, tolerance):
    over = [
        row
        for row in measured
        if not (row[2].l2 <= tolerance and row[2].largest <= LARGEST_OVER_L2 * tolerance)
    ]
    assert over == []


@pytest.mark.parametrize("name", CLASSES)
def test_resnet18_within_tolerance(device, name):
    assert_all_within(errors(name, device, choose_for=device, algorithm="auto"), CLASSES[name][1])


@pytest.mark.parametrize("name", CLASSES)
def test_resnet18_in_the_staged_variants_an_h100_would_take(device, name):
    # Only a Hopper GPU can run the fused kernel.
    staged = ["winograd", "-winograd_fused", "-winograd_rows"]
    assert_all_within(errors(name, device, choose_for="h100", algorithm=staged), CLASSES[name][1])
