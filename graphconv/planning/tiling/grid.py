"""A graph's directions: sets of its tensors' axes that move together, such as the height at every scale."""

import collections
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import networkx as nx

from graphconv.ir.operations import Expansion, Operation, Value
from graphconv.planning.tiling.links import Link, gathered_axes, links_of

Axis = tuple[Value, int]


class GridAxis(NamedTuple):
    direction: int
    span: int  # of one element, in the direction's own unit


class Grid:
    """An axis of one element is in no direction."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        found = {
            operation: [
                link
                for link in links_of(operation)
                if link.operand.shape[link.axis] > 1 < operation.result.shape[link.result_axis]
            ]
            for operation in operations
        }
        self.places = _places(found)
        self.links = {
            operation: [link for link in links if self._agrees(link, operation.result)]
            for operation, links in found.items()
        }
        self.gathered = {
            operation: self._directions(operation.operands[0], gathered_axes(operation))
            for operation in operations
        }
        self.blocked = {operation: self._blocked_by(operation) for operation in operations}

    def axes_of(self, value: Value) -> dict[int, int]:
        """By direction."""
        axes = range(len(value.shape))
        return {self.places[value, axis].direction: axis for axis in axes if (value, axis) in self.places}

    def _directions(self, value: Value, axes: Sequence[int]) -> set[int]:
        return {self.places[value, axis].direction for axis in axes if (value, axis) in self.places}

    def _agrees(self, link: Link, result: Value) -> bool:
        """Two paths between the same axes may scale differently, and then only one can be followed."""
        return (
            self.places[link.operand, link.axis].span
            == self.places[result, link.result_axis].span * link.ratio
        )

    def _blocked_by(self, operation: Operation) -> set[int]:
        result, links = operation.result, self.links[operation]
        followed = {(link.operand, link.axis) for link in links} | {
            (result, link.result_axis) for link in links
        }
        followed |= {(operation.operands[0], axis) for axis in gathered_axes(operation)}
        blocked = set()
        for value in (*operation.operands, result):
            axes = [axis for axis in range(len(value.shape)) if (value, axis) in self.places]
            counts = collections.Counter(self.places[value, axis].direction for axis in axes)
            blocked |= {direction for direction, count in counts.items() if count > 1}
            if not (value is result and isinstance(operation, Expansion)):
                blocked |= self._directions(value, [axis for axis in axes if (value, axis) not in followed])
        return blocked


def _places(links: dict[Operation, list[Link]]) -> dict[Axis, GridAxis]:
    joined: nx.Graph[Axis] = nx.Graph()
    for operation, own in links.items():
        joined.add_nodes_from(
            (operation.operands[0], axis)
            for axis in gathered_axes(operation)
            if operation.operands[0].shape[axis] > 1
        )
        for link in own:
            joined.add_edge((link.operand, link.axis), (operation.result, link.result_axis), link=link)
    places: dict[Axis, GridAxis] = {}
    for direction, root in enumerate(joined):
        if root in places:
            continue
        spans = {root: Fraction(1)}
        for known, new in nx.bfs_edges(joined, root):
            link = joined.edges[known, new]["link"]
            spans[new] = spans[known] / link.ratio if known[0] is link.operand else spans[known] * link.ratio
        unit = math.lcm(*(span.denominator for span in spans.values()))
        places |= {axis: GridAxis(direction, int(span * unit)) for axis, span in spans.items()}
    return places
