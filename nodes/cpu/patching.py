"""How the CPU cuts a convolution into patches of points and blocks of channels, and lays them out.

A patch's part of the source is staged as a tile, unless the product can read it where it lies.
Its sums go to a second tile, and from there through the epilogue to the target.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.core.phases import AxisPhases, axis_phases, group_channels, most_taps
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer
from graphconv.nodes.cpu.filters import FilterForm, Piece, as_matrices
from graphconv.nodes.cpu.layout import CACHE_LINE, FLOAT64, FLOAT_BYTES, LANES, WIDEST_PANEL, pitch_of
from graphconv.numerics.summation import LONGEST_RUN

_WIDEST_SLIDING_FILTER = 15
_MOST_DOT_TARGETS = 4
# A tile of raw filters is one run of the sums, and stays in the nearest cache.
_STAGED_TERMS = 128
# A matrix unit adds each step's sum to one total. Up to here that errs about as runs do.
_MOST_MATRIX_STEPS = 2 * LONGEST_RUN


class Staging(NamedTuple):
    """An axis of a source's tile: `copies` runs, `copy_step` apart, of `length` points `step` apart."""

    length: int
    step: int
    copies: int
    copy_step: int
    point_step: int  # in the tile, from one point's window to the next
    tap_step: int  # and from tap to tap

    @classmethod
    def of(cls, axis: AxisPhases, points: int) -> "Staging":
        """All that the windows span, or where that is more, a run for each tap."""
        taps, gap, stride = axis.most_taps, abs(axis.source_step), axis.point_step
        span = (points - 1) * stride + (taps - 1) * gap + 1
        if span <= taps * points:
            return cls(span, 1, 1, 0, stride, gap)
        return cls(points, stride, taps, gap, 1, points)

    @property
    def size(self) -> int:
        return self.copies * self.length


class Phase(NamedTuple):
    """On four axes. See core/phases.py."""

    place: Shape
    origin: Shape  # where the window of point 0 starts in the source
    taps: list[tuple[Shape, Shape]]  # each in the filter, and counted from the window's start


class Block(NamedTuple):
    """Only a weight gradient takes less than all of a matrix's sources."""

    matrices: int
    sources: int
    columns: int


class Tile(NamedTuple):
    points: int
    pitch: int

    @property
    def size(self) -> int:
        return round_up(self.points * self.pitch, CACHE_LINE)


@functools.lru_cache(maxsize=256)
def axes_of(problem: ConvProblem) -> tuple[AxisPhases, ...]:
    """The batch, and three spatial axes."""
    batch, unit = (AxisPhases(size, size, 1, 1, 1, 0, False) for size in (problem.x.shape[0], 1))
    return batch, *[unit] * (3 - problem.rank), *axis_phases(problem)


@functools.lru_cache(maxsize=32)
def phases_of(axes: tuple[AxisPhases, ...]) -> list[Phase]:
    """Those that have an element."""

    def along(axis: AxisPhases) -> list[tuple[int, int, list[tuple[int, int]]]]:
        offsets: list[dict[int, int]] = [{} for _ in range(min(axis.phases, max(axis.target_size, 1)))]
        for index, (phase, offset) in enumerate(axis.taps):
            if phase < len(offsets):
                offsets[phase][index] = offset
        lows = [min(own.values(), default=0) for own in offsets]
        return [
            (phase, low, [(index, (offset - low) // abs(axis.source_step)) for index, offset in own.items()])
            for phase, (low, own) in enumerate(zip(lows, offsets, strict=True))
        ]

    phases = []
    for each in itertools.product(*map(along, axes)):
        place, origin, taps = zip(*each, strict=True)
        pairs = (zip(*tap, strict=True) for tap in itertools.product(*taps))
        phases.append(Phase(place, origin, [(indices, ranks) for indices, ranks in pairs]))
    return phases


@functools.lru_cache(maxsize=32)
def pieces_of(axes: tuple[AxisPhases, ...]) -> tuple[Piece, ...]:
    pieces: list[Piece] = []
    for phase in phases_of(axes):
        first = len(pieces)
        pieces += (Piece(tap[1:], first, len(phase.taps), place) for place, (tap, _) in enumerate(phase.taps))
    return tuple(pieces)


def can_slide(problem: ConvProblem) -> bool:
    """For a depthwise layer whose windows overlap or touch along the width, and whose sums are one run."""
    taps, stride = problem.filter_shape[-1], problem.stride[-1]
    is_plain = problem.direction is Direction.FORWARD or (
        problem.direction is Direction.BACKWARD_DATA and max(problem.stride) == 1
    )
    is_short = taps <= _WIDEST_SLIDING_FILTER and math.prod(problem.filter_shape) <= LONGEST_RUN
    is_depthwise = problem.group_in_channels == problem.group_out_channels == 1 and not problem.is_integer
    return is_plain and is_short and is_depthwise and problem.dilation[-1] == 1 and stride <= taps


def can_dot(problem: ConvProblem) -> bool:
    """For a layer with so few targets that most lanes would be idle, as in an image decoder's last."""
    sources, targets = group_channels(problem)
    is_plain = (
        problem.groups == 1 and problem.direction is not Direction.BACKWARD_WEIGHTS and not problem.is_integer
    )
    return (
        is_plain
        and targets <= _MOST_DOT_TARGETS
        and sources % LANES == 0
        and sources * most_taps(problem) >= 8 * LANES
    )


@dataclass(frozen=True)
class Method:
    """A convolution as a stack of matrix products. A matrix is a group, and its columns are the targets.

    If `lanewise`, the columns are the groups, and there is a matrix for each target of a group.
    """

    problem: ConvProblem
    lanewise: bool = False
    narrowest: int = LANES  # the fewest columns in a vector
    totals_in_float64: bool = False
    slides: bool = False  # lanewise, and with each load shared by neighbouring points: see `can_slide`
    dots: bool = False  # with vectors along the sources, whose lanes are added at the end: see `can_dot`
    packs: bool = False  # each unit packs its own block of the filters, which then never leaves the cache

    @cached_property
    def axes(self) -> tuple[AxisPhases, ...]:
        return axes_of(self.problem)

    @property
    def sums_points(self) -> bool:
        return self.problem.direction is Direction.BACKWARD_WEIGHTS

    @property
    def target(self) -> TensorSpec:
        """The tensor that has the points: the result, or dy for a weight gradient."""
        return self.problem.y if self.sums_points else self.problem.result

    @property
    def totals(self) -> str:
        if self.problem.is_integer:
            return DType.INT32
        return FLOAT64 if self.totals_in_float64 or self.sums_points else DType.FLOAT32

    @cached_property
    def whole(self) -> Block:
        (sources, targets), groups = group_channels(self.problem), self.problem.groups
        return Block(targets, sources, groups) if self.lanewise else Block(groups, sources, targets)

    @cached_property
    def taps(self) -> int:
        return math.prod(self.problem.filter_shape)

    @cached_property
    def phases(self) -> int:
        return math.prod(min(axis.phases, max(axis.target_size, 1)) for axis in self.axes)

    def padded(self, columns: int) -> int:
        return next(
            width for width in (4, 8, round_up(columns, LANES)) if width >= max(columns, self.narrowest)
        )

    @cached_property
    def padded_columns(self) -> int:
        return self.padded(self.whole.columns)

    def filter_form(self, parts: int = 1) -> FilterForm:
        return self._form if parts == 1 else replace(self._form, parts=parts)

    @cached_property
    def block_form(self) -> FilterForm:
        """Where it `packs`, and has no `staged_terms`."""
        return self._form.staging_whole()

    @cached_property
    def staged_terms(self) -> int:
        """Where it `packs` filters that each lie in one line: how many terms go into a tile at a time."""
        w = self.problem.w
        if not self.packs or self._form.may_pair or not (self.has_taps_inmost or self.has_sources_inmost):
            return 0
        return min(_STAGED_TERMS, w.size // w.shape[0])

    @property
    def has_taps_inmost(self) -> bool:
        return self._lies_in_order(range(1, self.problem.rank + 2))

    @property
    def has_sources_inmost(self) -> bool:
        return self._lies_in_order([*range(2, self.problem.rank + 2), 1])

    def _lies_in_order(self, axes: Iterable[int]) -> bool:
        """Whether each filter is one dense line, along which those axes of w run ever faster."""
        w, step = self.problem.w, 1
        for axis in reversed(list(axes)):
            if w.shape[axis] > 1 and w.strides[axis] != step:
                return False
            step *= w.shape[axis]
        return True

    @cached_property
    def _form(self) -> FilterForm:
        matrices, sources, columns = self.whole
        if self.dots:
            return FilterForm(columns, LANES, LANES, sources // LANES, self.taps)
        dtype = self.totals if self.sums_points else DType.FLOAT32
        is_even = not (self.lanewise or self.sums_points or sources % 2)
        may_pair = is_even and self.problem.w.dtype is DType.BFLOAT16
        return FilterForm(
            matrices,
            columns,
            self.padded_columns,
            sources,
            self.taps,
            dtype=dtype,
            may_pair=may_pair,
            has_twins=is_even and not may_pair and self.padded_columns < LANES,
        )

    @cached_property
    def matrix_pairs(self) -> int:
        """The pairs of bfloat16 that a matrix unit would take at a time, or 0 if it does not apply."""
        sources = self.whole.sources
        if not self.filter_form().may_pair or self.totals_in_float64:
            return 0
        pairs = next(count for count in range(LANES, 0, -1) if sources // 2 % count == 0)
        return pairs if pairs > 1 and self.taps * sources // (2 * pairs) <= _MOST_MATRIX_STEPS else 0

    def filter_matrices(self, w: Buffer) -> Buffer:
        """The view that fits `filter_form`. With `staged_terms` each term counts as a source."""
        if self.staged_terms:
            filters = w.spec.shape[0]
            return w.view((1, filters, w.spec.size // filters, 1, 1, 1), (0, w.spec.strides[0], 1, 0, 0, 0))
        matrices = as_matrices(w, self.problem, lanewise=self.lanewise)
        if not self.dots:
            return matrices
        (_, targets, sources, *taps), (_, target_step, step, *tap_steps) = (
            matrices.spec.shape,
            matrices.spec.strides,
        )
        return matrices.view(
            (targets, LANES, sources // LANES, *taps), (target_step, step, LANES * step, *tap_steps)
        )

    @cached_property
    def slides_in_place(self) -> bool:
        """Unless it has a prologue. Its windows may leave the source, but its vectors must be whole."""
        source = self.problem.sources[0]
        is_plain = source.dtype is DType.FLOAT32 and source.strides[1] == 1
        return self.slides and is_plain and self.padded_columns == self.whole.columns

    @cached_property
    def reads_in_place(self) -> bool:
        """Whether the source is float32 with its channels side by side, and no window leaves it.

        A weight gradient's terms run from point to point, and need a tile's pitch to spread over the cache.
        """
        source = self.problem.sources[0]
        is_plain = (
            source.dtype is DType.FLOAT32
            and source.strides[1] == 1
            and not (self.lanewise or self.sums_points)
        )
        return is_plain and all(
            0 <= offset < axis.source_size - (axis.points - 1) * axis.point_step
            for axis in self.axes
            for _, offset in axis.taps
        )


@dataclass(frozen=True)
class Patching:
    method: Method
    patch: Shape  # points along each of the four axes
    block: Block  # with padded columns
    parts: int = 1  # of the patches, where a unit takes several: see `units`

    @cached_property
    def patch_counts(self) -> Shape:
        return tuple(
            ceil_div(axis.points, size) for axis, size in zip(self.method.axes, self.patch, strict=True)
        )

    @cached_property
    def block_counts(self) -> Shape:
        return tuple(map(ceil_div, self.method.whole, self.block))

    @property
    def patches(self) -> int:
        return math.prod(self.patch_counts)

    @property
    def blocks(self) -> int:
        return math.prod(self.block_counts)

    @cached_property
    def units(self) -> int:
        has_parts = self.method.sums_points or self.method.packs
        return self.blocks * (self.parts if has_parts else self.patches * self.method.phases)

    @cached_property
    def stagings(self) -> tuple[Staging, ...]:
        return tuple(map(Staging.of, self.method.axes, self.patch))

    @cached_property
    def source_tile(self) -> Tile:
        return self.source_tile_of(DType.FLOAT32)

    def source_tile_of(self, dtype: DType) -> Tile:
        """A point is (matrix, source), or if lanewise (source, column)."""
        if self.method.reads_in_place:
            return Tile(0, 0)
        values = self.block.sources * (self.block.columns if self.method.lanewise else self.block.matrices)
        pitch = pitch_of(values, dtype) if values > LANES // 2 else values * dtype.itemsize
        return Tile(math.prod(staging.size for staging in self.stagings), pitch)

    @property
    def matrix_columns(self) -> int:
        """From one matrix to the next in the target's tile. A matrix's padding lies over the next ones."""
        return self.block.columns if self.method.lanewise else self.method.whole.columns

    @cached_property
    def target_tile(self) -> Tile:
        values = (self.block.matrices - 1) * self.matrix_columns + self.block.columns
        values += self.method.dots * (2 * LANES - values)  # a second vector holds a target's lanes
        dtype = DType.FLOAT32 if self.method.sums_points else self.method.totals
        return Tile(math.prod(self.patch), pitch_of(values, dtype))

    @cached_property
    def scratch_bytes(self) -> int:
        """The two tiles, a table of the points or of the rows that slide, and what packing takes."""
        return self.source_tile.size + self.target_tile.size + self.table_bytes + sum(self.packing_bytes)

    @property
    def table_bytes(self) -> int:
        method, width = self.method, self.patch[-1]
        in_a_line = method.taps // method.axes[-1].filter_size if method.slides else width
        return round_up(8 * self.target_tile.points // width * in_a_line, CACHE_LINE)

    @property
    def staged_columns(self) -> int:
        """For raw filters, those that decide the panels' widths. Blocks that cut a panel are all equal."""
        if not self.method.staged_terms:
            return 0
        return self.block.columns if self.block.columns % WIDEST_PANEL else self.method.padded_columns

    @property
    def keeps_filters(self) -> bool:
        """Whether a unit that packs its filters has a second patch for them."""
        return self.patches > self.parts

    @cached_property
    def packing_bytes(self) -> tuple[int, int]:
        """A packed block, and the tile through which it passes."""
        if not self.method.packs:
            return 0, 0
        if terms := self.method.staged_terms:
            columns = min(self.staged_columns, WIDEST_PANEL)
            if self.keeps_filters:
                terms = round_up(self.method.taps * self.block.sources, terms)
                columns = round_up(self.block.columns, columns)
            return terms * columns * FLOAT_BYTES, 0
        form = self.method.block_form
        return round_up(
            form.matrix_bytes // form.padded_columns * self.block.columns, CACHE_LINE
        ), form.scratch_bytes
