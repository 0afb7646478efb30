"""Filters that change from run to run are never packed as a whole.

A few sources of one panel are turned into a tile, and multiplied while they are in the cache. Meanwhile the
product fetches the next few from memory.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.core.tensors import Shape
from graphconv.nodes.base import Buffer
from graphconv.nodes.cpu.code.language import Type, Value, Word, constant, entry, loop, select, store, when
from graphconv.nodes.cpu.filters import as_one_line
from graphconv.nodes.cpu.layout import CACHE_LINE, FLOAT_BYTES, LANES
from graphconv.nodes.cpu.routines.boxes import Reach, Strides, boxes, move_box
from graphconv.nodes.cpu.routines.products import Staged, panel_columns


class RawFilters(NamedTuple):
    w: Word = 0
    boxes: Word = 0
    box: tuple[Word, Word, Word, Word] = (0, 0, 0, 0)
    columns: Word = 0  # in a tile
    sources: Word = 0
    all_sources: Word = 0
    tile_bytes: Word = 0
    source_pitch: Word = 0  # in the tile
    tap_step: Word = 0
    column_step: Word = 0  # in w
    source_step: Word = 0
    lines: Word = 0
    line_count: Word = 0


def filter_strides(w: Buffer) -> Strides:
    matrix, column, source, depth, height, width = w.spec.byte_strides
    return Strides(matrix, column, (depth, height, width, source))


def raw_filters(w: Buffer, sources: int, padded_columns: int) -> RawFilters:
    """`w` is a view from `as_matrices`, with one matrix. A tile takes so many sources."""
    (_, _, all_sources, *extents), steps = w.spec.shape, w.spec.byte_strides
    columns, taps = min(padded_columns, panel_columns()), math.prod(extents)
    pitch, line = columns * FLOAT_BYTES, as_one_line(w)
    moved = line or w
    axes = [Reach(size) for size in (*moved.spec.shape[3:], moved.spec.shape[2])]
    depth, height, width = moved.spec.shape[3:]
    lines = _cache_lines((columns, sources, *extents), steps[1:])
    return RawFilters(
        w, boxes(moved, filter_strides, axes, pitch, stores=False),
        (depth, height, width, sources * (taps if line else 1)), columns, sources, all_sources,
        taps * sources * pitch, *((taps * pitch, pitch) if line else (pitch, sources * pitch)),
        steps[1], steps[2], lines, len(lines),
    )  # fmt: skip


@functools.lru_cache(maxsize=64)
def _cache_lines(shape: Shape, steps: Shape) -> NDArray[np.int64]:
    offsets = functools.reduce(
        np.add.outer, (np.arange(size) * step for size, step in zip(shape, steps, strict=True))
    )
    lines: NDArray[np.int64] = np.unique(offsets // CACHE_LINE) * CACHE_LINE
    return lines


def stage_filters(
    raw: RawFilters, addresses: Value, tile: Value, column: Value, columns: Value, source: Value
) -> None:
    """In native code."""
    with when(columns % LANES > 0):  # what lay in the padding might be subnormal, and so slow to multiply
        for offset in loop(0, raw.tile_bytes, CACHE_LINE):
            store(tile + offset, constant(Type("float", LANES), 0))
    corner = 0, 0, 0, source * (raw.box[3] // raw.sources)
    move_box(raw.boxes, addresses, tile, corner, raw.box, column, columns)


def fetching_next(raw: RawFilters, addresses: Value, column: Value, width: Value, source: Value) -> Staged:
    """For a product on the tile from there. The next has the following sources, or the next panel's first."""
    onward = source + raw.sources
    offset = select(onward < raw.all_sources, onward * raw.source_step, width * raw.column_step)
    fetched = entry(addresses, raw.w) + column * raw.column_step + offset
    return Staged(fetched, raw.lines, raw.line_count)
