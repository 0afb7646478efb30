"""Packing and transforming filters, and finishing their gradient."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.nodes.base import Buffer
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.language import (
    Type,
    Value,
    Word,
    cases,
    constant,
    digits,
    dot,
    entry,
    least,
    load,
    loop,
    pieces,
    store,
    when,
)
from graphconv.nodes.cpu.code.language import call as call_native
from graphconv.nodes.cpu.code.records import Call, read
from graphconv.nodes.cpu.filters import FilterForm, FilterMove, Piece, as_one_line
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES, itemsize
from graphconv.nodes.cpu.routines.boxes import Reach, boxes, move_box
from graphconv.nodes.cpu.routines.products import multiplies_pairs, panel_columns
from graphconv.nodes.cpu.routines.raw_filters import filter_strides
from graphconv.nodes.cpu.routines.transforms import adder, apply, pairer, transformer, twinner


class _Piece(NamedTuple):
    corner: tuple[Word, Word, Word]
    first: Word
    number: Word
    place: Word
    is_staged: Word  # already, with an earlier one
    tile_offset: Word


class _Job(NamedTuple):
    function: Word
    boxes: Word
    linear_map: Word
    pieces: Word
    piece_count: Word
    taps: tuple[Word, Word, Word]
    counts: tuple[Word, Word, Word]
    block: tuple[Word, Word]
    columns: Word
    padded_columns: Word
    sources: Word
    matrix_bytes: Word
    itemsize: Word
    scratch_bytes: Word
    row_taps: Word  # the tile's rows for each source


class _Move(NamedTuple):
    held: Word
    scratch: Word
    mover: Word


def call(node: FilterMove) -> Call:
    return Call(_kernel(), _Move(node.held, node.scratch, mover(node.form, node.pieces, node.w, node.stores)))


def mover(form: FilterForm, filter_pieces: Sequence[Piece], w: Buffer, stores: bool) -> list[_Job]:
    """For `move_filters`."""
    (columns, sources), taps = form.block, [axis.taps for axis in form.transforms]
    pitch, lanes = columns * FLOAT_BYTES, min(columns, LANES)
    extents, row_taps = w.spec.shape[3:], 1
    is_whole = form.stages_whole or (form.pieces == 1 and extents == tuple(taps))
    taps = list(extents) if is_whole else taps
    if is_whole and (line := as_one_line(w)):
        w, row_taps = line, math.prod(taps)
    tap_steps = [math.prod(taps[axis + 1 :]) * (sources if row_taps == 1 else 1) * pitch for axis in range(3)]
    held_steps = [
        math.prod(each.size for each in form.transforms[axis + 1 :]) * form.stack_bytes for axis in range(3)
    ]
    pairs = form.may_pair and multiplies_pairs()
    if pairs:
        linear_map = pairer(pitch * row_taps)
    elif form.has_twins:
        linear_map = twinner(pitch * row_taps)
    elif not stores and form.positions == 1 and not form.domain.is_scaled:
        linear_map = []
    elif not stores:
        linear_map = transformer(form.transforms, "filter", tap_steps, held_steps, lanes, domain=form.domain)
    elif form.dtype == DType.FLOAT32:
        linear_map = transformer(form.transforms, "filter_gradient", held_steps, tap_steps, lanes)
    else:
        linear_map = adder(form.dtype, form.parts, form.stack_bytes)
    axes = [Reach(size) for size in (*w.spec.shape[3:], w.spec.shape[2])]
    depth, height, width = taps if row_taps == 1 else (1, 1, 1)
    staged = DType.INT32 if form.dtype == DType.INT32 else DType.FLOAT32
    placed = [
        _Piece((0, 0, 0), *piece[1:], index > 0, dot(piece.corner, tap_steps))
        if is_whole
        else _Piece._make((*piece, 0, 0))
        for index, piece in enumerate(filter_pieces)
    ]
    job = _Job(
        _move(stores, 1 + (pairs or form.has_twins), 2 if pairs else FLOAT_BYTES, bool(linear_map)),
        boxes(w, filter_strides, axes, pitch, stores=stores, tile_dtype=staged),
        linear_map, placed, len(placed), (depth, height, width), form.counts, form.block,
        form.columns, form.padded_columns, form.sources, form.matrix_bytes, itemsize(form.dtype),
        form.scratch_bytes, row_taps,
    )  # fmt: skip
    return [job]


def move_filters(mover: Value, addresses: Value, held: Value, tile: Value, start: Word, count: Word) -> None:
    """In native code, for some of a `FilterMove`'s units."""
    call_native(load(mover), mover, addresses, held, tile, start, count)


@routine
def _kernel(own: Value, addresses: Value, start: Value, count: Value) -> None:
    job = read(_Move, own)
    move_filters(
        job.mover, addresses, entry(addresses, job.held), entry(addresses, job.scratch), start, count
    )


@routine
def _move(
    stores: bool, sources_in_a_row: int, value_bytes: int, has_map: bool, /,
    own: Value, addresses: Value, held: Value, tile: Value, start: Value, count: Value,
) -> None:  # fmt: skip
    job = read(_Job, own)
    pitch = job.block[0] * job.row_taps * FLOAT_BYTES
    for unit in loop(start, start + count):
        matrix, *places = digits(unit, job.counts)
        column, source = (place * size for place, size in zip(places, job.block, strict=True))
        columns, padded = (least(total - column, job.block[0]) for total in (job.columns, job.padded_columns))
        sources, first = least(job.sources - source, job.block[1]), held + matrix * job.matrix_bytes
        with when(columns < padded):  # equal filters must give equal bytes, for plans to share them
            for offset in loop(0, job.scratch_bytes, 4 * FLOAT_BYTES):
                store(tile + offset, constant(Type("float", 4), 0))
        for index in loop(0, job.piece_count):
            piece = read(_Piece, job.pieces, index)
            box = (*piece.corner, source * job.row_taps), (*job.taps, job.block[1] * job.row_taps)
            if stores:
                for row in loop(0, sources):
                    place = ((source + row) * piece.number + piece.place) * job.padded_columns + column
                    apply(job.linear_map, first + place * job.itemsize, tile + row * pitch, padded)
            with when(piece.is_staged.equals(0)):
                move_box(job.boxes, addresses, tile, *box, column, columns, layer=matrix)
            for panel, width in () if stores else pieces(padded, panel_columns()):
                before = (piece.first * job.padded_columns + (column + panel) * piece.number) * job.sources
                staged = tile + piece.tile_offset + panel * FLOAT_BYTES
                packed = first + (before + (piece.place * job.sources + source) * width) * value_bytes
                if not has_map:
                    _copy_rows(staged, packed, sources, width, pitch)
                    continue
                for row in loop(0, sources, sources_in_a_row):
                    apply(job.linear_map, staged + row * pitch, packed + row * width * value_bytes, width)


def _copy_rows(source: Value, target: Value, rows: Value, width: Value, pitch: Value) -> None:
    for known in cases(width, (4, 8, *range(LANES, panel_columns() + 1, LANES))):
        for row in loop(0, rows):
            store(target + row * (known * FLOAT_BYTES), load(source + row * pitch, Type("float", known)))
