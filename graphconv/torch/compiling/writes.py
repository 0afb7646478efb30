"""A graph's writes to its arguments.

PyTorch usually makes them itself, after the call. But it traces a model that gives a tensor other memory, as
`weight.data = merged` does, only with all of them left in the graph, where they come last. They are left
there in training too, where the running statistics of many batch norms can then be copied in one launch.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

from graphconv.torch.compiling.traced import aten


class Write(NamedTuple):
    operator: OpOverload
    argument: int
    step: int | None = None  # what is added to a counter, whose new value the graph then does not give


def rebinds_a_tensor(graph: fx.Graph) -> bool:
    """In Dynamo's graph. The second name is that of PyTorch 2.14 and later."""
    names = (getattr(node.target, "__name__", node.target) for node in graph.nodes)
    return any(name in ("set_", "shallow_copy_data_") for name in names)


def taken_out_writes(graph: fx.Graph) -> list[Write]:
    """The graph then returns, after its own results, the value that each writes."""
    arguments, end, writes = graph.find_nodes(op="placeholder"), graph.output_node(), []
    for node in list(graph.nodes):
        is_write = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
        if is_write and node.args[0] in arguments:
            written, value, *_ = node.args
            step = _step_of_a_counter(node)
            writes.append(Write(node.target, arguments.index(written), step))
            node.replace_all_uses_with(value)
            results: Any = end.args[0]
            end.args = ((*results, value if step is None else None),)
            graph.erase_node(node)
            if step is not None:
                graph.erase_node(value)
    return writes


def _step_of_a_counter(write: fx.Node) -> int | None:
    """Each batch norm counts its batches, which would be a kernel for each."""
    counter, value, *_ = write.args
    if write.target is not aten.copy_.default or not isinstance(value, fx.Node) or value.kwargs:
        return None
    is_sum = value.target is aten.add.Tensor and value.args[0] is counter and len(value.users) == 1
    step = value.args[-1]
    return step if is_sum and not write.users and len(value.args) == 2 and isinstance(step, int) else None


def written_arguments(graph: fx.Graph, writes: Sequence[Write]) -> list[fx.Node]:
    """By PyTorch, or by these writes."""
    by_pytorch = [getattr(each, "mutated_input", None) for each in graph.output_node().meta.get("desc", ())]
    by_us = {write.argument for write in writes}
    return [
        node
        for index, node in enumerate(graph.find_nodes(op="placeholder"))
        if index in by_us or node.meta.get("desc", node) in by_pytorch
    ]


def read_and_written_arguments(graph: fx.Graph, writes: Sequence[Write]) -> list[fx.Node]:
    """The written ones whose old values matter to more than these writes, as running statistics' do not."""
    results: Any = graph.output_node().args[0]
    needed = {each for each in results[: len(results) - len(writes)] if isinstance(each, fx.Node)}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in written_arguments(graph, writes) if node in needed]


class WithWrites:
    def __init__(self, run: Callable[[Sequence[Any]], Sequence[Any]], writes: Sequence[Write]) -> None:
        self._run, self._writes, self._boxed_call = run, writes, True
        self._only_copies = all(write.operator is aten.copy_.default for write in writes)

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        targets = [arguments[write.argument] for write in self._writes]
        results, count = self._run(arguments), len(self._writes)
        batches: dict[tuple[Any, ...], list[tuple[Any, Any]]] = collections.defaultdict(list)
        for write, target, value in zip(self._writes, targets, results[-count:], strict=True):
            if write.step is not None:
                batches[torch._foreach_add_, target.dtype, target.device].append((target, write.step))
            elif self._only_copies:
                batches[torch._foreach_copy_, target.dtype, target.device].append((target, value))
            else:
                write.operator(target, value)
        for (write_all, *_), pairs in batches.items():
            write_all(*map(list, zip(*pairs, strict=True)))
        return results[:-count]
