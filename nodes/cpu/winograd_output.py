"""The output transform on the CPU: tiles of M fill a strip, which takes the epilogue and is written to y."""

import math
from typing import NamedTuple

from graphconv.nodes.base import Memory, Span
from graphconv.nodes.cpu import layout
from graphconv.nodes.cpu.activation import ActivationCode, activate, activation_code, add_onto
from graphconv.nodes.cpu.blocks import Block, copy_block
from graphconv.nodes.cpu.codelets import apply_matrix
from graphconv.nodes.cpu.compiling import helper, kernel
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES, VECTOR_BYTES
from graphconv.nodes.cpu.strips import (
    Grid,
    Strides,
    Strip,
    address_of,
    first_row,
    grid_of,
    once_per_node,
    steps_before,
    strides_of,
    strip_from,
    tile_steps,
)
from graphconv.nodes.cpu.vectors import FLOAT32, TYPE_CODES, load_int32, load_one, stack_floats, store_one
from graphconv.nodes.winograd_output import WinogradOutput
from graphconv.winograd.domains import RANGE_BITS


class _Transform(NamedTuple):
    grid: Grid
    y: Strides
    residual: Strides
    bias_dtype: int
    bias_step: int
    after_bias: ActivationCode
    after_residual: ActivationCode
    channels: int
    strip: layout.StripShape
    position_step: int
    tile_step: int


class _Unscaling(NamedTuple):
    positions: int
    channels: int
    dtype: int
    itemsize: int
    m_steps: tuple[int, int]
    staging_steps: tuple[int, int]


def run(node: WinogradOutput, memory: Memory, span: Span) -> None:
    transform = _transform_of(node)
    scratch, row = address_of(memory, node.scratch), first_row(node.m, node.tiling, span)
    m = address_of(memory, node.m) + row * transform.tile_step
    if node.domain.is_scaled:
        assert row == 0, "a scaled M holds one span"
        staging = scratch + layout.output_strip_bytes(node.tiling, node.y.spec)
        exponents = address_of(memory, node.tile_exponents), address_of(memory, node.channel_exponents)
        _unscale(_unscaling_of(node), m, staging, *exponents, span.length)
        m = staging
    bias, residual = address_of(memory, node.bias), address_of(memory, node.residual)
    _transform(transform, m, address_of(memory, node.y), bias, residual, scratch, *span)


@once_per_node
def _transform_of(node: WinogradOutput) -> _Transform:
    y, bias = node.y.spec, (node.bias or node.y).spec
    source = layout.staging(node.m.spec) if node.domain.is_scaled else node.m.spec
    return _Transform(
        grid_of(node.tiling, "output"),
        strides_of(y),
        strides_of((node.residual or node.y).spec),
        TYPE_CODES[bias.dtype],
        bias.byte_strides[0],
        activation_code(node.epilogue.after_bias),
        activation_code(node.epilogue.after_residual),
        y.shape[1],
        layout.strip_shape(node.tiling, y),
        *tile_steps(source),
    )


@once_per_node
def _unscaling_of(node: WinogradOutput) -> _Unscaling:
    m = node.m.spec
    steps = tile_steps(m), tile_steps(layout.staging(m))
    return _Unscaling(m.shape[0], node.y.spec.shape[1], TYPE_CODES[m.dtype], m.dtype.itemsize, *steps)


@kernel
def _transform(
    job: _Transform, m: int, y: int, bias: int, residual: int, scratch: int, start: int, count: int
) -> None:
    """`bias` and `residual` are 0 where there is none."""
    depth, height, width = job.grid
    biases = stack_floats()
    for tile in range(start, start + count):
        strip = strip_from(job.grid, tile, start, start + count, job.strip.tiles)
        if strip.tiles == 0:
            continue
        for channel in range(0, job.channels, job.strip.channels):
            channels = min(job.strip.channels, job.channels - channel)
            vectors = (channels + LANES - 1) // LANES
            tile_row = width.outputs * vectors * VECTOR_BYTES
            row = strip.tiles * tile_row
            plane = height.size * row
            for index in range(strip.tiles):
                apply_matrix(
                    width.codelet,
                    m + (tile - start + index * width.dilation) * job.tile_step + channel * FLOAT_BYTES,
                    job.position_step,
                    scratch + index * tile_row,
                    vectors * VECTOR_BYTES,
                    vectors,
                    depth.size * height.size,
                    width.size * job.position_step,
                    row,
                )
            if height.size > 1:
                apply_matrix(
                    height.codelet, scratch, row, scratch, row, row // VECTOR_BYTES, depth.size, plane, plane
                )
            if depth.size > 1:
                vectors_in_plane = height.outputs * row // VECTOR_BYTES
                apply_matrix(depth.codelet, scratch, plane, scratch, plane, vectors_in_plane, 1, 0, 0)
            if bias:
                source = Block(bias + channel * job.bias_step, job.bias_dtype, 0, job.bias_step)
                copy_block(source, Block(biases, FLOAT32, VECTOR_BYTES, FLOAT_BYTES), 1, channels)
            _scatter(job, strip, scratch, y, biases if bias else 0, residual, channel, channels)


@helper
def _scatter(
    job: _Transform,
    strip: Strip,
    source: int,
    y: int,
    biases: int,
    residual: int,
    channel: int,
    channels: int,
) -> None:
    """Apply the epilogue to each row of the strip that lies inside y, and write it there."""
    depth, height, width = job.grid
    pixel = (channels + LANES - 1) // LANES * VECTOR_BYTES
    row_bytes = strip.tiles * width.outputs * pixel
    pixels = steps_before(width, strip.width, width.length, strip.tiles * width.outputs)
    residual_row = source + job.strip.nbytes
    for plane in range(steps_before(depth, strip.depth, depth.length, depth.outputs)):
        for line in range(steps_before(height, strip.height, height.length, height.outputs)):
            place = Strip(
                0,
                strip.sample,
                strip.depth + plane * depth.dilation,
                strip.height + line * height.dilation,
                strip.width,
            )
            row = source + (plane * height.size + line) * row_bytes
            end = row + pixels * pixel
            if biases:
                for address in range(row, end, pixel):
                    add_onto(address, address + pixel, biases)
            activate(job.after_bias, row, end)
            if residual:
                addends = _row_of(residual, job.residual, place, channel, width.dilation)
                copy_block(addends, Block(residual_row, FLOAT32, pixel, FLOAT_BYTES), pixels, channels)
                add_onto(row, end, residual_row)
            activate(job.after_residual, row, end)
            target = _row_of(y, job.y, place, channel, width.dilation)
            copy_block(Block(row, FLOAT32, pixel, FLOAT_BYTES), target, pixels, channels)


@helper
def _row_of(tensor: int, strides: Strides, place: Strip, channel: int, dilation: int) -> Block:
    address = tensor + place.sample * strides.outer + channel * strides.channel
    address += place.depth * strides.depth + place.height * strides.height + place.width * strides.width
    return Block(address, strides.dtype, dilation * strides.width, strides.channel)


@kernel
def _unscale(
    job: _Unscaling, m: int, staging: int, tile_exponents: int, channel_exponents: int, rows: int
) -> None:
    """The scales are joined in float64, as their product may be beyond fp32 where the result is not."""
    for row in range(rows):
        tile_exponent = load_int32(tile_exponents + 4 * row)
        for channel in range(job.channels):
            scale = math.ldexp(1.0, RANGE_BITS - tile_exponent - load_int32(channel_exponents + 4 * channel))
            source = m + row * job.m_steps[1] + channel * job.itemsize
            target = staging + row * job.staging_steps[1] + channel * FLOAT_BYTES
            for position in range(job.positions):
                value = scale * load_one(source + position * job.m_steps[0], job.dtype)
                store_one(target + position * job.staging_steps[0], FLOAT32, value)
