"""Whole models as PyTorch's two exporters write them, against ONNX Runtime and PyTorch."""

import collections
import functools

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from skimage import data
from torch import nn

import graphconv as gcv
from benchmarks import models
from graphconv.core.dtypes import DType
from graphconv.graph import snapshot
from graphconv.verification.measurement import measure_error
from tests.harness import normal, run_poisoned
from tests.planning.memory.test_packing import live_peak
from tests.pretrained import resnet_weights


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def photographs():
    """As scikit-image ships them: a cat by Stefan van der Walt, and a coffee by Rachel Michetti, both CC0."""
    squares = (data.chelsea()[:, 75:375], data.coffee()[:, 100:500])
    images = [torch.from_numpy(square.copy()).permute(2, 0, 1)[None] / 255 for square in squares]
    batch = torch.cat([F.interpolate(image, size=224, mode="bicubic", antialias=True) for image in images])
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((batch - mean) / deviation).contiguous().numpy()


@functools.cache
def pretrained(layers, folder):
    """ResNet-18 comes from the new exporter, with external data, and ResNet-50 from the old one."""
    model = models.ResNet(layers).eval()
    model.load_state_dict(resnet_weights(layers))
    path = models.export(model, torch.zeros(3, 3, 224, 224), folder / f"{layers}.onnx", dynamo=layers == 18)
    (logits,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
        None, {"x": photographs()}
    )
    cat, coffee = logits.argmax(axis=1)
    assert 281 <= cat <= 285
    assert coffee in (967, 968), "espresso or cup"
    return path, logits


@pytest.mark.pretrained
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("float16", 1e-2), ("bfloat16", 6e-2)])
@pytest.mark.parametrize("layers", [18, 50])
def test_pretrained_resnets_give_onnx_runtimes_logits(device, layers, dtype, bound, folder):
    path, expected = pretrained(layers, folder)
    x = photographs().astype(DType(dtype).numpy)
    plan = gcv.plan(gcv.from_onnx(path, input_shapes={"x": x.shape}, dtype=dtype), device=device)
    (logits,) = run_poisoned(plan, {"x": x}, device).values()
    assert logits.dtype == x.dtype
    assert measure_error(logits, expected).l2 <= bound
    assert logits.astype(np.float32).argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()
    assert plan.workspace_bytes <= 1.02 * live_peak(plan)


class Medley(nn.Module):
    """One output for each thing that an exporter spells in a way of its own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([
            nn.GroupNorm(2, 8), nn.GroupNorm(4, 8, affine=False), nn.InstanceNorm2d(8), nn.BatchNorm2d(8),
            nn.SiLU(), nn.GELU(), nn.GELU(approximate="tanh"), nn.ReLU6(),
            nn.Hardswish(), nn.PReLU(8), nn.Dropout(),
            nn.Conv2d(8, 4, 4, padding="same", groups=2),
            nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect"),
            nn.Conv2d(8, 4, 3, padding=1, padding_mode="circular"),
            nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1), nn.Linear(10, 3), nn.LayerNorm(10),
            nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=1.7), nn.Upsample(size=(7, 13)),
            nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.UpsamplingBilinear2d(scale_factor=2),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.AdaptiveAvgPool2d(2), nn.ZeroPad2d((1, 2, 0, -1)), nn.PixelShuffle(2), nn.Tanh(),
        ])  # fmt: skip
        self.head = nn.Linear(8, 3)
        nn.init.uniform_(self.layers[9].weight)

    def forward(self, x):
        pooled = F.adaptive_avg_pool2d(x, 1)
        return (
            *(layer(x) for layer in self.layers),
            self.head(pooled.view(x.size(0), -1)),
            x * torch.sigmoid(pooled).expand_as(x),
            F.interpolate(x, size=(5, x.shape[3] * 2), mode="bilinear"),
            torch.cat(x.chunk(2, dim=1)[::-1], dim=1),
            x[:, 1, 1:-1],
            x[..., 1::2, ::3],
            x[:, ::3].flip(1, 3),
            x.repeat(1, 2, 1, 3),
            x.mean((2, 3)),
            x.sum(1),
            F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1),  # as_strided, and so a Gather, in the new one
            pooled.view(x.size(0), 8, -1).squeeze(2),  # an If in the old one
            x.amax(1, keepdim=True),
            1 - x / 2,
        )


def check_against_pytorch(model, shape, path, device, bound):
    """The batch differs from the one that the exporter saw."""
    x = normal(shape)
    graph = gcv.from_onnx(path, input_shapes={"x": shape})
    plan = gcv.plan(graph, device=device)
    results = run_poisoned(plan, {"x": x}, device)
    with torch.no_grad():
        expected = model.double()(torch.from_numpy(x).double())
    pairs = zip(results.items(), expected if isinstance(expected, tuple) else [expected], strict=True)
    for (name, result), wanted in pairs:
        assert result.shape == wanted.shape, name
        assert measure_error(result, wanted.numpy()).l2 <= bound, name
    return collections.Counter(operation.kind for operation in snapshot(graph).operations), plan


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 20), (True, 18)])
def test_each_exporters_spellings(dynamo, opset, tmp_path):
    torch.manual_seed(0)
    model = models.with_random_norms(Medley())
    if opset < 17:  # it would be spelled with a square root
        model.layers[16] = nn.ReLU()
    path = models.export(model, torch.zeros(2, 8, 6, 10), tmp_path / "m.onnx", dynamo=dynamo, opset=opset)
    kinds, _ = check_against_pytorch(model, (3, 8, 6, 10), path, "cpu", 1e-5)
    assert [kinds[kind] for kind in ("silu", "gelu", "gelu_tanh", "instance_norm", "sigmoid")] == [1] * 5


class Gathered(nn.Module):
    def forward(self, x):
        rows = x.flatten(2)
        extents = {"scale_factor": 2}, {"scale_factor": 1.37}, {"size": 4}
        return (
            *(F.interpolate(x, mode="nearest-exact", **extent) for extent in extents),
            *(F.interpolate(rows, mode="linear", **extent) for extent in extents),
            F.interpolate(rows, size=20, mode="linear", align_corners=True),
        )


def test_interpolation_that_the_new_exporter_spells_as_gathers(tmp_path):
    path = models.export(Gathered().eval(), torch.zeros(2, 3, 5, 7), tmp_path / "m.onnx", dynamo=True)
    kinds, _ = check_against_pytorch(Gathered(), (1, 3, 5, 7), path, "cpu", 1e-5)
    assert kinds == {"reshape": 1, "interpolate": 7}


def test_a_3d_unet(device, tmp_path):
    torch.manual_seed(0)
    model = models.with_random_norms(models.UNet3d())
    path = models.export(model, torch.zeros(2, 1, 16, 16, 24), tmp_path / "m.onnx", dynamo=False)
    kinds, plan = check_against_pytorch(model, (1, 1, 16, 16, 24), path, device, 1e-4)
    assert kinds == collections.Counter(
        conv=15, instance_norm=14, leaky_relu=14, max_pool=3, conv_transpose=3, cat=3
    )
    assert plan.workspace_bytes <= 1.02 * live_peak(plan)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_vae_decoder(device, dynamo, tmp_path):
    torch.manual_seed(0)
    model = models.with_random_norms(models.vae_decoder((128, 64)))
    path = models.export(model, torch.zeros(2, 4, 6, 10), tmp_path / "m.onnx", dynamo=dynamo)
    kinds, plan = check_against_pytorch(model, (3, 4, 6, 10), path, device, 1e-4)
    assert kinds == collections.Counter(conv=8, group_norm=5, silu=5, add=2, interpolate=1)
    assert plan.workspace_bytes <= 1.02 * live_peak(plan)
