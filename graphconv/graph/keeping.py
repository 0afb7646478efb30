"""Adding kept transforms to a graph. Only training does, so `Graph` has no methods for them."""

from collections.abc import Mapping

from graphconv.core.problems import ConvProblem
from graphconv.graph.base import GraphBase
from graphconv.ir import keeping
from graphconv.ir.operations import Convolution, Value
from graphconv.numerics.winograd.keeping import KeptForm


def add_kept_transform(
    graph: GraphBase, source: Value, problem: ConvProblem, form: KeptForm, name: str
) -> Value:
    operation = keeping.kept_transform(graph._claim(name), source, problem, form)
    graph._register(operation.result)
    return graph._append(operation)


def offer_kept(graph: GraphBase, result: Value, kept: Mapping[KeptForm, Value]) -> Value:
    """To the convolution that was added last, and has that result."""
    if kept:
        conv = graph._operations[-1]
        assert isinstance(conv, Convolution)
        assert conv.result is result
        graph._operations[-1] = keeping.given(conv, kept)
    return result
