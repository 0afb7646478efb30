"""Gradients that read the forward pass's transforms, on a GPU and in its simulation."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.api.guarding import Guard
from graphconv.core.errors import AccuracyWarning, InvalidValueError
from graphconv.core.problems import Direction, forward_problem
from graphconv.graph.keeping import add_kept_transform, offer_kept
from graphconv.numerics import convolution
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.numerics.winograd.keeping import KeptForm
from graphconv.planning.options import PlanOptions
from graphconv.planning.selection.keeping import ways_to_keep
from graphconv.runtime.discovery import resolve_device
from graphconv.verification.measurement import measure_error
from tests.harness import assert_within, normal, to_torch
from tests.solvers.winograd.test_shared_weights import LAYERS, TOLERANCE, count, run
from tests.tuning.data.test_guarding import target  # noqa: F401


class Step:
    """A layer's two plans, of which the first hands those roles' transforms to the second."""

    def __init__(self, name, roles, device, channels_last=True, **options):
        tile, x_shape, w_shape, geometry = LAYERS[name]
        ends = "fp16_m16", f"fp16_m32_{'x' if 'x' in roles else 'dy'}"
        options = {"device": device, "algorithm": [f"winograd_{tile}_{end}" for end in ends], **options}
        forward, backward, shapes = gcv.Graph(), gcv.Graph(), {"x": x_shape, "w": w_shape}

        def inputs(graph):
            return {
                role: graph.input(role, shapes[role], "bfloat16", channels_last=channels_last)
                for role in shapes
            }

        given = inputs(forward)
        self.problem = forward_problem(given["x"].spec, given["w"].spec, **geometry)
        forms = [KeptForm(role, tuple(map(int, tile.split("x"))), "w" in roles) for role in roles]
        made = {
            form: add_kept_transform(forward, given[form.role], self.problem, form, f"kept_{form.role}")
            for form in forms
        }
        forward.output("y", offer_kept(forward, forward.conv(*given.values(), **geometry), made))
        for value in made.values():
            forward.output(value.name, value)
        shapes["dy"] = self.problem.y.shape
        x, w, dy = inputs(backward).values()
        kept = {form: backward.input(value.name, value.shape, "int8") for form, value in made.items()}
        dw = offer_kept(backward, backward.conv_backward_weights(x, dy, w_shape, **geometry), kept)
        backward.output("dw", dw)
        backward.output(
            "dx", offer_kept(backward, backward.conv_backward_data(dy, w, x_shape, **geometry), kept)
        )
        self.device, self.plans = device, [gcv.plan(graph, **options) for graph in (forward, backward)]
        self.tensors = {
            role: normal(shape, "bfloat16", seed=seed, channels_last=channels_last)
            for seed, (role, shape) in enumerate(shapes.items())
        }

    def feed(self, plan):
        return {name: self.tensors[name] for name in plan._schedule.inputs}

    def errors(self):
        for plan in self.plans:
            self.tensors |= run(plan, self.feed(plan), self.device)
        x, w, dy = (self.tensors[role] for role in ("x", "w", "dy"))
        exact = {
            "y": convolution.conv_forward(self.problem, x, w),
            "dw": convolution.conv_backward_weights(self.problem, x, dy),
            "dx": convolution.conv_backward_data(self.problem, dy, w),
        }
        return [measure_error(self.tensors[name], values) for name, values in exact.items()]


@pytest.mark.parametrize("roles", ["w", "x", "wx"])
@pytest.mark.parametrize(
    ("name", "channels_last"),
    [("plain", True), ("plain", False), ("unequal", True), ("groups", True), ("1-D", False)],
)
def test_what_is_kept_is_made_once(name, channels_last, roles, target):  # noqa: F811
    step = Step(name, roles, target, channels_last)
    made = {
        kind: [count(plan, kind) for plan in step.plans] for kind in ("filter_transform", "input_transform")
    }
    assert made == {"filter_transform": [1, "w" not in roles], "input_transform": [1, 2]}
    choices = [choice for plan in step.plans for choice in plan._schedule.choices]
    for error, choice in zip(step.errors(), choices, strict=True):
        assert_within(error, TOLERANCE)
        assert error.l2 < SAFETY_FACTOR * choice.error


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_one_scale_holds_the_longest_sums_of_both_directions(scale, target):  # noqa: F811
    """Equal signs, and filters whose sizes lie a thousand apart."""
    step = Step("plain", "w", target)
    for role in ("x", "w", "dy"):
        step.tensors[role][...] = 1.99 * (scale if role == "w" else 1)
    step.tensors["w"][::4] = scale / 1000
    for error in step.errors():
        assert_within(error, TOLERANCE)
    small, large = step.tensors["y"][0, :2, 5, 5].astype(np.float64)
    assert small / large == pytest.approx(1 / 1990, rel=0.02)


def guard_plan(step, index):
    guard, feed = Guard(step.plans[index]), step.feed(step.plans[index])
    with pytest.warns(AccuracyWarning):
        guard.run(lambda each, executor: executor.run(each._signature.bind(feed, None, None), None))
    step.plans[index] = guard.plan


def test_the_check_sees_what_one_scale_loses(target):  # noqa: F811
    """A filter that the gradient does not reach outweighs the rest beyond fp16's range."""
    step = Step("plain", "w", target)
    step.tensors["w"][0], step.tensors["dy"][:, 0] = 1e12, 0
    assert step.errors()[2].l2 > 0.5
    guard_plan(step, 1)
    assert_within(step.errors()[2], TOLERANCE)


def test_the_check_takes_the_scale_of_all_filters_and_not_of_its_sample(target):  # noqa: F811
    """The sample has the even filters. A forward pass that has moved still makes U for the gradient."""
    step = Step("plain", "w", target)
    step.tensors["w"][1, 0], step.tensors["x"][:, 0] = 1e12, 0
    assert step.errors()[0].l2 > 0.5
    guard_plan(step, 0)
    y, _, dx = step.errors()
    assert_within(y, TOLERANCE)
    assert dx.l2 < TOLERANCE


def test_a_plans_own_check_measures_with_what_is_kept(target):  # noqa: F811
    step = Step("plain", "wx", target)
    step.tensors["w"][1, 0], step.tensors["x"][:, 0], step.tensors["dy"][:, 1] = 1e12, 0, 0
    step.errors()
    rows = [row for plan in step.plans for row in plan.check(step.feed(plan))]
    assert [row.ok for row in rows] == [False, True, False]


def test_a_plan_with_kept_transforms_says_why_it_cannot_be_saved(tmp_path):
    for plan in Step("plain", "w", "h100").plans:
        with pytest.raises(InvalidValueError, match="one pass of a training step"):
            plan.save(tmp_path / "pass.plan")


def test_under_a_workspace_limit_the_convolutions_transform_for_themselves():
    step = Step("plain", "wx", "h100", workspace_limit="1GiB")
    assert count(step.plans[1], "filter_transform") == 1
    for error in step.errors():
        assert_within(error, TOLERANCE)


@pytest.mark.parametrize(("channels", "roles"), [(64, []), (1280, ["w"])])
def test_only_heavy_weights_are_worth_keeping(channels, roles):
    graph = gcv.Graph()
    shapes = {"x": (2, channels, 32, 32), "w": (channels, channels, 3, 3)}
    specs = (graph.input(*each, "bfloat16", channels_last=True).spec for each in shapes.items())
    gradients = Direction.BACKWARD_DATA, Direction.BACKWARD_WEIGHTS
    device = resolve_device("h100", None, "test")
    ways = ways_to_keep(forward_problem(*specs, padding=1), gradients, device, PlanOptions())
    assert [form.role for way in ways[-1:] for form in way.forms] == roles


@pytest.mark.gpu
def test_the_librarys_gemm_follows_kept_tensors_that_move():
    import torch

    step, calls = Step("plain", "wx", "cuda"), []
    for factor in (1, 2, 4, 8, 16, 32, 64):  # all stay alive, so each call has other addresses
        tensors = {role: to_torch(array, "cuda") * factor for role, array in step.tensors.items()}
        for plan in step.plans:
            tensors |= plan.run({name: tensors[name] for name in plan._schedule.inputs})
        calls.append(tensors)
        for name in ("y", "dx", "dw"):
            assert torch.equal(tensors[name], calls[0][name] * factor**2)
