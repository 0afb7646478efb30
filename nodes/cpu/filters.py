"""Moving filters into the form that products read, and a weight gradient out of the form that they write.

Both sides see w as a stack of matrices, of which a filter has a piece in each: a tap, or the taps that one
Winograd transform takes. The held form has one stack for each position in a tile, or for each part of a sum:

    packed filters   (position, matrix, phase, panel, piece, source, column)
    a gradient       (position or part, matrix, source, piece, column)
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape
from graphconv.nodes.base import Buffer, Node, present
from graphconv.nodes.cost import thread_bandwidth
from graphconv.nodes.cpu import cost
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES, WIDEST_PANEL, itemsize, pitch_of
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.matrices import Transform, transform

if TYPE_CHECKING:
    from graphconv.nodes.cpu.code.records import Call

_MOST_SOURCES = 16
# Of a tile that holds whole filters: its most rows, and its most sources.
_WHOLE_ROWS, _WHOLE_SOURCES = 144, 64


class Piece(NamedTuple):
    corner: Shape  # its first tap, on three axes
    first: int  # the pieces of earlier phases
    number: int  # the pieces of its own phase
    place: int  # among those


@dataclass(frozen=True)
class FilterForm:
    matrices: int
    columns: int
    padded_columns: int
    sources: int
    pieces: int
    transforms: tuple[Transform, ...] = (transform(1, 1),) * 3
    domain: Domain = Domain.FP32  # whose roundings the transformed filters get
    parts: int = 1
    dtype: str = DType.FLOAT32
    may_pair: bool = False  # a processor that multiplies pairs of bfloat16 packs them so, in half the room
    has_twins: bool = False  # two sources alternate in a row, so that few columns fill a vector
    stages_whole: bool = (
        False  # all taps of untransformed filters at once, which is faster and takes more room
    )

    def staging_whole(self) -> "FilterForm":
        return replace(self, stages_whole=2 * self.pieces <= _WHOLE_ROWS)

    @property
    def positions(self) -> int:
        return math.prod(axis.size for axis in self.transforms)

    @property
    def matrix_bytes(self) -> int:
        return self.pieces * self.sources * self.padded_columns * itemsize(self.dtype)

    @property
    def stack_bytes(self) -> int:
        return pitch_of(self.matrices * self.matrix_bytes // FLOAT_BYTES)

    @property
    def held_bytes(self) -> int:
        return self.positions * self.parts * self.stack_bytes

    @property
    def block(self) -> tuple[int, int]:
        """The columns and the sources of a unit of work."""
        most = (
            min(_WHOLE_ROWS // self.pieces // 2 * 2, _WHOLE_SOURCES) if self.stages_whole else _MOST_SOURCES
        )
        return min(self.padded_columns, WIDEST_PANEL), min(self.sources, most)

    @property
    def counts(self) -> tuple[int, int, int]:
        columns, sources = self.block
        return self.matrices, ceil_div(self.padded_columns, columns), ceil_div(self.sources, sources)

    @property
    def scratch_bytes(self) -> int:
        """One piece of a unit, or all of them, in float32."""
        taps = self.pieces if self.stages_whole else math.prod(axis.taps for axis in self.transforms)
        return taps * math.prod(self.block) * FLOAT_BYTES

    def moving_seconds(self, device: Device) -> float:
        """For all the units, with both sides in cache."""
        costs, rows = device.cpu_costs.values, self.matrices * self.sources * self.pieces
        vectors = rows * self.positions * self.parts * ceil_div(self.padded_columns, LANES)
        values = rows * self.columns * math.prod(axis.taps for axis in self.transforms)
        if self.stages_whole:
            return values * costs.transposing_seconds + vectors * costs.vector_seconds
        moving = values * costs.gather_seconds + rows * self.counts[1] * costs.line_seconds / 2
        return moving + vectors * costs.transform_seconds


def as_matrices(w: Buffer, problem: ConvProblem, *, lanewise: bool = False) -> Buffer:
    """A view (matrix, column, source, three axes of taps). Columns are a group's targets, or the groups."""
    filters, channels, *taps = w.spec.strides
    outputs = problem.group_out_channels
    group, target, source = (
        (problem.groups, outputs * filters),
        (outputs, filters),
        (w.spec.shape[1], channels),
    )
    if problem.direction is Direction.BACKWARD_DATA:
        target, source = source, target
    axes = [*((target, group) if lanewise else (group, target)), source, *[(1, 0)] * (3 - len(taps))]
    axes += zip(problem.filter_shape, taps, strict=True)
    return w.view([size for size, _ in axes], [stride for _, stride in axes])


def as_one_line(w: Buffer) -> Buffer | None:
    """Where each filter lies end to end with the next source's, they are one line, and can be transposed."""
    line = w.spec.reshaped((*w.spec.shape[:2], math.prod(w.spec.shape[2:]), 1, 1, 1))
    return w.view(line.shape, line.strides) if line else None


@dataclass(frozen=True, eq=False, kw_only=True)
class FilterMove(Node):
    """A unit is a block of one matrix's columns and sources. `w` is a view from `as_matrices`."""

    stores: ClassVar[bool] = False

    form: FilterForm
    pieces: tuple[Piece, ...]
    w: Buffer
    held: Buffer

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.held if self.stores else self.w)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.w if self.stores else self.held)

    @property
    def extent(self) -> int:
        return math.prod(self.form.counts)

    @property
    def flops(self) -> int:
        sums = sum(axis.taps - 1 for axis in self.form.transforms) * 2 + (self.form.parts > 1)
        return sums * self.form.held_bytes // itemsize(self.form.dtype)

    @property
    def bytes_moved(self) -> int:
        return self.w.spec.nbytes + self.form.held_bytes

    def seconds(self, units: int, device: Device) -> float:
        size = self.form.held_bytes
        fetching = cost.fetch_seconds(device, size, size) + self.w.spec.nbytes / thread_bandwidth(device)
        return (self.form.moving_seconds(device) + fetching) * units / self.extent

    def cpu_call(self) -> "Call":
        from graphconv.nodes.cpu.kernels.filters import call

        return call(self)


class FilterBlocks(FilterMove):
    kind = "filter_blocks"


class FilterTransform(FilterMove):
    kind = "filter_transform"


class PartTotals(FilterMove):
    kind, stores = "part_totals", True


class GradientTransform(FilterMove):
    kind, stores = "output_transform", True
