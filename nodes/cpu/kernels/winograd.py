"""Winograd's tile transforms, strip by strip, and the products between them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphconv.core.dtypes import DType
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.elements import Access
from graphconv.nodes.cpu.code.language import (
    Type,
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
    pieces,
    select,
    store,
    vectors,
    when,
    while_,
)
from graphconv.nodes.cpu.code.records import Call, read
from graphconv.nodes.cpu.kernels.norms import mean_and_variance
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES, four_axes
from graphconv.nodes.cpu.routines.boxes import Reach, activations, boxes, move_box
from graphconv.nodes.cpu.routines.products import Multiplier, Product, multiplier, multiply
from graphconv.nodes.cpu.routines.transforms import apply, transformer
from graphconv.nodes.cpu.winograd import TileProducts, TileTransform, can_read_in_place
from graphconv.numerics.summation import run_length


class _Axis(NamedTuple):
    tiles: Word
    dilation: Word
    outputs: Word
    length: Word  # of a tile in the tensor
    size: Word
    step: Word  # in bytes


class _Transform(NamedTuple):
    held: Word
    scratch: Word
    boxes: Word
    transformer: Word
    tensor: Word
    sample_step: Word
    in_place: Word  # the transformer for a tile that lies within x, or 0
    axes: tuple[_Axis, _Axis, _Axis]
    tiles: Word
    shares: Word
    pieces: Word
    shifts: Word  # for each piece, from a tile's first output to its first input
    channels: Word  # of a group
    blocks: Word  # of channels, in all groups
    strip_tiles: Word
    strip_channels: Word
    held_steps: tuple[Word, Word, Word]  # from tile to tile, group to group, and piece to piece
    moments: tuple[Word, Word, Word]  # means, variances and counts
    all_channels: Word


def transform_call(node: TileTransform) -> Call:
    axes, strip, held = node.tiling.three_axes, node.strip, node.held.spec
    over_input, stores = node.role == "input", node.role == "output"
    sample_step, *tensor_steps = four_axes(node.tensor.spec.byte_strides, 0)
    lengths = [axis.transform.size if over_input else axis.transform.outputs for axis in axes]
    depth, height, width = (
        _Axis(axis.tiles, axis.dilation, axis.transform.outputs, *own)
        for axis, *own in zip(
            axes, lengths, four_axes(node.tensor.spec.shape, 1)[1:], tensor_steps, strict=True
        )
    )
    pitch = strip.channels * FLOAT_BYTES
    line = ((strip.tiles - 1) * width.outputs + width.length) * pitch
    strip_steps = height.length * line, line, pitch
    positions = [
        math.prod(a.transform.size for a in axes[axis + 1 :]) * held.byte_strides[0] for axis in range(3)
    ]
    transforms, next_tile = [axis.transform for axis in axes], held.byte_strides[1]
    if stores:
        staged = transformer(
            transforms, node.role, positions, strip_steps, ahead=(next_tile, 0), domain=node.domain
        )
    else:
        staged = transformer(
            transforms, node.role, strip_steps, positions, ahead=(0, next_tile), domain=node.domain
        )
    in_place: Word = 0
    if over_input and not node.fused and can_read_in_place(node.tensor.spec, held):
        steps = [axis.dilation * axis.step for axis in (depth, height, width)]
        ahead = (1 if width.dilation > 1 else width.outputs) * width.step, next_tile
        in_place = transformer(transforms, node.role, steps, positions, ahead=ahead)
    reaches = [Reach(axis.size, axis.dilation) for axis in (depth, height, width)]
    shifts = [
        [piece * a.transform.taps * a.dilation - a.pad_before for piece in range(a.pieces)]
        if over_input
        else [0]
        for a in axes
    ]
    job = _Transform(
        held=node.held,
        scratch=node.scratch,
        boxes=boxes(
            node.tensor,
            activations(),
            [Reach(node.tiling.batch), *reaches],
            pitch,
            stores=stores,
            fused=node.fused,
            line_bytes=line,
        ),
        transformer=staged,
        tensor=node.tensor,
        sample_step=sample_step,
        in_place=in_place,
        axes=(depth, height, width),
        tiles=node.tiling.tiles,
        shares=node.shares,
        pieces=held.shape[3],
        shifts=list(itertools.product(*shifts)),
        channels=node.tensor.spec.shape[1] // held.shape[2],
        blocks=node.channel_blocks,
        strip_tiles=strip.tiles,
        strip_channels=strip.channels,
        held_steps=(held.byte_strides[1], held.byte_strides[2], held.byte_strides[3]),
        moments=node.moments or (0, 0, 0),
        all_channels=node.tensor.spec.shape[1],
    )
    return Call(_transform(stores, node.moments and node.tensor.spec.dtype), job)


@routine
def _transform(
    stores: bool, measured: DType | None, /, own: Value, addresses: Value, start: Value, count: Value
) -> None:
    """`measured` is the type of a result whose moments it gathers."""
    job = read(_Transform, own)
    strip, width, (tile_step, group_step, piece_step) = (
        entry(addresses, job.scratch),
        job.axes[2],
        job.held_steps,
    )
    is_shared, group_blocks = job.shares > 0, ceil_div(job.channels, job.strip_channels)
    shares, done, end = select(is_shared, job.shares, 1), Variable(start), start + count
    with while_(lambda: done.value < end):
        share, tile = divmod(done.value, job.tiles)
        sample, *places = digits(tile, [0, *(axis.tiles for axis in job.axes)])
        firsts = [
            place // axis.dilation * axis.dilation * axis.outputs + place % axis.dilation
            for place, axis in zip(places, job.axes, strict=True)
        ]
        tiles = least(least(width.tiles - places[2], end - done.value), job.strip_tiles)
        lengths = 1, job.axes[0].length, job.axes[1].length, (tiles - 1) * width.outputs + width.length
        row = entry(addresses, job.held) + select(is_shared, tile, tile - start) * tile_step
        for block in loop(share * job.blocks // shares, (share + 1) * job.blocks // shares):
            group, channel = block // group_blocks, block % group_blocks * job.strip_channels
            channels = least(job.channels - channel, job.strip_channels)
            for piece in loop(0, job.pieces):
                corner = (
                    sample,
                    *(first + entry(job.shifts, 3 * piece + axis) for axis, first in enumerate(firsts)),
                )
                box = job.boxes, addresses, strip, corner, lengths, group * job.channels + channel, channels
                held = row + group * group_step + piece * piece_step + channel * FLOAT_BYTES
                is_within = job.in_place.differs(0)
                for first, axis in zip(corner[1:], job.axes, strict=True):
                    is_within &= (first >= 0) & (first + (axis.length - 1) * axis.dilation < axis.size)
                with when(is_within):
                    offset = dot(corner, [job.sample_step, *(axis.step for axis in job.axes)])
                    offset += (group * job.channels + channel) * FLOAT_BYTES
                    apply(job.in_place, entry(addresses, job.tensor) + offset, held, channels)
                with when(is_within ^ 1):
                    if not stores:
                        move_box(*box)
                    for index in loop(0, tiles):
                        ends = (
                            strip + index * width.outputs * job.strip_channels * FLOAT_BYTES,
                            held + index * tile_step,
                        )
                        apply(job.transformer, ends[stores], ends[not stores], channels)
                    if stores:
                        move_box(*box)
                    if measured:
                        for index in loop(0, tiles):
                            own_corner = *corner[:3], corner[3] + index * width.outputs
                            _gather_moments(job, measured, addresses, tile + index, own_corner, *box[-2:])
        done.value += tiles


def _gather_moments(
    job: _Transform,
    dtype: DType,
    addresses: Value,
    tile: Value,
    corner: Sequence[Value],
    first: Value,
    channels: Value,
) -> None:
    """Of one tile of the result, which has just been stored and so is in the cache."""
    access, steps = Access.of(dtype, dtype.itemsize), [axis.step for axis in job.axes]
    lengths = [
        least(axis.size - start, axis.length) for start, axis in zip(corner[1:], job.axes, strict=True)
    ]
    points, y = (
        lengths[0] * lengths[1] * lengths[2],
        entry(addresses, job.tensor) + dot(corner, [job.sample_step, *steps]),
    )
    *tables, counts = (entry(addresses, each) for each in job.moments)
    store(counts + tile * FLOAT_BYTES, points.cast("sitofp", "float"))
    for channel, some in vectors(channels, LANES):

        def distances(
            mean: Value, at: Value = y + (first + channel) * dtype.itemsize, some: Value | None = some
        ) -> Iterator[Value]:
            for place in nest(lengths):
                yield access.read(at + dot(place, steps), dtype.itemsize, LANES, some) - mean

        for table, value in zip(
            tables, mean_and_variance(distances, points, Type("float", LANES)), strict=True
        ):
            store(table + (tile * job.all_channels + first + channel) * FLOAT_BYTES, value, some)


class _Stack(NamedTuple):
    buffer: Word
    position_step: Word
    group_step: Word
    column_step: Word
    pitch: Word


class _Products(NamedTuple):
    multiplier: Multiplier
    stacks: tuple[_Stack, _Stack, _Stack]
    matrices: Word
    groups: Word
    row_offsets: Word
    rows: Word
    tap_offsets: Word
    taps: Word
    depth: Word
    chunk: Word  # of the depth, for each call
    columns: Word
    block_columns: Word


def products_call(node: TileProducts) -> Call:
    form, (_, rows, _, _, _), (position, tile, group, piece, _) = (
        node.form,
        node.v.spec.shape,
        node.v.spec.byte_strides,
    )
    held = node.factor if node.sums_tiles else node.product
    tiles = _Stack(
        held, held.spec.byte_strides[0], held.spec.byte_strides[2], FLOAT_BYTES, held.spec.byte_strides[1]
    )
    pieces, terms = np.arange(form.pieces) * piece, form.pieces * form.sources
    if node.sums_tiles:
        v = _Stack(node.v, position, group, 0, tile)
        stacks = (
            v,
            tiles,
            _Stack(
                node.product, form.stack_bytes, form.matrix_bytes, FLOAT_BYTES, form.matrix_bytes // terms
            ),
        )
        offsets = np.arange(form.sources)[:, None] * FLOAT_BYTES + pieces
        # A run at a time, so that its part of V stays in cache for all the panels.
        shape: tuple[Word, Word, Word, Word, Word, Word] = offsets, terms, [0], 1, rows, run_length(1, rows)
    else:
        v = _Stack(node.v, position, group, 0, FLOAT_BYTES)
        stacks = v, _Stack(node.factor, form.stack_bytes, form.matrix_bytes, terms * FLOAT_BYTES, 0), tiles
        shape = np.arange(rows) * tile, rows, pieces, form.pieces, form.sources, form.sources
    job = _Products(
        multiplier(form.padded_columns),
        stacks,
        node.matrices,
        form.matrices,
        *shape,
        form.padded_columns,
        node.columns,
    )
    return Call(_products(), job)


@routine
def _products(own: Value, addresses: Value, start: Value, count: Value) -> None:
    job = read(_Products, own)
    by_block = job.block_columns > 0
    block_columns = select(by_block, job.block_columns, job.columns)
    rows = select(by_block, job.rows, count)
    for unit in loop(select(by_block, start, 0), select(by_block, start + count, job.matrices)):
        position, group, block = digits(unit, [0, job.groups, ceil_div(job.columns, block_columns)])
        column = block * block_columns
        a, b, c = (
            entry(addresses, each.buffer)
            + position * each.position_step
            + group * each.group_step
            + column * each.column_step
            for each in job.stacks
        )
        a_step, b_pitch, c_pitch = (each.pitch for each in job.stacks)
        for first, depth in pieces(job.depth, job.chunk):
            product = Product(
                a + first * a_step, job.row_offsets, rows, job.tap_offsets, job.taps, depth, a_step,
                b + first * b_pitch, b_pitch, least(job.columns - column, block_columns), c, c_pitch, first,
            )  # fmt: skip
            multiply(job.multiplier, product)
