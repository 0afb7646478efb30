"""Following a stretch's operations to find what it keeps between turns, if it rolls along a direction.

In each turn every tensor gains the same share of new rows. A filter needs rows ahead of its result, so
the results *lag* behind their operands, and the rows that they still need are carried to the next turn.
"""

import collections
import math
from typing import NamedTuple

from graphconv.ir.operations import Operation, Value
from graphconv.planning.tiling.grid import Axis, Grid
from graphconv.planning.tiling.links import Link


class Need(NamedTuple):
    """What an operation reads of an operand: new rows that lag by `lag`, after `kept` older ones."""

    lag: int
    kept: int


class Lags:
    """Of a stretch that grows by one operation at a time. What it loads has whichever lag suits."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.of: dict[Axis, int] = {}
        # By direction.
        self.blocked: set[int] = set()
        self.longest: dict[int, int] = collections.defaultdict(int)  # lag, in the direction's unit
        self.carried_bytes: dict[int, int] = collections.defaultdict(int)
        self.copied_bytes: dict[int, int] = collections.defaultdict(int)  # at worst, to lie after those
        self.largest_carry: dict[int, int] = collections.defaultdict(int)
        self.carries: dict[int, int] = collections.defaultdict(int)

    def add(self, operation: Operation) -> None:
        grid, result = self._grid, operation.result
        self.blocked |= grid.gathered[operation]
        # Two axes may lie in one direction, as in a sum with a transpose.
        self.of |= {(result, axis): 0 for axis in range(len(result.shape)) if (result, axis) in grid.places}
        links = [link for link in grid.links[operation] if self._rolls(link)]
        for link in links:
            target = result, link.result_axis
            self.of[target] = max(self.of[target], self._least_lag(link))
        for link in links:
            direction, span = grid.places[result, link.result_axis]
            self.longest[direction] = max(self.longest[direction], self.of[result, link.result_axis] * span)
            if kept := self.need(link, result).kept:
                size = kept * link.operand.spec.nbytes // link.operand.shape[link.axis]
                self.carried_bytes[direction] += size
                self.largest_carry[direction] = max(self.largest_carry[direction], size)
                self.copied_bytes[direction] += link.operand.spec.nbytes
                self.carries[direction] += 1

    def need(self, link: Link, result: Value) -> Need:
        assert link.footprint is not None
        lag = self.of[result, link.result_axis]
        oldest = int((lag if link.ratio == 1 else lag / link.ratio) + link.footprint.before)
        newest = self.of.get((link.operand, link.axis), oldest - link.footprint.extra)
        return Need(newest, oldest - newest)

    def _rolls(self, link: Link) -> bool:
        direction = self._grid.places[link.operand, link.axis].direction
        if link.footprint is None:
            self.blocked.add(direction)
        return direction not in self.blocked

    def _least_lag(self, link: Link) -> int:
        """None is below zero, so all that comes before the first turn is padding."""
        assert link.footprint is not None
        before, extra, _ = link.footprint
        oldest = max(self.of.get((link.operand, link.axis), 0) + extra, math.ceil(before))
        if link.ratio == 1:
            return int(oldest - before)
        while (lag := (oldest - before) * link.ratio).denominator > 1:
            oldest += 1
        return int(lag)
