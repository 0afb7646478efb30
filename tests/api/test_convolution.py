"""Convolutions against the float64 reference, on each device."""

import itertools

import numpy as np
import pytest

import graphconv as gcv
from tests.harness import (
    CLASSES,
    assert_matches_reference,
    assert_within,
    conv_error,
    conv_graph,
    normal,
    run_poisoned,
)

both_orders = pytest.mark.parametrize("channels_last", [True, False], ids=["nhwc", "nchw"])
every_class = pytest.mark.parametrize(("dtype", "tolerance"), CLASSES.values(), ids=CLASSES)


@both_orders
@pytest.mark.parametrize("tile", [f"{h}x{w}" for h, w in itertools.product(range(2, 7), repeat=2)])
def test_every_tile_on_sizes_that_no_tile_divides(device, tile, channels_last):
    x, w = normal((2, 12, 13, 17), channels_last=channels_last), normal((20, 12, 3, 3))
    error, choice = conv_error(x, w, device, algorithm=f"winograd_{tile}")
    assert choice.variant.startswith(f"winograd_{tile}_")
    assert_within(error, 1e-5)


@both_orders
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("domain", ["fp32", "split", "fp16_m32", "fp16_m16"])
def test_every_domain_with_every_type(device, domain, dtype, channels_last):
    x, w = normal((3, 72, 11, 14), dtype, channels_last=channels_last), normal((40, 72, 3, 3), dtype)
    error, choice = conv_error(x, w, device, algorithm=f"winograd_3x4_{domain}", tolerance=4e-3)
    assert_within(error, 1.15 * choice.error)


GEOMETRIES = {
    "no padding": ((2, 8, 9, 10), (8, 8, 3, 3), {"padding": 0}),
    "unequal padding": ((2, 8, 9, 10), (8, 8, 3, 3), {"padding": ((0, 2), (1, 0))}),
    "padding past the filter": ((2, 8, 5, 4), (8, 8, 3, 3), {"padding": (9, 4)}),
    "one pixel": ((64, 16, 1, 1), (24, 16, 3, 3), {}),
    "one row": ((4, 16, 1, 37), (24, 16, 3, 3), {}),
    "one output": ((1, 16, 3, 3), (64, 16, 3, 3), {"padding": 0}),
    "one input channel": ((2, 1, 15, 15), (24, 1, 3, 3), {}),
    "one output channel": ((2, 24, 25, 25), (1, 24, 3, 3), {}),
    "odd channels": ((2, 7, 10, 10), (13, 7, 3, 3), {}),
    "groups": ((2, 32, 10, 10), (48, 8, 3, 3), {"groups": 4}),
    "odd groups": ((2, 15, 10, 10), (21, 5, 3, 3), {"groups": 3}),
    "depthwise": ((2, 40, 10, 10), (40, 1, 3, 3), {"groups": 40}),
    "more channels than a block": ((1, 4200, 6, 6), (32, 4200, 3, 3), {}),
    "dilation": ((2, 8, 17, 19), (8, 8, 3, 3), {"padding": "same", "dilation": (2, 3)}),
    "5x5": ((2, 8, 12, 13), (8, 8, 5, 5), {"padding": 2}),
    "even filter": ((2, 8, 12, 13), (8, 8, 2, 4), {"padding": "same"}),
    "1x1": ((2, 8, 12, 13), (8, 8, 1, 1), {"padding": 0}),
    "7x1": ((2, 8, 12, 13), (8, 8, 7, 1), {"padding": (3, 0)}),
    "1-D": ((2, 8, 101), (8, 8, 3), {}),
    "3-D": ((2, 8, 5, 6, 7), (8, 8, 3, 3, 3), {}),
}


@both_orders
@pytest.mark.parametrize("name", ["fp32", "bf16"])
@pytest.mark.parametrize(("x_shape", "w_shape", "geometry"), GEOMETRIES.values(), ids=GEOMETRIES)
@pytest.mark.sampled
def test_geometry(device, x_shape, w_shape, geometry, name, channels_last):
    dtype, tolerance = CLASSES[name]
    x, w = normal(x_shape, dtype, channels_last=channels_last), normal(w_shape, dtype)
    # Each type's usual GPU domain, so that the CPU tests the padding and scaling too.
    algorithm = "auto" if name == "fp32" else [f"-{tile}" for tile in _other_domains(x, w, geometry)]
    if (device, name, w_shape[1:]) == ("cpu", "bf16", (1, 3, 3)):
        # One term gives the errors a long tail: in larger tiles the worst is up to 15 times their norm.
        algorithm = "winograd_4x4_fp16_m16"
    error, _ = conv_error(x, w, device, geometry=geometry, algorithm=algorithm)
    assert_within(error, tolerance)


def _other_domains(x, w, geometry):
    plan = gcv.plan(conv_graph(x, w, **{"padding": 1, **geometry}), device="cpu")
    return [row.variant for row in plan.explain() if not row.variant.endswith("fp16_m16")]


@both_orders
@every_class
def test_each_class_keeps_its_tolerance(device, dtype, tolerance, channels_last):
    x, w = normal((2, 256, 20, 20), dtype, channels_last=channels_last), normal((128, 256, 3, 3), dtype)
    error, _ = conv_error(x, w, device, tolerance=tolerance)
    assert_within(error, tolerance)


ACTIVATIONS = ["relu", "silu", ("leaky_relu", 0.2), ("clamp", -0.5, 1.5)]


@both_orders
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_bias_and_activation(device, activation, channels_last):
    x, w = normal((2, 12, 9, 11), channels_last=channels_last), normal((18, 6, 3, 3), scale=0.15)
    graph = conv_graph(x, w, normal((18,)), padding=1, groups=2, activation=activation)
    plan = gcv.plan(graph, device=device, algorithm="winograd_4x4_split")
    assert_matches_reference(graph, run_poisoned(plan, {"x": x}, device), {"x": x}, 1e-5)


@pytest.mark.parametrize("name", ["fp32", "bf16"])
@pytest.mark.parametrize(("x_last", "skip_last"), list(itertools.product([True, False], repeat=2)))
def test_residual_of_either_memory_order_between_two_activations(device, x_last, skip_last, name):
    dtype, tolerance = CLASSES[name]
    inputs = {
        "x": normal((2, 16, 9, 11), dtype, channels_last=x_last),
        "skip": normal((2, 72, 9, 11), dtype, channels_last=skip_last),
    }
    graph = gcv.Graph()
    x = graph.input("x", inputs["x"].shape, dtype, channels_last=x_last)
    skip = graph.input("skip", inputs["skip"].shape, dtype, channels_last=skip_last)
    w, bias = (
        graph.constant("w", normal((72, 16, 3, 3), dtype, scale=0.1)),
        graph.constant("b", normal((72,))),
    )
    graph.output("y", graph.relu(graph.add(graph.conv(x, w, bias, padding=1, activation="silu"), skip)))
    plan = gcv.plan(graph, device=device, algorithm="winograd_3x3")
    assert "elementwise" not in dict(plan.dag.nodes(data="kind")).values()
    assert_matches_reference(graph, run_poisoned(plan, inputs, device), inputs, tolerance)


@pytest.mark.parametrize(("dtype", "out_dtype"), [("bfloat16", "float32"), ("float32", "float16")])
def test_out_dtype(device, dtype, out_dtype):
    x, w = normal((2, 16, 9, 11), dtype), normal((8, 16, 3, 3), dtype)
    graph = conv_graph(x, w, padding=1, out_dtype=out_dtype)
    outputs = run_poisoned(gcv.plan(graph, device=device, tolerance=1e-3), {"x": x}, device)
    assert outputs["y"].dtype == out_dtype
    assert_matches_reference(graph, outputs, {"x": x}, 1e-3)


@both_orders
def test_slices_under_a_workspace_limit_at_batch_one(device, channels_last):
    x, w = normal((1, 16, 61, 59), channels_last=channels_last), normal((16, 16, 3, 3))
    options = {"algorithm": "winograd_4x4_split", "workspace_limit": 400_000, "threads": 1}
    plan = gcv.plan(conv_graph(x, w, padding=1), device=device, **options)
    assert plan.workspace_bytes <= 400_000
    assert plan._schedule.steps[-1].slices > 2
    assert_within(conv_error(x, w, device, **options)[0], 1e-5)


def test_empty_batch(device):
    x = np.zeros((0, 8, 6, 6), np.float32)
    y = gcv.conv(x, normal((4, 8, 3, 3)), padding=1, device=device)
    assert y.shape == (0, 4, 6, 6)


def test_batch_past_a_grid_axis(device):
    x, w = normal((70_000, 2, 2, 2)), normal((2, 2, 3, 3))
    assert_within(conv_error(x, w, device, algorithm="winograd_2x2_split")[0], 1e-5)


@every_class
def test_two_runs_give_the_same_bits(device, dtype, tolerance):
    x, w = normal((2, 640, 8, 8), dtype, channels_last=True), normal((64, 640, 3, 3), dtype)
    plan = gcv.plan(conv_graph(x, w, padding=1), device=device, tolerance=tolerance)
    first, second = (run_poisoned(plan, {"x": x}, device)["y"] for _ in range(2))
    assert np.isfinite(first.astype(np.float32)).all()
    assert first.tobytes() == second.tobytes()
