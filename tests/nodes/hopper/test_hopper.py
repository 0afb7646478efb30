"""The Hopper kernels on a GPU: implicit GEMM, Winograd's batched GEMM and its fold, and fused Winograd."""

import dataclasses

import numpy as np
import pytest
import torch

import graphconv as gcv
from graphconv.nodes.hopper.config import FusedTile, GemmTile, RowSharingTile, WeightsTile, not_hopper
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.runtime.discovery import find_gpu
from graphconv.solvers.cost.hopper_tiles import TiledVariant
from tests.harness import (
    CLASSES,
    assert_matches_reference,
    assert_within,
    conv_error,
    conv_graph,
    normal,
    problem_error,
    run_poisoned,
    to_torch,
)
from tests.nodes.hopper.graphs import ALGORITHMS, GRAPHS

pytestmark = pytest.mark.gpu

both_orders = pytest.mark.parametrize("channels_last", [True, False], ids=["nhwc", "nchw"])
both_directions = pytest.mark.parametrize("direction", ["forward", "backward_data"])

WGMMA = [f"implicit_gemm_{form}_wgmma" for form in ("split", "fp16", "bf16")]
KERNELS = {"implicit": WGMMA, "fused": "winograd_fused"}
TF32 = "implicit_gemm_tf32"
both_kernels = pytest.mark.parametrize("algorithm", KERNELS.values(), ids=KERNELS)


@pytest.fixture(autouse=True)
def _needs_hopper():
    if refusal := not_hopper(find_gpu(0)):
        pytest.skip(refusal)


def assert_as_predicted(case, name, direction="forward", *, channels_last=True, **options):
    x_shape, w_shape, geometry = case
    dtype, tolerance = CLASSES[name]
    error, choice = problem_error(
        direction, x_shape, w_shape, dtype, "cuda", channels_last=channels_last, geometry=geometry,
        tolerance=tolerance, constant_weights=channels_last, **options,
    )  # fmt: skip
    assert_within(error, tolerance)
    # Errors near fp32's last bit depend on the order of the sum more than the model can follow.
    assert error.l2 <= max(SAFETY_FACTOR * choice.error, 3e-7)
    assert error.l2 >= 0.7 * choice.error or choice.error < 1e-6
    return choice


# Both kernels take these, in both directions.
DENSE = {
    "odd sizes": ((3, 96, 13, 11), (160, 96, 3, 3), {"padding": 1}),
    "more tiles than multiprocessors": ((25, 32, 45, 40), (32, 32, 3, 3), {"padding": 1}),
    "no padding": ((5, 64, 10, 9), (32, 64, 3, 3), {}),
    "wide border": ((3, 32, 6, 7), (64, 32, 3, 2), {"padding": ((4, 3), (0, 5))}),
    "one row": ((40, 32, 1, 9), (32, 32, 3, 3), {"padding": 1}),
    "dilated along the width": ((2, 32, 9, 30), (32, 32, 3, 5), {"padding": (1, 4), "dilation": (1, 3)}),
    "groups": ((2, 96, 9, 9), (192, 32, 3, 3), {"padding": 1, "groups": 3}),
    "1-D": ((3, 32, 301), (48, 32, 3), {"padding": 1}),
    "3-D": ((2, 32, 5, 7, 9), (32, 32, 3, 3, 3), {"padding": 1}),
    "3-D, fewer planes": ((3, 32, 7, 6, 5), (32, 32, 2, 3, 1), {"padding": (0, 1, 0), "dilation": (2, 1, 1)}),
}


@both_kernels
@both_directions
@pytest.mark.parametrize("name", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize("case", DENSE.values(), ids=DENSE)
def test_geometry(case, name, direction, algorithm):
    assert_as_predicted(case, name, direction, algorithm=algorithm)


@both_orders
@pytest.mark.parametrize("case", DENSE.values(), ids=DENSE)
def test_split_operands(case, channels_last):
    assert_as_predicted(case, "fp32", channels_last=channels_last, algorithm=WGMMA)


@both_orders
@pytest.mark.parametrize("case", DENSE.values(), ids=DENSE)
def test_tf32_operands_are_rounded_by_the_copy_engine(case, channels_last):
    assert_as_predicted(case, "tf32", channels_last=channels_last, algorithm=TF32)


@both_kernels
@both_orders
@pytest.mark.parametrize(
    ("channels", "filters"), [(96, 3), (64, 16), (3, 33), (40, 70), (72, 80), (200, 264)]
)
def test_channels_that_fill_no_stage_and_no_tile(channels, filters, channels_last, algorithm):
    case = (3, channels, 12, 13), (filters, channels, 3, 3), {"padding": 1}
    assert_as_predicted(case, "fp16", channels_last=channels_last, algorithm=algorithm)


GATHERED = {
    "strided": (
        (3, 48, 19, 21),
        (40, 48, 3, 2),
        {"padding": ((2, 0), (1, 3)), "stride": (2, 3), "dilation": (1, 2)},
    ),
    "the longest stride": ((2, 32, 700), (32, 32, 5), {"stride": 8, "dilation": 40, "padding": 300}),
    "3-D, at the limits": (
        (1, 16, 9, 8, 33),
        (32, 16, 2, 1, 3),
        {"padding": (0, 1, 15), "dilation": (3, 1, 7)},
    ),
    "pointwise": ((5, 208, 7, 9), (72, 208, 1, 1), {}),
    "strided pointwise": ((5, 64, 7, 9), (64, 64, 1, 1), {"stride": 2}),
    "long sum": ((2, 2048, 5, 5), (32, 2048, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("name", ["fp32", "bf16"])
@pytest.mark.parametrize("case", GATHERED.values(), ids=GATHERED)
@pytest.mark.usefixtures("any_consumers")
def test_windows_that_only_the_copy_engine_gathers(case, name):
    assert_as_predicted(case, name, algorithm=WGMMA)


PHASED = {
    "one tap in each phase": ((2, 32, 8, 6, 10), (64, 32, 2, 2, 2), {"stride": 2}),
    "phases of one, two and four taps": ((25, 96, 45, 40), (32, 96, 3, 3), {"stride": 2, "padding": 1}),
    "a late phase, and no window": ((3, 32, 9, 13), (32, 32, 2, 2), {"stride": 2, "padding": 1}),
    "phases without a tap": ((25, 96, 45, 40), (64, 96, 1, 1), {"stride": 2}),
    "late phases without a tap": ((3, 32, 14, 13), (32, 32, 2, 1), {"stride": (4, 3), "padding": (3, 1)}),
    "a vocoder's": ((2, 320, 808), (48, 320, 16), {"stride": 8, "padding": 4}),
    "a stride above the copy engine's": ((2, 40, 500), (64, 40, 23), {"stride": 10, "padding": ((17, 2),)}),
    "dilated where not strided": (
        (3, 70, 19, 21),
        (48, 70, 3, 5),
        {"padding": ((2, 0), (1, 3)), "stride": (1, 3), "dilation": (2, 1)},
    ),
    "groups": ((2, 96, 12, 12), (192, 32, 4, 4), {"stride": 2, "padding": 1, "groups": 3}),
}


@pytest.mark.parametrize(("name", "channels_last"), [("fp32", False), ("tf32", True), ("bf16", True)])
@pytest.mark.parametrize("case", PHASED.values(), ids=PHASED)
@pytest.mark.usefixtures("any_consumers")
def test_strided_data_gradients(case, name, channels_last):
    algorithm = TF32 if name == "tf32" else WGMMA
    assert_as_predicted(case, name, "backward_data", channels_last=channels_last, algorithm=algorithm)


@both_directions
@both_orders
@pytest.mark.parametrize("channels", [4, 8, 16])
def test_thin_groups_are_merged(channels, channels_last, direction):
    case = (2, 64, 11, 12), (64, channels, 3, 3), {"padding": 1, "groups": 64 // channels}
    choice = assert_as_predicted(
        case, "fp16", direction, channels_last=channels_last, algorithm="winograd_fused"
    )
    assert choice.variant == "winograd_fused_merged_fp16"


WEIGHT_GRADIENTS = {
    "odd sizes": ((3, 64, 13, 11), (72, 64, 3, 3), {"padding": 1}),
    "wide": ((2, 320, 9, 9), (400, 320, 3, 3), {"padding": 1}),
    "split sums": ((40, 64, 45, 45), (32, 64, 3, 3), {"padding": 1}),
    "strided groups": (
        (3, 128, 19, 21),
        (48, 64, 3, 2),
        {"padding": ((2, 0), (1, 3)), "stride": (2, 3), "groups": 2},
    ),
    "pointwise": ((5, 192, 7, 9), (72, 192, 1, 1), {}),
    "1-D": ((3, 128, 301), (20, 128, 7), {"padding": 4, "dilation": 3}),
    "3-D": ((2, 64, 5, 7, 9), (32, 64, 2, 3, 3), {"padding": 1}),
}


@both_orders
@pytest.mark.parametrize("name", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("case", WEIGHT_GRADIENTS.values(), ids=WEIGHT_GRADIENTS)
def test_weight_gradient(case, name, channels_last):
    assert_as_predicted(
        case, name, "backward_weights", channels_last=channels_last, algorithm=WGMMA, scales=(1, 1e-9)
    )


STAGED = {
    "winograd_4x4_split": ("fp32", (3, 70, 13, 11), (50, 70, 3, 3), {"padding": 1}),
    "winograd_2x2_fp16_m32": (
        "fp16",
        (2, 80, 9, 9),
        (48, 40, 3, 3),
        {"padding": 2, "groups": 2, "dilation": 2},
    ),
    "winograd_3_fp16_m16_pieces": ("bf16", (2, 40, 301), (40, 40, 7), {"padding": 3}),
    "winograd_1x4x4_split_folded": (
        "fp32",
        (2, 40, 5, 9, 11),
        (50, 40, 3, 3, 3),
        {"padding": ((0, 1), 1, 1)},
    ),
    "winograd_1x4_fp16_m16_folded": (
        "bf16",
        (3, 64, 12, 11),
        (64, 32, 5, 3),
        {"padding": 3, "dilation": (2, 1), "groups": 2},
    ),
}


@both_directions
@both_orders
@pytest.mark.parametrize("variant", STAGED)
@pytest.mark.usefixtures("any_consumers")
def test_our_own_batched_gemm(variant, channels_last, direction):
    name, *case = STAGED[variant]
    options = {"algorithm": variant, "gemm": "graphconv"}
    choice = assert_as_predicted(case, name, direction, channels_last=channels_last, **options)
    assert (choice.variant, choice.estimate.variant.engine) == (variant, "graphconv")


def test_our_own_batched_gemm_in_slices():
    case = (5, 64, 27, 28), (64, 64, 3, 3), {"padding": 1}
    options = {"algorithm": "winograd_4x4_split", "gemm": "graphconv", "workspace_limit": "2MiB"}
    choice = assert_as_predicted(case, "fp32", **options)
    assert choice.estimate.in_flight < choice.estimate.variant.units


def test_a_fold_scales_each_sample_by_itself():
    x, w = normal((3, 32, 6, 8, 8), channels_last=True), normal((32, 32, 3, 3, 3))
    factors = np.float32([2.0**-40, 1, 2.0**40]).reshape(3, 1, 1, 1, 1)
    options = {"device": "cuda", "algorithm": "winograd_1x4x4_split_folded"}
    np.testing.assert_array_equal(gcv.conv(x * factors, w, **options), gcv.conv(x, w, **options) * factors)


TILES = [
    ("bf16", WGMMA, GemmTile(256, 128, 2, 128)),
    ("bf16", WGMMA, GemmTile(192, 64, 2, 256)),
    ("bf16", WGMMA, GemmTile(160, 128, 1, 256)),
    ("bf16", WGMMA, GemmTile(192, 128, 2, 192)),
    ("fp32", WGMMA, GemmTile(96, 64, 1, 192)),
    ("tf32", TF32, GemmTile(128, 32, 2, 192)),
    ("tf32", WGMMA, GemmTile(96, 32, 1, 128)),
    ("fp32", WGMMA, GemmTile(192, 64, 2, 128)),
    ("fp32", WGMMA, GemmTile(64, 128, 2, 256)),
    ("bf16", WGMMA, RowSharingTile(160, 128, 2, 192, 2)),
    ("fp16", "implicit_gemm_fp16_halo", RowSharingTile(160, 32, 2, 128, 2)),
    ("fp32", WGMMA, RowSharingTile(96, 32, 2, 256, 2)),
    ("bf16", WGMMA, GemmTile(256, 128, 2, 64)),
    ("fp16", WGMMA, RowSharingTile(144, 64, 2, 64, 2)),
    ("fp16", "implicit_gemm_fp16_halo", GemmTile(80, 128, 1, 256)),
    ("tf32", TF32, GemmTile(208, 128, 1, 128)),
    ("fp32", WGMMA, GemmTile(112, 128, 1, 64)),
    ("bf16", "winograd_fused", FusedTile(128, 128, 2, 8)),
    ("fp16", "winograd_fused", FusedTile(160, 64, 1, 8)),
    ("tf32", "winograd_fused", FusedTile(96, 128, 1, 8)),
    ("fp16", "winograd_fused", FusedTile(64, 64, 2, 8)),
]


@pytest.mark.parametrize(("name", "algorithm", "tile"), TILES, ids=[str(tile) for *_, tile in TILES])
def test_tiles_that_small_problems_never_choose(monkeypatch, name, algorithm, tile):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: tile))
    # An odd number of blocks, so that a cluster has one with no rows.
    assert_as_predicted(((3, 128, 26, 8), (288, 128, 3, 3), {"padding": 1}), name, algorithm=algorithm)


def test_a_block_outlasts_the_releases_that_stores_hold_up(monkeypatch):
    """A release that finds its block gone fails the launch. That is rare, even with a short sum."""
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: RowSharingTile(128, 128, 2, 192, 2)))
    x = normal((64, 128, 28, 28), "bfloat16", channels_last=True)
    plan = gcv.plan(conv_graph(x, normal((512, 128, 1, 1), "bfloat16")), device="cuda", algorithm=WGMMA)
    feed = {"x": to_torch(x, "cuda")}
    first = plan.run(feed)["y"]
    for _ in range(30_000):
        last = plan.run(feed)["y"]
    assert torch.equal(first, last)


@pytest.mark.parametrize("width", [19, 14])
@both_orders
def test_fused_blocks_that_start_within_a_row(monkeypatch, width, channels_last):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: FusedTile(128, 128, 2, width)))
    case = (9, 64, 2 * width, width), (128, 64, 3, 3), {"padding": 1}
    assert_as_predicted(case, "fp16", algorithm="winograd_fused", channels_last=channels_last)


@pytest.mark.parametrize(
    "tile",
    [WeightsTile(256, 128, 1, 128, 1), WeightsTile(192, 128, 1, 192, 3), WeightsTile(128, 128, 1, 256, 2)],
    ids=str,
)
def test_large_tiles_of_the_weight_gradient(monkeypatch, tile):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: tile))
    case = (3, 128, 20 + tile.splits, 8), (288, 128, 3, 3), {"padding": 1}
    assert_as_predicted(case, "fp16", "backward_weights", algorithm=WGMMA)


@both_kernels
@both_orders
@pytest.mark.parametrize("name", ["tf32", "bf16"])
def test_bias_residual_and_activations(name, channels_last, algorithm):
    dtype, tolerance = CLASSES[name]
    inputs = {
        "x": normal((2, 64, 11, 13), dtype, channels_last=channels_last),
        "skip": normal((2, 96, 11, 13), dtype, channels_last=True),
    }
    graph = gcv.Graph()
    x = graph.input("x", inputs["x"].shape, dtype, channels_last=channels_last)
    skip = graph.input("skip", inputs["skip"].shape, dtype, channels_last=True)
    w = graph.constant("w", normal((96, 64, 3, 3), dtype, scale=1 / 24))
    y = graph.conv(x, w, graph.constant("b", normal((96,))), padding=1, activation="silu")
    graph.output("y", graph.clamp(graph.add(y, skip), min=-1, max=2))
    plan = gcv.plan(graph, device="cuda", algorithm=algorithm, tolerance=tolerance)
    assert_matches_reference(graph, run_poisoned(plan, inputs, "cuda"), inputs, tolerance)


@both_kernels
@pytest.mark.parametrize(
    ("name", "scales"),
    [
        ("tf32", (1e-30, 1e30)),
        ("tf32", (1e30, 1e-20)),
        ("tf32", (1e-17, 1e-17)),
        ("bf16", (1e36, 1e-36)),
        ("fp16", (1e-6, 1e3)),  # x is subnormal
        ("fp16", (1e3, 1e-6)),  # and here w is
    ],
    ids=str,
)
def test_any_magnitude(name, scales, algorithm):
    dtype, tolerance = CLASSES[name]
    x, w = (
        normal((2, 64, 12, 12), dtype, scale=scales[0], channels_last=True),
        normal((32, 64, 3, 3), dtype, scale=scales[1]),
    )
    assert_within(conv_error(x, w, "cuda", algorithm=algorithm, tolerance=tolerance)[0], tolerance)


@pytest.mark.parametrize("tile", [FusedTile(64, 128, 1, 16), FusedTile(128, 128, 2, 16)], ids=str)
@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_sums_of_rows_that_overflow_are_redone_and_spoil_no_other_sample(monkeypatch, name, tile):
    monkeypatch.setattr(TiledVariant, "tile", property(lambda _: tile))
    dtype, tolerance = CLASSES[name]
    top, bottom = (6e4, 1e-6) if name == "fp16" else (3e38, 1e-30)
    x = normal((300, 64, 6, 16), dtype, scale=bottom, channels_last=True)
    w = normal((128, 64, 3, 3), dtype, scale=1e-3)
    options = {"padding": 1, "device": "cuda", "algorithm": "winograd_fused", "out_dtype": "float32"}
    clean = gcv.conv(x, w, **options)
    for sample in (1, 298):
        x[sample] = np.clip(normal((64, 6, 16), seed=sample), -2, 2) * np.float32(top / 2)
    y = gcv.conv(x, w, **options)
    np.testing.assert_array_equal(np.delete(y, [1, 298], 0), np.delete(clean, [1, 298], 0))
    expected = gcv.conv(x[[1, 298]], w, **options | {"algorithm": "direct"}).astype(np.float64)
    assert np.linalg.norm(y[[1, 298]] - expected) <= tolerance * np.linalg.norm(expected)


@both_kernels
@pytest.mark.parametrize("intruder", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_within_its_tiles(intruder, algorithm):
    x, w = normal((3, 40, 8, 8), "float16", channels_last=True), normal((32, 40, 3, 3), "float16")
    options = {"padding": 1, "device": "cuda", "algorithm": algorithm}
    clean = gcv.conv(x, w, **options)
    x[1, 39, 7, 7] = intruder
    spoiled = gcv.conv(x, w, **options)
    assert not np.isfinite(spoiled[1, :, 6:, 6:]).any()
    spoiled[1, :, 6:, 6:] = clean[1, :, 6:, 6:]
    np.testing.assert_array_equal(spoiled, clean)


@both_kernels
def test_tensor_maps_follow_the_arrays(algorithm):
    arrays = [normal((2, 64, 9, 9), "float16", seed=seed, channels_last=True) for seed in range(3)]
    graph = conv_graph(arrays[0], normal((32, 64, 3, 3), "float16"), padding=1)
    plan = gcv.plan(graph, device="cuda", algorithm=algorithm)
    on_gpu = [to_torch(array, "cuda") for array in arrays]
    results = [plan.run({"x": x})["y"] for x in on_gpu]
    for x, y in zip(arrays, results, strict=True):
        assert_matches_reference(graph, {"y": y.cpu().numpy()}, {"x": x}, 1e-3)


@pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=ALGORITHMS)
@pytest.mark.parametrize("case", GRAPHS)
def test_within_graphs(case, algorithm):
    graph, inputs = GRAPHS[case]()
    plan = gcv.plan(graph, device="cuda", algorithm=algorithm, gemm="graphconv")
    assert_matches_reference(graph, run_poisoned(plan, inputs, "cuda"), inputs, 1e-3)


# A resident filter of that size needs several blocks.
@pytest.mark.parametrize(
    ("processors", "algorithm"),
    [
        (count, name)
        for count in (1, 3)
        for kernel, name in ALGORITHMS.items()
        if (count, kernel) != (1, "resident")
    ],
)
def test_very_few_multiprocessors(monkeypatch, processors, algorithm):
    few = dataclasses.replace(find_gpu(0), processors=processors)
    monkeypatch.setattr("graphconv.api.plans.resolve_device", lambda *_: few)
    assert_as_predicted(DENSE["odd sizes"], "fp16", algorithm=algorithm, gemm="graphconv")


@both_kernels
def test_tensors_past_2_to_the_31_elements(algorithm):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free memory")
    generator = torch.Generator("cuda").manual_seed(0)
    draw = {"device": "cuda", "dtype": torch.float16, "generator": generator}
    x, w = torch.randn(1, 5900, 5900, 64, **draw).permute(0, 3, 1, 2), torch.randn(64, 64, 3, 3, **draw) / 24
    y = gcv.conv(x, w, padding=1, algorithm=algorithm)
    # The first rows, those where the offset passes 2^31, and the last.
    for top in (0, 2**31 // (5900 * 64) - 4, 5892):
        strip = x[:, :, top : top + 8].cpu().double()
        expected = torch.nn.functional.conv2d(strip, w.cpu().double(), padding=(0, 1))
        assert (y[:, :, top + 1 : top + 7].cpu() - expected).norm() <= 1e-3 * expected.norm()
    del x, y
    torch.cuda.empty_cache()
