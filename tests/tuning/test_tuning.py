"""Tuning on the real devices."""

from dataclasses import replace

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.errors import TuningWarning
from graphconv.planning.assembly import assemble
from graphconv.planning.selection.estimates import estimate
from graphconv.planning.verifier import verify
from tests.harness import assert_matches_reference, conv_graph, normal, residual_tower, run_poisoned

pytestmark = pytest.mark.filterwarnings("error::graphconv.core.errors.TuningWarning")

FEW_KERNELS = ["winograd_4x4", "implicit_gemm"]
X, W = normal((2, 32, 24, 24), channels_last=True), normal((32, 32, 3, 3), scale=0.06)


def timed(plan):
    return [row for row in plan.explain() if row.measured_seconds is not None]


def identity(row):
    return row.variant, row.engine, row.settings


def test_a_tuned_plan_is_right_and_its_choice_is_remembered(device):
    graph = conv_graph(X, W, normal((32,)), padding=1, activation="relu")
    plan = gcv.plan(graph, device=device, algorithm=FEW_KERNELS)
    tuned = plan.tune({"x": X}, trials=4)
    assert timed(plan) == []
    assert 2 <= len(timed(tuned)) <= 4
    assert all(1e-6 < row.measured_seconds < 1 for row in timed(tuned))
    assert identity(plan.explain()[0]) in map(identity, timed(tuned))
    assert_matches_reference(graph, run_poisoned(tuned, {"x": X}, device), {"x": X}, 1e-5)

    again = gcv.plan(graph, device=device, algorithm=FEW_KERNELS).explain()[0]
    assert identity(again) == identity(tuned.explain()[0])
    assert again.reason == "from the tuning store"


@pytest.mark.parametrize(("batch", "spare_kib", "is_sliced"), [(1, 150, True), (2, 250, False)])
def test_a_tower_is_tuned_within_its_workspace_limit(device, batch, spare_kib, is_sliced):
    """One sample must be sliced to fit. Two fit if they take turns."""
    graph, x = residual_tower(shape=X[:batch].shape), {"x": X[:batch]}
    limit = 2 * X[:batch].nbytes + (spare_kib << 10)
    if device == "cpu" and not is_sliced:  # its slices cost so little that turns pay only beside them
        limit, is_sliced = limit - (190 << 10), True
    plan = gcv.plan(graph, device=device, algorithm="winograd_4x4", workspace_limit=limit, threads=8)
    tuned = plan.tune(x, trials=3)
    winners = [row for row in tuned.explain() if row.chosen]
    assert len(winners) == 4 * batch
    assert all(row.reason.startswith("tuned") for row in winners)
    assert all("sliced" in row.reason for row in winners) == is_sliced
    assert tuned.workspace_bytes <= limit
    assert_matches_reference(graph, run_poisoned(tuned, x, device), x, 2e-5)


def test_a_variant_that_spreads_the_users_nan_is_given_up(device):
    x = X.copy(order="K")
    x[1, 3, 9, 9] = np.nan
    plan = gcv.plan(conv_graph(x, W, padding=1), device=device, algorithm="winograd_4x4")
    with pytest.warns(TuningWarning, match="'conv1' is left untuned: no variant keeps tolerance=1e-05"):
        assert timed(plan.tune({"x": x}, trials=1)) == []

    plan = gcv.plan(conv_graph(x, W, padding=1), device=device, algorithm=FEW_KERNELS)
    if plan.check({"x": x})[0].ok:
        tuned = plan.tune({"x": x}, trials=4)
    else:
        with pytest.warns(TuningWarning, match=r"takes implicit_gemm\w+ instead of winograd_4x4"):
            tuned = plan.tune({"x": x}, trials=4)
    assert tuned.check({"x": x})[0].ok


def test_a_weight_gradient_is_tuned_on_two_inputs(device):
    graph, inputs = gcv.Graph(), {"x": X, "dy": normal(X.shape, seed=1, channels_last=True)}
    x, dy = (graph.input(name, X.shape, channels_last=True) for name in inputs)
    graph.output("dw", graph.conv_backward_weights(x, dy, W.shape, padding=1))
    tuned = gcv.plan(graph, device=device, algorithm="implicit_gemm").tune(inputs, trials=2)
    assert timed(tuned)[0].chosen
    assert_matches_reference(graph, run_poisoned(tuned, inputs, device), inputs, 1e-5)


def test_a_graph_of_every_kind_of_source_is_tuned(device):
    """Named axes, a weight that is computed from constants, a transposed convolution, and integers."""
    graph, rng = gcv.Graph(), np.random.default_rng(0)
    inputs = {"x": normal((2, 9, 10, 8)), "q": rng.integers(-128, 128, (2, 8, 30), np.int8)}
    weight = graph.relu(graph.constant("w", normal((3, 3, 8, 8))))
    hidden = graph.conv(graph.input("x", (2, 9, 10, 8)), weight, layout="NHWC", weight_layout="HWCN")
    up = graph.constant("up", normal((7, 4, 2, 2)))
    graph.output("y", graph.conv_transpose(graph.silu(hidden), up, stride=2))
    filters = graph.constant("filters", rng.integers(-128, 128, (8, 8, 3), np.int8))
    graph.output("z", graph.conv(graph.input("q", (2, 8, 30), "int8"), filters, out_dtype="int8"))
    tuned = gcv.plan(graph, device=device, algorithm="direct").tune(inputs, trials=2)
    assert [row.reason.startswith("tuned") for row in tuned.explain() if row.chosen] == [True] * 3
    assert_matches_reference(graph, tuned.run(inputs), inputs, 2e-5)


@pytest.mark.parametrize("algorithm", ["winograd_4x4_fp32", "implicit_gemm", "direct"])
@pytest.mark.parametrize("budget", [None, 150_000])
def test_the_cpus_other_settings_compute_the_same(algorithm, budget):
    x = normal((4, 32, 40, 40), channels_last=True)
    graph = conv_graph(x, W, normal((32,)), padding=1, activation="relu")
    usual = gcv.plan(graph, device="cpu", threads=2, algorithm=algorithm)._schedule
    (choice,), sizes = usual.choices, set()
    for variant in choice.estimate.variant.alternatives():
        option = estimate(choice.request.task, variant, True, budget)
        schedule = assemble(usual.program, usual.device, [replace(choice, estimate=option)])
        verify(schedule)
        assert_matches_reference(graph, run_poisoned(gcv.Plan(schedule), {"x": x}, "cpu"), {"x": x}, 1e-5)
        sizes.add(schedule.workspace.size)
    assert len(sizes) > 2 if budget is None else max(sizes) <= budget


def test_a_part_of_a_concatenation_is_tuned_as_it_is_written(device):
    graph = gcv.Graph()
    x, w = graph.input("x", X.shape, channels_last=True), graph.constant("w", W)
    both = graph.cat([graph.relu(x), graph.conv(x, w, padding=1)], dim=1)
    graph.output("y", graph.conv(both, graph.constant("mix", normal((8, 64, 1, 1)))))
    tuned = gcv.plan(graph, device=device, algorithm="implicit_gemm").tune({"x": X}, trials=1)
    part = tuned._schedule.choices[0].operation.problem.result
    assert part.span_bytes > part.nbytes
    assert [row.chosen for row in timed(tuned)] == [True, True]
    assert_matches_reference(graph, run_poisoned(tuned, {"x": X}, device), {"x": X}, 2e-5)
