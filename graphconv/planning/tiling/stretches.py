"""Choosing the stretches that run tile by tile, and the whole tensors that are kept between them.

A statistic inside a stretch costs a further loop over all that comes before it. A cut spares that loop, and
shortens the halos, but keeps a whole tensor. The cheapest cuts within a budget are a shortest path.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphconv.ir.operations import Convolution, Normalization, Operation, Program, Value, constant_values
from graphconv.planning.memory import packing
from graphconv.planning.tiling.costs import Costs
from graphconv.planning.tiling.grid import Grid
from graphconv.planning.tiling.halos import Halos
from graphconv.planning.tiling.lags import Lags
from graphconv.planning.tiling.links import gathered_axes
from graphconv.planning.tiling.ways import Budget, InWindows, Rolling, Tiles, Whole

# Every pair of places is weighed, so a long graph offers only its narrowest in each of so many parts.
_MOST_PLACES = 48
# Each repeats the operations before it, in the plan as well as in a run.
_MOST_STATISTICS = 40


class Stretch(NamedTuple):
    operations: Sequence[Operation]
    tiles: Tiles


class _Option(NamedTuple):
    """A way to run the operations from one place to another."""

    start: int
    stop: int
    way: Whole


class Stretches:
    def __init__(self, program: Program, costs: Costs, *, streams: bool) -> None:
        """If it `streams`, an input or an output counts against the budget unless only tiles touch it."""
        known = constant_values(program)
        self.operations = operations = [each for each in program.operations if each.result not in known]
        self.grid = Grid(operations)
        self._given = {*program.inputs, *program.outputs.values()}
        self._streamed_bytes = sum(value.spec.nbytes for value in self._given) if streams else 0
        self._seconds, self._peaks, self._alive, self._bandwidth = costs
        last_reads = {value: index for index, each in enumerate(operations) for value in each.operands}
        # Position p lies before operation p.
        self._lives = {
            each.result: packing.Lifetime(index + 1, last_reads[each.result] + 1, each.result.spec.nbytes)
            for index, each in enumerate(operations)
            if each.result not in self._given
        }
        self._widths = packing.live_bytes(list(self._lives.values()), len(operations) + 1)
        places = self._places()
        self._kept = {place: self._kept_at(place) for place in places}
        self._options = [option for start in places[:-1] for option in self._options_from(start, places)]
        self._plain_options = [each for each in self._options if _is_plain(each.way)]

    def within(self, budget: Budget, *, plainly: bool) -> list[Stretch] | None:
        """Those to tile, for the least predicted time. None if no choice fits.

        If `plainly`, none rolls or overwrites a tensor.
        """
        best: dict[int, tuple[float, list[Stretch]]] = {0: (0.0, [])}
        for start, stop, way in self._plain_options if plainly else self._options:
            if start not in best:
                continue
            (before, stretches), known = best[start], best.get(stop, (math.inf,))[0]
            if (
                before + way.seconds < known
                and (priced := way.priced(budget))
                and before + priced.seconds < known
            ):
                tiled = [Stretch(tuple(self.operations[start:stop]), priced.tiles)] if priced.tiles else []
                best[stop] = before + priced.seconds, stretches + tiled
        return best[len(self.operations)][1] if len(self.operations) in best else None

    def smallest(self, *, plainly: bool) -> list[Stretch]:
        low, high = (
            0.0,
            float(max(self._alive.values(), default=0) + max(self._widths) + self._streamed_bytes),
        )
        while high - low > max(high / 32, 1):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if self.within(Budget.of(middle), plainly=plainly) is None else (low, middle)
            )
        return self.within(Budget.of(high), plainly=plainly) or []

    def _places(self) -> list[int]:
        count = len(self.operations)
        size = math.ceil(count / _MOST_PLACES) or 1
        parts = (range(start, min(start + size, count)) for start in range(0, count, size))
        places = {min(reversed(part), key=self._widths.__getitem__) for part in parts}
        # An operation that blocks a direction, as attention does, must be able to run alone.
        blocking = [index for index, each in enumerate(self.operations) if self._blocks_space(each)]
        beside = sorted({*blocking, *(index + 1 for index in blocking)}, key=self._widths.__getitem__)
        return sorted({0, count, *places, *beside[: _MOST_PLACES // 2]})

    def _blocks_space(self, operation: Operation) -> bool:
        """Most operations block one direction on either side, which is that of the channels."""
        return any(
            len(self.grid.blocked[operation].intersection(self.grid.axes_of(value))) > 1
            for value in (operation.operands[0], operation.result)
        )

    def _kept_at(self, place: int) -> set[Value]:
        return {value for value, life in self._lives.items() if life.start <= place < life.end}

    def _options_from(self, start: int, places: Sequence[int]) -> Iterator[_Option]:
        halos, lags, made, gathered = Halos(self.grid), Lags(self.grid), set[Value](), set[int]()
        convolved: set[Value] = set()
        parts: set[tuple[frozenset[int], int]] = set()
        alive, peak, steps, statistics, seconds, repeated = self._widths[start], 0, 0, 0, 0.0, 0.0
        for first, stop in itertools.pairwise(places[bisect.bisect_left(places, start) :]):
            for operation in self.operations[first:stop]:
                halos.add(operation)
                lags.add(operation)
                given = sum(
                    each.spec.nbytes for each in self._given & {*operation.operands, operation.result}
                )
                peak = max(peak, self._peaks.get(operation.name, 0) + given)
                alive = max(alive, self._alive.get(operation.name, 0) + min(given, self._streamed_bytes))
                reduced = self.grid.gathered[operation]
                if reduced and (directions := reduced.intersection(halos.directions)):
                    gathered |= directions
                    parts.add((frozenset(directions), _part_bytes(operation)))
                    if operation.operands[0] in made:
                        statistics, repeated = statistics + 1, repeated + seconds + self._copying(start)
                seconds += self._seconds[operation.name]
                steps += operation.name in self._peaks
                made.add(operation.result)
                if isinstance(operation, Convolution) or not convolved.isdisjoint(operation.operands):
                    convolved.add(operation.result)
            if first == start:
                yield _Option(start, stop, Whole(kept_bytes=max(alive, self._widths[stop]), seconds=seconds))
            plain = InWindows(
                kept_bytes=sum(value.spec.nbytes for value in self._kept[start] | self._kept[stop]),
                seconds=seconds + self._copying(start) + self._copying(stop),
                tile_bytes=max(peak, self._widths[start], self._widths[stop], 1),
                steps=steps,
                extents=halos.extents(without=gathered),
            )
            ways = [plain]
            if gathered and statistics <= _MOST_STATISTICS:
                ways.append(
                    replace(
                        plain, seconds=plain.seconds + repeated, extents=halos.extents(), parts=tuple(parts)
                    )
                )
            spent, new = self._kept[start] - self._kept[stop], self._kept[stop] & convolved
            ways += [each for way in ways for each in self._in_place(way, spent, new)]
            ways += self._rolling(plain, halos, lags)
            yield from (_Option(start, stop, way) for way in ways)

    def _in_place(self, way: InWindows, spent: set[Value], made: set[Value]) -> Iterator[InWindows]:
        """In bands, the largest tensor that it makes can be stored over the largest that it uses up."""
        if not spent or not made:
            return
        old, new = (max(values, key=lambda each: (each.spec.nbytes, each.name)) for values in (spent, made))
        olds, news = self.grid.axes_of(old), self.grid.axes_of(new)
        are_alike = (old.shape, old.dtype) == (new.shape, new.dtype)
        extents = [
            each
            for each in way.extents
            if not each.margin
            and (axis := olds.get(each.direction)) is not None
            and axis == news.get(each.direction)
            and (are_alike or axis == (0 if old.shape[0] > 1 else 2))
        ]
        if extents:
            yield replace(
                way,
                kept_bytes=way.kept_bytes - min(old.spec.nbytes, new.spec.nbytes),
                tile_bytes=way.tile_bytes + old.spec.nbytes,
                extents=(max(extents, key=lambda each: each.room),),
                overwriting=(old, new),
            )

    def _rolling(self, way: InWindows, halos: Halos, lags: Lags) -> Iterator[Rolling]:
        for direction in halos.directions:
            if direction not in lags.blocked and lags.carries[direction]:
                yield Rolling(
                    kept_bytes=way.kept_bytes,
                    seconds=way.seconds + 2 * lags.copied_bytes[direction] / self._bandwidth,
                    tile_bytes=way.tile_bytes,
                    steps=way.steps + 2 * lags.carries[direction],
                    extents=tuple(each for each in way.extents if each.direction != direction),
                    direction=direction,
                    granule=halos.granules[direction],
                    length=halos.lengths[direction],
                    lag=lags.longest[direction],
                    carried_bytes=lags.carried_bytes[direction] + lags.largest_carry[direction],
                    carrying_seconds=4 * lags.carried_bytes[direction] / self._bandwidth,
                )

    def _copying(self, place: int) -> float:
        return 2 * self._widths[place] / self._bandwidth


def _is_plain(way: Whole) -> bool:
    return not isinstance(way, Rolling) and not (isinstance(way, InWindows) and way.overwriting)


def _part_bytes(operation: Operation) -> int:
    """In float32. A norm has three parts, and as much again while they are joined."""
    axes = gathered_axes(operation)
    size = math.prod(size for axis, size in enumerate(operation.operands[0].shape) if axis not in axes)
    return 4 * size * (6 if isinstance(operation, Normalization) else 1)
