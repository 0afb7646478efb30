"""Excerpts: a few windows of a convolution's input and a few of its filters, as a small convolution.

It has the same filter and the same sums, so every variant errs on it as it does on the whole.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.fusion import Border

_FILTERS = 32
# A window's outputs along each axis, by the number of axes. Most tile sizes divide them.
_WINDOW_OUTPUTS = {1: (60,), 2: (12, 12), 3: (4, 12, 12)}
# The float64 reference of an excerpt should take some tens of milliseconds.
_MOST_PRODUCTS = 1 << 26
_FEWEST_WINDOWS, _MOST_WINDOWS = 4, 32
# A weight gradient's sums run over all the points, so its excerpt has few channels instead.
_GRADIENT_CHANNELS = 16
_MOST_GRADIENT_POINTS = 1 << 18


class Pick(NamedTuple):
    """Runs along one axis. Each begins at one of `starts`, and has `length` elements, `step` apart."""

    starts: range
    length: int = 1
    step: int = 1

    @classmethod
    def whole(cls, size: int) -> "Pick":
        return cls(range(1), size)

    @classmethod
    def spread(
        cls, size: int, count: int, length: int = 1, step: int = 1, multiple: int = 1, offset: int = 0
    ) -> "Pick":
        """At most `count` runs, evenly spread, that begin `offset` after multiples of `multiple`."""
        places = (size - offset - (length - 1) * step - 1) // multiple + 1
        count = min(count, places)
        apart = places // count
        first = offset + (places - 1 - (count - 1) * apart) // 2 * multiple
        return cls(range(first, first + count * apart * multiple, apart * multiple), length, step)

    @property
    def indices(self) -> NDArray[np.int64]:
        indices: NDArray[np.int64] = np.add.outer(np.array(self.starts), np.arange(self.length) * self.step)
        return indices


Picks = tuple[Pick, ...]


def picked_shape(picks: Picks) -> Shape:
    """On the first two axes the runs lie end to end. Each window that the others make is a sample."""
    outer, channel, *space = picks
    windows = math.prod(len(pick.starts) for pick in space)
    return (
        len(outer.starts) * outer.length * windows,
        len(channel.starts) * channel.length,
        *(pick.length for pick in space),
    )


def pick_from(array: NDArray[Any], picks: Picks) -> NDArray[Any]:
    """Of a filter, each of whose spatial axes has one run."""
    picked: NDArray[Any] = array[np.ix_(*(pick.indices.ravel() for pick in picks))]
    return picked


class Excerpt(NamedTuple):
    problem: ConvProblem
    first: Picks
    second: Picks


def inside_border(problem: ConvProblem, border: Border) -> ConvProblem:
    """On the first operand without its border. Zeros stand in only as far as one window needs them."""
    if not border:
        return problem
    space, padding, outputs = [], [], []
    for axis, width in enumerate(border.widths(problem.rank)):
        size, (before, after) = problem.x.shape[2 + axis] - width, problem.padding[axis]
        if size < 1:  # x is a transposed convolution's result, and its padding crops all that is left
            size, before, after = before + size + after, 0, 0
        spare = before + size + after - (problem.filter_shape[axis] - 1) * problem.dilation[axis] - 1
        space.append(size)
        padding.append((before, after + max(-spare, 0)))
        outputs.append(max(spare, 0) // problem.stride[axis] + 1)
    shapes = {
        "x": (*problem.x.shape[:2], *space),
        "y": (*problem.y.shape[:2], *outputs),
        "w": problem.w.shape,
    }
    inside = _with_shapes(problem, *(shapes[role] for role in problem.direction.roles))
    return replace(inside, padding=tuple(padding))


def excerpt_of(problem: ConvProblem, factors: Shape) -> Excerpt:
    """The first operand is upsampled by `factors` as it is loaded, so windows begin at their multiples."""
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        return _of_weight_gradient(problem)
    source, factors = problem.sources[0], problem.repeats or factors
    axes = [_window_axis(problem, axis, factors[axis]) for axis in range(problem.rank)]
    groups, channels, filters, produced = pick_channels(problem, _FILTERS)
    products = (
        math.prod(axis.outputs for axis in axes)
        * groups
        * produced
        * problem.w.size
        // problem.result.shape[1]
    )
    windows = min(max(_MOST_PRODUCTS // max(products, 1), _FEWEST_WINDOWS), _MOST_WINDOWS)
    samples, *space = spread_windows(source.shape, windows, [axis.run for axis in axes])
    first, second = (samples, channels, *space), (*filters, *map(Pick.whole, problem.filter_shape))
    result_shape = picked_shape(first)[0], groups * produced, *(axis.outputs for axis in axes)
    small = replace(
        _with_shapes(problem, picked_shape(first), picked_shape(second), result_shape),
        groups=groups,
        padding=tuple(axis.padding for axis in axes),
        dilation=tuple(axis.dilation for axis in axes),
    )
    return Excerpt(small, first, second)


def pick_channels(problem: ConvProblem, wanted: int) -> tuple[int, Pick, tuple[Pick, Pick], int]:
    """For about that many of the result's channels.

    Returns the groups that are taken, the first operand's channels, the weight's first two axes, and the
    result's channels in a group.
    """
    groups = min(problem.groups, wanted)
    gathered, produced = (
        tensor.shape[1] // problem.groups for tensor in (problem.sources[0], problem.result)
    )
    taken = min(produced, ceil_div(wanted, groups))
    channels = Pick.spread(problem.groups * gathered, groups, gathered, multiple=gathered)
    if problem.direction is Direction.BACKWARD_DATA:
        return groups, channels, (channels, Pick.spread(produced, taken)), taken
    starts = range(
        *(
            index // gathered * produced
            for index in (channels.starts.start, channels.starts.stop, channels.starts.step)
        )
    )
    return groups, channels, (Pick(starts, taken, produced // taken), Pick.whole(gathered)), taken


class Run(NamedTuple):
    """A window along one axis. It begins `offset` after a multiple of `multiple`."""

    length: int
    step: int = 1
    multiple: int = 1
    offset: int = 0


def spread_windows(shape: Shape, windows: int, runs: Sequence[Run]) -> Picks:
    """About that many, over the samples and the spatial axes."""
    samples = Pick.spread(shape[0], windows if shape[0] <= 4 else ceil_div(windows, 2))
    left, space = ceil_div(windows, len(samples.starts)), []
    for axis, (size, run) in enumerate(zip(shape[2:], runs, strict=True)):
        room = size // ((run.length - 1) * run.step + 1)  # windows that overlap say little that is new
        count = min(room, round(left ** (1 / (len(runs) - axis))))
        space.append(Pick.spread(size, max(count, 1), *run))
        left = ceil_div(left, len(space[-1].starts))
    return samples, *space


class _WindowAxis(NamedTuple):
    run: Run
    outputs: int
    padding: tuple[int, int]
    dilation: int


def _window_axis(problem: ConvProblem, axis: int, factor: int) -> _WindowAxis:
    """A long axis is cut, and loses its padding. Borders hide a cancellation, so that is the safe side."""
    size, stride, dilation = problem.sources[0].shape[2 + axis], problem.stride[axis], problem.dilation[axis]
    # A dilated convolution is an ordinary one on every so-manyth element.
    step = dilation if stride == factor == 1 else 1
    reach, wanted = (
        (problem.filter_shape[axis] - 1) * dilation // step + 1,
        _WINDOW_OUTPUTS[problem.rank][axis],
    )
    if problem.direction is Direction.FORWARD:
        length, outputs, padding = (wanted - 1) * stride + reach, wanted, 0
    else:
        length, padding = ceil_div(wanted + reach - 1, stride), max(reach - stride, 0)
        outputs = (length - 1) * stride + reach - 2 * padding
    # A strided filter meets the data only in one phase.
    is_strided = problem.direction is Direction.FORWARD and factor == 1
    multiple, offset = (stride, -problem.padding[axis][0] % stride) if is_strided else (factor, 0)
    if offset + (length - 1) * step + 1 >= size - 2:
        return _WindowAxis(Run(size), problem.result.shape[2 + axis], problem.padding[axis], dilation)
    return _WindowAxis(Run(length, step, multiple, offset), outputs, (padding, padding), dilation // step)


def _of_weight_gradient(problem: ConvProblem) -> Excerpt:
    groups = min(problem.groups, _GRADIENT_CHANNELS**2)
    wanted = ceil_div(_GRADIENT_CHANNELS, math.isqrt(groups))
    samples = Pick.spread(problem.x.shape[0], max(_MOST_GRADIENT_POINTS // math.prod(problem.x.shape[2:]), 1))

    def picks(tensor: TensorSpec) -> Picks:
        each = tensor.shape[1] // problem.groups
        taken = min(each, wanted)
        channels = Pick(range(0, groups * each, each), taken, each // taken)
        return samples, channels, *map(Pick.whole, tensor.shape[2:])

    x, dy = picks(problem.x), picks(problem.y)
    dw = picked_shape(dy)[1], x[1].length, *problem.filter_shape
    return Excerpt(
        replace(_with_shapes(problem, picked_shape(x), picked_shape(dy), dw), groups=groups), x, dy
    )


def _with_shapes(problem: ConvProblem, *shapes: Shape) -> ConvProblem:
    """Those of the two sources and of the result, each in its own type and memory order."""
    specs: dict[str, Any] = {}
    for role, shape in zip(problem.direction.roles, shapes, strict=True):
        spec = getattr(problem, role)
        specs[role] = TensorSpec.activations(shape, spec.dtype, channels_last=spec.channels_last)
    return replace(problem, **specs)
