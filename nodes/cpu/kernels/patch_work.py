"""What the kernels for patches are told, and the steps that they share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphconv.nodes.cpu.code.language import (
    Value,
    Variable,
    Word,
    ceil_div,
    digits,
    dot,
    entry,
    least,
    loop,
    nest,
    select,
    set_entry,
    when,
)
from graphconv.nodes.cpu.kernels.filters import move_filters
from graphconv.nodes.cpu.layout import WIDEST_PANEL
from graphconv.nodes.cpu.routines.boxes import move_box
from graphconv.nodes.cpu.routines.products import (
    Multiplier,
)
from graphconv.nodes.cpu.routines.raw_filters import RawFilters


class Axis(NamedTuple):
    points: Word
    patch: Word
    patches: Word
    stride: Word  # in the source, from point to point
    spacing: Word  # in the target
    staged: Word  # the length of a run in the source's tile
    source_size: Word
    point_step: Word  # in bytes, where the product reads
    source_step: Word  # in bytes, in the source


class Channels(NamedTuple):
    whole: Word
    block: Word
    blocks: Word

    def part(self, index: Word) -> tuple[Value, Value]:
        first = index * self.block
        return first, least(self.whole - first, self.block)


class Phase(NamedTuple):
    place: tuple[Word, Word, Word, Word]
    origin: tuple[Word, Word, Word, Word]
    taps: Word
    stretches: Word  # into which those are merged
    offsets: Word  # of the stretches, or for a weight gradient of a block's rows: (source, tap)
    first_piece: Word


class Packing(NamedTuple):
    mover: Word = 0
    block_offset: Word = 0  # in the scratch
    tile_offset: Word = 0
    units: Word = 0  # the mover's, for each panel
    column_bytes: Word = 0  # of w
    keeps_tiles: Word = 0  # of raw filters, for the unit's later patches


class Job(NamedTuple):
    source: Word
    held: Word  # the node's factor, or the parts' totals
    scratch: Word
    source_boxes: Word
    target_boxes: Word
    multiplier: Multiplier
    slider: Word
    filter_rows: Word  # for the slider, each as its depth and height in the window
    axes: tuple[Axis, Axis, Axis, Axis]
    matrices: Channels
    sources: Channels
    columns: Channels
    padded_columns: Word
    phases: Word
    phase_count: Word
    patches: Word
    parts: Word
    blocks_lead: Word  # whether units count through all the patches for each block, and not the reverse
    in_place: Word
    channel_step: Word  # where the product reads, from source to source
    source_bytes: Word
    target_bytes: Word
    source_pitch: Word
    target_pitch: Word
    matrix_step: Word  # in the target's tile
    matrix_bytes: Word
    stack_bytes: Word
    itemsize: Word  # of the totals
    packing: Packing
    raw: RawFilters


class Work:
    """One block of channels, and the steps that both kernels take for it on a patch."""

    def __init__(self, job: Job, addresses: Value, block: Value, lanewise: bool) -> None:
        self.job, self.addresses, self.lanewise = job, addresses, lanewise
        channels = job.matrices, job.sources, job.columns
        (self.matrix, self.matrices), (self.source, self.sources), (self.column, self.columns) = map(
            Channels.part, channels, digits(block, [each.blocks for each in channels])
        )
        self.padded_columns = least(job.padded_columns - self.column, job.columns.block)
        self.source_tile = entry(addresses, job.scratch)
        self.target_tile = self.source_tile + job.source_bytes
        self.table = self.target_tile + job.target_bytes

    def patch(self, index: Value) -> tuple[list[Value], list[Value]]:
        """Its first point, and its lengths."""
        axes = self.job.axes
        places = digits(index, [axis.patches for axis in axes])
        firsts = [place * axis.patch for place, axis in zip(places, axes, strict=True)]
        return firsts, [
            least(axis.points - first, axis.patch) for first, axis in zip(firsts, axes, strict=True)
        ]

    def patches_of(self, part: Value) -> Iterator[Value]:
        return loop(*(each * self.job.patches // self.job.parts for each in (part, part + 1)))

    def pack(self, packed_column_bytes: Value) -> tuple[Value, Value]:
        """It gives the packed block, and the next block's place in w."""
        packing = self.job.packing
        packed, tile = (self.source_tile + offset for offset in (packing.block_offset, packing.tile_offset))
        units = (
            ceil_div(columns, WIDEST_PANEL) * packing.units for columns in (self.column, self.padded_columns)
        )
        move_filters(packing.mover, self.addresses, packed - self.column * packed_column_bytes, tile, *units)
        return packed, entry(self.addresses, self.job.held) + (
            self.column + self.columns
        ) * packing.column_bytes

    def source_corner(self, firsts: Sequence[Value], phase: Phase) -> list[Value]:
        return [
            first * axis.stride + low
            for first, axis, low in zip(firsts, self.job.axes, phase.origin, strict=True)
        ]

    def staged(self, firsts: Sequence[Value], phase: Phase) -> Value:
        """Where the product finds the first point's window."""
        job, tile = self.job, self.source_tile
        corner = self.source_corner(firsts, phase)
        box = corner, [axis.staged for axis in job.axes]
        if self.lanewise:
            for layer in loop(0, self.sources):
                layer_tile = tile + layer * job.channel_step
                move_box(
                    job.source_boxes,
                    self.addresses,
                    layer_tile,
                    *box,
                    self.column,
                    self.columns,
                    self.source + layer,
                )
            return tile
        channel = self.matrix * job.sources.whole + self.source
        with when(job.in_place.equals(0)):
            move_box(job.source_boxes, self.addresses, tile, *box, channel, self.matrices * self.sources)
        offset = dot(corner, [axis.source_step for axis in job.axes]) + channel * job.channel_step
        return select(job.in_place.equals(0), tile, entry(self.addresses, job.source) + offset)

    def move_target(self, firsts: Sequence[Value], lengths: Sequence[Value], phase: Phase) -> None:
        job, tile = self.job, self.target_tile
        corner = [
            first * axis.spacing + own for first, axis, own in zip(firsts, job.axes, phase.place, strict=True)
        ]
        if self.lanewise:
            for layer in loop(0, self.matrices):
                own = tile + layer * job.matrix_step
                move_box(
                    job.target_boxes,
                    self.addresses,
                    own,
                    corner,
                    lengths,
                    self.column,
                    self.columns,
                    self.matrix + layer,
                )
        else:
            channel = self.matrix * job.columns.whole + self.column
            move_box(
                job.target_boxes, self.addresses, tile, corner, lengths, channel, self.matrices * self.columns
            )

    def list_offsets(self, lengths: Sequence[Value]) -> Value:
        """Fills the table for the points, or on three axes for the lines, and counts them."""
        count = Variable(0)
        for place in nest(lengths):
            set_entry(
                self.table, count.value, dot(place, [axis.point_step for axis in self.job.axes[: len(place)]])
            )
            count.value += 1
        listed: Value = count.value
        return listed

    def each_matrix(self, windows: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Its windows, its part of the target's tile, and its held form."""
        job = self.job
        for index in loop(0, self.matrices):
            own = windows if self.lanewise else windows + index * job.sources.whole * job.channel_step
            held = entry(self.addresses, job.held) + (self.matrix + index) * job.matrix_bytes
            yield own, self.target_tile + index * job.matrix_step, held
