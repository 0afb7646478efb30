"""Copying a two-dimensional block between any types and strides. It is where channels-first is transposed."""

from typing import NamedTuple

from numba import types

from graphconv.nodes.cpu.compiling import kernel, routine
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES
from graphconv.nodes.cpu.vectors import (
    FLOAT32,
    INTEGER,
    load,
    load_as,
    load_one,
    store,
    store_as,
    store_one,
    transpose_square,
)


class Block(NamedTuple):
    """Steps count bytes."""

    address: int
    dtype: int
    row_step: int
    column_step: int


_BLOCK = types.NamedUniTuple(INTEGER, len(Block._fields), Block)


@routine(_BLOCK, _BLOCK, INTEGER, INTEGER)
def copy_block(source: Block, target: Block, rows: int, columns: int) -> None:
    """Where a side does not divide into vectors, its last vector overlaps the one before."""
    source_address, source_type, source_row, source_column = source
    target_address, target_type, target_row, target_column = target
    source_size = FLOAT_BYTES if source_type == FLOAT32 else 2
    target_size = FLOAT_BYTES if target_type == FLOAT32 else 2
    if target_column != target_size and target_row == target_size:
        rows, columns = columns, rows
        source_row, source_column = source_column, source_row
        target_row, target_column = target_column, target_row
    writes_vectors = columns >= LANES and target_column == target_size

    if writes_vectors and source_column == source_size:
        for row in range(rows):
            read, write = source_address + row * source_row, target_address + row * target_row
            if source_type == FLOAT32 and target_type == FLOAT32:
                for start in range(0, columns, LANES):
                    offset = min(start, columns - LANES) * FLOAT_BYTES
                    store(write + offset, load(read + offset))
            else:
                for start in range(0, columns, LANES):
                    column = min(start, columns - LANES)
                    value = load_as(read + column * source_size, source_type)
                    store_as(write + column * target_size, target_type, value)
    elif writes_vectors and source_row == source_size and rows >= LANES:
        for column_start in range(0, columns, LANES):
            column = min(column_start, columns - LANES)
            for row_start in range(0, rows, LANES):
                row = min(row_start, rows - LANES)
                read = source_address + row * source_row + column * source_column
                write = target_address + row * target_row + column * target_column
                transpose_square(read, source_type, source_column, write, target_type, target_row)
    else:
        for row in range(rows):
            for column in range(columns):
                value = load_one(source_address + row * source_row + column * source_column, source_type)
                store_one(target_address + row * target_row + column * target_column, target_type, value)


@kernel
def convert(source: Block, target: Block, rows: int, columns: int) -> None:
    copy_block(source, target, rows, columns)
