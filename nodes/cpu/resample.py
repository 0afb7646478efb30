"""Resampling on the CPU. A few points of a row gather their taps on the stack, in vectors across channels.

Where channels do not lie side by side, it takes them one at a time.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32
from numpy.typing import NDArray

from graphconv.axis_maps import AxisMap
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.cpu.blocks import Block, copy_block
from graphconv.nodes.cpu.channel_runs import channel_run, has_channel_vectors
from graphconv.nodes.cpu.compiling import helper, kernel
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES, VECTOR_BYTES
from graphconv.nodes.cpu.strips import Strides, address_of, once_per_node, strides_of
from graphconv.nodes.cpu.vectors import (
    FLOAT32,
    STACK_VALUES,
    larger,
    load,
    load_as,
    load_one,
    maximum,
    multiply_add,
    splat,
    stack_floats,
    store,
    store_one,
)
from graphconv.nodes.resample import Resample

_TAPS = np.dtype([("first", "i4"), ("count", "i4"), ("first_weight", "f4"), ("other_weight", "f4")])


class _Job(NamedTuple):
    x: Strides
    y: Strides
    channels: int
    in_vectors: bool
    takes_maximum: bool
    factor: float
    fill: float
    steps: tuple[int, ...]  # between taps


def run(node: Resample, memory: Memory, span: Span) -> None:
    _resample(*_job_of(node), address_of(memory, node.x), address_of(memory, node.y), *span)


@once_per_node
def _job_of(node: Resample) -> tuple[_Job, NDArray[Any], NDArray[Any], NDArray[Any]]:
    x, y = node.x.spec, node.y.spec
    (depths, heights, widths), steps = zip(*map(_table, node.three_axes), strict=True)
    job = _Job(
        strides_of(x), strides_of(y), x.shape[1], has_channel_vectors(x),
        node.takes_maximum, node.factor, node.fill, steps,
    )  # fmt: skip
    return job, depths, heights, widths


def _table(axis: AxisMap) -> tuple[NDArray[Any], int]:
    *columns, step = axis.taps()
    return np.asarray(np.rec.fromarrays(columns, _TAPS)), step


@kernel
def _resample(
    job: _Job, depths: Any, heights: Any, widths: Any, x: int, y: int, start: int, count: int
) -> None:
    totals = stack_floats()
    # Adding anything to −0 leaves it as it is, so a single tap is an exact copy.
    empty = splat(-math.inf if job.takes_maximum else -0.0)
    most_points = STACK_VALUES // min(job.channels, STACK_VALUES) if job.in_vectors else STACK_VALUES
    point, end = start, start + count
    while point < end:
        row, w = divmod(point, len(widths))
        plane, h = divmod(row, len(heights))
        sample, d = divmod(plane, len(depths))
        depth, height = depths[d], heights[h]
        points = min(len(widths) - w, end - point, most_points)
        target = y + sample * job.y.outer + d * job.y.depth + h * job.y.height + w * job.y.width
        done = 0
        while done < job.channels:
            channel, channels = channel_run(done, job.channels) if job.in_vectors else (done, 1)
            initial = empty if depth.count and height.count else splat(job.fill)
            for address in range(totals, totals + points * channels * FLOAT_BYTES, VECTOR_BYTES):
                store(address, initial)
            for plane_tap in range(depth.count):
                for row_tap in range(height.count):
                    source = x + sample * job.x.outer + channel * job.x.channel
                    source += (depth.first + plane_tap * job.steps[0]) * job.x.depth
                    source += (height.first + row_tap * job.steps[1]) * job.x.height
                    weight = float32(job.factor) * _weight(depth, plane_tap) * _weight(height, row_tap)
                    if job.in_vectors:
                        _gather_vectors(job, widths, w, points, source, weight, totals, channels)
                    else:
                        _gather_scalars(job, widths, w, points, source, weight, totals)
            gathered = Block(totals, FLOAT32, FLOAT_BYTES, channels * FLOAT_BYTES)
            written = Block(target + channel * job.y.channel, job.y.dtype, job.y.channel, job.y.width)
            copy_block(gathered, written, channels, points)
            done = channel + channels
        point += points


@helper
def _weight(taps: Any, tap: int) -> Any:
    return taps.other_weight if tap else taps.first_weight


@helper
def _gather_vectors(
    job: _Job, widths: Any, first: int, points: int, row: int, row_weight: Any, totals: int, channels: int
) -> None:
    for w in range(first, first + points):
        taps, end = widths[w], totals + channels * FLOAT_BYTES
        if not taps.count:
            for address in range(totals, end, VECTOR_BYTES):
                store(address, splat(job.fill))
        for tap in range(taps.count):
            source = row + (taps.first + tap * job.steps[2]) * job.x.width
            weight = splat(row_weight * _weight(taps, tap))
            for address in range(totals, end, VECTOR_BYTES):
                value, total = load_as(source, job.x.dtype), load(address)
                store(
                    address,
                    maximum(total, value) if job.takes_maximum else multiply_add(value, weight, total),
                )
                source += LANES * job.x.channel
        totals = end


@helper
def _gather_scalars(
    job: _Job, widths: Any, first: int, points: int, row: int, row_weight: Any, totals: int
) -> None:
    for w in range(first, first + points):
        taps = widths[w]
        total = load_one(totals, FLOAT32) if taps.count else float32(job.fill)
        for tap in range(taps.count):
            value = load_one(row + (taps.first + tap * job.steps[2]) * job.x.width, job.x.dtype)
            if job.takes_maximum:
                total = larger(total, value)
            else:
                total += value * (row_weight * _weight(taps, tap))
        store_one(totals, FLOAT32, total)
        totals += FLOAT_BYTES
