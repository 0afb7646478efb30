"""Direct convolution in float64, in three directions: the oracle for every algorithm."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem, Direction

Float64 = NDArray[np.float64]
_Index = tuple[Any, ...]
_Product = Callable[[Float64, Float64], Float64]

_MOST_PRODUCTS_ON_ONE_THREAD = 1 << 18  # OpenBLAS's threshold


def product_on_one_thread(left: Float64, right: Float64) -> Float64:
    """For small matrices. On a busy host, a BLAS's threads take far longer to meet than to multiply them."""
    rows, inner, columns = *left.shape[-2:], right.shape[-1]
    step = max(_MOST_PRODUCTS_ON_ONE_THREAD // max(rows * min(inner, columns), 1), 1)
    parts = [slice(start, start + step) for start in range(0, max(inner, columns, 1), step)]
    if columns >= inner:
        return np.concatenate([left @ right[..., part] for part in parts], axis=-1)
    total: Float64 = functools.reduce(np.add, (left[..., part] @ right[..., part, :] for part in parts))
    return total


def conv_forward(
    problem: ConvProblem, x: NDArray[Any], w: NDArray[Any], product: _Product = np.matmul
) -> Float64:
    padded, filters = _padded(problem, x), _grouped_filters(problem, w)
    y = _grouped(problem, np.zeros(problem.y.shape))
    for tap, window in _taps(problem):
        y += product(filters[tap], _flatten_space(padded[window])).reshape(y.shape)
    return y.reshape(problem.y.shape)


def conv_backward_data(
    problem: ConvProblem, dy: NDArray[Any], w: NDArray[Any], product: _Product = np.matmul
) -> Float64:
    gradient, filters = _flatten_space(_grouped(problem, dy)), _grouped_filters(problem, w)
    padded = _padded(problem, np.zeros(problem.x.shape))
    for tap, window in _taps(problem):
        padded[window] += product(filters[tap].mT, gradient).reshape(padded[window].shape)
    inside = (
        slice(before, before + size)
        for (before, _), size in zip(problem.padding, problem.x.shape[2:], strict=True)
    )
    unpadded: _Index = (..., *inside)
    return padded[unpadded].reshape(problem.x.shape)


def conv_backward_weights(
    problem: ConvProblem, x: NDArray[Any], dy: NDArray[Any], product: _Product = np.matmul
) -> Float64:
    padded, gradient = _padded(problem, x), _flatten_space(_grouped(problem, dy))
    dw = _grouped_filters(problem, np.zeros(problem.w.shape))
    for tap, window in _taps(problem):
        dw[tap] = product(gradient, _flatten_space(padded[window]).mT).sum(axis=0)
    return np.moveaxis(dw, (-3, -2, -1), (0, 1, 2)).reshape(problem.w.shape)


_DIRECTIONS: dict[Direction, Callable[..., Float64]] = {
    Direction.FORWARD: conv_forward,
    Direction.BACKWARD_DATA: conv_backward_data,
    Direction.BACKWARD_WEIGHTS: conv_backward_weights,
}


def sums(
    problem: ConvProblem, first: NDArray[Any], second: NDArray[Any], product: _Product = np.matmul
) -> Float64:
    """The problem's own direction, from its two sources, whatever the result's type."""
    return _DIRECTIONS[problem.direction](problem, first, second, product)


def convolve(problem: ConvProblem, first: NDArray[Any], second: NDArray[Any]) -> Float64:
    return as_stored(problem, sums(problem, first, second))


def as_stored(problem: ConvProblem, result: Float64) -> Float64:
    """The sums, which for integers are exact, wrapped to int32 and then saturated to the result's type."""
    if not problem.is_integer:
        return result
    wrapped = result.astype(np.int64).astype(np.int32).astype(np.float64)
    return np.clip(wrapped, -128, 127) if problem.result.dtype is DType.INT8 else wrapped


def _grouped(problem: ConvProblem, tensor: NDArray[Any]) -> Float64:
    """(N, channels, space...) as (N, G, channels/G, space...)."""
    batch, channels, *space = tensor.shape
    return np.asarray(tensor, np.float64).reshape(batch, problem.groups, channels // problem.groups, *space)


def _padded(problem: ConvProblem, x: NDArray[Any]) -> Float64:
    padding = tuple((max(before, 0), max(after, 0)) for before, after in problem.padding)
    kept: _Index = (..., *(slice(max(-before, 0), None) for before, _ in problem.padding))
    return np.pad(_grouped(problem, x), ((0, 0),) * 3 + padding)[kept]


def _grouped_filters(problem: ConvProblem, w: NDArray[Any]) -> Float64:
    """(filter..., G, K/G, C/G), so that each tap is a stack of dense matrices."""
    grouped = np.asarray(w, np.float64).reshape(problem.groups, -1, *w.shape[1:])
    return np.ascontiguousarray(np.moveaxis(grouped, (0, 1, 2), (-3, -2, -1)))


def _flatten_space(tensor: Float64) -> Float64:
    return tensor.reshape(*tensor.shape[:3], np.prod(tensor.shape[3:]))


def _taps(problem: ConvProblem) -> Iterator[tuple[_Index, _Index]]:
    """Each filter position, with the elements of the padded input that it multiplies."""
    axes = list(zip(problem.dilation, problem.stride, problem.y.shape[2:], strict=True))
    for tap in itertools.product(*map(range, problem.filter_shape)):
        window = (
            slice(offset * dilation, offset * dilation + (outputs - 1) * stride + 1, stride)
            for offset, (dilation, stride, outputs) in zip(tap, axes, strict=True)
        )
        yield tap, (..., *window)
