"""Winograd's data and weight gradients against the float64 reference, on each device."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.devices import describe_cpu
from graphconv.core.dtypes import DType
from graphconv.core.problems import forward_problem
from graphconv.core.tensors import TensorSpec
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.solvers.winograd.staged import StagedWinograd
from tests.harness import (
    CLASSES,
    assert_matches_reference,
    assert_within,
    conv_graph,
    normal,
    problem_error,
    run_poisoned,
)

both_orders = pytest.mark.parametrize("channels_last", [True, False], ids=["nhwc", "nchw"])
both_gradients = pytest.mark.parametrize("direction", ["backward_data", "backward_weights"])


def gradient_error(direction, x_shape, w_shape, device, dtype="float32", channels_last=True, **options):
    options.setdefault("geometry", {"padding": 1})
    return problem_error(direction, x_shape, w_shape, dtype, device, channels_last=channels_last, **options)


def weights_error(*arguments, **options):
    return gradient_error("backward_weights", *arguments, **options)


GEOMETRIES = {
    "plain": ((2, 16, 13, 17), (24, 16, 3, 3), {"padding": 1}),
    "unequal padding": ((2, 8, 9, 10), (8, 8, 3, 3), {"padding": ((0, 2), (1, 0))}),
    "padding past the filter": ((4, 16, 5, 4), (16, 16, 3, 3), {"padding": (9, 4)}),
    "one pixel": ((64, 16, 1, 1), (24, 16, 3, 3), {"padding": 1}),
    "one tile": ((1, 32, 3, 3), (40, 32, 3, 3), {"padding": 0}),
    "one input channel": ((2, 1, 15, 15), (24, 1, 3, 3), {"padding": 1}),
    "one output channel": ((2, 24, 25, 25), (1, 24, 3, 3), {"padding": 1}),
    "odd groups": ((2, 15, 10, 10), (21, 5, 3, 3), {"padding": 1, "groups": 3}),
    "depthwise": ((2, 40, 10, 10), (40, 1, 3, 3), {"padding": 1, "groups": 40}),
    "many channels": ((1, 1700, 6, 6), (9, 1700, 3, 3), {"padding": 1}),
    "dilation": ((2, 8, 17, 19), (8, 8, 3, 3), {"padding": "same", "dilation": (2, 3)}),
    "even filter": ((2, 8, 12, 13), (8, 8, 2, 4), {"padding": "same"}),
    "1x1": ((2, 8, 12, 13), (8, 8, 1, 1), {"padding": 1}),
    "1-D": ((2, 8, 101), (8, 8, 3), {"padding": 1}),
    "3-D": ((2, 8, 5, 6, 7), (8, 8, 3, 3, 3), {"padding": 1}),
}


@both_orders
@both_gradients
@pytest.mark.parametrize("name", ["fp32", "bf16"])
@pytest.mark.parametrize(("x_shape", "w_shape", "geometry"), GEOMETRIES.values(), ids=GEOMETRIES)
@pytest.mark.sampled
def test_geometry(device, x_shape, w_shape, geometry, name, direction, channels_last):
    dtype, tolerance = CLASSES[name]
    options = {"geometry": geometry, "algorithm": "winograd", "constant_weights": channels_last}
    error, _ = gradient_error(direction, x_shape, w_shape, device, dtype, channels_last, **options)
    assert_within(error, tolerance)


@both_orders
def test_conv_transpose_with_a_bias_an_activation_and_a_residual(device, channels_last):
    inputs = {
        "x": normal((2, 12, 9, 11), channels_last=channels_last),
        "skip": normal((2, 10, 8, 16), channels_last=channels_last),
    }
    graph = gcv.Graph()
    x, skip = (graph.input(name, a.shape, a.dtype, channels_last=channels_last) for name, a in inputs.items())
    w, bias = graph.constant("w", normal((12, 5, 3, 3), scale=0.15)), graph.constant("b", normal((10,)))
    geometry = {"padding": (3, 0), "output_padding": 1, "dilation": 2, "groups": 2}
    graph.output("y", graph.add(graph.conv_transpose(x, w, bias, activation="relu", **geometry), skip))
    plan = gcv.plan(graph, device=device, algorithm="winograd_4x4")
    assert_matches_reference(graph, run_poisoned(plan, inputs, device), inputs, 1e-5)


def test_a_data_gradient_in_slices(device):
    options = {"algorithm": "winograd_4x4_split", "workspace_limit": 200_000, "threads": 1}
    error, choice = gradient_error("backward_data", (1, 16, 61, 59), (16, 16, 3, 3), device, **options)
    assert choice.estimate.in_flight < choice.estimate.variant.units
    assert_within(error, 1e-5)


@pytest.mark.parametrize(
    ("device", "domain"),
    [
        ("cpu", "fp32"),
        *(pytest.param("cuda", d, marks=pytest.mark.gpu) for d in ("fp32", "split", "fp16_m32")),
    ],
)
@pytest.mark.parametrize("x_shape", [(3, 32, 7, 8), (9, 32, 75, 70)], ids=["short", "long"])
@pytest.mark.parametrize("tile", ["2x2", "3x3", "2x4", "4x4", "5x5", "6x6", "1x4"])
def test_the_weight_gradients_prediction_is_close_to_measurement(device, domain, tile, x_shape):
    options = {"algorithm": f"winograd_{tile}_{domain}", "tolerance": 0.1}
    error, choice = weights_error(x_shape, (40, 32, 3, 3), device, **options)
    assert_within(error, SAFETY_FACTOR * choice.error)
    # In fp32 the error depends on the order in which a BLAS sums, and the model takes the worst.
    assert error.l2 >= (0.9 if domain.startswith("fp16") else 0.25) * choice.error


@pytest.mark.parametrize("name", ["fp32", "bf16"])
@pytest.mark.parametrize(("w_shape", "groups"), [((12, 12, 3, 3), 1), ((12, 6, 3, 3), 2)])
def test_a_weight_gradient_over_many_chunks(device, w_shape, groups, name):
    dtype, tolerance = CLASSES[name]
    options = {"geometry": {"padding": 1, "groups": groups}, "algorithm": "winograd_2x2"}
    error, choice = weights_error((3, 12, 261, 255), w_shape, device, dtype, **options)
    assert_within(error, min(tolerance, SAFETY_FACTOR * choice.error))


@both_orders
@pytest.mark.parametrize(
    "scales", [(1e-8, 1), (1e6, 1e6), (1e-15, 1e-15), (1e-30, 1e30), (1e36, 1e-36)], ids=str
)
@pytest.mark.parametrize("name", ["fp32", "bf16"])
def test_a_weight_gradient_at_any_magnitude(device, name, scales, channels_last):
    dtype, tolerance = CLASSES[name]
    options = {"scales": scales, "algorithm": ["winograd_4x4", *(["-winograd_4x4_fp32"] * (device != "cpu"))]}
    error, _ = weights_error((2, 16, 12, 12), (24, 16, 3, 3), device, dtype, channels_last, **options)
    assert_within(error, tolerance)


@pytest.mark.parametrize(("dtype", "out_dtype"), [("bfloat16", "float32"), ("float32", "float16")])
def test_a_weight_gradient_of_another_type(device, dtype, out_dtype):
    options = {"out_dtype": out_dtype, "algorithm": "winograd", "tolerance": 1e-3}
    error, _ = weights_error((2, 16, 12, 12), (24, 16, 3, 3), device, dtype, **options)
    assert_within(error, 1e-3)


def test_two_weight_gradients_have_the_same_bits(device):
    x, dy = normal((8, 16, 64, 64)), normal((8, 24, 62, 62))
    first, second = (
        gcv.conv_backward_weights(x, dy, (24, 16, 3, 3), device=device, algorithm="winograd_2x2")
        for _ in range(2)
    )
    assert np.isfinite(first).all()
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("layout", ["CNHW", "CHWN", "HWCN", "HWNC"])
@pytest.mark.parametrize("variant", ["4x4_split", "1x4_split", "2x2_fp32"])
def test_samples_that_interleave_in_memory(device, variant, layout):
    x, w, dy = normal((3, 8, 9, 10)), normal((16, 8, 3, 3)), normal((3, 16, 9, 10))
    # Far apart, so that a scale taken from the wrong sample shows.
    factors = np.float32([1e-9, 1, 1e9])[:, None, None, None]
    order = ["NCHW".index(axis) for axis in layout]

    def laid(array):
        return np.ascontiguousarray(array.transpose(order))

    def assert_close(actual, expected, scale=1):
        np.testing.assert_allclose(actual.transpose(np.argsort(order)) / scale, expected, atol=1e-3, rtol=0)

    plain = {"padding": 1, "device": "cpu", "algorithm": "winograd_2x2_fp32"}
    options = {**plain, "device": device, "algorithm": f"winograd_{variant}"}
    options |= {"layout": layout, "weight_layout": layout}
    assert_close(gcv.conv(laid(x * factors), laid(w), **options), gcv.conv(x, w, **plain), factors)
    dx = gcv.conv_backward_data(laid(dy * factors), laid(w), laid(x).shape, **options)
    assert_close(dx, gcv.conv_backward_data(dy, w, x.shape, **plain), factors)
    options["algorithm"] = f"winograd_{variant.split('_')[0]}"
    dw = gcv.conv_backward_weights(laid(x), laid(dy), laid(w).shape, **options)
    assert_close(dw, gcv.conv_backward_weights(x, dy, w.shape, **plain))


def test_int8_is_refused():
    x, w = np.ones((1, 4, 6, 6), np.int8), np.ones((4, 4, 3, 3), np.int8)
    with pytest.raises(gcv.GraphConvError):
        gcv.conv(x, w, algorithm="winograd")
    problem = forward_problem(*(TensorSpec.dense(array.shape, DType.INT8) for array in (x, w)))
    assert "not exact for int8" in StagedWinograd().refusal(problem, describe_cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [260, 1090, 2100], ids=["two blocks", "five", "more than a cluster"])
def test_a_tile_of_many_channels_finds_its_scale_in_the_last(channels):
    x = normal((2, channels, 7, 13), scale=1e-2, channels_last=True)
    x[:, -1, :, :3] = 300
    graph = conv_graph(x, normal((8, channels, 3, 3)), padding=1)
    plan = gcv.plan(graph, device="cuda", algorithm="winograd_6x6_split", tolerance=1e-4)
    assert_matches_reference(graph, run_poisoned(plan, {"x": x}, "cuda"), {"x": x}, 2e-5)
