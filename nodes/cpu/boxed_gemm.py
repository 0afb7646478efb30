"""Convolution of boxes by NumPy's BLAS."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.nodes.base import Memory, Span
from graphconv.nodes.boxed_gemm import BoxedGemm
from graphconv.nodes.boxing import Method, Pixel
from graphconv.nodes.cpu.box_tables import describe, job_at, phase_at, window_offsets
from graphconv.nodes.cpu.boxes import close_box, listed_positions, open_box, regions_at
from graphconv.nodes.cpu.compiling import kernel
from graphconv.nodes.cpu.layout import FLOAT_BYTES, VECTOR_BYTES
from graphconv.nodes.cpu.strips import address_of, once_per_node
from graphconv.nodes.cpu.tables import pair_at
from graphconv.nodes.cpu.totals import (
    add_to_totals,
    move_piece,
    part_pieces,
    round_totals,
    store_gradient,
    unit_totals,
)
from graphconv.nodes.cpu.transfers import clear
from graphconv.nodes.cpu.vectors import add_as_int32, load, splat, store

_Array = NDArray[Any]


class _Copies(NamedTuple):
    """The runs of equal length that take a window to a row of im2col's matrix."""

    table: int
    runs: int
    run_bytes: int
    row_pitch: int


def run(node: BoxedGemm, memory: Memory, span: Span) -> None:
    units = range(span.start, span.start + span.length)
    if node.boxing.sums_positions:
        _sum_positions(node, memory, units)
    else:
        _convolve(node, memory, units)


def _convolve(node: BoxedGemm, memory: Memory, pieces: range) -> None:
    assert node.scratch is not None
    boxing, regions, job, copies = node.boxing, node.regions, describe(node).address, _copies(node)
    sums_after = boxing.method is Method.COL2IM
    source, result, bias, residual, scratch = (
        address_of(memory, buffer)
        for buffer in (node.source, node.result, node.bias, node.residual, node.scratch)
    )
    left = _windows(node, memory[node.scratch])
    groups, rows, depth = left.shape
    start, columns, pixel = regions.target, boxing.block.targets, boxing.target_pixel
    if sums_after:
        start, columns = regions.matrix, boxing.windows.taps * columns
        pixel = Pixel(columns * FLOAT_BYTES, FLOAT_BYTES, boxing.matrix_pitch)
    product = _matrices(memory[node.scratch], start, (groups, rows, columns), pixel)

    for piece in pieces:
        used = _open(job, source, scratch, piece, *copies)
        used = rows if sums_after else used
        block = piece % boxing.blocks * boxing.filter_bytes
        right = _matrices(memory[node.factor], block, (groups, depth, columns), pixel)
        if boxing.uses_totals:
            sums, nbytes, totals = scratch + start, used * pixel.pitch, scratch + regions.totals
            for first in range(0, depth, boxing.blas_terms):
                terms = slice(first, first + boxing.blas_terms)
                np.matmul(left[:, :used, terms], right[:, terms], out=product[:, :used])
                add_to_totals(totals, sums, nbytes, int(first == 0))
            round_totals(sums, nbytes, totals, 1, int(boxing.is_integer))
        else:
            np.matmul(left[:, :used], right, out=product[:, :used])
        _close(job, int(sums_after), result, bias, residual, scratch, piece)


def _sum_positions(node: BoxedGemm, memory: Memory, units: range) -> None:
    assert node.scratch is not None
    boxing, regions, described, copies = node.boxing, node.regions, describe(node), _copies(node)
    x, dy, scratch = (address_of(memory, buffer) for buffer in (node.source, node.factor, node.scratch))
    windows = _windows(node, memory[node.scratch]).mT
    groups, terms, rows = windows.shape
    columns, pixel = boxing.block.targets, boxing.target_pixel
    dy_tile = _matrices(memory[node.scratch], regions.target, (groups, rows, columns), pixel)
    sums = _matrices(memory[node.scratch], regions.gradient, (groups, terms, columns), pixel)
    for unit in units:
        totals = unit_totals(node, memory, unit)
        for index, piece in enumerate(part_pieces(boxing, unit)):
            used = _open(described.address, x, scratch, piece, *copies)
            move_piece(described.job.target, dy, scratch + regions.target, piece)
            np.matmul(windows[:, :, :used], dy_tile[:, :used], out=sums)
            if boxing.uses_totals:
                add_to_totals(totals, scratch + regions.gradient, boxing.filter_bytes, int(index == 0))
        store_gradient(node, memory, unit)


def _matrices(memory: _Array, offset: int, shape: tuple[int, int, int], pixel: Pixel) -> _Array:
    """(group, pixel, channel)."""
    return np.ndarray(shape, np.float32, memory, offset, (pixel.group_step, pixel.pitch, FLOAT_BYTES))


def _windows(node: BoxedGemm, scratch: _Array) -> _Array:
    """The source's side of the product."""
    boxing, block = node.boxing, node.boxing.block
    if boxing.method is Method.IM2COL and boxing.has_matrix:
        row = Pixel(boxing.terms * FLOAT_BYTES, FLOAT_BYTES, boxing.matrix_pitch)
        return _matrices(scratch, node.regions.matrix, (block.groups, boxing.positions, boxing.terms), row)
    shape = block.groups, boxing.source_pixels, block.sources
    return _matrices(scratch, node.regions.source, shape, boxing.source_pixel)


@once_per_node
def _copies(node: BoxedGemm) -> _Copies:
    boxing = node.boxing
    if boxing.method is Method.COL2IM or not boxing.has_matrix:
        return _Copies(0, 0, 0, 0)
    groups = np.arange(boxing.block.groups) * boxing.source_pixel.group_step
    starts = np.add.outer(groups, window_offsets(boxing))
    run_bytes, width = boxing.block.sources * FLOAT_BYTES, boxing.problem.filter_shape[-1]
    if (np.diff(starts[0, :width]) == run_bytes).all():
        starts, run_bytes = starts[:, ::width], run_bytes * width
    pairs = np.stack([starts.ravel(), np.arange(starts.size) * run_bytes], axis=-1)
    table = describe(node).tables.integers(pairs)
    return _Copies(table, starts.size, run_bytes, boxing.matrix_pitch)


@kernel
def _open(
    description: int,
    source: int,
    scratch: int,
    piece: int,
    copies: int,
    runs: int,
    run_bytes: int,
    row_pitch: int,
) -> int:
    """Stage the source and do the im2col, if there is one. Returns the rows up to the box's last position."""
    job = job_at(description, 0)
    regions = regions_at(job.scratch, 0)
    open_box(description, source, scratch, piece)
    positions, count = listed_positions(scratch, regions)
    used: int = pair_at(positions, count - 1).other // job.target_pitch + 1
    if runs == 0:
        return used
    if count < used:
        # A weight gradient sums over the gaps too.
        clear(scratch + regions.matrix, used * row_pitch)
    for index in range(count):
        position = pair_at(positions, index)
        window = scratch + regions.source + position.source
        row = scratch + regions.matrix + position.other // job.target_pitch * row_pitch
        for run in range(runs):
            read, write = pair_at(copies, run)
            # What the last vector copies too much, the next run overwrites.
            for offset in range(0, run_bytes, VECTOR_BYTES):
                store(row + write + offset, load(window + read + offset))
    return used


@kernel
def _close(
    description: int, sums_after: int, result: int, bias: int, residual: int, scratch: int, piece: int
) -> None:
    """Do the col2im, if there is one, and store the target."""
    job = job_at(description, 0)
    regions = regions_at(job.scratch, 0)
    positions, count = listed_positions(scratch, regions)
    if job.has_idle_phases:
        clear(scratch + regions.target, job.target_bytes)
    for index in range(count * sums_after):
        position = pair_at(positions, index)
        for phase in range(job.phase_count):
            terms, term_count, shift = phase_at(job.phases, phase)
            for lanes in range(job.vector_count):
                vector = pair_at(job.vectors, lanes)
                window = scratch + regions.matrix + position.source + vector.source
                total = splat(0.0)
                for term in range(term_count):
                    product = load(window + pair_at(terms, term).source)
                    total = add_as_int32(total, product) if job.is_integer else total + product
                store(scratch + regions.target + position.other + shift + vector.other, total)
    close_box(description, result, bias, residual, scratch, piece)
