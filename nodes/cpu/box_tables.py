"""A boxing, spelt out as the tables that its kernels follow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.dtypes import DType
from graphconv.nodes.boxed_stage import BoxedStage
from graphconv.nodes.boxing import Boxing, Method, Pixel, four_axes
from graphconv.nodes.cpu.activation import activation_code
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES, VECTOR_BYTES
from graphconv.nodes.cpu.strips import once_per_node
from graphconv.nodes.cpu.tables import Pair, Tables, reader
from graphconv.nodes.cpu.transfers import Axis, loading, storing, whole_axis
from graphconv.nodes.windows import Staging
from graphconv.problems import Direction
from graphconv.tensors import Shape, TensorSpec

_GROUPS, _SOURCES, _TARGETS = range(3)


class PositionAxis(NamedTuple):
    positions: int
    period: int
    boxes: int
    length: int
    source_step: int
    target_step: int


class Phase(NamedTuple):
    terms: int  # pairs: where in a window, and where in a block of filters
    term_count: int
    target: int


class Job(NamedTuple):
    """Addresses of tables, unless the name says otherwise."""

    source: int  # a transfer, like the next four; 0 where there is none
    target: int
    bias: int
    residual: int
    gradient: int
    activations: int
    scratch: int
    position_axes: int
    phases: int
    phase_count: int
    vectors: int  # pairs: where in a pixel of the source, and of the target
    vector_count: int
    has_idle_phases: int
    target_pitch: int
    target_bytes: int
    filter_bytes: int
    block_count: int
    is_integer: int


job_at, phase_at, position_axis_at = reader(Job), reader(Phase), reader(PositionAxis)


class Described(NamedTuple):
    job: Job
    address: int
    tables: Tables


@once_per_node
def describe(node: BoxedStage) -> Described:
    boxing, tables = node.boxing, Tables()
    sizes, pixel = boxing.scratch_sizes(), boxing.target_pixel
    source = bias = residual = gradient = 0
    if not boxing.reads_source_in_place:
        source = loading(tables, _source_axes(boxing, node.source.spec), node.source.spec.dtype, sizes.source)
    if boxing.sums_positions:
        target = loading(tables, _target_axes(boxing, node.factor.spec), node.factor.spec.dtype, sizes.target)
        gradient = gradient_transfer(tables, boxing)
    else:
        sums = DType.INT32 if boxing.is_integer and boxing.method.uses_blas else DType.FLOAT32
        target = storing(tables, _target_axes(boxing, node.result.spec), node.result.spec.dtype, sums)
    if node.bias is not None:
        axes = _channel_axes(boxing, _TARGETS, node.bias.spec.byte_strides[0], pixel)
        bias = loading(tables, axes, node.bias.spec.dtype, sizes.bias)
    if node.residual is not None:
        spec = node.residual.spec.broadcast_to(node.result.spec.shape)
        residual = loading(tables, _target_axes(boxing, spec), spec.dtype, sizes.target)

    phases, vectors = _phases(tables, boxing), _vectors(boxing)
    job = Job(
        source,
        target,
        bias,
        residual,
        gradient,
        tables.records(*map(activation_code, (node.epilogue.after_bias, node.epilogue.after_residual))),
        tables.records(node.regions),
        tables.records(*_position_axes(boxing)),
        tables.records(*phases),
        len(phases),
        tables.records(*vectors),
        len(vectors),
        has_idle_phases=len(phases) < boxing.windows.phases,
        target_pitch=pixel.pitch,
        target_bytes=boxing.target_pixels * pixel.pitch,
        filter_bytes=boxing.filter_bytes,
        block_count=boxing.blocks,
        is_integer=boxing.is_integer,
    )
    return Described(job, tables.records(job), tables)


def gradient_transfer(tables: Tables, boxing: Boxing) -> int:
    sums = DType.INT32 if boxing.is_integer else DType.FLOAT32
    return storing(tables, filter_axes(boxing), boxing.problem.w.dtype, sums)


def filter_axes(boxing: Boxing) -> list[Axis]:
    """A block is (tap, source, pixel of the target), or for col2im (source, group, tap, target)."""
    w, block = boxing.problem.w, boxing.block
    out_step, in_step, *tap_steps = w.byte_strides
    backward = boxing.problem.direction is Direction.BACKWARD_DATA
    if boxing.method is Method.COL2IM:
        tap_step = block.targets * FLOAT_BYTES
        pixel = Pixel(boxing.windows.taps * tap_step, FLOAT_BYTES, boxing.matrix_pitch)
    else:
        pixel = boxing.target_pixel
        tap_step = block.sources * pixel.pitch
    return [
        _block_axis(boxing, _GROUPS, out_step * boxing.problem.group_out_channels, pixel.group_step),
        _block_axis(boxing, _SOURCES, out_step if backward else in_step, pixel.pitch),
        _block_axis(boxing, _TARGETS, in_step if backward else out_step, pixel.channel_step),
        *map(whole_axis, w.shape[2:], tap_steps, _dense_steps(w.shape[2:], tap_step)),
    ]


def window_offsets(boxing: Boxing) -> NDArray[np.int64]:
    """Bytes from a position's place in the source's tile (or col2im's products) to each tap's pixel."""
    places = [axis.staged_places(size) for axis, size in zip(boxing.windows.axes, boxing.box, strict=True)]
    return _grid(places, _window_steps(boxing))


def _grid(indices: Sequence[Sequence[int]], steps: Shape) -> NDArray[np.int64]:
    """The offset of every combination of indices, with the last axis fastest."""
    offsets = np.zeros(1, np.int64)
    for along, step in zip(indices, steps, strict=True):
        offsets = np.add.outer(offsets, np.array(along, np.int64) * step).ravel()
    return offsets


def _dense_steps(shape: Sequence[int], pitch: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * pitch for axis in range(len(shape)))


def _window_steps(boxing: Boxing) -> Shape:
    pitch = boxing.matrix_pitch if boxing.method is Method.COL2IM else boxing.source_pixel.pitch
    return _dense_steps([staging.size for staging in boxing.stagings], pitch)


def _target_shape(boxing: Boxing) -> Shape:
    return tuple(size * axis.period for axis, size in zip(boxing.windows.axes, boxing.box, strict=True))


def _box_periods(boxing: Boxing) -> Shape:
    return _dense_steps(boxing.box_counts, boxing.blocks)


def _block_axis(boxing: Boxing, index: int, tensor_step: int, tile_step: int) -> Axis:
    windows, counts, length = boxing.windows, boxing.block_counts, boxing.block[index]
    size = (windows.groups, windows.source_channels, windows.target_channels)[index]
    return Axis(
        size, tensor_step, tile_step, _dense_steps(counts, 1)[index], counts[index], length, 0, length
    )


def _channel_axes(boxing: Boxing, index: int, tensor_step: int, pixel: Pixel) -> list[Axis]:
    channels = _block_axis(boxing, index, tensor_step, pixel.channel_step)
    return [channels, _block_axis(boxing, _GROUPS, tensor_step * channels.size, pixel.group_step)]


def _tile_axes(
    boxing: Boxing, spec: TensorSpec, stagings: Sequence[Staging], advances: Sequence[int], pitch: int
) -> list[Axis]:
    sizes, steps = four_axes(spec.shape, 1), four_axes(spec.byte_strides, 0)
    tile_steps = _dense_steps([staging.size for staging in stagings], pitch)
    columns = zip(sizes, steps, tile_steps, _box_periods(boxing), boxing.box_counts, advances, strict=True)
    return [Axis._make(column + staging) for column, staging in zip(columns, stagings, strict=True)]


def _source_axes(boxing: Boxing, spec: TensorSpec) -> list[Axis]:
    advances = [size * axis.step for axis, size in zip(boxing.windows.axes, boxing.box, strict=True)]
    return [
        *_channel_axes(boxing, _SOURCES, spec.byte_strides[1], boxing.source_pixel),
        *_tile_axes(boxing, spec, boxing.stagings, advances, boxing.source_pixel.pitch),
    ]


def _target_axes(boxing: Boxing, spec: TensorSpec) -> list[Axis]:
    shape = _target_shape(boxing)
    return [
        *_channel_axes(boxing, _TARGETS, spec.byte_strides[1], boxing.target_pixel),
        *_tile_axes(boxing, spec, [Staging(0, size, 1) for size in shape], shape, boxing.target_pixel.pitch),
    ]


def _position_axes(boxing: Boxing) -> list[PositionAxis]:
    periods, counts, source_steps = _box_periods(boxing), boxing.box_counts, _window_steps(boxing)
    target_steps = _dense_steps(_target_shape(boxing), boxing.target_pixel.pitch)
    return [
        PositionAxis(
            axis.positions,
            periods[index],
            counts[index],
            boxing.box[index],
            axis.step // boxing.stagings[index].stride * source_steps[index],
            axis.period * target_steps[index],
        )
        for index, axis in enumerate(boxing.windows.axes)
    ]


def _phases(tables: Tables, boxing: Boxing) -> list[Phase]:
    axes, taps = boxing.windows.axes, np.arange(boxing.windows.taps)
    offsets = window_offsets(boxing)
    if boxing.method is Method.COL2IM:
        terms = np.stack([offsets + taps * boxing.block.targets * FLOAT_BYTES, taps], axis=-1)[:, None]
    else:
        channels = np.arange(boxing.block.sources)
        in_window = np.add.outer(offsets, channels * boxing.source_pixel.channel_step)
        in_filters = np.add.outer(taps * len(channels), channels) * boxing.target_pixel.pitch
        terms = np.stack([in_window, in_filters], axis=-1)
    steps = _dense_steps(_target_shape(boxing), boxing.target_pixel.pitch)
    targets = _grid([axis.phases for axis in axes], steps)
    # A stride longer than dx leaves taps whose phase does not exist.
    exists = _grid([[phase >= axis.period for phase in axis.phases] for axis in axes], (1,) * len(axes)) == 0
    phases = []
    for target in sorted(set(targets[exists].tolist())):
        own = terms[exists & (targets == target)].reshape(-1, 2)
        phases.append(Phase(tables.integers(own), len(own), target))
    return phases


def _vectors(boxing: Boxing) -> list[Pair]:
    block, source, target = boxing.block, boxing.source_pixel, boxing.target_pixel
    if boxing.method is Method.GROUPS:
        return [
            Pair(lanes, channel * target.channel_step + lanes)
            for lanes in range(0, target.channel_step, VECTOR_BYTES)
            for channel in range(block.targets)
        ]

    def in_source(group: int, channel: int) -> int:
        if boxing.method is Method.COL2IM:
            return (group * boxing.windows.taps * block.targets + channel) * FLOAT_BYTES
        return group * source.group_step

    return [
        Pair(in_source(group, channel), group * target.group_step + channel * FLOAT_BYTES)
        for group in range(block.groups)
        for channel in range(0, block.targets, LANES)
    ]
