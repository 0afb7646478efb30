"""Winograd beyond 3×3: other filters, one-axis tiles, and filters cut into pieces."""

import collections

import pytest

import graphconv as gcv
from graphconv.core.devices import PRESETS
from graphconv.core.dtypes import DType
from graphconv.core.problems import Direction, forward_problem
from graphconv.core.tensors import TensorSpec
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.solvers.winograd.staged import StagedWinograd
from tests.harness import CLASSES, assert_within, problem_error

every_direction = pytest.mark.parametrize("direction", [direction.value for direction in Direction])

FILTERS = [(5, 5), (7, 7), (1, 3), (3, 1), (1, 5), (5, 1), (1, 7), (7, 1), (11, 11), (7,), (31,), (3, 3, 3)]


@every_direction
@pytest.mark.parametrize(("dtype", "tolerance"), CLASSES.values(), ids=CLASSES)
@pytest.mark.parametrize("taps", FILTERS, ids=str)
@pytest.mark.sampled
def test_each_class_has_a_variant_for_each_filter(device, taps, dtype, tolerance, direction):
    x_shape = (2, 16, *{1: (150,), 2: (13, 14), 3: (5, 6, 7)}[len(taps)])
    options = {"channels_last": True, "geometry": {"padding": "same"}, "tolerance": tolerance}
    error, _ = problem_error(
        direction, x_shape, (24, 16, *taps), dtype, device, algorithm="winograd", **options
    )
    assert_within(error, tolerance)


# The variant's tile and last part, x, w and the geometry.
CUTS = {
    "along the width": ("1x4", "", (2, 16, 13, 17), (24, 16, 3, 3), {"padding": 1}),
    "along the height": ("6x1", "", (2, 16, 13, 17), (24, 16, 3, 3), {"padding": 1}),
    "folded depth": ("1x4x4", "", (2, 8, 4, 9, 10), (16, 8, 3, 3, 3), {"padding": 1}),
    "two folded axes": ("1x1x2", "", (2, 8, 4, 6, 7), (16, 8, 2, 3, 3), {"padding": (0, 1, 2)}),
    "7x7": ("4x4", "_pieces", (2, 8, 13, 17), (16, 8, 7, 7), {"padding": 3}),
    "odd groups": ("3x3", "_pieces", (2, 9, 13, 17), (21, 3, 5, 10), {"padding": (2, 11), "groups": 3}),
    "one channel": ("2x2", "_pieces", (4, 1, 21, 22), (15, 1, 9, 9), {"padding": 0}),
    "dilation": ("4x4", "_pieces", (2, 8, 23, 25), (16, 8, 8, 3), {"padding": 4, "dilation": (2, 3)}),
    "3-D": ("2x2x2", "_pieces", (2, 4, 6, 7, 8), (8, 4, 5, 5, 5), {"padding": 2}),
    "more channels than a block": ("4", "_pieces", (2, 4200, 40), (16, 4200, 5), {"padding": 2}),
}


@every_direction
@pytest.mark.parametrize("channels_last", [True, False], ids=["nhwc", "nchw"])
@pytest.mark.parametrize("domain", ["fp32", "split", "fp16_m32"])
@pytest.mark.parametrize(("tile", "suffix", "x_shape", "w_shape", "geometry"), CUTS.values(), ids=CUTS)
@pytest.mark.sampled
def test_pieces_err_as_predicted(
    device, tile, suffix, x_shape, w_shape, geometry, domain, channels_last, direction
):
    if (device, direction) == ("cpu", "backward_weights"):
        domain = "fp32"  # its only one
    variant = f"winograd_{tile}_{domain}{suffix}"
    options = {"channels_last": channels_last, "geometry": geometry, "algorithm": variant, "tolerance": 0.1}
    error, choice = problem_error(direction, x_shape, w_shape, "float32", device, **options)
    assert choice.variant == variant
    assert error.l2 <= SAFETY_FACTOR * choice.error
    # The borders of so small an image hold its largest errors, and few of its terms.
    assert error.largest <= 25 * choice.error
    assert error.l2 >= (0.85 if domain == "fp16_m32" else 0.1) * choice.error


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "taps"), [("6", (7,)), ("1x6", (3, 5)), ("6x1", (5, 3)), ("5x5", (5, 5))])
def test_a_short_last_piece_does_not_amplify_the_tensor_cores_drift(tile, taps):
    options = {"channels_last": True, "geometry": {"padding": "same"}, "tolerance": 1e-3}
    shapes = (2, 4096, *[18] * len(taps)), (32, 4096, *taps)
    variant = f"winograd_{tile}_split_pieces"
    error, choice = problem_error("forward", *shapes, "float32", "cuda", algorithm=variant, **options)
    assert error.l2 <= SAFETY_FACTOR * choice.error


@pytest.mark.parametrize("channels_last", [True, False], ids=["nhwc", "nchw"])
def test_pieces_in_slices_and_far_from_unit_scale(device, channels_last):
    options = {"algorithm": "winograd_4x4_fp16_m16_pieces", "workspace_limit": 400_000, "threads": 1}
    options |= {"channels_last": channels_last, "geometry": {"padding": 2}, "scales": (1e20, 1e-25)}
    options |= {"fuse": False}  # or the samples might run one by one instead
    error, choice = problem_error("forward", (2, 12, 45, 47), (16, 12, 5, 5), "bfloat16", device, **options)
    assert choice.estimate.in_flight < choice.estimate.variant.units
    assert_within(error, 4e-3)


@pytest.mark.parametrize("taps", [*FILTERS, (3, 3), (2, 2), (1, 1), (3, 7), (1, 3, 3), (5, 5, 5)], ids=str)
def test_variants_are_few_and_their_names_unique_for_each_engine(taps):
    graph = gcv.Graph()
    x = graph.input("x", (1, 8, *[32] * len(taps)), "float32")
    graph.output("y", graph.conv(x, graph.constant("w", shape=(8, 8, *taps)), algorithm="winograd"))
    rows = [row for row in gcv.plan(graph, device="h100").explain() if row.variant.startswith("winograd")]
    assert len({(row.variant, row.engine) for row in rows}) == len(rows)
    assert max(collections.Counter(row.engine for row in rows).values()) <= 150


def test_the_longest_filter():
    def refusal(taps):
        x, w = (TensorSpec.dense((1, 1, length), DType.FLOAT32) for length in (1000, taps))
        return StagedWinograd().refusal(forward_problem(x, w), PRESETS["h100"])

    assert refusal(384) is None
    assert "more than 128 pieces" in refusal(385)
