"""The steps of a reduction: one, unless its rows are too few and too long to keep the device busy."""

import math
from collections.abc import Sequence
from dataclasses import replace

from graphconv.core.dtypes import DType
from graphconv.core.tensors import TensorSpec
from graphconv.ir.expressions import Expression, symbols, without_unused
from graphconv.ir.operations import Reduction
from graphconv.ir.reducers import Reducer, Stage, reduced_shape
from graphconv.ir.scalars import operand
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.reductions.row_reduction import RowReduction
from graphconv.planning.lowering.context import LoweringContext

# From this size on, the CPU is slow to pass over a tensor once for each vector of rows.
_LEAST_BYTES_TO_SPLIT = 256 << 10
_AMPLE_ROWS = 64


def lower_reduction(
    reduction: Reduction, operands: tuple[Buffer, ...], y: Buffer, context: LoweringContext
) -> list[Step]:
    whole = RowReduction(
        operation=reduction.name,
        operands=operands,
        y=y,
        shape=reduction.shape,
        axes=reduction.axes,
        stages=reduction.stages,
        expression=reduction.expression,
    )
    if not context.device.is_gpu:
        return [step for node in _by_planes(whole, context) for step in context.steps(node)]
    if whole.teams.parts(context.device) == 1 or reduction.stages[-1].reducer.finds_index:
        return context.steps(whole)

    tensors, steps = list(operands), []
    for index, stage in enumerate(whole.stages, start=1):
        in_parts = _in_parts(whole, stage, tensors, f"stage{index}", context)
        steps += context.steps(in_parts)
        if index == len(whole.stages) and not whole.writes_rows:
            return steps + context.steps(_joining(in_parts, whole.expression, tensors, y))
        totals = context.new_buffer(f"stage{index}_totals", _totals_spec(whole))
        steps += context.steps(_joining(in_parts, Expression.of(operand(0)), [], totals))
        tensors.append(totals)
    return steps + context.map(*without_unused(whole.expression, tensors), y)


def _by_planes(whole: RowReduction, context: LoweringContext) -> list[RowReduction]:
    """The slowest axis is reduced apart, so that each thread reads memory of its own from end to end."""
    rows, (stage, *later) = whole.rows, whole.stages
    order = rows.leader.spec.broadcast_to(whole.shape).order
    axes = [axis for axis in order if axis in whole.axes and whole.shape[axis] > 1]
    is_plain = not (later or stage.reducer.finds_index or whole.writes_rows) and len(axes) > 1
    is_slow = rows.side_by_side or rows.number < _AMPLE_ROWS
    if not (is_plain and is_slow and whole.bytes_moved >= _LEAST_BYTES_TO_SPLIT):
        return [whole]
    faster = tuple(sorted(axes[1:]))
    shape = reduced_shape(whole.shape, faster)
    if math.prod(shape) * _AMPLE_ROWS > 3 * math.prod(whole.shape):  # the planes are too small
        return [whole]
    totals = context.new_buffer("planes", TensorSpec.dense(shape, DType.FLOAT32, order))
    expression, operands = _after_parts(totals, whole.expression, whole.operands)
    total = Expression.of(operand(len(whole.operands)))
    return [
        replace(whole, label="planes", y=totals, axes=faster, expression=total),
        replace(
            whole, operands=operands, shape=shape,
            stages=(Stage(stage.reducer),), expression=expression,
        ),
    ]  # fmt: skip


def _totals_spec(node: RowReduction) -> TensorSpec:
    order = node.rows.leader.spec.broadcast_to(node.shape).order
    return TensorSpec.dense(reduced_shape(node.shape, node.axes), DType.FLOAT32, order)


def _in_parts(
    whole: RowReduction, stage: Stage, tensors: Sequence[Buffer], label: str, context: LoweringContext
) -> RowReduction:
    """One stage alone. The buffer that it writes has an axis of parts, even if it takes only one."""
    expression, operands = without_unused(stage.expression, tensors)
    totals = _totals_spec(whole)
    node = replace(
        whole,
        label=label,
        operands=operands,
        y=Buffer(label, totals),
        stages=(Stage(stage.reducer, expression),),
        expression=Expression.of(operand(len(operands))),
    )
    parts = node.teams.parts(context.device)
    spec = TensorSpec((parts, *totals.shape), totals.dtype, (totals.size, *totals.strides))
    partial = context.new_buffer(f"{label}_parts", spec)
    return replace(node, y=partial if parts > 1 else partial.view(totals.shape, totals.strides), parts=parts)


def _joining(
    in_parts: RowReduction, expression: Expression, tensors: Sequence[Buffer], y: Buffer
) -> RowReduction:
    """The expression's operands are the tensors, and then the total of the parts."""
    partial, (reducer, _) = in_parts.y.storage, in_parts.stages[0]
    expression, operands = _after_parts(partial, expression, tensors)
    return RowReduction(
        operation=in_parts.operation,
        label=f"{in_parts.label}_joining",
        operands=operands,
        y=y,
        shape=partial.spec.shape,
        axes=(0,),
        stages=(Stage(Reducer.SUM if reducer is Reducer.MEAN else reducer),),
        expression=expression,
    )


def _after_parts(
    partial: Buffer, expression: Expression, tensors: Sequence[Buffer]
) -> tuple[Expression, tuple[Buffer, ...]]:
    """For a node that reduces `partial`, and reads only those of the tensors that the expression does."""
    read = [index for index in expression.used_operands if index < len(tensors)]
    first, *places, total = symbols(len(read) + 2)
    terms = (places[read.index(index)] if index in read else first for index in range(len(tensors)))
    return Expression.of(expression(*terms, total)), (partial, *(tensors[index] for index in read))
