"""Pooling, interpolation and padding, in vectors across the channels or else along the rows."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphconv.core.dtypes import DType
from graphconv.ir.axis_maps import AxisMap, Shift
from graphconv.nodes.cpu.code import compiling
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.elements import Access, Spacing, spread, stored_type, widened
from graphconv.nodes.cpu.code.language import (
    Type,
    Value,
    Variable,
    Word,
    as_value,
    branches,
    constant,
    digits,
    entry,
    least,
    load,
    loop,
    most,
    multiply_add,
    nest,
    pieces,
    prefetch,
    select,
    statement,
    stream,
    vector_of,
    vectors,
    while_,
)
from graphconv.nodes.cpu.code.records import Call, as_double, read
from graphconv.nodes.cpu.layout import CACHE_LINE, FLOAT_BYTES, LANES, itemsize
from graphconv.nodes.cpu.routines.boxes import Strides, activations
from graphconv.nodes.pointwise.resample import Resample

_INT32 = Type("i32")
# The vectors that share one walk over a point's taps.
_TOGETHER = 4
# A larger result would leave the caches before anything reads it.
_LEAST_STREAMED_BYTES = 16 << 20
_AHEAD_BYTES = 4096
_SHORTEST_RUN = 8  # in values, on average
_ROW_LANES = 8
_WINDOW = 2 * _ROW_LANES


class _Axis(NamedTuple):
    """Tables with 32 bits for each output, and room for a last vector."""

    outputs: Word
    step: Word
    most_taps: Word
    firsts: Word
    counts: Word
    first_weights: Word
    other_weights: Word
    lowest: Word  # of the firsts of a vector from this output on, or -1 if no window holds them all
    size: Word


class _Job(NamedTuple):
    x: Word
    y: Word
    x_strides: Strides
    y_strides: Strides
    channels: Word
    axes: tuple[_Axis, _Axis, _Axis]
    factor: Word
    fill: Word


class _Run(NamedTuple):
    """Outputs of a row whose sources follow one another."""

    start: Word
    end: Word
    source: Word  # of the first, or -1 if they have none


class _Copy(NamedTuple):
    job: _Job
    runs: Word
    run_count: Word
    planes: Word
    values: Word  # of a point in a plane


class _Taps(NamedTuple):
    """Of one output on one axis, or of a vector of them."""

    first: Value
    number: Value
    first_weight: Value
    other_weight: Value

    @classmethod
    def of(cls, axis: _Axis, output: Value, lanes: int = 0) -> "_Taps":
        at = output * FLOAT_BYTES
        integers = [load(table + at, Type("i32", lanes)) for table in axis[3:5]]
        integers = integers if lanes else [each.cast("sext", "i64") for each in integers]
        return cls(*integers, *(load(table + at, Type("float", lanes)) for table in axis[5:7]))

    def weight(self, tap: Value) -> Value:
        return select(tap.equals(0), self.first_weight, self.other_weight)


def call(node: Resample) -> Call:
    x, y = (activations()(each) for each in (node.x, node.y))
    depth, height, width = map(_axis, node.three_axes)
    channels = node.x.spec.shape[1]
    job = _Job(node.x, node.y, x, y, channels, (depth, height, width), float(node.factor), float(node.fill))
    source, result = node.x.spec.dtype, node.y.spec.dtype
    is_planar = channels == 1 or result.itemsize != y.channel
    if (runs := _runs_of(node, x, y, is_planar)) is not None:
        planes = channels if is_planar else 1
        kernel = _in_runs(Access(source), Access(result), _TOGETHER if planes >= _TOGETHER else 1)
        return Call(kernel, _Copy(job, runs, len(runs), planes, channels // planes), grain=width.outputs)
    if is_planar and width.outputs >= min(channels, _ROW_LANES):
        accesses = Access.of(source, x.points[-1]), Access.of(result, y.points[-1])
        return Call(_along_rows(*accesses, node.takes_maximum), job, grain=width.outputs)
    accesses = Access.of(source, x.channel), Access.of(result, y.channel)
    streams = result is DType.FLOAT32 and node.y.spec.nbytes >= _LEAST_STREAMED_BYTES
    return Call(_across_channels(*accesses, node.takes_maximum, streams), job)


def _runs_of(node: Resample, x: Strides, y: Strides, is_planar: bool) -> list[_Run] | None:
    """For padding, where the rows are dense and most of each is copied in one piece."""
    values = 1 if is_planar else node.x.spec.shape[1]
    is_dense = all(
        steps.points[-1] == values * each.spec.dtype.itemsize
        and (is_planar or steps.channel == each.spec.dtype.itemsize)
        for steps, each in ((x, node.x), (y, node.y))
    )
    if not (is_dense and node.factor == 1 and all(isinstance(axis, Shift) for axis in node.axes)):
        return None
    firsts, counts, *_ = node.axes[-1].taps()
    sources = np.where(counts > 0, firsts, -1)
    goes_on = np.where(sources[:-1] < 0, sources[1:] < 0, sources[1:] == sources[:-1] + 1)
    starts = [0, *(np.flatnonzero(~goes_on) + 1), len(sources)]
    if (len(starts) - 1) * _SHORTEST_RUN > len(sources) * values:
        return None
    return [_Run(start, end, sources[start]) for start, end in itertools.pairwise(starts)]


def _axis(axis: AxisMap) -> _Axis:
    firsts, counts, *weights, step = axis.taps()

    def over_each_vector(extreme: Any, absent: int) -> Any:
        padded = np.append(np.where(counts > 0, firsts, absent), [absent] * (_ROW_LANES - 1))
        return extreme(sliding_window_view(padded, _ROW_LANES), axis=1)

    low, high = over_each_vector(np.min, axis.size), over_each_vector(np.max, 0)
    lowest = np.where((high - low < _WINDOW) & (axis.size >= _WINDOW), low, -1)
    types = np.int32, np.int32, np.float32, np.float32, np.int32
    columns = zip((firsts, counts, *weights, lowest), types, strict=True)
    first, number, own, other, lowest = (
        np.append(each, np.zeros(LANES)).astype(dtype) for each, dtype in columns
    )
    return _Axis(axis.outputs, step, int(counts.max()), first, number, own, other, lowest, axis.size)


class _Row(NamedTuple):
    """Some outputs that differ only along the width."""

    x: Value
    y: Value
    depth: _Taps
    height: _Taps
    first: Value
    points: Value

    def sources(self, job: _Job) -> Iterator[tuple[Value, Value]]:
        """Each row of x that they take, with its weight."""
        _, plane_step, row_step, _ = job.x_strides.points
        factor = as_double(job.factor).cast("fptrunc", "float")
        for i, j in nest([self.depth.number, self.height.number]):
            plane, row = self.depth.first + i * job.axes[0].step, self.height.first + j * job.axes[1].step
            yield (
                self.x + plane * plane_step + row * row_step,
                factor * self.depth.weight(i) * self.height.weight(j),
            )

    def finished(self, job: _Job, total: Variable, taps: Value) -> Value:
        has_taps = (self.depth.number * self.height.number > 0) & (taps > 0)
        return select(has_taps, total.value, as_double(job.fill).cast("fptrunc", "float"))


def _rows(job: _Job, addresses: Value, start: Value, count: Value) -> Iterator[_Row]:
    done, end, (depth, height, width) = Variable(start), start + count, job.axes
    with while_(lambda: done.value < end):
        sample, d, h, w = digits(done.value, [0, depth.outputs, height.outputs, width.outputs])
        x = entry(addresses, job.x) + sample * job.x_strides.points[0]
        steps = job.y_strides.points
        y = entry(addresses, job.y) + sample * steps[0] + d * steps[1] + h * steps[2]
        points = least(width.outputs - w, end - done.value)
        yield _Row(x, y, _Taps.of(depth, d), _Taps.of(height, h), w, points)
        done.value += points


def _empty(lanes: int, takes_maximum: bool) -> Variable:
    """Adding anything to −0 leaves it as it is, so a single tap is an exact copy."""
    return Variable(constant(Type("float", lanes), -math.inf if takes_maximum else -0.0))


def _joined(total: Value, value: Value, weight: Value, takes_maximum: bool) -> Value:
    if takes_maximum:
        return select(value.differs(value), value, most(value, total))
    return multiply_add(value, weight, total)


@routine
def _in_runs(
    source: Access, result: Access, together: int, /, own: Value, addresses: Value, start: Value, count: Value
) -> None:
    """So many planes share one walk over the rows and their runs."""
    copy, lanes = read(_Copy, own), compiling.target.lanes
    job, x_size, y_size = copy.job, itemsize(source.dtype), itemsize(result.dtype)
    fill = as_value(as_double(job.fill).cast("fptrunc", "float"), Type("float", lanes))
    _, depth_step, row_step, _ = job.x_strides.points

    def copy_run(row: _Row, run: _Run, planes: list[tuple[Value, Value]]) -> None:
        first = most(run.start, row.first)
        values = most(least(run.end, row.first + row.points) - first, 0) * copy.values
        x = row.x + row.depth.first * depth_step + row.height.first * row_step
        x += (run.source + first - run.start) * copy.values * x_size
        y = row.y + first * copy.values * y_size
        for is_copied in branches((run.source >= 0) & (row.depth.number * row.height.number > 0)):
            for place, some in vectors(values, lanes):
                for x_plane, y_plane in planes:
                    target = y + y_plane + place * y_size
                    if some is None:
                        prefetch(target + _AHEAD_BYTES)
                    value = source.read(x + x_plane + place * x_size, 0, lanes, some) if is_copied else fill
                    result.write(target, 0, value, some)

    for plane, planes in pieces(copy.planes, together):
        offsets = (
            spread(plane * step, step, together, planes)
            for step in (job.x_strides.channel, job.y_strides.channel)
        )
        pairs = list(zip(*offsets, strict=True))
        for row in _rows(job, addresses, start, count):
            for index in loop(0, copy.run_count):
                copy_run(row, read(_Run, copy.runs, index), pairs)


@routine
def _across_channels(
    source: Access,
    result: Access,
    takes_maximum: bool,
    streams: bool,
    /,
    own: Value,
    addresses: Value,
    start: Value,
    count: Value,
) -> None:
    job, lanes = read(_Job, own), compiling.target.lanes
    x_step, y_step = source.step(job.x_strides.channel), result.step(job.y_strides.channel)
    is_dense = source.spacing is result.spacing is Spacing.DENSE
    wide = job.channels - job.channels % (_TOGETHER * lanes) if is_dense else as_value(0)

    def make(row: _Row, w: Value, channel: Value, together: int, some: Value | None) -> None:
        taps, totals = _Taps.of(job.axes[2], w), [_empty(lanes, takes_maximum) for _ in range(together)]
        for line, weight in row.sources(job):
            for tap in loop(0, taps.number):
                point = line + (taps.first + tap * job.axes[2].step) * job.x_strides.points[-1]
                for offset in range(0, together * lanes * itemsize(source.dtype) * is_dense, CACHE_LINE):
                    prefetch(point + channel * x_step + (offset + _AHEAD_BYTES))
                for index, total in enumerate(totals):
                    value = source.read(point + (channel + index * lanes) * x_step, x_step, lanes, some)
                    total.value = _joined(total.value, value, weight * taps.weight(tap), takes_maximum)
        first = row.y + w * job.y_strides.points[-1] + channel * y_step
        for is_streamed in branches((first % CACHE_LINE).equals(0)) if streams and together > 1 else [False]:
            for index, total in enumerate(totals):
                target, values = first + index * lanes * y_step, row.finished(job, total, taps.number)
                if is_streamed:
                    stream(target, values)
                else:
                    result.write(target, y_step, values, some)

    for row in _rows(job, addresses, start, count):
        for w in loop(row.first, row.first + row.points):
            for channel in loop(0, wide, _TOGETHER * lanes) if is_dense else ():
                make(row, w, channel, _TOGETHER, None)
            for channel, some in vectors(job.channels - wide, lanes):
                make(row, w, wide + channel, 1, some)
    if streams:
        statement("fence seq_cst")


@routine
def _along_rows(
    source: Access,
    result: Access,
    takes_maximum: bool,
    /,
    own: Value,
    addresses: Value,
    start: Value,
    count: Value,
) -> None:
    """A vector of outputs picks its taps out of a short window of the row, or else loads them one by one."""
    job, lanes = read(_Job, own), _ROW_LANES
    width, x_step, y_step = job.axes[2], source.step(job.x_strides.points[-1]), job.y_strides.points[-1]
    for first_channel, channels in pieces(job.channels, _TOGETHER):
        planes, targets = (
            spread(first_channel * step, step, _TOGETHER, channels)
            for step in (job.x_strides.channel, job.y_strides.channel)
        )
        for row in _rows(job, addresses, start, count):
            for place, some in pieces(row.points, lanes):
                w, totals = row.first + place, [_empty(lanes, takes_maximum) for _ in planes]
                taps, lowest = (
                    _Taps.of(width, w, lanes),
                    load(width.lowest + w * FLOAT_BYTES, _INT32).cast("sext", "i64"),
                )
                for in_window in branches(lowest >= 0):
                    for tap in loop(0, width.most_taps):
                        exists, shift = taps.number > tap.cast("trunc", "i32"), tap * width.step
                        base = least(lowest + shift, width.size - _WINDOW) if in_window else as_value(0)
                        places = select(exists, taps.first + (shift - base).cast("trunc", "i32"), 0)
                        for line, weight in row.sources(job):
                            for plane, total in zip(planes, totals, strict=True):
                                value = _picked(
                                    source, line + plane + base * x_step, x_step, places, in_window
                                )
                                joined = _joined(total.value, value, taps.weight(tap) * weight, takes_maximum)
                                total.value = select(exists, joined, total.value)
                for is_whole in branches(some.equals(lanes)):
                    for target, total in zip(targets, totals, strict=True):
                        values = row.finished(job, total, taps.number)
                        result.write(row.y + target + w * y_step, y_step, values, None if is_whole else some)


def _picked(source: Access, line: Value, step: Word, places: Value, in_window: bool) -> Value:
    indices = [places.lane(lane) for lane in range(_ROW_LANES)]
    if in_window:  # LLVM makes one permutation of this
        window = source.read(line, step, _WINDOW)
        return vector_of([window.lane(index) for index in indices])
    stored = stored_type(source.dtype)
    return widened(
        vector_of([load(line + index.cast("sext", "i64") * step, stored) for index in indices]), source.dtype
    )
