"""Cutting an ATen graph into as few stages as its dependencies allow.

The graph changes nothing in place, so nodes may move. Each gets a level: plans have the odd ones, and PyTorch
the even ones. Views, sizes, fills and comparisons get none, and every stage that reads one has its own copy.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import fx

from graphconv.torch.compiling import whole_calls
from graphconv.torch.compiling.results import has_gaps
from graphconv.torch.compiling.stages import Stage
from graphconv.torch.compiling.traced import (
    ONLY_SAVED,
    aten,
    device_of,
    handles_a_generator,
    is_elementwise,
    is_member,
    is_random,
    is_size,
    tensors_of,
)
from graphconv.torch.compiling.training.portions import bytes_of, portion_starts
from graphconv.torch.compiling.vocabulary import is_convolution, is_free, refusal
from graphconv.torch.options import Options

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
# In training, a tensor up to this size may be kept for long. A larger one is reduced as soon as it is there.
_SMALL_BYTES, _LEAST_SHRINKING = 4 << 20, 4


def partition(graph: fx.Graph, options: Options, *, trains: bool = False) -> list[Stage]:
    """In the order in which they run."""
    refusals = _refusals(graph, options, trains)
    while True:
        stages = (_TrainingPartition if trains else _Partition)(graph, refusals).stages()
        seen = [node for each in stages if each.device for node in {*each.outputs} - each.between_plans]
        if not (with_gaps := list(filter(has_gaps, seen))):
            return stages
        refusals |= dict.fromkeys(with_gaps, "PyTorch needs its result with gaps between the elements")


def is_argument(node: fx.Node) -> bool:
    """Or a constant tensor, which the stages get in the same way."""
    return node.op == "placeholder" or (node.op == "get_attr" and bool(tensors_of(node)))


def _refusals(graph: fx.Graph, options: Options, trains: bool) -> dict[fx.Node, str]:
    refusals: dict[fx.Node, str] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if trains and node.target in _PRODUCTS:
            refusals[node] = "its gradients read transposed matrices, which a plan would copy"
        elif reason := refusals.get(node.all_input_nodes[0]) if is_member(node) else refusal(node, options):
            refusals[node] = reason
    return refusals


class _Partition:
    trains = False

    def __init__(self, graph: fx.Graph, refusals: Mapping[fx.Node, str]) -> None:
        self._refusals = refusals
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self._end = graph.output_node()
        self._copied = {node for node in graph.nodes if self._is_copied(node)}
        self._placed = [
            node for node in graph.nodes if node.op == "call_function" and node not in self._copied
        ]
        self._reads = {
            node: [source for source in self._reach([node])[1] if not is_argument(source)]
            for node in (*self._placed, self._end)
        }
        self._levels: dict[fx.Node, int] = {}

    def stages(self) -> list[Stage]:
        self._place_late(self._place_early())
        groups = list(self._groups())
        if views := [node for node in self._end.all_input_nodes if node in self._copied]:
            groups.append((None, views))
        stages = [self._stage(device, nodes) for device, nodes in groups]
        for_pytorch = {node for node in self._end.all_input_nodes if ONLY_SAVED not in node.meta}
        for_pytorch.update(node for stage in stages if stage.device is None for node in stage.sources)
        needed = {*self._end.all_input_nodes}.union(*(stage.sources for stage in stages))
        for stage, (_, nodes) in zip(stages, groups, strict=True):
            stage.outputs = [node for node in nodes if node in needed]
        unseen = {node for stage in stages if stage.device for node in stage.outputs} - for_pytorch
        for stage in stages:
            stage.between_plans = frozenset(unseen.intersection((*stage.sources, *stage.outputs)))
        return stages

    def _is_copied(self, node: fx.Node) -> bool:
        if node.op != "call_function":
            return node.op == "get_attr" and not is_argument(node)  # the branch of a condition, say
        if is_member(node):
            return self._is_copied(node.all_input_nodes[0])
        return is_size(node) or (node not in self._refusals and is_free(node))

    def _reach(self, nodes: Iterable[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
        """These nodes with the copies that they need, and what all those read besides."""
        inside, outside = set(nodes), set()
        waiting = list(inside)
        while waiting:
            for source in waiting.pop().all_input_nodes:
                if source in self._copied and source not in inside:
                    inside.add(source)
                    waiting.append(source)
                elif source not in inside:
                    outside.add(source)
        return sorted(inside, key=self._order.__getitem__), sorted(outside, key=self._order.__getitem__)

    def _place_early(self) -> set[fx.Node]:
        """Returns the nodes that are convolutions, or follow from one at their own level."""
        levels, rooted, of_last_draw = self._levels, set(), 0
        for node in self._placed:
            reads, is_planned = self._reads[node], node not in self._refusals
            level = max((levels[each] + self._gap(each, node, levels[each]) for each in reads), default=0)
            if is_random(node):  # draws keep their order, and so their values
                level = of_last_draw = _with_parity(max(level, of_last_draw), 0)
            levels[node] = level = self._earliest(node, level) if is_planned else _with_parity(level, 0)
            follows = any(each in rooted and levels[each] == level for each in reads)
            if is_planned and (follows or is_convolution(node)):
                rooted.add(node)
        return rooted

    def _place_late(self, rooted: Collection[fx.Node]) -> None:
        """The other nodes join their first reader, so that their results need not be stored until then."""
        levels, readers = self._levels, collections.defaultdict(list)
        for node, reads in self._reads.items():
            for source in reads:
                readers[source].append(node)
        levels[self._end] = _with_parity(max(levels.values(), default=0), 0)
        for node in reversed(self._placed):
            if node in rooted or is_random(node) or not readers[node]:
                continue
            level = min(levels[each] - self._gap(node, each, levels[each]) for each in readers[node])
            level = self._latest(node, level, readers[node])
            levels[node] = level - level % 2 if node in self._refusals else level
        for node in filter(is_member, self._placed):
            levels[node] = levels[node.all_input_nodes[0]]

    def _earliest(self, node: fx.Node, level: int) -> int:
        """For a node that a plan can take, whose sources are there at that level."""
        return _with_parity(level, 1)

    def _latest(self, node: fx.Node, level: int, readers: Sequence[fx.Node]) -> int:
        """For a node that is first read at that level."""
        return self._levels[node] if self._end in readers else level

    def _gap(self, source: fx.Node, reader: fx.Node, level: int) -> int:
        """One plan runs on one device."""
        return level % 2 if device_of(source) != device_of(reader) and not is_member(reader) else 0

    def _groups(self) -> Iterator[tuple[torch.device | None, list[fx.Node]]]:
        """What would be a plan without a convolution goes to PyTorch."""
        leftovers: list[fx.Node] = []
        by_level = sorted(self._placed, key=self._levels.__getitem__)
        for level, nodes in itertools.groupby(by_level, self._levels.__getitem__):
            by_device = collections.defaultdict(list)
            for node in nodes:
                by_device[device_of(node)].append(node)
            plans = [each for each in by_device.items() if level % 2 and any(map(is_convolution, each[1]))]
            if plans and leftovers:
                yield None, leftovers
                leftovers = []
            yield from plans
            leftovers += [node for each in by_device.items() if each not in plans for node in each[1]]
        if leftovers:
            yield None, leftovers

    def _stage(self, device: torch.device | None, own: list[fx.Node]) -> Stage:
        nodes, sources = self._reach(own)
        refusals = {node: self._refusals[node] for node in nodes if node in self._refusals}
        return Stage(nodes, sources, [], device, refusals, trains=self.trains)


class _TrainingPartition(_Partition):
    """It also sees to it that large tensors are freed early, and that small work does not cut plans."""

    trains = True

    def __init__(self, graph: fx.Graph, refusals: Mapping[fx.Node, str]) -> None:
        super().__init__(graph, refusals)
        self._starts = portion_starts([node for node in self._placed if is_convolution(node)])
        self._of_last_convolution = 0
        self._after_pytorch: set[fx.Node] = set()  # its nodes, and what follows from them up to a convolution

    def _place_early(self) -> set[fx.Node]:
        """Work on tensors that are stored anyway need not follow their producer, nor need upsampling."""
        rooted, at_hand = super()._place_early(), set(self._end.all_input_nodes)
        for node in self._placed:
            large = {each for each in self._reads[node] if bytes_of(each) * _LEAST_SHRINKING > bytes_of(node)}
            is_cheap = is_elementwise(node) and bytes_of(node) > _SMALL_BYTES and large <= at_hand
            if is_cheap or node.target is whole_calls.interpolate:
                at_hand.add(node)
                rooted.discard(node)
            if node in self._refusals or (
                node not in rooted and self._after_pytorch.intersection(self._reads[node])
            ):
                self._after_pytorch.add(node)
        return rooted

    def _groups(self) -> Iterator[tuple[torch.device | None, list[fx.Node]]]:
        """A checkpoint's draws are stages of their own, which run eagerly."""
        for device, nodes in super()._groups():
            places = {node: index for index, node in enumerate(nodes)}
            for node in filter(is_member, nodes):
                places[node] = places[node.all_input_nodes[0]]
            for _, run in itertools.groupby(sorted(nodes, key=places.__getitem__), handles_a_generator):
                yield device, list(run)

    def _earliest(self, node: fx.Node, level: int) -> int:
        """Convolutions keep their order, or a checkpoint's would all be computed again at the start."""
        if not is_convolution(node) and not (is_member(node) and is_convolution(node.all_input_nodes[0])):
            return level
        floor = self._of_last_convolution + 2 * (node in self._starts)
        self._of_last_convolution = _with_parity(max(level, floor), 1)
        return self._of_last_convolution

    def _latest(self, node: fx.Node, level: int, readers: Sequence[fx.Node]) -> int:
        early, own = self._levels[node], bytes_of(node)
        read = max(map(bytes_of, self._reach([node])[1]), default=0)
        if not early and node in self._refusals and own <= _SMALL_BYTES:  # such as a time step's embedding
            return early
        if read > _SMALL_BYTES and (read > _LEAST_SHRINKING * own or readers == [self._end]):
            return min(early or 1, level)
        if self._end in readers and node not in self._after_pytorch:  # it needs no stage after the last plan
            return min(max(self._of_last_convolution, early), level)
        return level


def _with_parity(level: int, parity: int) -> int:
    return level + (level - parity) % 2
