"""Small elementwise nodes share a launch, and cheap work is repeated in its readers."""

import pytest

import graphconv as gcv
from tests.graph.test_reductions import TARGETS, outputs_on
from tests.harness import assert_matches_reference, normal


def kinds(graph):
    return [node.kind for node in gcv.plan(graph, device="h100")._schedule.nodes]


def coefficients(read_again):
    graph = gcv.Graph()
    sums, gain = graph.input("sums", (6, 70)), graph.input("gain", (70,), "bfloat16")
    first = graph.mul(graph.slice(sums, 0, 3), gain)
    graph.output("first", first)
    graph.output("second", graph.add(graph.slice(sums, 0, 0, 3), 0.5))
    graph.output("third", graph.tanh(graph.mul(read_again(graph, first), 3)))
    return graph


@TARGETS
@pytest.mark.parametrize(
    ("read_again", "launches"),
    [(lambda graph, value: value, 1), (lambda graph, value: graph.flip(value, [0]), 2)],
    ids=["as it is", "from other threads"],
)
def test_a_result_is_read_within_its_launch_only_by_its_own_thread(read_again, launches, target):
    graph, inputs = coefficients(read_again), {"sums": normal((6, 70)), "gain": normal((70,), "bfloat16")}
    assert kinds(graph) == ["elementwise"] * launches
    assert_matches_reference(graph, outputs_on(target, graph, inputs), inputs, 1e-6)


@pytest.mark.parametrize(("function", "passes"), [("relu", 1), ("tanh", 2)])
def test_readers_that_have_its_operands_repeat_a_cheap_value(function, passes):
    graph, shape = gcv.Graph(), (2, 8, 5, 6)
    inputs = {name: normal(shape, "float16", seed=seed) for seed, name in enumerate("gy")}
    g, y = (graph.input(name, shape, "float16") for name in inputs)
    value = graph.mul(g, getattr(graph, function)(y))
    graph.output("total", graph.sum(graph.mul(value, y), 1))
    graph.output("each", graph.add(value, y))
    assert kinds(graph).count("elementwise") == passes
    assert_matches_reference(graph, outputs_on("h100", graph, inputs), inputs, 1e-3)


def test_readers_keep_their_kinds_and_name_the_work_that_they_repeat():
    graph = gcv.Graph()
    x = graph.input("x", (4, 5))
    positive = graph.relu(x, name="positive")
    graph.output("sum", graph.add(positive, x))
    graph.output("difference", graph.sub(positive, x))
    operations = gcv.plan(graph, device="h100")._schedule.program.operations
    assert [(each.kind, each.fused) for each in operations] == [
        ("add", ("positive",)),
        ("sub", ("positive",)),
    ]
