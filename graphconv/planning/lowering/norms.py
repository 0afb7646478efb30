"""A norm in three stages: moments, coefficients, and one elementwise pass. A batch norm has its moments."""

from graphconv.core.dtypes import DType
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.ir.expressions import Expression, symbols
from graphconv.ir.operations import Normalization, NormStatistics
from graphconv.ir.scalars import Function
from graphconv.nodes.base import Buffer, Node, Step
from graphconv.nodes.fusion import FusedExpression
from graphconv.nodes.norms.channel_moments import ChannelMoments, points_per_part
from graphconv.nodes.norms.norm_coefficients import NormCoefficients
from graphconv.planning.lowering.context import LoweringContext, flatten_space

APPLY_NORM = Expression.of(Function("norm", lambda x, scale, shift: x * scale + shift)(*symbols(3)))


def lower_norm(norm: Normalization, context: LoweringContext) -> list[Step]:
    def floats(role: str, *shape: int) -> Buffer:
        return context.new_buffer(role, TensorSpec.dense(shape, DType.FLOAT32))

    source, y = context.buffers[norm.source], context.buffers[norm.result]
    x = flatten_space(source)
    samples, channels, points = x.spec.shape
    nodes: list[Node] = []
    if norm.mean and norm.variance:
        samples = points = part_points = 1
        means, variances = (
            _dense(context.buffers[value], (1, 1, channels)) for value in (norm.mean, norm.variance)
        )
    else:
        nodes.append(moments := _moments(x, context))
        means, variances, part_points = moments.means, moments.variances, moments.part_points

    offset = None
    if norm.offset:
        given = context.buffers[norm.offset]
        offset = given.view((samples, channels), given.spec.broadcast_to(norm.source.shape).strides[:2])
    coefficients = NormCoefficients(
        operation=norm.name,
        means=means,
        variances=variances,
        points=points,
        part_points=part_points,
        groups=norm.groups,
        eps=norm.eps,
        weight=context.buffers[norm.weight] if norm.weight else None,
        bias=context.buffers[norm.bias] if norm.bias else None,
        offset=offset,
        scales=floats("scales", samples, channels, 1),
        shifts=floats("shifts", samples, channels, 1),
    )
    each = samples, channels, *[1] * (len(y.spec.shape) - 2)
    applied = FusedExpression(
        APPLY_NORM, (_dense(coefficients.scales, each), _dense(coefficients.shifts, each))
    )
    applied = applied.then(
        FusedExpression(norm.epilogue, tuple(map(context.buffers.__getitem__, norm.epilogue_operands)))
    )
    return [
        *context.steps(*nodes, coefficients),
        *context.map(applied.expression, (source, *applied.operands), y),
    ]


def lower_statistics(norm: NormStatistics, source: Buffer, y: Buffer, context: LoweringContext) -> list[Step]:
    x, copies = flatten_space(source), []
    if norm.joins_samples:
        samples, channels, points = x.spec.shape
        if x.spec.permuted((1, 0, 2)).reshaped((channels, samples * points)) is None:
            spec = TensorSpec.activations(x.spec.shape, x.spec.dtype, channels_last=True)
            copies = context.copy(x, x := context.new_buffer("channels_last", spec), label="channels_last")
        step = x.spec.strides[2 if points > 1 else 0]
        x = x.view((1, channels, samples * points), (0, x.spec.strides[1], step))
    samples, channels, points = x.spec.shape
    moments = _moments(x, context)
    scales, shifts = (y.view((samples, channels, 1), (channels, 1, 1), at) for at in (0, samples * channels))
    coefficients = NormCoefficients(
        operation=norm.name, means=moments.means, variances=moments.variances, points=points,
        part_points=moments.part_points, groups=norm.groups, eps=norm.eps, weight=None, bias=None,
        offset=None, scales=scales, shifts=shifts,
    )  # fmt: skip
    return [*copies, *context.steps(moments, coefficients)]


def _moments(x: Buffer, context: LoweringContext) -> ChannelMoments:
    (samples, channels, points), part_points = x.spec.shape, points_per_part(x, context.device)
    spec = TensorSpec.dense((samples, ceil_div(points, part_points), channels), DType.FLOAT32)
    means, variances = context.new_buffer("means", spec), context.new_buffer("variances", spec)
    return ChannelMoments(
        operation=context.operation, x=x, means=means, variances=variances, part_points=part_points
    )


def _dense(buffer: Buffer, shape: Shape) -> Buffer:
    return buffer.view(shape, TensorSpec.dense(shape, buffer.spec.dtype).strides)
