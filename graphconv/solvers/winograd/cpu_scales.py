"""The scales that keep an fp16 domain in range on the CPU, from its general kernels. See domains.py."""

import math
from dataclasses import replace
from typing import NamedTuple

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.tensors import TensorSpec
from graphconv.ir.elementary import absolute, clamped, log, power_of_two, rint, where_less
from graphconv.ir.expressions import IDENTITY, Expression, symbols
from graphconv.ir.reducers import Reducer, Stage, reduced_shape
from graphconv.ir.scalars import Scalar
from graphconv.nodes.base import Buffer, Node, Step
from graphconv.nodes.cost import shared_step
from graphconv.nodes.fusion import FusedExpression, broadcast
from graphconv.nodes.pointwise.elementwise import ElementwiseMap
from graphconv.nodes.reductions.row_reduction import RowReduction
from graphconv.numerics.winograd.domains import LARGEST_EXPONENT, RANGE_BITS
from graphconv.solvers.base import ConvBuffers

# More than the error of a logarithm in float32, so that a scale may be too small but never too large.
_MARGIN = 1e-4
_VALUE, _FIRST, _SECOND = symbols(3)


class Scales(NamedTuple):
    steps: list[Step]
    conv: ConvBuffers  # with the scaled filters
    of_x: FusedExpression
    of_y: FusedExpression  # it undoes both


def scales(conv: ConvBuffers, pieces: int, device: Device) -> Scales:
    nodes: list[Node] = []

    def reduced(label: str, source: Buffer, first_axis: int, stage: Stage, result: Scalar) -> Buffer:
        shape = source.spec.shape
        axes = tuple(range(first_axis, len(shape)))
        y = conv.new_buffer(label, TensorSpec.dense(reduced_shape(shape, axes), DType.FLOAT32))
        nodes.append(
            RowReduction(
                operation=conv.operation, label=label, operands=(source,), y=y, shape=shape, axes=axes,
                stages=(stage,), expression=Expression.of(result),
            )
        )  # fmt: skip
        return y

    peak = Stage(Reducer.AMAX, Expression.of(where_less(absolute(_VALUE), math.inf, absolute(_VALUE), 0)))
    peaks = reduced("filter_peaks", conv.w, 2, peak, _FIRST)
    of_filters = reduced("U_scales", peaks, 1, Stage(Reducer.SUM, IDENTITY), _exponent(_FIRST * pieces))
    w = conv.new_buffer("scaled_filters", TensorSpec.dense(conv.w.spec.shape, DType.FLOAT32))
    scaled = Expression.of(_VALUE * power_of_two(_FIRST))
    operands = conv.w, broadcast(of_filters, w.spec.shape)
    nodes.append(
        ElementwiseMap(operation=conv.operation, label="scale", operands=operands, y=w, expression=scaled)
    )
    of_samples = reduced("V_scales", conv.x, 1, peak, _exponent(_FIRST))

    # The whole power may lie outside float32's range where the result does not.
    total = -_FIRST - _SECOND
    half, shape = rint(total * 0.5), conv.y.spec.shape
    undone = Expression.of(_VALUE * power_of_two(half) * power_of_two(total - half))
    by_channel = of_filters.view(shape, (0, 1, *[0] * conv.problem.rank))
    return Scales(
        [shared_step(node, device) for node in nodes],
        replace(conv, w=w),
        FusedExpression(scaled, (broadcast(of_samples, conv.x.spec.shape),)),
        FusedExpression(undone, (broadcast(of_samples, shape), by_channel)),
    )


def _exponent(peak: Scalar) -> Scalar:
    largest = RANGE_BITS - rint(log(peak) * (1 / math.log(2)) + (0.5 + _MARGIN))
    return clamped(largest, -LARGEST_EXPONENT, LARGEST_EXPONENT)
