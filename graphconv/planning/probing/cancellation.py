"""The probe that measures how far a convolution's sums cancel, at a few hundred of its outputs.

Rounding errors follow the size of the products, and a result follows their sum. So when the data changes, a
layer's relative error grows with the ratio of the two, which is about 1 for normally distributed data.
"""

import math
from typing import Any

from numpy.typing import NDArray

from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Buffer
from graphconv.nodes.pointwise.sampled_sums import SampledSums
from graphconv.planning.node_fusion.dataflow import Origin
from graphconv.planning.probing.excerpts import (
    Pick,
    Picks,
    Run,
    pick_channels,
    pick_from,
    picked_shape,
    spread_windows,
)
from graphconv.planning.probing.gathering import ProbeBuilder

_OUTPUTS, _WINDOWS = 512, 32
# A weight gradient's probe copies whole images, so it takes fewer channels of large ones.
_GRADIENT_CHANNELS, _GRADIENT_POINTS, _MOST_GRADIENT_ELEMENTS = 16, 1 << 16, 1 << 22


def add_cancellation_probe(
    builder: ProbeBuilder, problem: ConvProblem, first: Origin, weight: Origin | NDArray[Any]
) -> Buffer:
    """Returns the result of a `SampledSums`. A weight gradient has dy in the place of `weight`."""
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        return _of_weight_gradient(builder, problem, first, weight)
    stored = first.source.spec.shape
    runs, taps = zip(
        *(_taps_inside(problem, axis, size) for axis, size in enumerate(stored[2:])), strict=True
    )
    samples, *space = spread_windows(stored, _WINDOWS, runs)
    windows = math.prod(len(pick.starts) for pick in (samples, *space))
    groups, channels, filters, produced = pick_channels(problem, ceil_div(_OUTPUTS, windows))
    x = builder.gather(first, (samples, channels, *space), upsamples=False)
    w = _gathered(builder, weight, (*filters, *taps), problem.w.dtype)
    outer, inner, *tap_strides = w.spec.strides
    gathered = channels.length
    by_filter = (
        (produced * outer, outer, inner)
        if problem.direction is Direction.FORWARD
        else (gathered * outer, inner, outer)
    )
    filters_by_group = w.view(
        (groups, produced, gathered, math.prod(w.spec.shape[2:])), (*by_filter, tap_strides[-1])
    )
    return _sums(builder, x, filters_by_group)


def _of_weight_gradient(
    builder: ProbeBuilder, problem: ConvProblem, x: Origin, dy: Origin | NDArray[Any]
) -> Buffer:
    """At one tap, over whole samples: behind a norm dy sums to zero there, and an offset in x cancels."""
    inputs, outputs = zip(*(_meeting(problem, axis) for axis in range(problem.rank)), strict=True)
    image = math.prod(pick.length for pick in outputs)
    samples = Pick.spread(problem.x.shape[0], ceil_div(_GRADIENT_POINTS, image))
    points = len(samples.starts) * image
    most = max(_MOST_GRADIENT_ELEMENTS // points, 2)
    read, made = (tensor.shape[1] // problem.groups for tensor in (problem.x, problem.y))
    groups = min(problem.groups, most, _GRADIENT_CHANNELS**2)
    width = min(made, _GRADIENT_CHANNELS**2 // groups, _GRADIENT_CHANNELS, most // groups)
    # With groups, the first channel of each meets that group's part of dy. Without, all meet the same part.
    if problem.groups == 1:
        rows, group_step = Pick.spread(read, min(most, _GRADIENT_CHANNELS)), 0
    else:
        rows, group_step = Pick(range(0, groups * read, read)), width
    columns, count = Pick(range(0, groups * made, made), width, made // width), len(rows.starts)
    left = builder.gather(x, (samples, rows, *inputs)).view((1, count, points), (0, 1, count))
    right = _gathered(builder, dy, (samples, columns, *outputs), problem.y.dtype)
    return _sums(builder, left, right.view((count, width, 1, points), (group_step, 1, 0, groups * width)))


def _meeting(problem: ConvProblem, axis: int) -> tuple[Pick, Pick]:
    """The points of x and of dy that meet at one tap: the first of those that see the least padding."""
    stride, size, outputs = problem.stride[axis], problem.x.shape[2 + axis], problem.y.shape[2 + axis]
    shifts = (
        tap * problem.dilation[axis] - problem.padding[axis][0] for tap in range(problem.filter_shape[axis])
    )
    spans = {
        each: range(max(-(each // stride), 0), min(ceil_div(size - each, stride), outputs)) for each in shifts
    }
    shift, span = max(spans.items(), key=lambda entry: len(entry[1]))
    if not span:  # every tap sees only padding, and any points will do
        return Pick.whole(1), Pick.whole(1)
    start = span.start * stride + shift
    return Pick(range(start, start + 1), len(span), stride), Pick(span[:1], len(span))


def _gathered(builder: ProbeBuilder, source: Origin | NDArray[Any], picks: Picks, dtype: DType) -> Buffer:
    if isinstance(source, Origin):
        return builder.gather(source, picks)
    spec = TensorSpec.activations(picked_shape(picks), dtype, channels_last=True)
    return builder.constant(pick_from(source, picks), spec)


def _sums(builder: ProbeBuilder, windows: Buffer, filters: Buffer) -> Buffer:
    shape = windows.spec.shape[0], math.prod(filters.spec.shape[:2]), 2
    sums = builder.new_buffer(TensorSpec.dense(shape, DType.FLOAT32))
    builder.add(SampledSums(operation=sums.name, windows=windows, filters=filters, sums=sums))
    return sums


def _taps_inside(problem: ConvProblem, axis: int, size: int) -> tuple[Run, Pick]:
    """A window along one axis, and the taps that meet it: one phase's, if it has phases."""
    taps, stride, dilation = problem.filter_shape[axis], problem.stride[axis], problem.dilation[axis]
    common = math.gcd(stride, dilation)
    tap_step, step = (
        (1, dilation) if problem.direction is Direction.FORWARD else (stride // common, dilation // common)
    )
    count = min(ceil_div(taps, tap_step), ceil_div(size, step))
    # Where the image is smaller than the filter, the taps that see the padding are left out.
    first = min(ceil_div(problem.padding[axis][0], dilation), taps - 1 - (count - 1) * tap_step)
    if problem.direction is Direction.FORWARD:
        return Run(count, step), Pick(range(first, first + 1), count)
    last = first + (count - 1) * tap_step
    return Run(count, step), Pick(range(last, last + 1), count, -tap_step)
