"""Probes see each convolution's real operands, whatever fusion and the reuse of memory did to them."""

import numpy as np
import pytest

import graphconv as gcv
from graphconv.api.plans import started
from graphconv.core.problems import Direction
from graphconv.numerics import convolution
from graphconv.planning.probing.excerpts import excerpt_of
from graphconv.runtime.executor import random_array
from graphconv.tuning.data.samples import choices_at_risk, take_samples
from graphconv.tuning.data.watching import Watch
from graphconv.verification import reference
from tests.harness import normal
from tests.planning.node_fusion import test_node_fusion as fusion
from tests.planning.passes.test_passes import Net
from tests.planning.probing.simulated import simulate_gpus
from tests.planning.test_planning import smallest_untiled
from tests.verification.simulation.cases import LAYERS, Layer


@pytest.fixture(params=["cpu", "h100", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    if request.param == "h100":
        simulate_gpus(monkeypatch)
    return request.param


def windows_of(array, picks):
    """The plain way: one window after another."""
    outer, channel, *space = picks

    def positions(runs):
        return (pick.indices[run] for pick, run in zip(space, runs, strict=True))

    return np.stack([
        array[np.ix_([sample], channel.indices.ravel(), *positions(runs))][0]
        for sample in outer.indices.ravel()
        for runs in np.ndindex(*(len(pick.starts) for pick in space))
    ])  # fmt: skip


def assert_samples_are_the_operands(plan, tolerance):
    schedule, executor = started(plan)
    inputs = {name: random_array(buffer.spec) for name, buffer in schedule.inputs.items()}
    arguments, outputs = plan._signature.bind(inputs, None, None), []
    choices = choices_at_risk(schedule)
    if not choices:
        return 0
    samples = take_samples(
        schedule, executor, choices, lambda probed: outputs.append(probed.run(arguments, None))
    )
    for name, plain in executor.run(arguments, None).items():
        np.testing.assert_array_equal(outputs[0][name], plain)

    values = reference.initial_values(schedule.program, inputs)
    seen = {}  # of a loop, the typical tile's
    for operation, is_typical in reference.walk(schedule.program, values):
        seen |= {operand: values[operand] for operand in operation.operands if is_typical}
        values[operation.result] = reference.evaluate_operation(operation, values)
    for sample in samples:
        conv = sample.choice.operation
        excerpt = excerpt_of(conv.problem, schedule.origins[conv][0].factors)
        for taken, value, layout, picks in zip(
            (sample.first, sample.second), (conv.first, conv.second), conv.layouts, excerpt[1:], strict=False
        ):
            whole = seen[value] if layout is None else layout.to_channels_first(seen[value])
            expected = windows_of(whole.astype(np.float64), picks)
            assert np.linalg.norm(taken - expected) <= tolerance * np.linalg.norm(expected), conv.name
    return len(samples)


@pytest.mark.parametrize("name", [name for name in fusion.CASES if "clusters" not in name])
def test_samples_where_nodes_are_fused(name, target):
    plan = fusion.plan_joining_any_batch(fusion.network(name, "float32"), device=target)
    assert assert_samples_are_the_operands(plan, 1e-2 if name == "peaks" else 1e-4)


@pytest.mark.parametrize("share", [1, 0.6])
def test_samples_in_a_small_workspace(share, target):
    """Batches are sliced and activations lie in the outputs, or below that the graph runs in tiles."""
    net = Net((6, 16, 40, 36), channels_last=True)
    y, few = net.x, ["winograd_2x2_fp32", "winograd_4x4_fp32", "direct"]  # a tight cap tries every variant
    for channels in (16, 24, 32):
        y = net.relu(net.conv(y, net.weight(channels, y.shape[1]), padding=1, algorithm=few))
    net.output("y", y)
    plan = gcv.plan(net, device=target, workspace_limit=int(share * smallest_untiled(net, device=target)))
    assert assert_samples_are_the_operands(plan, 1e-4) >= 3


def layer_plan(name, direction, target):
    layer = Layer(name, direction, "float32", channels_last=len(name) % 2 == 0, device=target)
    return layer, gcv.Plan(layer._direct, layer._options)


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("name", LAYERS)
def test_samples_of_every_geometry(name, direction, target):
    assert assert_samples_are_the_operands(layer_plan(name, direction, target)[1], 0) == 1


LARGE = {
    "plain": ((2, 8, 50, 60), (40, 8, 3, 3), {"padding": 1}),
    "dilated": ((2, 8, 90, 90), (8, 8, 3, 3), {"padding": 3, "dilation": 3}),
    "strided, in groups": ((1, 80, 64, 64), (80, 2, 4, 4), {"padding": 1, "stride": 2, "groups": 40}),
    "1-D": ((1, 8, 2000), (8, 8, 7), {"padding": 3}),
}


@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize("name", LARGE)
def test_an_excerpts_results_are_among_the_whole_layers(name, transposed):
    x_shape, w_shape, geometry = LARGE[name]
    graph, groups = gcv.Graph(), geometry.get("groups", 1)
    x = normal(x_shape)
    w = normal((x_shape[1], w_shape[0] // groups, *w_shape[2:]) if transposed else w_shape)
    method = graph.conv_transpose if transposed else graph.conv
    graph.output("y", method(graph.input("x", x_shape), graph.constant("w", w), **geometry))
    problem = gcv.plan(graph, device="cpu")._schedule.choices[0].operation.problem
    excerpt = excerpt_of(problem, (1,) * problem.rank)
    part = convolution.sums(
        excerpt.problem, windows_of(x, excerpt.first), windows_of(w, excerpt.second)
    ).ravel()
    whole = np.sort(convolution.sums(problem, x, w).ravel())
    assert 1000 < part.size < whole.size
    assert np.abs(whole[np.searchsorted(whole, part - 1e-12)] - part).max() < 1e-11


def cancellation(plan, inputs):
    schedule, executor = started(plan)
    watch = Watch(schedule, executor, choices_at_risk(schedule))
    watch.executor.run(plan._signature.bind(inputs, None, None), None)
    return watch._ratios(waits=True)


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("name", LAYERS)
def test_normal_data_does_not_cancel_and_equal_products_add_up(name, direction, target):
    layer, plan = layer_plan(name, direction, target)
    assert 0.75 < cancellation(plan, layer.inputs)[0] < 1.33
    terms = cancellation(plan, {role: np.ones_like(array) for role, array in layer.inputs.items()})[0] ** -2
    assert terms == pytest.approx(round(terms))
    assert terms >= 10


def test_an_offset_under_a_filter_that_sums_to_zero_cancels(target):
    net, w = Net((2, 16, 30, 30)), normal((16, 16, 3, 3))
    net.output("y", net.conv(net.x, net.constant("w", w - w.mean((2, 3), keepdims=True)), padding=1))
    assert cancellation(gcv.plan(net, device=target), {"x": 30 + normal(net.x.shape)})[0] == pytest.approx(
        30, rel=0.2
    )
