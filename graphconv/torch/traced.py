"""What Dynamo's trace says of a node: its value's form, and whose memory that shares."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

_MEMORY = "graphconv_memory"


def example_of(node: fx.Node) -> Any:
    """The fake tensor, or the symbolic number, that Dynamo found for the node."""
    return node.meta.get("example_value")


def target_name(node: fx.Node) -> str:
    """Of the function or the method that the node calls, if it calls one."""
    return str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")


def mark_memory(graph: fx.Graph) -> None:
    """For `memory_of`. A dropout that drops nothing returns its operand, though its example is a copy."""
    firsts: dict[torch.UntypedStorage, fx.Node] = {}
    for node in graph.nodes:
        example, first = example_of(node), node
        if isinstance(example, Tensor) and example.layout == torch.strided:
            if "dropout" in target_name(node) and node.all_input_nodes:
                first = memory_of(node.all_input_nodes[0])
            first = firsts.setdefault(example.untyped_storage(), first)
        node.meta[_MEMORY] = first


def memory_of(node: fx.Node) -> fx.Node:
    """The first node whose value lies in the same storage."""
    first: fx.Node = node.meta[_MEMORY]
    return first


def returned_operand(node: fx.Node) -> fx.Node | None:
    """The operand that a node changes in place, or hands on as it is."""
    return next((source for source in node.all_input_nodes if memory_of(source) is memory_of(node)), None)


def owners_of(nodes: Iterable[fx.Node]) -> dict[fx.Node, fx.Node]:
    """For each of a translation's nodes, the first that returned its tensor."""
    owners: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        aliased = returned_operand(node)
        owners[node] = node if aliased is None else owners[aliased]
    return owners
