"""The order of a graph's nodes, and from that its stages.

The graph changes nothing in place, so nodes may move. Each gets a level: plans have the odd ones, and PyTorch
the even ones. Views, sizes, fills and comparisons get none, and every stage that reads one has its own copy.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import fx

from graphconv.torch.compiling.stages import Stage
from graphconv.torch.compiling.traced import (
    ONLY_SAVED,
    device_of,
    is_argument,
    is_member,
    is_random,
    is_size,
)
from graphconv.torch.compiling.vocabulary import is_convolution, is_free


class Levels:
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
                level = of_last_draw = with_parity(max(level, of_last_draw), 0)
            levels[node] = level = self._earliest(node, level) if is_planned else with_parity(level, 0)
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
        levels[self._end] = with_parity(max(levels.values(), default=0), 0)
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
        return with_parity(level, 1)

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


def with_parity(level: int, parity: int) -> int:
    return level + (level - parity) % 2
