"""Scales that are guessed while an operand is packed, and repaired where the guess was wrong."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.graph import snapshot
from graphconv.nodes.launch.guessed_scale import HEADROOM_BITS
from graphconv.verification import reference
from graphconv.verification.measurement import measure_error
from tests.harness import conv_graph, normal, run_poisoned

# Of a sample's 6,000 chunks 64 are probed, and several blocks share them.
X, W = (8, 40, 33, 37), (16, 40, 3, 3)

each_form = pytest.mark.parametrize(
    ("algorithm", "tolerance", "channels_last"),
    [
        ("implicit_gemm_split", 1e-5, True),
        ("implicit_gemm_fp16", 1e-3, True),
        ("implicit_gemm_fp16", 1e-3, False),
    ],
)


def lone_place(sample):
    """A different one in each sample, so that the probes cannot meet them all."""
    return sample, 5 * sample, 3 * sample + 1, 36 - 4 * sample


def check_each_sample(x, algorithm, tolerance):
    graph = conv_graph(x, normal(W), padding=1)
    plan = gcv.plan(graph, device="cuda", algorithm=algorithm, tolerance=tolerance)
    y = run_poisoned(plan, {"x": x}, "cuda")["y"]
    np.testing.assert_array_equal(run_poisoned(plan, {"x": x}, "cuda")["y"], y)
    with np.errstate(invalid="ignore"):
        expected = reference.evaluate(snapshot(graph), {"x": x})["y"]
    np.testing.assert_array_equal(np.isfinite(y), np.isfinite(expected))
    for ours, exact in zip(y, expected, strict=True):
        finite = np.isfinite(exact)
        assert measure_error(ours[finite], exact[finite]).l2 <= tolerance
    return plan, y


def test_a_float32_input_is_read_once():
    plan = gcv.plan(conv_graph(normal(X), normal(W)), device="a100", algorithm="implicit_gemm_split")
    pack, repair, gemm = (node for step in plan._schedule.steps for node in step.nodes)
    assert (pack.kind, repair.kind) == ("pack", "pack_repair")
    assert repair.bytes_moved < pack.bytes_moved / 1000
    assert plan.dag.has_edge(pack.name, repair.name)
    assert plan.dag.has_edge(repair.name, gemm.name)


@pytest.mark.gpu
@each_form
def test_a_lone_value_on_either_side_of_the_headroom(algorithm, tolerance, channels_last):
    x = normal(X, channels_last=channels_last)
    sizes = [*(2.0 ** (HEADROOM_BITS + bits) for bits in (0, 1, 2, 3, 4, 5)), 1e6, -1e30]
    for sample, size in enumerate(sizes):
        x[lone_place(sample)] = size
    check_each_sample(x, algorithm, tolerance)


@pytest.mark.gpu
@each_form
@pytest.mark.parametrize("background", [0, 1e-30])
def test_samples_that_are_next_to_nothing_wherever_they_are_probed(
    algorithm, tolerance, channels_last, background
):
    x = normal(X, scale=background, channels_last=channels_last)
    for sample in range(len(x)):
        x[lone_place(sample)] = 1.2345 * 10.0 ** (6 * sample - 20)
    check_each_sample(x, algorithm, tolerance)


@pytest.mark.gpu
@each_form
def test_scales_ignore_nan_and_infinity_and_other_samples(algorithm, tolerance, channels_last):
    clean = normal(X, channels_last=channels_last)
    x = clean.copy(order="K")
    x[1, :, :16] = np.nan  # which the probes meet
    x[3, :, :16] = np.inf
    x[5, 0, 0, 0], x[lone_place(5)] = -np.inf, 1e9
    plan, y = check_each_sample(x, algorithm, tolerance)
    np.testing.assert_array_equal(y[::2], run_poisoned(plan, {"x": clean}, "cuda")["y"][::2])


@pytest.mark.gpu
def test_a_weight_gradient_repairs_its_one_scale():
    x, dy = normal(X, channels_last=True), normal((X[0], W[0], *X[2:]), scale=1e-20, channels_last=True)
    x[lone_place(7)] = 1e4
    dy[6, 3, 2, 1] = 1e-16
    graph = gcv.Graph()
    inputs = {"x": x, "dy": dy}
    sources = (graph.input(name, array.shape, channels_last=True) for name, array in inputs.items())
    graph.output("dw", graph.conv_backward_weights(*sources, W, padding=1))
    plan = gcv.plan(graph, device="cuda", algorithm="implicit_gemm_split")
    expected = reference.evaluate(snapshot(graph), inputs)["dw"]
    assert measure_error(run_poisoned(plan, inputs, "cuda")["dw"], expected).l2 <= 1e-5
