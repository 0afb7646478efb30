"""Convolutions of few channels, whose taps are gathered on chip."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.numerics.tolerance import SAFETY_FACTOR
from tests.harness import assert_matches_reference, conv_graph, normal, problem_error, run_poisoned
from tests.nodes.hopper.graphs import outputs_of, plan_for, simulated_and_real
from tests.solvers.test_packed_taps import CASES

FORMS = {"fp16": "float16", "bf16": "bfloat16", "tf32": "float32", "split": "float32"}
SHAPES = {
    **{name: case[:3] for name, case in CASES.items()},
    "more tiles than blocks": ((40, 1, 100, 128), (7, 1, 2, 3), {"padding": ((0, 1), (1, 1))}),
    "a strided volume": ((1, 2, 9, 10, 23), (130, 2, 3, 2, 3), {"stride": (2, 1, 3), "padding": 1}),
}


def check(gpu, name, form, channels_last):
    (x_shape, w_shape, options), dtype = SHAPES[name], FORMS[form]
    inputs = {"x": normal(x_shape, dtype, channels_last=channels_last)}
    graph = conv_graph(inputs["x"], normal(w_shape, dtype), normal(w_shape[:1], dtype), **options)
    plan = plan_for(graph, gpu, algorithm=f"packed_taps_{form}_mma", tolerance=4e-3)
    assert len(plan._schedule.nodes) == 1
    assert_matches_reference(graph, outputs_of(plan, inputs), inputs, plan._schedule.choices[0].error * 1.3)


@simulated_and_real
@pytest.mark.parametrize("form", FORMS)
def test_forms(gpu, form):
    check(gpu, "7x7, stride 2", form, channels_last=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "channels_last"), [("fp16", True), ("bf16", False), ("tf32", False), ("split", True)]
)
@pytest.mark.parametrize("name", SHAPES)
def test_geometry(name, form, channels_last):
    check("cuda", name, form, channels_last)


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [True, False])
def test_the_data_gradient_of_a_last_layer(channels_last):
    error, taken = problem_error(
        "backward_data", (2, 40, 17, 20), (3, 40, 3, 5), "float32", "cuda", channels_last=channels_last,
        geometry={"padding": ((0, 3), (2, 1))}, algorithm="packed_taps_split",
    )  # fmt: skip
    assert error.l2 <= SAFETY_FACTOR * taken.error


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [True, False])
def test_a_residual_of_the_other_order(channels_last):
    inputs = {
        "x": normal((2, 3, 11, 20), channels_last=channels_last),
        "skip": normal((2, 24, 11, 20), seed=1, channels_last=not channels_last),
    }
    graph = gcv.Graph()
    x = graph.input("x", (2, 3, 11, 20), channels_last=channels_last)
    y = graph.conv(x, graph.constant("w", normal((24, 3, 3, 3))), padding=1)
    graph.output("y", graph.relu(graph.add(y, graph.input("skip", y.shape, channels_last=not channels_last))))
    plan = gcv.plan(graph, device="cuda", algorithm="packed_taps_split")
    assert_matches_reference(graph, run_poisoned(plan, inputs, "cuda"), inputs, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_nan_reaches_only_the_results_that_depend_on_it(form):
    x = normal((2, 3, 9, 10), FORMS[form])
    x[1, 2, 4, 3] = np.nan
    graph = conv_graph(x, normal((16, 3, 3, 3), FORMS[form]), padding=1)
    plan = gcv.plan(graph, device="cuda", algorithm=f"packed_taps_{form}_mma", tolerance=4e-3)
    expected = np.zeros((2, 16, 9, 10), bool)
    expected[1, :, 3:6, 2:5] = True
    np.testing.assert_array_equal(np.isnan(run_poisoned(plan, {"x": x}, "cuda")["y"]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_split_operands_need_no_scale(scale):
    inputs = {"x": normal((2, 3, 9, 10)) * np.float32(scale)}
    graph = conv_graph(inputs["x"], normal((16, 3, 3, 3)))
    plan = gcv.plan(graph, device="cuda", algorithm="packed_taps_split")
    assert_matches_reference(graph, run_poisoned(plan, inputs, "cuda"), inputs, 1e-6)
