"""The GPU's sliding-window kernel for depthwise layers."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.nodes.direct import depthwise
from graphconv.numerics.tolerance import SAFETY_FACTOR
from tests.harness import (
    CLASSES,
    assert_matches_reference,
    assert_within,
    conv_graph,
    normal,
    problem_error,
    run_poisoned,
)
from tests.nodes.hopper.graphs import outputs_of, simulated_and_real

SLIDING = "direct_fp32_sliding"

# The class, x's shape, the filter's, the geometry, and the points to a thread.
CASES = {
    "7x7": ("bf16", (2, 192, 9, 30), (7, 7), {"padding": 3}, 14),
    "uneven padding": ("fp32", (3, 24, 11, 13), (3, 4), {"padding": ((0, 4), (5, 1)), "dilation": (2, 1)}, 7),
    "odd channels": ("fp16", (2, 7, 6, 19), (5, 5), {}, 8),
    "1-D": ("fp32", (3, 10, 45), (17,), {"padding": 8}, 4),
    "3-D": ("fp16", (2, 48, 5, 6, 3), (2, 3, 3), {"padding": 1, "dilation": (2, 1, 1)}, 4),
}


def chosen(x_shape, filter_shape, dtype="bfloat16", *, channels_last=True, **geometry):
    graph = gcv.Graph()
    x = graph.input("x", x_shape, dtype, channels_last=channels_last)
    w = graph.constant("w", shape=(x_shape[1], 1, *filter_shape), dtype=dtype)
    graph.output("y", graph.conv(x, w, groups=x_shape[1], **geometry))
    (only,) = gcv.plan(graph, device="h100")._schedule.choices
    return only.estimate.variant


@pytest.mark.parametrize(("width", "points"), [(56, 14), (16, 8), (7, 7), (4, 4)])
def test_a_depthwise_layer_slides_in_runs_that_suit_its_width(width, points):
    variant = chosen((256, 96, 32, width), (5, 5), padding=2)
    assert (variant.name, variant.settings) == (SLIDING, {"points": points})
    assert {other.settings["points"] for other in variant.alternatives()} == {4, 7, 8, 14} - {points}


@pytest.mark.parametrize(
    "other", [{"stride": 5}, {"dilation": 2}, {"channels_last": False}, {"dtype": "int8"}], ids=str
)
def test_other_layers_do_not_slide(other):
    assert chosen((64, 96, 32, 32), (5, 5), **other).name != SLIDING


def test_a_large_channels_first_layer_slides_over_copies():
    assert chosen((64, 96, 32, 32), (7, 7), padding=3, channels_last=False).name == f"{SLIDING}_repacked"


@simulated_and_real
@pytest.mark.parametrize("transposed", [False, True])
def test_sliding_over_copies(gpu, transposed):
    graph, inputs = gcv.Graph(), {"x": normal((2, 40, 9, 13), "float16")}
    x, w = graph.input("x", (2, 40, 9, 13), "float16"), graph.constant("w", normal((40, 1, 5, 5), "float16"))
    convolve = graph.conv_transpose if transposed else graph.conv
    graph.output("y", graph.relu(convolve(x, w, padding=1, groups=40)))
    plan = gcv.plan(graph, device=gpu, algorithm=f"{SLIDING}_repacked")
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward_data"])
@pytest.mark.parametrize(("name", "x_shape", "filter_shape", "geometry", "points"), CASES.values(), ids=CASES)
def test_against_the_reference(monkeypatch, name, x_shape, filter_shape, geometry, points, direction):
    monkeypatch.setattr(depthwise, "_RUN_LENGTHS", (points,))
    (dtype, tolerance), channels = CLASSES[name], x_shape[1]
    error, taken = problem_error(
        direction, x_shape, (channels, 1, *filter_shape), dtype, "cuda", channels_last=True,
        geometry={"groups": channels, **geometry}, algorithm=SLIDING,
    )  # fmt: skip
    assert taken.estimate.variant.settings == {"points": points}
    assert_within(error, tolerance)
    assert error.l2 <= max(SAFETY_FACTOR * taken.error, 3e-7)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("filter_shape", "stride"), [((3, 3), 2), ((5, 5), (1, 2)), ((2, 4, 7), (2, 3, 3))], ids=str
)
def test_strides(filter_shape, stride):
    error, _ = problem_error(
        "forward", (2, 24, *[23] * len(filter_shape)), (24, 1, *filter_shape), "float16", "cuda",
        channels_last=True, geometry={"groups": 24, "padding": 1, "stride": stride}, algorithm=SLIDING,
    )  # fmt: skip
    assert_within(error, 1e-3)


@pytest.mark.gpu
def test_bias_residual_and_activations():
    inputs = {"x": normal((2, 16, 9, 10), channels_last=True), "skip": normal((2, 16, 9, 10), seed=1)}
    graph = gcv.Graph()
    x, skip = graph.input("x", (2, 16, 9, 10), channels_last=True), graph.input("skip", (2, 16, 9, 10))
    w, bias = graph.constant("w", normal((16, 1, 3, 3))), graph.constant("b", normal((16,)))
    y = graph.conv(x, w, bias, padding=1, groups=16, activation="silu")
    graph.output("y", graph.relu(graph.add(y, skip)))
    plan = gcv.plan(graph, device="cuda", algorithm=SLIDING)
    assert_matches_reference(graph, run_poisoned(plan, inputs, "cuda"), inputs, 1e-5)


@pytest.mark.gpu
def test_a_nan_reaches_only_the_results_that_depend_on_it():
    x = normal((2, 16, 9, 10), channels_last=True)
    x[1, 5, 4, 3] = np.nan
    plan = gcv.plan(
        conv_graph(x, normal((16, 1, 3, 3)), padding=1, groups=16), device="cuda", algorithm=SLIDING
    )
    expected = np.zeros(x.shape, bool)
    expected[1, 5, 3:6, 2:5] = True
    np.testing.assert_array_equal(np.isnan(run_poisoned(plan, {"x": x}, "cuda")["y"]), expected)
