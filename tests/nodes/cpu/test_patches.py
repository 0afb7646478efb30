"""The CPU's implicit GEMM and direct solvers against the reference, on every kind of geometry."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.problems import Direction
from graphconv.planning.selection.estimates import estimate, estimate_at, offers
from tests.harness import assert_matches_reference, assert_within, normal, problem_error, run_poisoned

DIRECTIONS = list(map(str, Direction))
GEOMETRIES = {
    "plain": ((2, 12, 9, 11), (20, 12, 3, 3), {"padding": 1}),
    "narrowing": ((2, 24, 9, 10), (3, 24, 3, 2), {"padding": [(0, 1), (2, 0)]}),
    "last_layer": ((2, 48, 9, 10), (3, 48, 3, 3), {"padding": 1}),
    "stem": ((2, 3, 21, 20), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    "pointwise": ((3, 40, 5, 9), (9, 40, 1, 1), {}),
    "strided_pointwise": ((2, 9, 8, 7), (10, 9, 1, 1), {"stride": (2, 3), "padding": 1}),
    "depthwise": ((2, 19, 10, 13), (19, 1, 5, 3), {"padding": "same", "groups": 19, "stride": (1, 2)}),
    "depthwise_unstrided": ((1, 85, 6, 17), (85, 1, 2, 4), {"padding": (1, 2), "groups": 85}),
    "multiplier": ((1, 70, 9, 9), (140, 1, 3, 3), {"groups": 70}),
    "grouped": ((2, 15, 7, 9), (27, 5, 2, 4), {"groups": 3, "dilation": (2, 1), "padding": 2}),
    "sparse_taps": ((1, 4, 30, 27), (5, 4, 3, 3), {"dilation": 12, "padding": (1, 13)}),
    "stride_and_dilation": (
        (2, 4, 19, 23),
        (6, 4, 3, 4),
        {"stride": (2, 4), "dilation": (3, 6), "padding": 2},
    ),
    "stride_beyond_input": ((3, 5, 3, 20), (4, 5, 3, 2), {"stride": (7, 5), "padding": (2, 0)}),
    "padding_beyond_filter": ((1, 2, 4, 5), (3, 2, 2, 3), {"padding": (5, 7), "stride": (1, 2)}),
    "one_channel": ((2, 1, 300), (1, 1, 9), {"padding": 4}),
    "line": ((3, 10, 50), (12, 5, 4), {"stride": 3, "groups": 2}),
    "volume": ((2, 6, 5, 7, 9), (9, 6, 3, 2, 3), {"padding": 1, "stride": (2, 1, 2)}),
}


def run(direction, case, dtype="float32", *, channels_last=False, **options):
    x_shape, w_shape, geometry = GEOMETRIES[case]
    return problem_error(
        direction, x_shape, w_shape, dtype, "cpu", channels_last=channels_last, geometry=geometry, **options
    )


def general_variants(direction, case):
    _, choice = run(direction, case, algorithm="-winograd")
    found = offers(choice.operation.problem, choice.request.task.device)
    return [offer.name for offer in found if offer.variant and not offer.name.startswith("winograd")]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", GEOMETRIES)
@pytest.mark.sampled
def test_every_variant_matches_the_reference(case, direction):
    variants = general_variants(direction, case)
    assert {name.split("_")[0] for name in variants} == {"implicit", "direct"}
    for variant in variants:
        for channels_last, dtype, out_dtype, tolerance in (
            (False, "float32", None, 1e-6),
            (True, "float32", None, 1e-6),
            (True, "bfloat16", "float32", 1e-6),
            (False, "float16", None, 1e-3),
            (True, "int8", "int32", 0),
            (False, "int8", "int8", 0),
        ):
            # Small values leave some int8 results unsaturated.
            scales = (0.05, 0.05) if out_dtype == "int8" else (1, 1)
            # Integer sums are exact, so they have no variant with short runs.
            algorithm = variant.removesuffix("_short") if dtype == "int8" else variant
            options = {"out_dtype": out_dtype, "algorithm": algorithm, "scales": scales}
            assert_within(run(direction, case, dtype, channels_last=channels_last, **options)[0], tolerance)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", GEOMETRIES)
@pytest.mark.sampled
def test_a_workspace_limit_is_kept_with_smaller_patches(case, direction):
    for index, variant in enumerate(general_variants(direction, case)):
        options = {"channels_last": bool(index % 2), "algorithm": variant, "threads": 3}
        _, choice = run(direction, case, **options)
        task, chosen, keeps = choice.request.task, choice.estimate.variant, choice.estimate.keeps_filters
        least, most = (estimate(task, chosen, keeps, budget).workspace_bytes for budget in (0, None))
        assert least < most
        for limit in (least, (3 * least + most) // 4):
            error, limited = run(direction, case, workspace_limit=limit, **options)
            assert limited.estimate.workspace_bytes <= limit
            assert_within(error, 1e-6)
        counts = range(1, chosen.units + 1, chosen.units // 20 + 1)
        sizes = [estimate_at(task, chosen, False, count).workspace_bytes for count in counts]
        assert sizes == sorted(sizes)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("x_shape", "w_shape"), [((3, 70, 67, 45), (45, 70, 1, 1)), ((1, 1100, 3, 3), (530, 1100, 1, 1))]
)
def test_a_pointwise_layer_reads_a_channels_last_source_where_it_lies(
    x_shape, w_shape, direction, channels_last
):
    error, choice = problem_error(
        direction, x_shape, w_shape, "float32", "cpu", channels_last=channels_last, geometry={},
        algorithm="implicit_gemm", threads=2, constant_weights=False,
    )  # fmt: skip
    assert_within(error, 1e-6)
    assert choice.estimate.variant.method.reads_in_place == (
        channels_last and direction != "backward_weights"
    )


@pytest.mark.parametrize("limit", [None, "24KiB"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("variant", ["implicit_gemm", "direct_channels", "direct_groups"])
@pytest.mark.parametrize("transposed", [False, True])
def test_bias_residual_and_activations_are_fused(transposed, variant, channels_last, limit):
    g = gcv.Graph()
    inputs = {"x": normal((2, 15, 9, 10), channels_last=channels_last)}
    x, bias = (
        g.input("x", (2, 15, 9, 10), "float32", channels_last=channels_last),
        g.constant("b", normal((33,))),
    )
    options = {"stride": 3, "groups": 3, "activation": ("leaky_relu", 0.2)}
    if transposed:
        # The stride leaves outputs that no tap reaches, and they still get their bias.
        y = g.conv_transpose(
            x, g.constant("w", normal((15, 11, 2, 4))), bias, padding=1, output_padding=2, **options
        )
    else:
        y = g.conv(x, g.constant("w", normal((33, 5, 2, 4))), bias, padding=4, **options)
    inputs["skip"] = normal(y.spec.shape, seed=1, channels_last=not channels_last)
    g.output("y", g.silu(g.add(y, g.input("skip", y.spec.shape, "float32", channels_last=not channels_last))))
    plan = gcv.plan(g, device="cpu", algorithm=variant, workspace_limit=limit)
    assert len(plan._schedule.steps) == 1
    assert_matches_reference(g, run_poisoned(plan, inputs, "cpu"), inputs, 1e-6)


@pytest.mark.parametrize("variant", ["implicit_gemm", "direct"])
def test_an_infinity_that_no_window_covers_stays_out_of_the_weight_gradient(variant):
    x, dy = normal((3, 4, 16, 16)), normal((3, 5, 7, 7), seed=1)
    expected = gcv.conv_backward_weights(x, dy, (5, 4, 3, 3), stride=2)
    x[:, :, -1], x[:, :, :, -1] = np.inf, np.inf
    for limit in ("8KiB", "12KiB", "16KiB", None):
        dw = gcv.conv_backward_weights(
            x, dy, (5, 4, 3, 3), stride=2, algorithm=variant, workspace_limit=limit
        )
        np.testing.assert_allclose(dw, expected, atol=1e-4)


def test_the_weight_gradient_of_an_empty_batch_is_zero():
    x, dy = np.zeros((0, 64, 9, 9), np.float32), np.zeros((0, 48, 7, 7), np.float32)
    out = np.full((48, 64, 3, 3), np.nan, np.float32)
    assert (gcv.conv_backward_weights(x, dy, out.shape, out=out) == 0).all()


@pytest.mark.parametrize("variant", ["implicit_gemm", "direct"])
def test_offsets_pass_two_to_the_31(variant):
    # Only the pages that are written take memory.
    x, stride = np.zeros((1, 1, 2**31 + 2**29 + 2), np.int8), 2**29
    x[0, 0, ::stride], x[0, 0, 1::stride] = range(1, 7), range(11, 17)
    options = {"stride": stride, "out_dtype": "int32", "algorithm": variant}
    y = gcv.conv(x, np.array([[[100, 1]]], np.int8), **options)
    assert y.ravel().tolist() == [111, 212, 313, 414, 515, 616]
    dw = gcv.conv_backward_weights(x, np.ones((1, 1, 6), np.int8), (1, 1, 2), **options)
    assert dw.ravel().tolist() == [21, 81]


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "geometry", "winner"),
    [
        ((8, 128, 56, 56), (128, 128, 3, 3), {}, "winograd"),
        ((8, 192, 28, 28), (192, 1, 3, 3), {"groups": 192}, ("direct_groups", "direct_rows")),
        ((8, 256, 28, 28), (256, 8, 3, 3), {"groups": 32}, "direct"),
        ((8, 1024, 14, 14), (256, 1024, 1, 1), {}, "implicit_gemm_im2col"),
        ((8, 128, 64, 64), (2, 128, 5, 5), {}, ("direct_channels", "winograd")),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_auto_picks_the_solver_that_suits_the_layer(x_shape, w_shape, geometry, winner, channels_last):
    g = gcv.Graph()
    x = g.input("x", x_shape, "float32", channels_last=channels_last)
    g.output("y", g.conv(x, g.constant("w", shape=w_shape, dtype="float32"), **geometry))
    assert gcv.plan(g, device="cpu", threads=2).explain()[0].variant.startswith(winner)
