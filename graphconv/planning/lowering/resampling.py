"""The steps of pooling, interpolation and padding."""

import math

from graphconv.core.tensors import Shape, TensorSpec
from graphconv.ir.axis_maps import Adaptive, AxisMap, Window
from graphconv.ir.expressions import Expression
from graphconv.ir.operations import Pad, Reduction, Resampling
from graphconv.ir.reducers import Reducer, Stage
from graphconv.ir.scalars import operand
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.pointwise.resample import Resample
from graphconv.planning.lowering.borders import fill_border
from graphconv.planning.lowering.context import LoweringContext
from graphconv.planning.lowering.reductions import lower_reduction

# From this size on, copying a tensor and then its borders is quicker on the CPU than padding axis by axis.
_LEAST_PLAIN_COPY_BYTES = 16 << 10


def lower_resampling(operation: Resampling, x: Buffer, y: Buffer, context: LoweringContext) -> list[Step]:
    if all(map(_is_global, operation.axes)):
        return lower_reduction(_as_reduction(operation), (x,), y, context)
    return context.steps(
        Resample(
            operation=operation.name, x=x, y=y, axes=operation.axes, takes_maximum=operation.takes_maximum
        )
    )


def lower_pad(pad: Pad, x: Buffer, y: Buffer, context: LoweringContext) -> list[Step]:
    rank = len(pad.amounts)
    padded = [axis for axis in range(rank) if any(pad.amounts[axis])]
    if not padded:
        return context.copy(x, y)
    if (
        not (context.device.is_gpu or pad.is_spatial)
        and x.spec.nbytes >= _LEAST_PLAIN_COPY_BYTES
        and min(map(min, pad.amounts)) >= 0
    ):
        first = sum(before * stride for (before, _), stride in zip(pad.amounts, y.spec.strides, strict=True))
        return [*context.copy(x, y.view(x.spec.shape, y.spec.strides, first)), *fill_border(pad, y, context)]
    if pad.is_spatial:
        axes = tuple(map(pad.axis_map, range(2, rank)))
        return context.steps(Resample(operation=pad.name, x=x, y=y, axes=axes, fill=pad.value))

    # One axis at a time, as the width of a tensor whose channels are all that lies within it.
    order = (
        x if TensorSpec.dense(y.spec.shape, y.spec.dtype, x.spec.order).lies_like(y.spec.strides) else y
    ).spec.order
    steps = []
    for axis in padded:
        shape = (*y.spec.shape[: axis + 1], *x.spec.shape[axis + 1 :])
        label = f"axis{axis}"
        target = (
            y
            if axis == padded[-1]
            else context.new_buffer(label, TensorSpec.dense(shape, y.spec.dtype, order))
        )
        source, result = _as_rows(x, axis, order), _as_rows(target, axis, order)
        steps += context.steps(
            Resample(
                operation=pad.name,
                label=label,
                x=source,
                y=result,
                axes=(pad.axis_map(axis),),
                fill=pad.value,
            )
        )
        x = target
    return steps


def _as_rows(buffer: Buffer, axis: int, order: Shape) -> Buffer:
    spec = buffer.spec
    assert TensorSpec.dense(spec.shape, spec.dtype, order).lies_like(spec.strides), "both sides lie alike"
    size, inner = spec.shape[axis], math.prod(spec.shape[faster] for faster in order[order.index(axis) + 1 :])
    return buffer.view((spec.size // (size * inner), inner, size), (size * inner, 1, inner))


def _is_global(axis: AxisMap) -> bool:
    if isinstance(axis, Window):
        return (axis.outputs, axis.length, axis.dilation, axis.before) == (1, axis.size, 1, 0)
    return isinstance(axis, Adaptive) and axis.outputs == 1


def _as_reduction(pool: Resampling) -> Reduction:
    axes = tuple(range(2, len(pool.source.shape)))
    stage = Stage(Reducer.AMAX if pool.takes_maximum else Reducer.MEAN)
    return Reduction(
        pool.name, pool.operands, pool.result, axes, (stage,), Expression.of(operand(1)), pool.kind
    )
