"""The steps of every operation that is not a convolution."""

import itertools
import math
import operator
from dataclasses import replace

from graphconv.core.tensors import MOST_AXES, Shape, TensorSpec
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
    Rearrangement,
    Reduction,
    Resampling,
    TileCopy,
    View,
)
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.fusion import is_same_view
from graphconv.planning.lowering.borders import fill_border
from graphconv.planning.lowering.context import LoweringContext
from graphconv.planning.lowering.norms import lower_norm, lower_statistics
from graphconv.planning.lowering.reductions import lower_reduction
from graphconv.planning.lowering.resampling import lower_pad, lower_resampling
from graphconv.planning.lowering.tiles import lower_carry, lower_tile_copy
from graphconv.solvers.base import ConvBuffers, Kept
from graphconv.solvers.operands.rearranging import split_groups
from graphconv.solvers.winograd.kept import making_steps


def lower_operation(operation: Operation, context: LoweringContext) -> list[Step]:
    assert not isinstance(operation, Convolution)
    operands, y = (
        tuple(context.buffers[value] for value in operation.operands),
        context.buffers[operation.result],
    )
    x = operands[0]
    if not y.spec.size:
        return []
    match operation:
        case Elementwise():
            return context.map(operation.expression, operands, y)
        case Normalization():
            return lower_norm(operation, context)
        case NormStatistics():
            return lower_statistics(operation, x, y, context)
        case KeptTransform():
            return _keep(operation, x, y, context)
        case Reduction():
            return lower_reduction(operation, operands, y, context)
        case Resampling():
            return lower_resampling(operation, x, y, context)
        case Pad():
            is_inside = operation.in_place and x.storage is y.storage
            return fill_border(operation, y, context) if is_inside else lower_pad(operation, x, y, context)
        case View():
            return [] if y.storage is x.storage else _copy_view(operation, x, y, context)
        case Concatenation():
            return _concatenate(operation, operands, y, context)
        case TileCopy():
            return lower_tile_copy(operation, x, y, context)
        case Carry():
            return lower_carry(operation, x, y, context)
        case Rearrangement():
            source = _split(x, operation, is_laid_out=operation.to_channels_first)
            return context.copy(source, _split(y, operation, is_laid_out=not operation.to_channels_first))


def _keep(operation: KeptTransform, x: Buffer, y: Buffer, context: LoweringContext) -> list[Step]:
    problem, form = operation.problem, operation.form
    problem = replace(problem, x=x.spec) if form.role == "x" else replace(problem, w=x.spec)
    conv = ConvBuffers(operation.name, problem, x=x, w=x, y=y, names=context.names)
    peak = context.buffers[operation.peak] if operation.peak else None
    return making_steps(conv, Kept.within(y, form, problem), context.device, peak)


def _copy_view(view: View, x: Buffer, y: Buffer, context: LoweringContext) -> list[Step]:
    if found := view.in_source(x.spec.strides):
        return context.copy(x.view(y.spec.shape, *found), y)
    # Only a reshape can have no strides.
    for shape in (x.spec.shape, _split_for_both(x.spec.shape, y.spec.shape)):
        if (source := x.spec.reshaped(shape)) and (target := y.spec.reshaped(shape)):
            return context.copy(_seen_as(x, source), _seen_as(y, target))
    rows = context.new_buffer("rows", TensorSpec.dense(x.spec.shape, x.spec.dtype))
    reshaped = _seen_as(rows, TensorSpec.dense(y.spec.shape, y.spec.dtype))
    return [*context.copy(x, rows, label="rows"), *context.copy(reshaped, y)]


def _split_for_both(first: Shape, second: Shape) -> Shape:
    """A shape that only splits the axes of either, if there is one. Else the first."""
    ends = sorted(
        {1, *itertools.accumulate(first, operator.mul), *itertools.accumulate(second, operator.mul)}
    )
    shape = tuple(end // start for start, end in itertools.pairwise(ends))
    return shape if math.prod(shape) == ends[-1] and len(shape) <= MOST_AXES else first


def _concatenate(
    cat: Concatenation, operands: tuple[Buffer, ...], y: Buffer, context: LoweringContext
) -> list[Step]:
    steps = []
    for index, (operand, start) in enumerate(zip(operands, cat.starts, strict=True)):
        part = y.view(operand.spec.shape, y.spec.strides, start * y.spec.strides[cat.axis])
        if not is_same_view(operand, part):
            steps += context.copy(operand, part, label=f"part{index}")
    return steps


def _split(buffer: Buffer, operation: Rearrangement, *, is_laid_out: bool) -> Buffer:
    """Either side of the copy in the layout's split form, where the two have one shape."""
    layout = operation.layout
    if is_laid_out:
        return _seen_as(buffer, layout.split(buffer.spec))
    return buffer if layout.group_axis is None else split_groups(buffer, layout.group_axis, operation.groups)


def _seen_as(buffer: Buffer, spec: TensorSpec) -> Buffer:
    return buffer.view(spec.shape, spec.strides)
