"""Implicit GEMM and the direct solver, forced, in every direction and type, on each device."""

import dataclasses

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.devices import PRESETS
from graphconv.nodes.gemm.config import GemmConfig
from graphconv.nodes.launch.launches import INDEX_LIMIT, Divider
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.solvers.implicit_gemm import gpu as implicit_gemm_gpu
from tests.harness import (
    CLASSES,
    assert_matches_reference,
    assert_within,
    normal,
    problem_error,
    run_poisoned,
)

# Hopper's kernel has tests of its own.
PORTABLE = [
    "implicit_gemm",
    *(
        f"-implicit_gemm_{form}_{kernel}"
        for form in ("split", "tf32", "fp16", "bf16")
        for kernel in ("wgmma", "resident")
    ),
    *(f"-implicit_gemm_{form}_{kernel}" for form in ("fp16", "bf16") for kernel in ("halo", "patches")),
]

both_solvers = pytest.mark.parametrize("solver", [PORTABLE, "direct"], ids=["implicit_gemm", "direct"])
both_orders = pytest.mark.parametrize("channels_last", [True, False], ids=["nhwc", "nchw"])
every_direction = pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])

GEOMETRIES = {
    "wide": ((3, 72, 13, 11), (136, 72, 3, 3), {"padding": 1}),
    "strided": ((3, 24, 17, 14), (40, 24, 3, 5), {"padding": (1, 2), "stride": (2, 3)}),
    "stride and dilation share a factor": (
        (2, 16, 23, 21),
        (16, 16, 3, 3),
        {"stride": (4, 2), "dilation": (2, 3)},
    ),
    "stride past the filter": ((4, 16, 14, 15), (24, 16, 2, 2), {"stride": 3, "padding": ((0, 1), (3, 0))}),
    "stem": ((2, 3, 33, 33), (20, 3, 7, 7), {"padding": 3, "stride": 2}),
    "pointwise": ((5, 200, 7, 9), (72, 200, 1, 1), {}),
    "groups of eight": ((2, 32, 9, 9), (32, 8, 3, 3), {"padding": 1, "groups": 4}),
    "odd groups": ((2, 15, 10, 10), (21, 5, 4, 3), {"padding": 5, "groups": 3}),
    "depthwise": ((3, 24, 12, 13), (24, 1, 7, 7), {"padding": 3, "groups": 24}),
    "depthwise, two filters each": ((3, 60, 12, 13), (120, 1, 3, 3), {"stride": 2, "groups": 60}),
    "depthwise, wide filter": ((2, 32, 40), (32, 1, 11), {"padding": 5, "groups": 32}),
    "1-D": ((3, 20, 301), (12, 20, 7), {"padding": 4, "stride": 2, "dilation": 3}),
    "3-D": ((2, 8, 7, 8, 9), (16, 8, 3, 2, 3), {"padding": 1, "stride": (2, 1, 2)}),
    "few points, long sum": ((1, 1024, 4, 4), (64, 1024, 3, 3), {"padding": 1}),
}


@both_solvers
@both_orders
@every_direction
@pytest.mark.parametrize("name", [*CLASSES, "int8"])
@pytest.mark.parametrize(("x_shape", "w_shape", "geometry"), GEOMETRIES.values(), ids=GEOMETRIES)
@pytest.mark.gpu
def test_geometry_on_the_gpu(x_shape, w_shape, geometry, name, direction, channels_last, solver):
    dtype, tolerance = CLASSES.get(name, ("int8", None))
    error, choice = problem_error(
        direction, x_shape, w_shape, dtype, "cuda", channels_last=channels_last, geometry=geometry,
        algorithm=solver, tolerance=tolerance, constant_weights=channels_last,
    )  # fmt: skip
    assert_within(error, tolerance or 0)
    # Errors near fp32's last bit depend on the order of the sum more than the model can follow.
    assert error.l2 <= max(SAFETY_FACTOR * choice.error, 3e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["direct_fp32_repacked", ["direct", "-direct_fp32_repacked"]], ids=str)
@pytest.mark.parametrize("case", ["depthwise", "odd groups", "1-D"])
def test_a_channels_first_weight_gradient_with_and_without_copies(case, algorithm):
    x_shape, w_shape, geometry = GEOMETRIES[case]
    error, _ = problem_error(
        "backward_weights", x_shape, w_shape, "float32", "cuda", channels_last=False, geometry=geometry,
        algorithm=algorithm,
    )  # fmt: skip
    assert_within(error, 1e-5)


@both_solvers
@both_orders
@pytest.mark.parametrize("name", ["fp32", "bf16"])
@pytest.mark.parametrize(("channels", "size"), [(16, 11), (512, 3)], ids=["whole sums", "split sums"])
def test_bias_residual_and_activations(device, channels, size, name, channels_last, solver):
    dtype, tolerance = CLASSES[name]
    inputs = {
        "x": normal((2, channels, 2 * size, 2 * size), dtype, channels_last=channels_last),
        "skip": normal((2, 24, size, size), dtype, channels_last=True),
    }
    graph = gcv.Graph()
    x = graph.input("x", inputs["x"].shape, dtype, channels_last=channels_last)
    skip = graph.input("skip", inputs["skip"].shape, dtype, channels_last=True)
    w = graph.constant("w", normal((24, channels, 3, 3), dtype, scale=(9 * channels) ** -0.5))
    y = graph.conv(x, w, graph.constant("b", normal((24,))), stride=2, padding=1, activation="silu")
    graph.output("y", graph.clamp(graph.add(y, skip), min=-1, max=2))
    plan = gcv.plan(graph, device=device, algorithm=solver)
    assert_matches_reference(graph, run_poisoned(plan, inputs, device), inputs, tolerance)


@every_direction
@pytest.mark.parametrize("scales", [(1e-8, 1), (1e6, 1e6), (1e-30, 1e30), (1e30, 1e-20)], ids=str)
@pytest.mark.parametrize("name", ["fp32", "tf32"])
def test_implicit_gemm_at_any_magnitude(device, name, scales, direction):
    dtype, tolerance = CLASSES[name]
    error, _ = problem_error(
        direction, (2, 48, 12, 12), (24, 48, 3, 3), dtype, device, channels_last=True, geometry={"stride": 2},
        scales=scales, algorithm="implicit_gemm", tolerance=tolerance,
    )  # fmt: skip
    assert_within(error, tolerance)


@pytest.mark.parametrize("intruder", [np.nan, np.inf, 1e30])
def test_implicit_gemm_keeps_samples_apart(device, intruder):
    x, w = normal((3, 16, 9, 9), channels_last=True), normal((8, 16, 3, 3))
    clean = gcv.conv(x, w, device=device, algorithm="implicit_gemm", tolerance=1e-3)
    x[1, 3, 0, 0] = intruder
    spoiled = gcv.conv(x, w, device=device, algorithm="implicit_gemm", tolerance=1e-3)
    np.testing.assert_array_equal(spoiled[[0, 2]], clean[[0, 2]])
    assert not (abs(spoiled[1, :, 0, 0]) < 1e20).any()


CONFIGS = [
    *implicit_gemm_gpu._TILES,
    GemmConfig(64, 128, 16, 64, stages=2),
    GemmConfig(128, 16, 16, 16, stages=5),
]


@pytest.mark.gpu
@every_direction
@pytest.mark.parametrize("name", ["fp32", "bf16"])
@pytest.mark.parametrize("tile", CONFIGS, ids=lambda tile: "-".join(map(str, dataclasses.astuple(tile)[:5])))
def test_every_configuration(monkeypatch, tile, name, direction):
    dtype, tolerance = CLASSES[name]
    promotes = name == "fp32" and tile.sums_per_thread <= 64
    config = dataclasses.replace(tile, splits=3, stages_per_promotion=4 * promotes)
    assert config.fault(PRESETS["l4"], terms_apart=False) is None
    monkeypatch.setattr(implicit_gemm_gpu, "ranked_configs", lambda *_: [config])
    # A shape of its own, since the planner remembers each problem's variants.
    x_shape = (2, 40, 21 + CONFIGS.index(tile), 19)
    error, choice = problem_error(
        direction, x_shape, (152, 40, 3, 3), dtype, "cuda", channels_last=True, geometry={"padding": 1},
        algorithm=PORTABLE,
    )  # fmt: skip
    assert choice.estimate.variant.config == config
    assert_within(error, tolerance)


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        (GemmConfig(256, 128, 64, 64), "64 or 128 rows"),
        (GemmConfig(128, 128, 128, 32), "a warp has"),
        (GemmConfig(64, 64, 64, 64), "not 32"),
        (GemmConfig(128, 128, 64, 64, stages=1), "at least 2 stages"),
        (GemmConfig(128, 128, 64, 64, stages_per_promotion=4), "registers"),
        (GemmConfig(128, 128, 64, 64, stages=4), "131072 bytes of shared memory"),
    ],
)
def test_an_invalid_configuration_says_why(config, fault):
    assert fault in config.fault(PRESETS["l4"], terms_apart=False)


def test_dividers_are_exact_up_to_the_index_limit():
    rng = np.random.default_rng(0)
    for divisor in [1, 2, 3, 7, 2**20, 2**20 + 1, INDEX_LIMIT, *rng.integers(1, 2**31, 50).tolist()]:
        divider = Divider.of(divisor)
        for value in [0, divisor - 1, divisor, 2**31 - 1, *rng.integers(0, 2**31, 50).tolist()]:
            assert ((value * divider.multiplier >> 32) + value) % 2**32 >> divider.shift == value // divisor


def test_a_weight_gradient_of_one_term_plans_and_runs(device):
    case = "backward_weights", (1, 8, 3), (200, 8, 3), "float32"
    options = {"channels_last": True, "geometry": {}, "out_dtype": "float16"}
    graph = gcv.Graph()
    x, dy = graph.input("x", (1, 8, 3)), graph.input("dy", (1, 200, 1))
    graph.output("dw", graph.conv_backward_weights(x, dy, (200, 8, 3), out_dtype="float16"))
    assert gcv.plan(graph, device="h100", algorithm="implicit_gemm_split").explain()[0].error < 1e-3
    assert_within(problem_error(*case, device, algorithm="implicit_gemm", **options)[0], 1e-3)


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "winograd_fused"])
def test_a_sample_whose_packing_would_overflow_its_count_is_refused(algorithm):
    """Its points have five chunks each, which would fit, and the pack counts six."""
    g = gcv.Graph()
    x = g.input("x", (1, 40, 20_000, 20_000), "float16")
    g.output("y", g.conv(x, g.constant("w", shape=(8, 40, 3, 3), dtype="float16")))
    with pytest.raises(gcv.GraphConvError, match="split the input"):
        gcv.plan(g, device="h100", algorithm=algorithm)
