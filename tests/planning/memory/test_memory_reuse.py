"""Work in place, activations in outputs, and runs of samples: less workspace, and the same results."""

from dataclasses import replace

import pytest

import graphconv as gcv
from graphconv import reports
from graphconv.core.errors import ScheduleError
from graphconv.graph import snapshot
from graphconv.nodes.pointwise.elementwise import ElementwiseMap
from graphconv.planning import passes
from graphconv.planning.passes.sample_runs import crowded_stretches, in_runs
from graphconv.planning.planner import schedule_operations
from graphconv.planning.verifier import verify
from tests.harness import assert_matches_reference, normal, run_poisoned
from tests.marks import quick
from tests.planning.test_planning import assert_sound, moved, smallest_untiled, stated_smallest
from tests.planning.test_random_graphs import TOLERANCE, RandomGraph

SHAPE = (4, 16, 24, 24)
CUBE = (4, 16, 16, 16)  # channels-last, it has a view of the same shape with the axes turned
ACTIVATION = 4 * 16 * 24 * 24 * 4


def weight(graph, name, filters=16, channels=16):
    return graph.constant(name, normal((filters, channels, 3, 3), scale=(9 * channels) ** -0.5))


def diffusion_block(shape=SHAPE):
    graph = gcv.Graph()
    value = x = graph.input("x", shape, channels_last=True)
    for name in "ab":
        value = graph.silu(graph.group_norm(value, 4), name=f"normed_{name}")
        value = graph.conv(value, weight(graph, f"w_{name}"), padding=1, name=f"conv_{name}")
    graph.output("y", graph.add(value, x))
    return graph


def narrowing_network(shape=SHAPE):
    """Its peak is in the first two layers."""
    graph = gcv.Graph()
    value = graph.input("x", shape, channels_last=True)
    for name in "abcd":
        value = graph.conv(value, weight(graph, f"w_{name}"), padding=1, activation="relu", name=name)
        value = graph.max_pool(value, 4, name="pool") if name == "b" else value
    graph.output("y", value)
    return graph


def run_and_compare(graph, plan, device, shape=SHAPE):
    inputs = {"x": normal(shape, channels_last=True)}
    assert_matches_reference(graph, run_poisoned(plan, inputs, device), inputs, TOLERANCE)


def elementwise_graph(second):
    graph = gcv.Graph()
    first = graph.max_pool(graph.input("x", CUBE, channels_last=True), 1, name="first")
    graph.output("y", graph.max_pool(second(graph, first), 2))
    return graph


@pytest.mark.parametrize(
    ("second", "in_place"),
    [
        (lambda g, x: g.silu(x, name="second"), True),
        (lambda g, x: g.mul(x, x, name="second"), True),
        (lambda g, x: g.group_norm(x, 2, name="second"), True),
        (lambda g, x: g.add(x, g.permute(x, (0, 2, 3, 1)), name="second"), False),
        (lambda g, x: g.add(g.avg_pool(g.silu(x, name="second"), 1), x), False),
    ],
    ids=["activation", "square", "norm", "transposed operand", "read again"],
)
def test_an_elementwise_result_takes_the_place_of_an_operand_that_dies(device, second, in_place):
    graph = elementwise_graph(second)
    plan = gcv.plan(graph, device=device)
    offsets = {record.name: record.offset for record in plan.buffers}
    is_turned_first = "permute1" in offsets  # as a GPU does, and then nothing reads across the operand
    assert (offsets["first"] == offsets["second"]) == (in_place or is_turned_first)
    assert_sound(plan)
    run_and_compare(graph, plan, device, CUBE)


@pytest.mark.parametrize(
    "second",
    [
        lambda g, x: g.add(x, g.permute(x, (0, 2, 3, 1)), name="second"),
        lambda g, x: g.add(g.avg_pool(g.silu(x, name="second"), 1), x),
        lambda g, x: g.avg_pool(x, 1, name="second"),
    ],
    ids=["transposed operand", "read again", "not elementwise"],
)
def test_the_verifier_refuses_other_work_in_place(second):
    schedule = gcv.plan(elementwise_graph(second), device="cpu")._schedule
    with pytest.raises(ScheduleError, match="needs first"):
        verify(moved(schedule, "workspace", "second", "first"))


@pytest.fixture
def stored_activations(monkeypatch):
    """As a convolution's prologue, an activation would need no memory at all."""
    monkeypatch.setattr(ElementwiseMap, "as_prologue", lambda self: None)


def test_an_activation_lies_in_the_output_under_a_limit(device, stored_activations):
    shape = (1, 16, 48, 48)
    graph = diffusion_block(shape)
    assert not gcv.plan(graph, device=device)._schedule.output_aliases
    plan = gcv.plan(graph, device=device, workspace_limit=ACTIVATION * 3 // 2, algorithm="direct")
    assert plan.workspace_bytes <= ACTIVATION * 3 // 2
    assert [alias.name for alias in plan._schedule.output_aliases] == ["normed_a"]
    run_and_compare(graph, plan, device, shape)
    nodes = reports.describing.describe_plan(plan._schedule).nodes
    assert sum("normed_a" in node.writes for node in nodes) == 1
    assert "normed_a" in reports.plan_svg(plan._schedule)


def test_the_verifier_refuses_an_alias_that_is_alive_when_its_output_is_written(stored_activations):
    schedule = gcv.plan(diffusion_block(), device="cpu", algorithm="implicit_gemm")._schedule
    records = dict(schedule.workspace.records)
    (alias,) = (buffer for buffer in records if buffer.name == "normed_b")
    del records[alias]
    workspace = replace(schedule.workspace, records=records)
    with pytest.raises(ScheduleError, match="needs normed_b"):
        verify(replace(schedule, workspace=workspace, output_aliases={alias: schedule.outputs["y"]}))


@pytest.mark.parametrize("batch", [4, 5])
def test_the_layers_at_the_peak_take_the_batch_in_runs(device, batch):
    shape = (batch, *SHAPE[1:])
    graph, limit = narrowing_network(shape), ACTIVATION * 3 // 2
    plan = gcv.plan(graph, device=device, workspace_limit=limit)
    assert plan.workspace_bytes <= limit
    convolutions = {choice.operation.name for choice in plan._schedule.choices}
    assert {name for name in convolutions if "[" not in name} == {"c", "d"}
    copies = {name for _, name in plan.dag.nodes("operation") if name == "pool" or name.startswith("x[")}
    assert not copies
    assert_sound(plan)
    run_and_compare(graph, plan, device, shape)
    assert stated_smallest(graph, "workspace_limit", limit, device=device, fuse=False) >= 2 * ACTIVATION


def test_equal_runs_keep_one_set_of_filters():
    options = {"device": "h100", "algorithm": "winograd_4x4_fp32"}
    free = gcv.plan(narrowing_network(), **options)
    plan = gcv.plan(narrowing_network(), workspace_limit=ACTIVATION * 3 // 2, **options)
    assert len(plan._schedule.choices) > len(free._schedule.choices)
    assert plan.constant_bytes == free.constant_bytes


def test_a_plan_in_runs_is_checked_tuned_and_profiled():
    graph, inputs = narrowing_network(), {"x": normal(SHAPE)}
    limit = ACTIVATION * 3 // 2
    plan = gcv.plan(graph, device="cpu", workspace_limit=limit, tuning_store=False).tune(inputs, trials=1)
    assert plan.workspace_bytes <= limit
    assert all(record.ok for record in plan.check(inputs))
    assert "a[0:" in plan.profile(inputs, repeats=1)._repr_mimebundle_()["text/html"]


def test_runs_of_samples_keep_a_gpu_convolution_whose_operand_cannot_be_sliced():
    graph = gcv.Graph()
    x = graph.input("x", (16, 256, 56, 56))
    graph.output("y", graph.conv(x, graph.constant("w", shape=(256, 256, 3, 3)), stride=2))
    free = gcv.plan(graph, device="h100")
    plan = gcv.plan(graph, device="h100", workspace_limit=free.workspace_bytes * 2 // 3)
    assert all(choice.variant.startswith("implicit_gemm") for choice in plan._schedule.choices)
    assert plan._schedule.seconds < 1.5 * free._schedule.seconds


@pytest.mark.parametrize("seed", quick(6, range(16)))
def test_random_graphs_compute_the_same_in_runs(seed):
    case = RandomGraph(seed)
    plan = gcv.plan(case.g, device="cpu")
    program = passes.prepare(snapshot(case.g), fuse=True)
    chosen = {operation.name for operation in program.operations if case.random.random() < 0.5}
    stretches = crowded_stretches(program, chosen, case.random.choice([0, 4096, 16384, 1 << 30]))
    assert bool(stretches) == (case.batch > 1)
    schedule = schedule_operations(in_runs(program, stretches, 2), plan._schedule.device, plan._options)
    outputs = run_poisoned(gcv.Plan(schedule, plan._options), case.inputs, "cpu")
    assert_matches_reference(case.g, outputs, case.inputs, TOLERANCE)


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_compute_the_same_in_their_smallest_workspace(seed):
    case = RandomGraph(seed, steps=12)
    smallest = smallest_untiled(case.g, device="cpu")
    plan = gcv.plan(case.g, device="cpu", workspace_limit=smallest)
    assert_matches_reference(case.g, run_poisoned(plan, case.inputs, "cpu"), case.inputs, TOLERANCE)


@pytest.mark.parametrize("algorithm", ["winograd", "implicit_gemm", "direct"])
@pytest.mark.parametrize("addend_shape", [(4, 16, 1, 1), (16, 1, 1)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_sum_for_each_channel_joins_the_epilogue(device, algorithm, addend_shape, channels_last):
    graph = gcv.Graph()
    x = graph.input("x", SHAPE, channels_last=channels_last)
    hidden = graph.conv(x, weight(graph, "w"), padding=1, algorithm=algorithm)
    graph.output("y", graph.silu(graph.add(graph.input("addend", addend_shape), hidden)))
    plan = gcv.plan(graph, device=device)
    assert len(plan._schedule.program.operations) == 1
    inputs = {"x": normal(SHAPE, channels_last=channels_last), "addend": normal(addend_shape)}
    assert_matches_reference(graph, run_poisoned(plan, inputs, device), inputs, 1e-5)
