"""The GPU's sliding-window kernel for depthwise layers."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.nodes.direct.sliding_grid import SlidingTile
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.solvers.direct import gpu as gpu_solver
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

# The class, x's shape, the filter's, the geometry, and a thread's points, rows and channels.
CHANNELS_LAST = {
    "7x7": ("bf16", (2, 192, 9, 30), (7, 7), {"padding": 3}, (7, 4, 2)),
    "uneven padding": (
        "fp32", (3, 24, 11, 13), (3, 4), {"padding": ((0, 4), (5, 1)), "dilation": (2, 1)}, (7, 1, 4)
    ),
    "odd channels": ("fp16", (2, 7, 6, 19), (5, 5), {}, (8, 4, 1)),
    "1-D": ("fp32", (3, 10, 45), (31,), {"padding": 8}, (4, 1, 2)),
    "3-D": ("fp16", (2, 48, 5, 6, 3), (2, 3, 3), {"padding": 1, "dilation": (2, 1, 1)}, (2, 2, 8)),
    "a row at a time": ("bf16", (2, 40, 14, 15), (11, 11), {"padding": 5}, (4, 1, 2)),
}  # fmt: skip
CHANNELS_FIRST = {
    "in runs of 4": ("bf16", (2, 19, 9, 28), (7, 7), {"padding": 3}, (4, 7, 1)),
    "in runs of 8, and a last one beyond": ("fp16", (2, 5, 9, 24), (3, 3), {"padding": 1}, (16, 2, 1)),
    "an odd width": ("bf16", (3, 6, 7, 19), (5, 5), {"padding": ((2, 2), (6, 0))}, (2, 4, 1)),
    "a result of another width": ("fp32", (2, 6, 44), (4,), {"padding": 3}, (4, 1, 1)),
    "a volume": ("fp32", (2, 3, 5, 6, 10), (3, 3, 3), {"padding": 1}, (2, 4, 1)),
    "staged planes": ("bf16", (5, 37, 7, 7), (3, 3), {"padding": 1}, (7, 2, 1, 1)),
    "staged bands": ("fp32", (2, 9, 3, 19, 22), (1, 5, 5), {"padding": (0, 2, 2)}, (4, 4, 1, 1)),
    "a staged row": ("fp16", (1, 3, 1501), (4,), {"padding": 3}, (8, 1, 1, 1)),
    "less than a chunk": ("bf16", (1, 2, 5), (3,), {}, (2, 1, 1, 1)),
}
CASES = CHANNELS_LAST | CHANNELS_FIRST


@pytest.fixture
def only_tile(monkeypatch):
    return lambda tile: monkeypatch.setattr(gpu_solver, "_ranked_tiles", lambda *_: [SlidingTile(*tile)])


def chosen(x_shape, filter_shape, dtype="bfloat16", *, channels_last=True, **geometry):
    graph = gcv.Graph()
    x = graph.input("x", x_shape, dtype, channels_last=channels_last)
    w = graph.constant("w", shape=(x_shape[1], 1, *filter_shape), dtype=dtype)
    graph.output("y", graph.conv(x, w, groups=x_shape[1], **geometry))
    (only,) = gcv.plan(graph, device="h100")._schedule.choices
    return only.estimate.variant


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("size", [56, 32, 14])
def test_a_depthwise_layer_slides_in_tiles_that_suit_its_size(size, channels_last):
    variant = chosen((256, 96, size, size), (7, 7), padding=3, channels_last=channels_last)
    assert variant.name == SLIDING
    assert size % variant.tile.points == size % variant.tile.rows == 0
    assert variant.tile not in {other.tile for other in variant.alternatives()}


@pytest.mark.parametrize("points", [4, 7, 8, 14])
def test_the_settings_of_earlier_releases_hold(points):
    variant = chosen((64, 96, 32, 32), (7, 7), padding=3)
    assert variant.with_settings({"points": points}).tile.points == points
    assert variant.with_settings({"points": points, "unknown": 1}) is None


@pytest.mark.parametrize("other", [{"stride": 5}, {"dilation": 2}, {"dtype": "int8"}], ids=str)
def test_other_layers_do_not_slide(other):
    assert chosen((64, 96, 32, 32), (5, 5), **other).name != SLIDING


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
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(only_tile, case, direction):
    name, x_shape, filter_shape, geometry, tile = CASES[case]
    only_tile(tile)
    (dtype, tolerance), channels = CLASSES[name], x_shape[1]
    error, taken = problem_error(
        direction, x_shape, (channels, 1, *filter_shape), dtype, "cuda", channels_last=case in CHANNELS_LAST,
        geometry={"groups": channels, **geometry}, algorithm=[SLIDING, f"-{SLIDING}_repacked"],
    )  # fmt: skip
    assert taken.estimate.variant.tile == SlidingTile(*tile)
    assert_within(error, tolerance)
    assert error.l2 <= max(SAFETY_FACTOR * taken.error, 3e-7)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("filter_shape", "stride"), [((3, 3), 2), ((5, 5), (1, 2)), ((2, 4, 7), (2, 3, 3))], ids=str
)
@pytest.mark.parametrize("channels_last", [True, False])
def test_strides(only_tile, filter_shape, stride, channels_last):
    only_tile((4, 2, 2 if channels_last else 1))
    error, _ = problem_error(
        "forward", (2, 24, *[24] * len(filter_shape)), (24, 1, *filter_shape), "float16", "cuda",
        channels_last=channels_last, geometry={"groups": 24, "padding": 1, "stride": stride},
        algorithm=[SLIDING, f"-{SLIDING}_repacked"],
    )  # fmt: skip
    assert_within(error, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [True, False])
def test_bias_residual_and_activations(only_tile, channels_last):
    only_tile((4, 2, 4) if channels_last else (4, 2, 1, 1))
    shape = (2, 16, 9, 10)
    inputs = {"x": normal(shape, channels_last=channels_last), "skip": normal(shape, seed=1)}
    graph = gcv.Graph()
    x, skip = graph.input("x", shape, channels_last=channels_last), graph.input("skip", shape)
    w, bias = graph.constant("w", normal((16, 1, 3, 3))), graph.constant("b", normal((16,)))
    y = graph.conv(x, w, bias, padding=1, groups=16, activation="silu")
    graph.output("y", graph.relu(graph.add(y, skip)))
    plan = gcv.plan(graph, device="cuda", algorithm=SLIDING)
    assert_matches_reference(graph, run_poisoned(plan, inputs, "cuda"), inputs, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(2, 2, 8), (8, 2, 1), (8, 2, 1, 1)], ids=str)
def test_a_result_of_a_wider_type(only_tile, tile):
    only_tile(tile)
    error, _ = problem_error(
        "forward", (2, 16, 9, 16), (16, 1, 3, 3), "float16", "cuda", channels_last=tile[2] > 1,
        geometry={"groups": 16, "padding": 1}, out_dtype="float32",
        algorithm=[SLIDING, f"-{SLIDING}_repacked"],
    )  # fmt: skip
    assert_within(error, 1e-6)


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
