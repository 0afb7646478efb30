"""Copying a two-dimensional block between any types and strides. It is where channels-first is transposed."""

from typing import NamedTuple

from graphconv.nodes.cpu.compiling import helper, kernel
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES
from graphconv.nodes.cpu.vectors import (
    FLOAT32,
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


@helper
def copy_block(source: Block, target: Block, rows: int, columns: int) -> None:
    """Where a side does not divide into vectors, its last vector overlaps the one before."""
    source_size = FLOAT_BYTES if source.dtype == FLOAT32 else 2
    target_size = FLOAT_BYTES if target.dtype == FLOAT32 else 2
    if columns >= LANES and source.column_step == source_size and target.column_step == target_size:
        _copy_rows(source, target, rows, columns)
    elif (
        columns >= LANES
        and rows >= LANES
        and source.row_step == source_size
        and target.column_step == target_size
    ):
        _transpose(source, target, rows, columns)
    else:
        for row in range(rows):
            for column in range(columns):
                value = load_one(
                    source.address + row * source.row_step + column * source.column_step, source.dtype
                )
                store_one(
                    target.address + row * target.row_step + column * target.column_step, target.dtype, value
                )


@helper
def _copy_rows(source: Block, target: Block, rows: int, columns: int) -> None:
    last = columns - LANES
    for row in range(rows):
        source_row, target_row = (
            source.address + row * source.row_step,
            target.address + row * target.row_step,
        )
        if source.dtype == FLOAT32 and target.dtype == FLOAT32:
            for start in range(0, columns, LANES):
                offset = min(start, last) * FLOAT_BYTES
                store(target_row + offset, load(source_row + offset))
        else:
            for start in range(0, columns, LANES):
                column = min(start, last)
                value = load_as(source_row + column * source.column_step, source.dtype)
                store_as(target_row + column * target.column_step, target.dtype, value)


@helper
def _transpose(source: Block, target: Block, rows: int, columns: int) -> None:
    for column_start in range(0, columns, LANES):
        column = min(column_start, columns - LANES)
        for row_start in range(0, rows, LANES):
            row = min(row_start, rows - LANES)
            transpose_square(
                source.address + row * source.row_step + column * source.column_step,
                source.dtype,
                source.column_step,
                target.address + row * target.row_step + column * target.column_step,
                target.dtype,
                target.row_step,
            )


@helper
def copy_pixels(source: Block, target: Block, pixels: int, channels: int) -> None:
    """Rows are pixels and columns channels. The copy runs along whichever lies closer in the target."""
    if target.row_step < target.column_step:
        source = Block(source.address, source.dtype, source.column_step, source.row_step)
        target = Block(target.address, target.dtype, target.column_step, target.row_step)
        pixels, channels = channels, pixels
    copy_block(source, target, pixels, channels)


@kernel
def convert(source: Block, target: Block, rows: int, columns: int) -> None:
    copy_block(source, target, rows, columns)
