"""A norm in three stages: moments, coefficients, and one elementwise pass. A batch norm has its moments."""

from graphconv.activations import Join, Link
from graphconv.dtypes import DType
from graphconv.nodes.base import Buffer, Node, Step
from graphconv.nodes.channel_moments import ChannelMoments, points_per_part
from graphconv.nodes.elementwise import ElementwiseMap
from graphconv.nodes.norm_coefficients import NormCoefficients
from graphconv.operations import Normalization
from graphconv.planning.lowering.place import Place, flatten_space
from graphconv.sizes import ceil_div
from graphconv.tensors import Shape, TensorSpec


def lower_norm(norm: Normalization, place: Place) -> list[Step]:
    def floats(role: str, *shape: int) -> Buffer:
        return place.new_buffer(role, TensorSpec.dense(shape, DType.FLOAT32))

    x, y = (flatten_space(place.buffers[value]) for value in (norm.source, norm.result))
    samples, channels, points = x.spec.shape
    nodes: list[Node] = []
    if norm.mean and norm.variance:
        samples = points = part_points = 1
        means, variances = (
            _dense(place.buffers[value], (1, 1, channels)) for value in (norm.mean, norm.variance)
        )
    else:
        part_points = points_per_part(x, place.device)
        shape = samples, ceil_div(points, part_points), channels
        means, variances = floats("means", *shape), floats("variances", *shape)
        nodes.append(
            ChannelMoments(
                operation=norm.name, x=x, means=means, variances=variances, part_points=part_points
            )
        )

    offset = None
    if norm.offset:
        given = place.buffers[norm.offset]
        offset = given.view((samples, channels), given.spec.broadcast_to(norm.source.shape).strides[:2])
    coefficients = NormCoefficients(
        operation=norm.name,
        means=means,
        variances=variances,
        points=points,
        part_points=part_points,
        groups=norm.groups,
        eps=norm.eps,
        weight=place.buffers[norm.weight] if norm.weight else None,
        bias=place.buffers[norm.bias] if norm.bias else None,
        offset=offset,
        scales=floats("scales", samples, channels, 1),
        shifts=floats("shifts", samples, channels, 1),
    )
    apply = ElementwiseMap(
        operation=norm.name,
        operands=(x, coefficients.scales, coefficients.shifts),
        y=y,
        links=(Link(), Link(Join.MUL), Link(Join.ADD, norm.activation)),
    )
    return place.steps(*nodes, coefficients, apply)


def _dense(buffer: Buffer, shape: Shape) -> Buffer:
    return buffer.view(shape, TensorSpec.dense(shape, buffer.spec.dtype).strides)
