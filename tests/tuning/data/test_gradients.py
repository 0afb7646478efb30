"""Gradients are checked and watched like any other data, in a GPU's plan for both of a layer's."""

import numpy as np
import pytest
import torch

import graphconv as gcv
from graphconv.api.guarding import Guard
from graphconv.core.dtypes import DType
from graphconv.core.errors import AccuracyWarning
from tests.tuning.data.test_guarding import TOLERANCE, target  # noqa: F401

SHAPE, FILTERS = (2, 32, 24, 24), (32, 32, 3, 3)

pytestmark = pytest.mark.filterwarnings("ignore:.*algorithm= allows")


def operands(kind):
    rng = np.random.default_rng(0)
    x, dy, w = (rng.standard_normal(shape) for shape in (SHAPE, SHAPE, FILTERS))
    match kind:
        case "tiny":
            dy *= 1e-30
        case "sparse":  # as from a loss on a few points
            dy *= rng.random(SHAPE) < 0.002
        case "heavy_tailed":
            x, dy = np.exp(2 * x), rng.standard_cauchy(SHAPE)
        case "cancelling":  # as between an activation and a norm, and clear of the borders
            dy[..., ::23, :] = dy[..., ::23] = 0
            dy[..., 1:-1, 1:-1] -= dy[..., 1:-1, 1:-1].mean((2, 3), keepdims=True)
            x += 30
    return {name: each.astype(DType.BFLOAT16.numpy) for name, each in {"x": x, "dy": dy, "w": w}.items()}


def guard_of_gradients(target):  # noqa: F811
    """So small a layer would take implicit GEMM, which cannot miss."""
    graph = gcv.Graph()
    x, dy, w = (
        graph.input(name, shape, "bfloat16", channels_last=True)
        for name, shape in (("x", SHAPE), ("dy", SHAPE), ("w", FILTERS))
    )
    graph.output("dx", graph.conv_backward_data(dy, w, SHAPE, padding=1, name="data"))
    graph.output("dw", graph.conv_backward_weights(x, dy, FILTERS, padding=1, name="weights"))
    return Guard(
        gcv.plan(graph, device=target, algorithm=["winograd_4x4_fp16_m16", "winograd_4x4_fp16_m32_dy"])
    )


def error_of_a_call(guard, feed):
    """The larger of the two gradients'."""
    results = []

    def run(plan, executor):
        results.append(executor.run(plan._signature.bind(feed, None, None), None))

    guard.run(run) if guard.is_due() else run(guard.plan, guard.plan._start())
    x, dy, w = (torch.from_numpy(each.astype(np.float64)) for each in feed.values())
    exact = {
        "dx": torch.nn.grad.conv2d_input(SHAPE, w, dy, padding=1).numpy(),
        "dw": torch.nn.grad.conv2d_weight(x, FILTERS, dy, padding=1).numpy(),
    }
    return max(
        np.linalg.norm(results[-1][name].astype(np.float64) - each) / np.linalg.norm(each)
        for name, each in exact.items()
    )


@pytest.mark.parametrize("kind", ["tiny", "sparse", "heavy_tailed", "cancelling"])
def test_hard_gradients_keep_the_tolerance_from_the_first_call(kind, target):  # noqa: F811
    assert error_of_a_call(guard_of_gradients(target), operands(kind)) < TOLERANCE


def test_a_weight_gradient_that_comes_to_cancel_is_caught(target, monkeypatch):  # noqa: F811
    monkeypatch.setattr("graphconv.api.guarding.WATCH_PERIOD", 4)
    guard, hard = guard_of_gradients(target), operands("cancelling")
    first = guard.plan
    error_of_a_call(guard, operands("normal"))
    assert guard.plan is first
    with pytest.warns(AccuracyWarning, match="the data has changed.*'weights'|algorithm= allows"):
        errors = [error_of_a_call(guard, hard) for _ in range(6)]
    assert errors[0] > TOLERANCE > errors[-1]
