"""The promise on real data, through each entry that makes it, from the first call."""

import copy

import pytest
import torch
from torch import nn

import graphconv as gcv
import graphconv.torch as gct
from graphconv.core.processors import has_amx
from tests.torch.cases import TOLERANCES, in_float64, relative_error, strict_and_fresh  # noqa: F401
from tests.tuning.data.hard_data import KINDS, hard_data

CLASSES = {
    "fp32": (torch.float32, TOLERANCES[torch.float32]),
    "tf32": (torch.float32, 1e-3),
    "bf16": (torch.bfloat16, TOLERANCES[torch.bfloat16]),
    "fp16": (torch.float16, TOLERANCES[torch.float16]),
}
# Channels, side and batch at which the device's own choice is Winograd.
SIZES = {"cpu": (64, 26, 1), "cuda": (512, 34, 4)}


def converted(layer, x, tolerance):
    return gct.convert(copy.deepcopy(layer), tolerance=tolerance)(x)


def compiled(layer, x, tolerance):
    torch.compiler.reset()
    return torch.compile(layer, backend="graphconv", options={"tolerance": tolerance})(x)


def planned(layer, x, **options):
    graph = gcv.Graph()
    source = graph.input("x", x.shape, x.dtype, channels_last=True)
    graph.output("y", graph.conv(source, graph.constant("w", layer.weight.detach())))
    return gcv.plan(graph, device=x.device.type, **options)


def with_example(layer, x, tolerance):
    return planned(layer, x, tolerance=tolerance, example={"x": x}).run({"x": x})["y"]


def tuned(layer, x, tolerance):
    plan = planned(layer, x, tolerance=tolerance, tuning_store=False)
    return plan.tune({"x": x}, trials=2).run({"x": x})["y"]


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
@pytest.mark.sampled
def test_each_entry_keeps_the_tolerance_or_twice_pytorchs_error(kind, name, device):
    (dtype, tolerance), (channels, *size) = CLASSES[name], SIZES[device]
    x, w = (tensor.to(device, dtype) for tensor in hard_data(kind, channels, *size))
    layer = nn.Conv2d(channels, channels, 3, bias=False)
    layer.weight = nn.Parameter(w)
    exact = in_float64(layer, x)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=name == "tf32"):
        bound = max(tolerance, 2 * relative_error(layer(x), exact))
    errors = {
        entry.__name__: relative_error(entry(layer, x, tolerance), exact)
        for entry in (converted, compiled, with_example, tuned)
    }
    assert max(errors.values()) <= bound, errors


@pytest.mark.parametrize("name", CLASSES)
@torch.no_grad()
def test_on_normal_data_no_layer_moves(name, device):
    (dtype, tolerance), (channels, *size) = CLASSES[name], SIZES[device]
    layer = gct.convert(nn.Conv2d(channels, channels, 3).to(device, dtype), tolerance=tolerance)
    for seed in range(3):
        x = hard_data("normal", channels, *size, seed)[0].to(device, dtype)
        for _ in range(62):
            layer(x)
    (plan,) = gct.plans()
    has_tensor_cores = device == "cuda" or (name == "bf16" and has_amx())
    assert plan.explain()[0].variant.startswith("winograd") or has_tensor_cores
    assert not plan._options.moves
