"""The CPU's kernels: conversions, activations, codelets, strips and scaling, and how they are compiled."""

import subprocess
import sys

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.dtypes import DType
from graphconv.nodes.cpu.code import compiling
from graphconv.numerics.convolution import conv_forward
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.verification.measurement import measure_error
from tests.harness import copy_on_the_cpu

HALVES = [DType.FLOAT16, DType.BFLOAT16]


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture(params=["dense", "transposing", "spread", "without_f16c"])
def route(request, monkeypatch):
    if request.param == "without_f16c":
        monkeypatch.setattr(compiling, "target", compiling.target.without("avx512", "f16c"))
    return request.param


def converted(values, dtype, route):
    source = values.reshape(-1, 64)
    target = {
        "transposing": np.empty(source.shape, dtype.numpy, order="F"),
        "spread": np.empty((*source.shape, 2), dtype.numpy)[..., 0],
    }.get(route, np.empty(source.shape, dtype.numpy))
    copy_on_the_cpu(source, target)
    return target.ravel()


def assert_same_bits(actual, expected):
    """Any NaN stands for any other."""
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), is_nan)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_widens_exactly_and_every_tie_rounds_to_even(dtype, route):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        assert_same_bits(converted(halves, DType.FLOAT32, route), exact)

        ties = ((exact.astype(np.float64) + np.roll(exact, -1)) / 2).astype(np.float32)
        # Every exponent, with the mantissas around a tie: this covers overflow, underflow and NaN payloads.
        mantissas = np.array([0, 1, 0x7FFF, 0x8000, 0x7F8000, 0x7FEFFF, 0x7FF000, 0x7FFFFF], np.uint32)
        extremes = (np.arange(512, dtype=np.uint32)[:, None] << 23 | mantissas).ravel().view(np.float32)
        values = np.concatenate(
            [exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), extremes]
        )
        assert_same_bits(converted(values, dtype, route), values.astype(dtype.numpy))


@pytest.mark.parametrize(
    ("method", "options", "formula"),
    [
        ("relu", {}, lambda x: np.maximum(x, 0)),
        ("clamp", {"min": -1, "max": 6}, lambda x: np.clip(x, -1, 6)),
        ("leaky_relu", {"negative_slope": 0.25}, lambda x: np.where(x < 0, x / 4, x)),
        ("silu", {}, lambda x: x / (1 + np.exp(-x))),
    ],
)
def test_activations_over_the_whole_range(method, options, formula):
    special = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-30, -1e-30, 0]
    x = np.concatenate([np.linspace(-120, 120, 20_001), special]).astype(np.float32)
    g = gcv.Graph()
    g.output("y", getattr(g, method)(g.input("x", x.shape, "float32"), **options))
    with np.errstate(all="ignore"):
        expected = formula(x.astype(np.float64))
    # Below -88, e^-x overflows fp32 and SiLU is zero, as in PyTorch.
    np.testing.assert_allclose(gcv.plan(g, device="cpu").run({"x": x})["y"], expected, rtol=4e-7, atol=1e-36)


@pytest.mark.parametrize("other", [(3, 5, 301, 299), (5, 1, 1), (299,), (3, 1, 301, 1)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_threads_share_a_broadcast_sum(other, channels_last):
    a, b = normal((3, 5, 301, 299)), normal(other, 1)
    g = gcv.Graph()
    g.output("y", g.add(g.input("a", a.shape, "float32", channels_last=channels_last), g.constant("b", b)))
    np.testing.assert_array_equal(gcv.plan(g, device="cpu", threads=7).run({"a": a})["y"], a + b)


def convolve(x, w, *, channels_last=True, conv=None, **options):
    """The result from a workspace and an output full of NaN, the float64 reference, and the plan."""
    g = gcv.Graph()
    value = g.input("x", x.shape, x.dtype, channels_last=channels_last)
    g.output("y", g.conv(value, g.constant("w", w), **(conv or {})))
    plan = gcv.plan(g, device="cpu", **{"tolerance": 1.0, **options})
    problem = plan._schedule.choices[0].operation.problem
    spec = problem.y
    y = np.ndarray(spec.shape, spec.dtype.numpy, np.full(spec.nbytes, 0xFF, np.uint8), 0, spec.byte_strides)
    plan.run({"x": x}, out={"y": y}, workspace=np.full(plan.workspace_bytes, 0xFF, np.uint8))
    with np.errstate(invalid="ignore"):
        return y, conv_forward(problem, x, w), plan


def assert_as_predicted(y, expected, plan):
    error, predicted = measure_error(y, expected), plan._schedule.choices[0].error
    assert error.l2 <= SAFETY_FACTOR * predicted
    assert error.largest <= 25 * predicted


@pytest.mark.parametrize(
    ("outputs", "taps"), [(1, 1), *((m, r) for m in range(2, 7) for r in range(2, 8) if m + r <= 9)]
)
def test_every_codelet(outputs, taps):
    x, w = normal((2, 24, 101)), normal((16, 24, taps), 1)
    assert_as_predicted(*convolve(x, w, algorithm=f"winograd_{outputs}_fp32"))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "tile", "conv"),
    [
        ((2, 16, 21, 301), (24, 16, 3, 3), "4x6", {"padding": 1}),  # several strips in a row
        ((1, 523, 7, 13), (517, 523, 3, 3), "2x2", {"padding": 1}),  # several blocks of channels
        ((2, 8, 17, 190), (8, 8, 3, 3), "3x4", {"padding": 2, "dilation": (2, 3)}),
        ((2, 8, 17, 19), (8, 8, 3, 3), "4x4", {"padding": 2, "dilation": (3, 1)}),
        ((1, 8, 9, 9), (8, 8, 3, 3), "2x2", {"padding": ((9, 0), (13, 14))}),  # tiles of padding alone
        ((1, 8, 1, 14, 15), (8, 8, 1, 3, 3), "1x4x4", {"padding": (2, 1, 1)}),
        ((2, 9, 5, 6, 17), (10, 9, 3, 3, 3), "2x2x2", {"padding": 1}),
        ((2, 21, 12, 13), (42, 1, 3, 3), "4x4", {"groups": 21}),
    ],
)
def test_strips_at_every_kind_of_edge(x_shape, w_shape, tile, conv, channels_last):
    x, w = normal(x_shape), normal(w_shape, 1)
    options = {"channels_last": channels_last, "conv": conv, "algorithm": f"winograd_{tile}_fp32"}
    y, expected, plan = convolve(x, w, threads=3, **options)
    assert measure_error(y, expected).l2 <= SAFETY_FACTOR * plan._schedule.choices[0].error
    assert np.abs(y - expected).max() <= 1e-5 * np.abs(expected).max()
    # Slices that end in the middle of a strip.
    sliced, _, _ = convolve(x, w, threads=3, workspace_limit=plan.workspace_bytes * 2 // 3, **options)
    assert np.abs(sliced - expected).max() <= 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize("channels", [16, 19])
def test_the_epilogue_in_place_and_in_the_strip(channels):
    shape = (2, channels, 14, 15)
    x, w, residual = normal(shape), normal((channels, channels, 3, 3), 1), normal(shape, 2)
    bias = normal((channels,), 3).astype(np.float16)
    g = gcv.Graph()
    value = g.input("x", shape, "float32", channels_last=True)
    hidden = g.conv(value, g.constant("w", w), g.constant("b", bias), padding=1, activation="relu")
    g.output("y", g.clamp(g.add(hidden, g.input("r", shape, "float32")), min=0.5, max=9))
    plan = gcv.plan(g, device="cpu", algorithm="winograd_4x4_fp32")
    assert len(plan._schedule.nodes) == 3
    product = conv_forward(plan._schedule.choices[0].operation.problem, x, w)
    expected = np.clip(np.maximum(product + bias[:, None, None], 0) + residual, 0.5, 9)
    np.testing.assert_allclose(plan.run({"x": x, "r": residual})["y"], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("groups", "threads"), [(1, 2), (3, 5)])
def test_few_tiles_share_the_gemm_by_matrix(groups, threads):
    x, w = normal((1, 320 * groups, 7, 7)), normal((320 * groups, 320, 3, 3), 1)
    options = {"algorithm": "winograd_2x2_fp32", "threads": threads}
    y, expected, plan = convolve(x, w, conv={"padding": 1, "groups": groups}, **options)
    assert plan._schedule.nodes[1].columns
    assert_as_predicted(y, expected, plan)


@pytest.mark.parametrize("domain", ["fp32", "split", "fp16_m32", "fp16_m16"])
@pytest.mark.parametrize(
    ("x_scale", "w_scale"), [(1e-30, 1), (1e30, 1), (1e30, 1e-30), (1e-30, 1e30), (1, 1e-30)]
)
def test_the_error_holds_at_any_scale(domain, x_scale, w_scale):
    x, w = normal((2, 24, 12, 12)) * x_scale, normal((20, 12, 3, 3), 1) * w_scale
    y, expected, plan = convolve(x, w, conv={"padding": 1, "groups": 2}, algorithm=f"winograd_4x4_{domain}")
    assert_as_predicted(y, expected, plan)
    # An fp16 domain must really round.
    assert measure_error(y, expected).l2 > plan._schedule.choices[0].error / 2


@pytest.mark.parametrize("domain", ["split", "fp16_m16"])
def test_scales_are_per_sample_and_ignore_what_is_not_finite(domain):
    x, w = normal((2, 16, 24, 24)), normal((16, 16, 3, 3), 1)
    x[0] *= 1e20
    x[1] *= 1e-20
    x[1, 0, 0, :2] = np.inf, np.nan
    y, expected, plan = convolve(x, w, algorithm=f"winograd_2x2_{domain}")
    assert_as_predicted(y[0], expected[0], plan)
    assert_as_predicted(y[1, :, 2:], expected[1, :, 2:], plan)
    assert np.isnan(y[1, :, 0, 0]).all()


def test_other_sizes_compile_nothing_new():
    def run(channels, *space):
        x, w = normal((2, channels, *space)), normal((channels, channels, 3, 3))
        for algorithm in ("winograd_4x4_fp32", "implicit_gemm"):
            gcv.conv(x, w, w[:, 0, 0, 0], activation=("clamp", 0, channels), algorithm=algorithm, threads=1)

    run(192, 9, 9)
    run(64, 44, 44)  # many tiles take the filters in another way
    known = len(compiling._addresses)
    run(128, 21, 13)
    assert len(compiling._addresses) == known


def run_python(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_second_process_compiles_nothing():
    gcv.conv(normal((1, 4, 6, 6)), normal((4, 4, 3, 3)), device="cpu")
    run_python("""
import numpy as np
import graphconv as gcv
from graphconv.nodes.cpu.code import compiling

del compiling.optimized
x, w = np.ones((1, 4, 6, 6), "float32"), np.ones((4, 4, 3, 3), "float32")
assert np.allclose(gcv.conv(x, w, device="cpu"), 36)
""")


def test_planning_does_not_import_llvm():
    run_python("""
import sys
import graphconv as gcv

g = gcv.Graph()
g.output("y", g.conv(g.input("x", (1, 8, 9, 9), "float32"), g.constant("w", shape=(8, 8, 3, 3))))
gcv.plan(g, device="cpu").explain()
assert "llvmlite" not in sys.modules
""")


def test_the_sigmoid_is_within_two_units_in_the_last_place():
    x = np.linspace(-87, 25, 100_001, dtype=np.float32)
    exact = {0: 0.5, 18: 1, np.inf: 1, -104: 0, -1e30: 0, -np.inf: 0, np.nan: np.nan}
    g = gcv.Graph()
    g.output("y", g.sigmoid(g.input("x", (x.size + len(exact),))))
    y = gcv.plan(g, device="cpu").run({"x": np.append(x, np.float32(list(exact)))})["y"]
    np.testing.assert_allclose(y[: x.size], 1 / (1 + np.exp(-x.astype(np.float64))), rtol=2**-22)
    np.testing.assert_equal(y[x.size :], list(exact.values()))
