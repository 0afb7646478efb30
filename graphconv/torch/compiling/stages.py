"""A stage: the nodes of an ATen graph that one plan computes, or that PyTorch does between two plans."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from graphconv.torch.compiling import whole_calls
from graphconv.torch.compiling.traced import ROLE, aten, example_of

_VIEWS = (aten.view.default, aten._unsafe_view.default)


def in_pytorch(target: Any) -> Any:
    """A plan may hand on a tensor in another memory order than the traced one, of which a view must copy."""
    return aten.reshape.default if target in _VIEWS else whole_calls.FUNCTIONS.get(target, target)


@dataclass(eq=False)
class Stage:
    nodes: list[fx.Node]
    sources: list[fx.Node]  # what it reads from earlier stages, or from the graph's arguments
    outputs: list[fx.Node]
    device: torch.device | None  # of a plan, and None for PyTorch
    refusals: Mapping[fx.Node, str] = field(default_factory=dict)  # why no plan has these of its nodes
    between_plans: frozenset[fx.Node] = frozenset()  # sources and outputs that PyTorch never sees
    trains: bool = False  # it is part of a forward pass with gradients, or of a backward pass

    def as_module(self) -> fx.GraphModule:
        """In PyTorch's own operators. It takes the sources, and returns the outputs."""
        graph = fx.Graph()
        copies = {source: graph.placeholder(source.name) for source in self.sources}
        for node in self.nodes:
            copies[node] = copy = graph.node_copy(node, copies.__getitem__)
            copy.target = in_pytorch(node.target)
        graph.output(tuple(copies[output] for output in self.outputs))
        root = self.nodes[0].graph.owning_module
        assert root is not None
        return fx.GraphModule(root, graph)

    def described_without_names(self) -> str:
        """So that equal stages, such as repeated blocks or the turns of an unrolled loop, share code."""
        labels = {node: f"%{index}" for index, node in enumerate((*self.sources, *self.nodes))}
        calls = [
            (node.target, fx.node.map_arg((node.args, node.kwargs), labels.__getitem__))
            for node in self.nodes
        ]
        ends = [
            (labels[node], _form(example_of(node)), node.meta.get(ROLE), node in self.between_plans)
            for node in (*self.sources, *self.outputs)
        ]
        return sys.intern(repr((calls, ends)))


def _form(example: Any) -> Sequence[Any]:
    if not isinstance(example, Tensor) or example.layout != torch.strided:
        return [example]
    return example.shape, example.stride(), example.storage_offset(), example.dtype, example.device
