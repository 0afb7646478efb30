"""Finalists are timed between the operations that they may fuse with."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import graphconv as gcv
from graphconv.core.errors import OutOfMemoryError
from graphconv.numerics import convolution
from graphconv.planning.verifier import verify
from graphconv.runtime.benchmarker import Benchmarker
from graphconv.runtime.cuda.work import work_of
from graphconv.tuning.layers import Layer
from graphconv.tuning.neighbours import Neighbours
from graphconv.tuning.search import Budget, Search
from tests.harness import assert_matches_reference, conv_graph, normal, run_poisoned
from tests.planning.test_random_graphs import RandomGraph

X = normal((1, 32, 12, 12), "float16", channels_last=True)
W = normal((32, 32, 3, 3), "float16", scale=0.05)


def block():
    """Its convolution follows a norm, takes a residual, and has two readers."""
    graph = gcv.Graph()
    x = graph.input("x", X.shape, "float16", channels_last=True)
    y = graph.add(graph.conv(graph.silu(graph.group_norm(x, 4)), graph.constant("w", W), padding=1), x)
    graph.output("y", y)
    graph.output("normed", graph.group_norm(y, 4))
    return graph


def choice_in(graph, device="h100", **options):
    (choice,) = gcv.plan(graph, device=device, **options)._schedule.choices
    return choice


class Predicting(Benchmarker):
    """All take the same time alone, but `favourite` is the fastest between its neighbours."""

    def __init__(self, has_room):
        self.has_room, self.favourite = has_room, None

    def load(self, schedule, arrays):
        if not (self.has_room or len(schedule.program.operations) == 1):
            raise OutOfMemoryError("no room")

    def mount(self, schedule):
        (choice,) = schedule.choices
        has_company = len(schedule.program.operations) > 1 and self.favourite is None
        if has_company and choice.estimate.variant != choice_in(block()).estimate.variant:
            self.favourite = choice.estimate
        seconds = 0.5 if choice.estimate == self.favourite else 1.0
        exact = convolution.convolve(choice.operation.problem, X, W)
        return SimpleNamespace(seconds=lambda: seconds, result=lambda: exact)


@pytest.mark.parametrize("has_room", [True, False])
def test_the_fastest_between_its_neighbours_wins_if_they_fit(has_room):
    choice, benchmarker = choice_in(block()), Predicting(has_room)
    search = Search(Layer(choice.request, None, (choice.estimate,)), benchmarker, (X, W))
    winner = search.run(Budget(math.inf, 3))
    assert winner.estimate == (benchmarker.favourite if has_room else choice.estimate)
    assert (winner.seconds, winner.seconds_with_neighbours) == (1.0, 0.5 if has_room else None)


def test_it_is_timed_with_the_plans_own_nodes():
    plan = gcv.plan(block(), device="h100")._schedule
    (choice,) = plan.choices
    timed = Neighbours.of(choice.request).schedule(choice.estimate)
    assert [(node.kind, node.flops) for node in timed.nodes] == [
        (node.kind, node.flops) for node in plan.nodes
    ]


def test_a_layer_is_timed_alone_without_neighbours_or_a_gpu():
    assert Neighbours.of(choice_in(conv_graph(X, W)).request) is None
    assert Neighbours.of(choice_in(block(), "cpu").request) is None


@pytest.mark.parametrize("seed", range(3))
def test_any_layer_can_run_between_its_neighbours(seed):
    for choice in gcv.plan(RandomGraph(seed).g, device="h100")._schedule.choices:
        if neighbours := Neighbours.of(choice.request):
            schedule = neighbours.schedule(choice.estimate)
            arrays = neighbours.arrays(
                [np.ones(spec.shape, spec.dtype.numpy) for spec in choice.operation.problem.sources]
            )
            for buffer in (*schedule.inputs.values(), *schedule.constants):
                assert arrays[buffer.name].nbytes == buffer.spec.span_bytes
            if all(each.spec.nbytes == each.spec.span_bytes for each in schedule.outputs.values()):
                verify(schedule)
            assert work_of(schedule.steps)


@pytest.mark.gpu
def test_on_a_gpu():
    graph = block()
    tuned = gcv.plan(graph, device="cuda", tuning_store=False).tune({"x": X}, trials=4)
    trials = tuned._schedule.choices[0].tuned.trials
    assert not any(trial.fault for trial in trials)
    timed = [trial for trial in trials if trial.seconds_with_neighbours]
    assert len(timed) > 1
    assert all(trial.seconds_with_neighbours > trial.seconds for trial in timed)
    assert_matches_reference(graph, run_poisoned(tuned, {"x": X}, "cuda"), {"x": X}, 2e-3)
