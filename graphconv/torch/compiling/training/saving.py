"""Which tensors the forward pass saves. PyTorch's partitioner decides, once it is told what plans prefer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from graphconv.torch.compiling import whole_calls
from graphconv.torch.compiling.results import has_gaps
from graphconv.torch.compiling.traced import (
    CASTS,
    ONLY_SAVED,
    UnsupportedError,
    aten,
    example_of,
    hinted,
    is_elementwise,
    is_member,
    is_view,
)
from graphconv.torch.compiling.training.calls import norm_sums
from graphconv.torch.compiling.training.gradients import CONVOLUTION_GRADIENTS
from graphconv.torch.compiling.training.keeping import keep_transforms
from graphconv.torch.compiling.training.portions import bytes_of
from graphconv.torch.compiling.training.rewrites import backward_nodes, rewrite
from graphconv.torch.options import Options

# An operand with less than this part of the result's bytes is not worth a thought.
_SMALL_SHARE = 8
_MOST_COEFFICIENT_BYTES = 1 << 20
_COPIES = (aten.clone.default, whole_calls.interpolate)
_COMPARISONS = (aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne)
_LOGIC = (aten.logical_and, aten.logical_or, aten.logical_not, aten.bitwise_and, aten.bitwise_or)


def split_joint_graph(
    options: Options, joint: fx.GraphModule, examples: Sequence[Any], *, num_fwd_outputs: int, **keywords: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Into the forward and the backward graph."""
    rewrite(joint.graph)
    saved = _read_by_gradients(joint.graph)
    policies = _policies(joint.graph, saved)
    keep_transforms(joint.graph, saved, options)
    for node, policy in policies.items():
        if "recompute" not in node.meta:
            # The number is that of a checkpoint, and comes before all of the model's own.
            node.meta |= {"recompute": policy, "ac_graph_id": -1}
    forward, backward = min_cut_rematerialization_partition(
        joint, examples, num_fwd_outputs=num_fwd_outputs, **keywords
    )
    results: Any = forward.graph.output_node().args[0]
    arguments = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in results[num_fwd_outputs:]:
        if node.name in arguments and node not in results[:num_fwd_outputs] and _may_be_turned(node):
            node.meta[ONLY_SAVED] = arguments[node.name].meta[ONLY_SAVED] = True
    return forward, backward


def _read_by_gradients(graph: fx.Graph) -> set[fx.Node]:
    """Of the forward pass, by those of convolutions and norms."""
    backward = backward_nodes(graph)
    readers = (node for node in backward if node.target in (CONVOLUTION_GRADIENTS, norm_sums))
    return {_stored_source(source) for node in readers for source in node.all_input_nodes} - backward


def _policies(graph: fx.Graph, saved: set[fx.Node]) -> dict[fx.Node, CheckpointPolicy]:
    """What gradients of convolutions and norms read is saved. Elementwise work on just that is done again.

    It joins an epilogue in the backward plan, and spares the forward plan a result to store.
    """
    backward = backward_nodes(graph)
    at_hand, policies = {*saved, *graph.find_nodes(op="placeholder")}, {}
    for node in graph.nodes:
        if node in backward or node.op != "call_function" or not isinstance(example_of(node), Tensor):
            continue
        large = [each for each in node.all_input_nodes if bytes_of(each) * _SMALL_SHARE > bytes_of(node)]
        if node in saved or _is_a_coefficient(node):
            policies[node] = CheckpointPolicy.MUST_SAVE
        elif (is_elementwise(node) or _is_better_made_again(node)) and at_hand.issuperset(large):
            at_hand.add(node)
            if any(each.op != "placeholder" for each in large):
                policies[node] = CheckpointPolicy.MUST_RECOMPUTE
        elif _is_better_made_again(node):
            policies[node] = CheckpointPolicy.MUST_RECOMPUTE
    return policies


def _is_a_coefficient(node: fx.Node) -> bool:
    """Such as a norm's scales, which would be a launch each to compute again."""
    is_small = example_of(node).ndim <= 2 and bytes_of(node) <= _MOST_COEFFICIENT_BYTES
    return is_small and is_elementwise(node) and node.target not in CASTS and not _is_better_made_again(node)


def _stored_source(node: fx.Node) -> fx.Node:
    while _is_better_made_again(node):
        node = node.all_input_nodes[0]
    return node


def _is_better_made_again(node: fx.Node) -> bool:
    """What a plan gets for nothing from its source, and would have to store in a pass of its own."""
    if node.op != "call_function" or not isinstance(result := example_of(node), Tensor) or is_member(node):
        return False
    if node.target in CASTS:
        return bool(result.itemsize > example_of(node.all_input_nodes[0]).itemsize)
    packet = getattr(node.target, "overloadpacket", None)
    return is_view(node) or packet in (*_COMPARISONS, *_LOGIC) or node.target in _COPIES


def _may_be_turned(node: fx.Node) -> bool:
    """Whether it is an image that could lie channels-last, and does not."""
    example = example_of(node)
    if node.op != "call_function" or not isinstance(example, Tensor) or not 3 <= example.ndim <= 5:
        return False
    try:
        return not (has_gaps(node) or hinted(example).movedim(1, -1).is_contiguous())
    except UnsupportedError:
        return False
