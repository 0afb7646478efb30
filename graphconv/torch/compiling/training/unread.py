"""Gradients that only unread results would give. Eager mode leaves them `None`, which optimizers skip.

PyTorch hands a compiled backward pass zeros for those results, and so gets zeros from it.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, fx

from graphconv.torch.compiling.traced import is_incoming_gradient

Gradients = tuple[Tensor | None, ...]


class Dependence(NamedTuple):
    """Of a backward graph."""

    incoming: int  # how many gradients it takes
    sources: Sequence[int]  # for each that it gives, a bit for each of those that it follows from

    @classmethod
    def of(cls, graph: fx.Graph) -> "Dependence":
        incoming = list(filter(is_incoming_gradient, graph.nodes))
        sources = sources_among(graph, incoming)
        return cls(len(incoming), [sources[each] for each in results_of(graph) if each is not None])

    def without_unread(self, found: Gradients, incoming: Sequence[Tensor | None]) -> Gradients:
        """They stay as they are where a tensor subclass stands for several of the graph's."""
        read = sum(1 << index for index, gradient in enumerate(incoming) if gradient is not None)
        given = [index for index, gradient in enumerate(found) if gradient is not None]
        if (len(incoming), len(given)) != (self.incoming, len(self.sources)):
            return found
        idle = {index for index, bits in zip(given, self.sources, strict=True) if bits and not bits & read}
        return tuple(None if index in idle else gradient for index, gradient in enumerate(found))


def sources_among(graph: fx.Graph, marked: Sequence[fx.Node]) -> dict[fx.Node, int]:
    """For each node, a bit for each of the marked ones that it is or follows from."""
    found = {node: 1 << index for index, node in enumerate(marked)}
    for node in graph.nodes:
        found[node] = functools.reduce(
            operator.or_, map(found.__getitem__, node.all_input_nodes), found.get(node, 0)
        )
    return found


def results_of(graph: fx.Graph) -> list[fx.Node | None]:
    results = graph.output_node().args[0]
    assert isinstance(results, Sequence)
    return [each if isinstance(each, fx.Node) else None for each in results]
