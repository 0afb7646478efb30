"""The oracle for whole graphs: every operation in float64 NumPy."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.core.errors import InvalidValueError
from graphconv.core.layouts import AnyLayout
from graphconv.ir import tiles
from graphconv.ir.axis_maps import AxisMap, PadMode
from graphconv.ir.operations import (
    Carry,
    Concatenation,
    Convolution,
    Elementwise,
    KeptTransform,
    Normalization,
    NormStatistics,
    Operation,
    Pad,
    Program,
    Rearrangement,
    Reduction,
    Resampling,
    TileCopy,
    Value,
    View,
)
from graphconv.ir.reducers import with_totals
from graphconv.numerics.convolution import Float64, convolve


def sources_of(conv: Convolution, values: Mapping[Value, NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Both with channels-first axes, as the problem has them."""
    first, second, _ = conv.layouts
    return _channels_first(values[conv.first], first), _channels_first(values[conv.second], second)


def apply_epilogue(conv: Convolution, y: Float64, values: Mapping[Value, NDArray[Any]]) -> Float64:
    """From the channels-first sums to the operation's result, in its layout."""
    if conv.bias is not None:
        y = y + values[conv.bias].astype(np.float64).reshape(-1, *(1,) * conv.problem.rank)
    if (layout := conv.layouts[2]) is not None:
        y = layout.from_channels_first(y, conv.problem.groups)
    return conv.epilogue.evaluate(y, *(values[operand] for operand in conv.epilogue_operands))


def evaluate_operation(operation: Operation, values: Mapping[Value, NDArray[Any]]) -> Float64:
    if isinstance(operation, Convolution):
        y = convolve(operation.problem, *sources_of(operation, values))
        return apply_epilogue(operation, y, values)
    wide = {operand: values[operand].astype(np.float64) for operand in operation.operands}
    x, *others = (wide[operand] for operand in operation.operands)
    match operation:
        case Elementwise():
            return operation.expression.evaluate(x, *others)
        case Normalization():
            return _normalize(operation, wide)
        case NormStatistics():
            return _statistics(operation, x)
        case Reduction():
            found = with_totals(operation.stages, [x, *others], operation.shape, operation.axes)
            return operation.expression.evaluate(*found)
        case Resampling():
            for axis, axis_map in enumerate(operation.axes, start=2):
                x = _resample(x, axis, axis_map, takes_maximum=operation.takes_maximum)
            return x
        case Pad():
            for axis in (axis for axis, pair in enumerate(operation.amounts) if any(pair)):
                x = _resample(x, axis, operation.axis_map(axis), fill=operation.value)
            return x
        case View():
            return operation.of_array(x)
        case Concatenation():
            return np.concatenate([x, *others], operation.axis)
        case TileCopy() | Carry():
            raise InvalidValueError(f"{operation.name} has a result for each tile: follow it with `walk`")
        case KeptTransform():
            raise InvalidValueError(f"{operation.name} has no reference: judge the convolutions that read it")
        case Rearrangement():
            if operation.to_channels_first:
                return operation.layout.to_channels_first(x)
            return operation.layout.from_channels_first(x, operation.groups)


def walk(program: Program, values: dict[Value, NDArray[Any]]) -> Iterator[tuple[Operation, bool]]:
    """The operations as a run meets them, each with whether this is its one time, or its typical tile.

    The caller puts their results in `values`. This copies the tiles, and drops what nothing will read again.
    """
    operations, outputs = program.operations, set(program.outputs.values())
    order = list(tiles.in_order_of_a_run(program.loops))
    lasts = {index: time for time, (index, _, _) in enumerate(order)}
    last_reads = {
        operand: time
        for index, time in sorted(lasts.items(), key=lambda pair: pair[1])
        for operand in operations[index].operands
    }
    for time, (index, tile, loop) in enumerate(order):
        operation = operations[index]
        if not isinstance(operation, TileCopy | Carry):
            yield operation, loop is None or tile == loop.typical
        elif (source := values.get(operation.source)) is None:
            pass
        elif isinstance(operation, Carry):
            values[operation.result] = _carried(operation, source, values.get(operation.result), tile)
        else:
            if not (tile and operation.stores):
                values[operation.result] = np.zeros(operation.result.shape, source.dtype)
            for read, written in tiles.pieces(operation.loop, operation.tracks, source.shape, tile):
                values[operation.result][written] = source[read]
        for operand in operation.operands:
            if last_reads[operand] == time and operand not in outputs:
                values.pop(operand, None)


def _carried(carry: Carry, new: NDArray[Any], before: NDArray[Any] | None, tile: int) -> NDArray[Any]:
    """`before` is its result in the turn before."""
    before = np.zeros(carry.result.shape, new.dtype) if before is None else before
    rows = np.concatenate([np.moveaxis(before, carry.axis, 0)[carry.step :], np.moveaxis(new, carry.axis, 0)])
    inside = carry.inside(tile % carry.loop.counts[-1])
    if isinstance(carry.outside, PadMode):
        rows = rows[np.clip(np.arange(len(rows)), inside.start, max(inside.stop - 1, 0))]
    elif carry.outside is not None:
        rows[: inside.start] = rows[inside.stop :] = carry.outside
    return np.moveaxis(rows, 0, carry.axis)


def initial_values(program: Program, inputs: Mapping[str, NDArray[Any]]) -> dict[Value, NDArray[Any]]:
    values = {value: inputs[value.name] for value in program.inputs}
    return values | {constant: constant.data for constant in program.constants if constant.data is not None}


def evaluate(program: Program, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Float64]:
    """Every output, with nothing rounded on the way."""
    return evaluate_with(program, initial_values(program, inputs))


def evaluate_with(program: Program, given: Mapping[Value, NDArray[Any]]) -> dict[str, Float64]:
    """The same from the data of its inputs and constants."""
    values = dict(given)
    for operation, _ in walk(program, values):
        values[operation.result] = evaluate_operation(operation, values)
    return {name: values[value].astype(np.float64) for name, value in program.outputs.items()}


def _normalize(norm: Normalization, values: Mapping[Value, Float64]) -> Float64:
    x = values[norm.source] + (0 if norm.offset is None else values[norm.offset])

    def per_channel(value: Value | None, default: float) -> Float64 | float:
        return default if value is None else values[value].reshape(-1, *(1,) * (x.ndim - 2))

    if norm.mean is None:
        grouped = x.reshape(len(x), norm.groups, math.prod(x.shape[1:]) // norm.groups)
        centred = grouped - grouped.mean(axis=2, keepdims=True)
        x = (centred / np.sqrt(np.mean(centred**2, axis=2, keepdims=True) + norm.eps)).reshape(x.shape)
    else:
        x = (x - per_channel(norm.mean, 0)) / np.sqrt(per_channel(norm.variance, 1) + norm.eps)
    y = x * per_channel(norm.weight, 1) + per_channel(norm.bias, 0)
    return norm.epilogue.evaluate(y, *(values[operand] for operand in norm.epilogue_operands))


def _statistics(norm: NormStatistics, x: Float64) -> Float64:
    samples, channels = norm.result.shape[0] // 2, x.shape[1]
    grouped = (x.swapaxes(0, 1) if norm.joins_samples else x).reshape(samples, norm.groups, -1)
    scales = 1 / np.sqrt(grouped.var(axis=2) + norm.eps)
    return np.concatenate([scales, -grouped.mean(axis=2) * scales]).repeat(channels // norm.groups, axis=1)


def _resample(
    x: Float64, axis: int, axis_map: AxisMap, *, takes_maximum: bool = False, fill: float = 0.0
) -> Float64:
    taps, x = axis_map.taps(), np.moveaxis(x, axis, -1)
    y = np.full((*x.shape[:-1], axis_map.outputs), -np.inf if takes_maximum else 0.0)
    for tap in range(taps.counts.max()):
        has_tap = tap < taps.counts
        taken = x[..., taps.firsts[has_tap] + tap * taps.step]
        if takes_maximum:
            y[..., has_tap] = np.maximum(y[..., has_tap], taken)
        else:
            y[..., has_tap] += taken * (taps.other_weights if tap else taps.first_weights)[has_tap]
    y[..., taps.counts == 0] = fill
    return np.moveaxis(y, -1, axis)


def _channels_first(array: NDArray[Any], layout: AnyLayout | None) -> NDArray[Any]:
    return array if layout is None else layout.to_channels_first(array)
