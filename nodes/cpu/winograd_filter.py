"""The filter transform on the CPU. Vectors run over output channels, which lie closest together in U."""

import math
from typing import NamedTuple

from graphconv.nodes.base import Memory, Span
from graphconv.nodes.cpu import layout
from graphconv.nodes.cpu.blocks import Block, copy_block
from graphconv.nodes.cpu.codelets import apply_matrix
from graphconv.nodes.cpu.compiling import helper, kernel
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES, VECTOR_BYTES
from graphconv.nodes.cpu.scaling import finite_magnitude, scale_exponent, store_operand
from graphconv.nodes.cpu.strips import Grid, Strides, address_of, grid_of, once_per_node, strides_of
from graphconv.nodes.cpu.vectors import FLOAT32, load_int32, load_one, store_int32
from graphconv.nodes.winograd_filter import WinogradFilter


class _Transform(NamedTuple):
    grid: Grid
    taps: tuple[int, ...]
    w: Strides
    taps_are_dense: bool  # one stride steps through all of a filter's taps
    u_steps: tuple[int, ...]
    filters: int  # in a group
    channels: int
    parts: int
    strip: layout.StripShape


def run(node: WinogradFilter, memory: Memory, span: Span) -> None:
    job = _transform_of(node)
    w, u, scratch = (address_of(memory, buffer) for buffer in (node.w, node.u, node.scratch))
    if node.domain.is_scaled:
        _transform_scaled(job, w, u, address_of(memory, node.channel_exponents), scratch, *span)
    else:
        _transform(job, w, u, scratch, *span)


@once_per_node
def _transform_of(node: WinogradFilter) -> _Transform:
    w, u = node.w.spec, node.u.spec
    assert u.shape[1] * u.shape[2] == w.shape[0], "the CPU does not pad U"
    taps = tuple(axis.transform.taps for axis in node.tiling.three_axes)
    strides = strides_of(w)
    is_dense = all(
        count == 1 or step == strides.width * math.prod(taps[axis + 1 :])
        for axis, (count, step) in enumerate(zip(taps, strides[3:], strict=True))
    )
    return _Transform(
        grid_of(node.tiling, "filter"),
        taps,
        strides,
        is_dense,
        u.byte_strides,
        u.shape[2],
        w.shape[1],
        node.domain.parts,
        layout.filter_strip_shape(node.tiling, u.shape[2]),
    )


@kernel
def _transform(job: _Transform, w: int, u: int, scratch: int, start: int, count: int) -> None:
    positions = job.grid.depth.size * job.grid.height.size * job.grid.width.size
    row = start
    while row < start + count:
        filters = _filters_in_strip(job, row, start + count)
        for channel in range(job.channels):
            pixel = _fill_strip(job, w + row * job.w.outer + channel * job.w.channel, scratch, filters)
            target = Block(u + _offset_in_u(job, row, channel), FLOAT32, job.u_steps[0], job.u_steps[2])
            copy_block(Block(scratch, FLOAT32, pixel, FLOAT_BYTES), target, positions, filters)
        row += filters


@kernel
def _transform_scaled(
    job: _Transform, w: int, u: int, exponents: int, scratch: int, start: int, count: int
) -> None:
    positions = job.grid.depth.size * job.grid.height.size * job.grid.width.size
    part_step = job.channels * job.u_steps[3] if job.parts > 1 else 0
    for row in range(start, start + count):
        store_int32(exponents + 4 * row, scale_exponent(_sum_of_peaks(job, w + row * job.w.outer)))
    row = start
    while row < start + count:
        filters = _filters_in_strip(job, row, start + count)
        for channel in range(job.channels):
            pixel = _fill_strip(job, w + row * job.w.outer + channel * job.w.channel, scratch, filters)
            for lane in range(filters):
                scale = math.ldexp(1.0, load_int32(exponents + 4 * (row + lane)))
                target = u + _offset_in_u(job, row + lane, channel)
                for position in range(positions):
                    value = scale * load_one(scratch + position * pixel + lane * FLOAT_BYTES, FLOAT32)
                    store_operand(target + position * job.u_steps[0], value, part_step, 1)
        row += filters


@helper
def _filters_in_strip(job: _Transform, row: int, end: int) -> int:
    return min(job.strip.channels, job.filters - row % job.filters, end - row)


@helper
def _offset_in_u(job: _Transform, row: int, channel: int) -> int:
    return row // job.filters * job.u_steps[1] + row % job.filters * job.u_steps[2] + channel * job.u_steps[3]


@helper
def _fill_strip(job: _Transform, w: int, strip: int, filters: int) -> int:
    """Transform one channel of some filters. Returns the bytes from one position to the next."""
    depth, height, width = job.grid
    planes, lines, taps = job.taps
    vectors = (filters + LANES - 1) // LANES
    pixel = vectors * VECTOR_BYTES
    row = width.size * pixel
    plane = height.size * row
    gathered = strip + depth.size * plane
    run = planes * lines * taps if job.taps_are_dense else taps
    for line in range(planes * lines * taps // run):
        source = w + line // lines * job.w.depth + line % lines * job.w.height
        target = Block(gathered + line * taps * pixel, FLOAT32, pixel, FLOAT_BYTES)
        copy_block(Block(source, job.w.dtype, job.w.width, job.w.outer), target, run, filters)
    for index in range(planes):
        source = gathered + index * lines * taps * pixel
        apply_matrix(
            width.codelet, source, pixel, strip + index * plane, pixel, vectors, lines, taps * pixel, row
        )
    if height.size > 1:
        apply_matrix(height.codelet, strip, row, strip, row, row // VECTOR_BYTES, planes, plane, plane)
    if depth.size > 1:
        apply_matrix(depth.codelet, strip, plane, strip, plane, plane // VECTOR_BYTES, 1, 0, 0)
    return pixel


@helper
def _sum_of_peaks(job: _Transform, w: int) -> float:
    """Σ_c max|w[c]| of one filter."""
    total = 0.0
    for channel in range(job.channels):
        peak = 0.0
        for plane in range(job.taps[0]):
            for line in range(job.taps[1]):
                address = w + channel * job.w.channel + plane * job.w.depth + line * job.w.height
                for tap in range(job.taps[2]):
                    peak = max(peak, finite_magnitude(load_one(address + tap * job.w.width, job.w.dtype)))
        total += peak
    return total
