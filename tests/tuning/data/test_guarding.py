"""Moves and the watch, for a GPU's variants. Where there is no GPU they are simulated."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphconv as gcv
from graphconv.api.guarding import Guard
from graphconv.core.dtypes import DType
from graphconv.core.errors import AccuracyWarning, InvalidValueError
from graphconv.tuning.data import judging
from tests.harness import conv_graph
from tests.planning.probing.simulated import simulate_gpus
from tests.tuning.data.hard_data import CANCELLING, KINDS, hard_data

TOLERANCE = 4e-3


@pytest.fixture(params=["h100", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    if request.param == "h100":
        simulate_gpus(monkeypatch)
        monkeypatch.setattr("graphconv.api.plans.check_can_run", lambda device: None)
    return request.param


def bfloat16(kind, seed=0):
    side = 130 if kind == "smooth_under_edges" else 26  # the larger, the smoother
    return [tensor.numpy().astype(DType.BFLOAT16.numpy) for tensor in hard_data(kind, 32, side, 1, seed)]


def error_of(y, x, w):
    exact = F.conv2d(*(torch.from_numpy(array.astype(np.float64)) for array in (x, w))).numpy()
    return np.linalg.norm(y.astype(np.float64) - exact) / np.linalg.norm(exact)


def forced_plan(x, w, target, **options):
    """So small a layer would take implicit GEMM, which cannot miss."""
    return gcv.plan(conv_graph(x, w, name="edges"), device=target, algorithm="winograd_4x4", **options)


def call(guard, x, *, is_wanted=True):
    """One that is neither due nor wanted is only counted."""
    results = [None]

    def run(plan, executor):
        results.append(executor.run(plan._signature.bind({"x": x}, None, None), None)["y"])

    if guard.is_due():
        guard.run(run)
    elif is_wanted:
        run(guard.plan, guard.plan._start())
    return results[-1]


@pytest.mark.parametrize("kind", CANCELLING)
def test_a_layer_that_misses_moves_and_explain_gives_both_errors(kind, target):
    x, w = bfloat16(kind)
    unchecked, checked = forced_plan(x, w, target), forced_plan(x, w, target, example={"x": x})
    was, now = (error_of(plan.run({"x": x})["y"], x, w) for plan in (unchecked, checked))
    assert was > TOLERANCE > now

    (choice,), rows = checked._schedule.choices, checked.explain()
    left, errors = unchecked.explain()[0].variant, choice.request.move.errors
    assert errors[left] == pytest.approx(was, rel=0.15)
    assert errors[choice.variant] == pytest.approx(now, rel=0.15)
    assert f"moved from {left}, which errs by {errors[left]:.1e} on the data" in rows[0].reason
    assert f"this errs by {errors[choice.variant]:.1e}" in rows[0].reason
    assert "is allowed" in next(row for row in rows if row.variant == left).reason


@pytest.mark.parametrize("kind", ["normal", *sorted(set(KINDS) - set(CANCELLING))])
def test_a_layer_that_keeps_its_error_stays(kind, target):
    x, w = bfloat16(kind)
    assert forced_plan(x, w, target, example={"x": x})._schedule.choices[0].request.move is None


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_data_that_says_nothing_is_no_miss(value, target):
    x, w = bfloat16("normal")
    x[..., ::5, :] = value
    x *= value != 0
    assert forced_plan(x, w, target, example={"x": x})._schedule.choices[0].request.move is None


def test_a_nan_does_not_hide_a_miss_elsewhere(target):
    x, w = bfloat16("twin_channels")
    x[0, 0, 3, 3] = np.nan
    assert forced_plan(x, w, target, example={"x": x})._schedule.choices[0].request.move


def test_a_forced_algorithm_is_left_only_if_it_must_be_and_with_a_warning(target):
    x, w = bfloat16("twin_channels")
    with pytest.warns(AccuracyWarning, match="'edges'.*algorithm= allows"):
        plan = gcv.plan(
            conv_graph(x, w, name="edges"), device=target, algorithm="winograd_4x4_fp16_m16", example={"x": x}
        )
    assert error_of(plan.run({"x": x})["y"], x, w) < TOLERANCE


def test_a_later_layer_is_checked_on_what_the_earlier_ones_make(target):
    x, w = bfloat16("normal")
    edges, graph = bfloat16("offset_under_edges")[1], gcv.Graph()
    y = graph.input("x", x.shape, x.dtype, channels_last=True)
    y = graph.conv(y, graph.constant("w", w), graph.constant("b", np.full(32, 30, x.dtype)), name="first")
    graph.output("y", graph.conv(graph.relu(y), graph.constant("e", edges), name="second"))
    plan = gcv.plan(graph, device=target, algorithm="winograd_4x4", example={"x": x})
    assert list(plan._options.moves) == ["second"]


@pytest.mark.parametrize("warm_up", ["normal", "zeros"])
def test_data_that_turns_hard_is_caught_within_100_calls_with_one_warning(warm_up, target):
    (hard, w), easy = bfloat16("offset_under_edges"), bfloat16("normal")[0]
    guard = Guard(forced_plan(hard, w, target))
    first = guard.plan
    for _ in range(3):
        call(guard, easy * (warm_up == "normal"))
    assert guard.plan is first
    with pytest.warns(AccuracyWarning, match="the data has changed.*'edges'") as caught:
        results = [call(guard, hard, is_wanted=not 0 < index < 95) for index in range(100)]
    assert len(caught) == 1
    first_error, *last_errors = (error_of(y, hard, w) for y in (results[0], *results[95:]))
    assert first_error > TOLERANCE > max(last_errors)


def test_normal_data_is_checked_once_and_then_only_watched(target, monkeypatch):
    x, w = bfloat16("normal")
    guard, checks = Guard(forced_plan(x, w, target)), []
    monkeypatch.setattr("graphconv.api.guarding.WATCH_PERIOD", 2)
    monkeypatch.setattr(
        "graphconv.api.guarding.judge", lambda *given: checks.append(1) or judging.judge(*given)
    )
    with warnings.catch_warnings(action="error"):
        for seed in range(30):
            call(guard, bfloat16("normal", seed)[0])
    assert len(checks) == 1


def test_an_example_must_fit_the_graph_and_the_device():
    x, w = bfloat16("normal")
    with pytest.raises(InvalidValueError, match="'x'"):
        gcv.plan(conv_graph(x, w), device="cpu", example={"x": x[:, :5]})
    with pytest.raises(gcv.GraphConvError, match=r"h100|H100"):
        gcv.plan(conv_graph(x, w), device="h100", example={"x": x})
