"""Rewrites of the joint graph, which holds both passes, that spare a plan a tensor or a pass over one."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from graphconv.torch.compiling.traced import (
    CASTS,
    aten,
    example_of,
    is_elementwise,
    is_fixed,
    is_incoming_gradient,
)
from graphconv.torch.compiling.training.calls import norm_sums
from graphconv.torch.compiling.training.pooling import compare_taps
from graphconv.torch.compiling.training.portions import bytes_of


def rewrite(graph: fx.Graph) -> None:
    backward = backward_nodes(graph)
    _read_signs_where_they_are_free(graph)
    compare_taps(graph)
    _keep_wide_gradients(graph, backward)
    for node in reversed(list(graph.nodes)):
        if node in backward and _is_only_read_in_halves(node):
            _compute_halves_apart(node)


def backward_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those that follow from an incoming gradient."""
    found = set(filter(is_incoming_gradient, graph.nodes))
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _read_signs_where_they_are_free(graph: fx.Graph) -> None:
    """A ReLU's or a leaky one's gradient needs only signs, which its input and its result both have.

    After a norm they follow from the norm's input, which that one's gradient reads anyway. Elsewhere they are
    taken from the result, which the next convolution saves.
    """
    for node in graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        gradient, source, threshold = node.args
        result = without_aliases(source)
        if result.target is aten.relu.default and threshold == 0 and _follows_a_norm(node, result.args[0]):
            node.args = gradient, result.args[0], threshold
    for node in graph.find_nodes(op="call_function", target=aten.leaky_relu_backward.default):
        gradient, source, slope, is_result = node.args
        if not isinstance(slope, float) or slope <= 0:
            continue
        source = without_aliases(source)
        for result in [source] if is_result else list(source.users):
            if result.target is aten.leaky_relu.default and (*result.args, 0.01)[1] == slope:
                after_norm = _follows_a_norm(node, result.args[0])
                node.args = gradient, result.args[0] if after_norm else result, slope, not after_norm


def without_aliases(node: Any) -> fx.Node:
    while node.target in (aten.alias.default, aten.detach.default):
        node = node.args[0]
    assert isinstance(node, fx.Node)
    return node


def _follows_a_norm(gradient: fx.Node, activated: Any) -> bool:
    """Whether the gradient goes into the sums of a norm whose input alone makes what was `activated`."""
    casts = (user for user in gradient.users if user.target in CASTS)
    inputs = {user.args[1] for each in (gradient, *casts) for user in each.users if user.target is norm_sums}
    while activated not in inputs and is_elementwise(activated := without_aliases(activated)):
        large = [each for each in activated.all_input_nodes if 4 * bytes_of(each) > bytes_of(activated)]
        if len(large) != 1:
            return False
        (activated,) = large
    return activated in inputs


def _keep_wide_gradients(graph: fx.Graph, backward: Collection[fx.Node]) -> None:
    """A bias's is summed in float32, and autocast would round it only to widen it again."""
    for cast in graph.output_node().all_input_nodes:
        if cast in backward and cast.target in CASTS and (narrow := cast.all_input_nodes[0]).target in CASTS:
            wide = narrow.all_input_nodes[0]
            old, new = example_of(cast), example_of(wide)
            is_same = (old.dtype, old.device) == (new.dtype, new.device) and new.dtype == torch.float32
            if is_same and old.ndim == 1 and len(wide.users) == len(narrow.users) == 1:
                cast.replace_all_uses_with(wide)


def _is_only_read_in_halves(node: fx.Node) -> bool:
    """As the gradient of a concatenation of two is, by channels."""
    if not (is_elementwise(node) and is_fixed(example_of(node)) and example_of(node).ndim > 2):
        return False
    cuts = [user.args[1:] for user in node.users if user.target is aten.slice.Tensor and not user.kwargs]
    is_plain = all(len(cut) == 3 and cut[0] == 1 and all(type(end) is int for end in cut) for cut in cuts)
    return is_plain and len(cuts) == len(node.users) == 2


def _compute_halves_apart(node: fx.Node) -> None:
    """Each then lies dense, as a weight gradient needs, and the skip connection's half keeps only itself."""
    graph, whole = node.graph, example_of(node)

    def added(target: Any, arguments: Any, keywords: Any) -> fx.Node:
        new = graph.call_function(target, arguments, keywords)
        examples, named = fx.node.map_arg((arguments, keywords), example_of)
        with whole.fake_mode:
            new.meta = node.meta | {"val": target(*examples, **named)}
        new.meta.pop("tensor_meta", None)
        return new

    def part_of(operand: fx.Node, cut: fx.Node) -> fx.Node:
        example = example_of(operand)
        axis = example.ndim - whole.ndim + 1 if isinstance(example, Tensor) else -1
        is_repeated = axis < 0 or example.shape[axis] == 1
        return operand if is_repeated else added(aten.slice.Tensor, (operand, axis, *cut.args[2:]), {})

    for cut in list(node.users):
        with graph.inserting_before(node):
            parts = {operand: part_of(operand, cut) for operand in node.all_input_nodes}
            half = added(node.target, *fx.node.map_arg((node.args, node.kwargs), parts.__getitem__))
        cut.replace_all_uses_with(half)
        graph.erase_node(cut)
    graph.erase_node(node)
