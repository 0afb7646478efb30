"""Weight gradients that read another direction's V, on a GPU and in its simulation."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.api.guarding import Guard
from graphconv.graph import snapshot
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.verification import reference
from graphconv.verification.measurement import measure_error
from graphconv.verification.simulation import simulate
from tests.harness import assert_matches_reference, assert_within, normal, run_poisoned
from tests.tuning.data.test_guarding import target  # noqa: F401

TOLERANCE = 4e-3

both_windows = pytest.mark.parametrize("windows", ["x", "dy"])


def layer(x_shape, w_shape, windows, channels_last=True, before=lambda graph, value: value, **geometry):
    """The weight gradient, and the direction that cuts windows from the same tensor."""
    graph = gcv.Graph()
    x, w = (
        graph.input(name, shape, "bfloat16", channels_last=channels_last)
        for name, shape in (("x", x_shape), ("w", w_shape))
    )
    x = before(graph, x)
    y = graph.conv(x, w, name="forward", **geometry)
    dy = graph.input("dy", y.shape, "bfloat16", channels_last=channels_last)
    graph.output("dw", graph.conv_backward_weights(x, dy, w_shape, name="weights", **geometry))
    if windows == "dy":
        graph.output("dx", graph.conv_backward_data(dy, w, x.shape, name="data", **geometry))
    else:
        graph.output("y", y)
    return graph


def plan_and_feed(graph, device, tile, windows, channels_last=True):
    names = [
        f"winograd_{tile}_{end}" for end in ("fp16_m16", f"fp16_m32_{windows}", f"fp16_m32_folded_{windows}")
    ]
    plan = gcv.plan(graph, device=device, algorithm=names)
    inputs = enumerate(plan._schedule.inputs.items())
    return plan, {
        name: normal(buffer.spec.shape, "bfloat16", seed=seed, channels_last=channels_last)
        for seed, (name, buffer) in inputs
    }


def run(plan, feed, device):
    return run_poisoned(plan, feed, device) if device == "cuda" else simulate(plan._schedule, feed)


def count(plan, kind):
    return sum(node.kind == kind for node in plan._schedule.nodes)


LAYERS = {
    "plain": ("4x4", (2, 32, 13, 17), (64, 32, 3, 3), {"padding": 1}),
    "unequal": ("3x2", (3, 20, 9, 10), (12, 20, 2, 4), {"padding": ((0, 2), (5, 0))}),
    "groups": ("2x4", (2, 15, 17, 10), (21, 5, 3, 3), {"padding": 1, "groups": 3, "dilation": (2, 1)}),
    "chunks": ("2x2", (2, 8, 66, 62), (16, 8, 3, 3), {"padding": 1}),
    "1-D": ("6", (2, 24, 101), (16, 24, 3), {"padding": 1}),
    "folded": ("1x4x4", (2, 32, 5, 6, 7), (64, 32, 3, 3, 3), {"padding": 1}),
    "folded causally": (
        "1x4",
        (3, 64, 9, 10),
        (64, 32, 3, 3),
        {"padding": ((3, 0), (1, 1)), "dilation": (2, 1), "groups": 2},
    ),
}


@both_windows
@pytest.mark.parametrize("channels_last", [True, False], ids=["nhwc", "nchw"])
@pytest.mark.parametrize(("tile", "x_shape", "w_shape", "geometry"), LAYERS.values(), ids=LAYERS)
def test_one_transform_serves_both(tile, x_shape, w_shape, geometry, channels_last, windows, target):  # noqa: F811
    graph = layer(x_shape, w_shape, windows, channels_last, **geometry)
    plan, feed = plan_and_feed(graph, target, tile, windows, channels_last)
    assert count(plan, "input_transform") == 2
    results, exact = run(plan, feed, target), reference.evaluate(snapshot(graph), feed)
    assert_matches_reference(graph, results, feed, TOLERANCE)
    (predicted,) = (each.error for each in plan._schedule.choices if each.operation.name == "weights")
    assert 0.85 * predicted < measure_error(results["dw"], exact["dw"]).l2 < SAFETY_FACTOR * predicted


@both_windows
@pytest.mark.parametrize("name", ["plain", "folded"])
@pytest.mark.parametrize(
    "scales",
    [
        ((1, 1), (1, 0)),
        ((1e-3, 1), (1, 1e-3)),
        ((1e-20, 1e20), (1e-20, 1e-10)),
        ((1e33, 1e33), (1e-33, 1e-31)),
    ],
    ids=str,
)
def test_samples_of_any_magnitudes(scales, name, windows, target):  # noqa: F811
    tile, x_shape, w_shape, geometry = LAYERS[name]
    graph = layer(x_shape, w_shape, windows, **geometry)
    plan, feed = plan_and_feed(graph, target, tile, windows)
    for role, of_samples in zip(("x", "dy"), scales, strict=True):
        for sample, scale in zip(feed[role], of_samples, strict=True):
            sample[...] = sample.astype(np.float64) * scale
    exact = reference.evaluate(snapshot(graph), feed)
    assert_within(measure_error(run(plan, feed, target)["dw"], exact["dw"]), TOLERANCE)


@both_windows
@pytest.mark.parametrize("role", ["x", "dy"])
def test_an_overflow_reaches_the_weights_beside_a_large_value(role, windows, target):  # noqa: F811
    """A gradient scaler counts on it."""
    tile, x_shape, w_shape, geometry = LAYERS["plain"]
    plan, feed = plan_and_feed(layer(x_shape, w_shape, windows, **geometry), target, tile, windows)
    feed[role][0, 0, 5, 5], feed[role][1, 0, 5, 5] = np.inf, 1e30
    assert not np.isfinite(run(plan, feed, target)["dw"].astype(np.float32)).all()


@pytest.mark.parametrize(
    "before",
    [
        lambda graph, x: graph.interpolate(x, scale_factor=2),
        lambda graph, x: graph.pad(x, (1, 1, 1, 1), mode="reflect"),
    ],
    ids=["upsampled", "reflected"],
)
def test_the_probes_find_its_sources_stored(before, target):  # noqa: F811
    graph = layer((2, 32, 7, 9), (32, 32, 3, 3), "x", before=before)
    plan, feed = plan_and_feed(graph, target, "4x4", "x")
    guard, schedule = Guard(plan), plan._schedule
    guard.run(lambda each, executor: executor.run(each._signature.bind(feed, None, None), None))
    assert guard.plan is plan
    for conv, (first, _) in schedule.origins.items():
        assert first.source.spec.shape == conv.first.shape


@both_windows
def test_a_wide_layer_s_variants_are_chosen_together(windows):
    graph, other = (
        layer((32, 512, 28, 28), (512, 512, 3, 3), windows, padding=1),
        {"x": "forward", "dy": "data"},
    )
    plan = gcv.plan(graph, device="h100")
    assert count(plan, "input_transform") == 2
    assert plan._schedule.seconds < 0.92 * gcv.plan(graph, device="h100", fuse=False)._schedule.seconds
    (row,) = (row for row in plan.explain() if row.chosen and row.operation == "weights")
    assert f"together with {other[windows]}" in row.reason


@both_windows
def test_a_long_sum_over_few_channels_is_cut_into_chunks(windows):
    tile, x_shape, w_shape, geometry = LAYERS["chunks"]
    plan, _ = plan_and_feed(layer(x_shape, w_shape, windows, **geometry), "h100", tile, windows)
    assert max(getattr(node, "chunks", 1) for node in plan._schedule.nodes) > 1


def test_a_tap_that_meets_only_padding_is_not_folded():
    rows = gcv.plan(layer((2, 8, 1, 12), (8, 8, 3, 3), "dy", padding=1), device="h100").explain()
    names = {row.variant for row in rows if row.operation == "weights"}
    assert "winograd_2x4_fp16_m32_dy" in names
    assert not any("folded" in name for name in names)
