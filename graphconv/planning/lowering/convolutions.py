"""The steps of a convolution: its variant's, and its bias and epilogue."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from graphconv.core.layouts import AnyLayout
from graphconv.core.problems import ConvProblem
from graphconv.core.tensors import TensorSpec
from graphconv.ir.expressions import Expression
from graphconv.ir.operations import Convolution, Value
from graphconv.ir.scalars import operand
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.fusion import FusedExpression, broadcast
from graphconv.nodes.pointwise.operand_copy import OperandCopy
from graphconv.nodes.pointwise.transposing_copy import TransposingCopy
from graphconv.planning.lowering.context import LoweringContext
from graphconv.solvers.base import ConvBuffers, Kept, Variant

_ADD_BIAS = Expression.of(operand(0) + operand(1))


class Method(Protocol):
    """How a convolution is to be computed."""

    @property
    def variant(self) -> Variant: ...

    @property
    def in_flight(self) -> int: ...

    @property
    def keeps_filters(self) -> bool: ...


def lower_convolution(
    conv: Convolution, variant: Variant, in_flight: int, context: LoweringContext, keeps_filters: bool = True
) -> list[Step]:
    first, second, result = tensors_of(conv, context.buffers)
    epilogue = _epilogue(conv, result, context)

    first, copies = _readable(first, conv.problem.sources[0], variant, context)
    kept = {
        form.role: Kept.within(context.buffers[value], form, conv.problem)
        for form, value in zip(conv.kept_forms, conv.kept_operands, strict=True)
        if variant.takes(form)
    }

    def bare(written: Buffer) -> list[Step]:
        bound = _bind(conv.problem, (first, second, written), context, keeps_filters, kept)
        return copies + variant.lower(bound, in_flight)

    if not result.spec.size:
        return bare(result)
    # Taken out of its graph, to be run alone, it has no concatenation to write its part of.
    if conv.problem.result.lies_like(result.spec.strides):
        steps = bare(result)
        if (fused := _with_epilogue(steps, result, epilogue)) is not None:
            return fused
    sums = context.new_buffer("sums", conv.problem.result)
    steps = bare(sums)
    if (fused := _with_epilogue(steps, sums, epilogue)) is not None:
        return [*fused, *context.copy(sums, result, label="part")]
    return [*steps, *context.map(epilogue.expression, (sums, *epilogue.operands), result, label="epilogue")]


def tensors_of(conv: Convolution, buffers: Mapping[Value, Buffer]) -> list[Buffer]:
    """Its two sources and its result, as its problem sees them."""
    values = conv.first, conv.second, conv.result
    return [
        _channels_first(buffers[value], layout) for value, layout in zip(values, conv.layouts, strict=True)
    ]


def _readable(
    source: Buffer, dense: TensorSpec, variant: Variant, context: LoweringContext
) -> tuple[Buffer, list[Step]]:
    """A part of a larger tensor is read where it lies if the variant can, and else from a copy."""
    spec = source.spec
    has_rows = dense.channels_last and spec.strides[1] == 1 and min(spec.strides) > 0
    if dense.lies_like(spec.strides) or not spec.size or (has_rows and variant.reads_gaps):
        return source, []
    copy = context.new_buffer("source", dense)
    return copy, context.steps(OperandCopy.of(context.operation, source, copy, label="dense"))


def _bind(
    problem: ConvProblem, tensors: Sequence[Buffer], context: LoweringContext, keeps_filters: bool,
    kept: Mapping[str, Kept],
) -> ConvBuffers:  # fmt: skip
    roles = dict(zip(problem.direction.roles, tensors, strict=True))
    if not problem.sources[0].lies_like(tensors[0].spec.strides):
        with_gaps: dict[str, Any] = {problem.direction.roles[0]: tensors[0].spec}
        problem = replace(problem, **with_gaps)
    return ConvBuffers(
        context.operation, problem, **roles, names=context.names, keeps_filters=keeps_filters, kept=kept
    )


def _epilogue(conv: Convolution, result: Buffer, context: LoweringContext) -> FusedExpression:
    """With the bias as its first part, and channels-first operands."""
    operands = []
    for value in conv.epilogue_operands:
        given = broadcast(context.buffers[value], conv.result.shape)
        if (layout := conv.layouts[2]) is not None:
            spec = layout.strided_view(given.spec)
            assert spec is not None, "an operand that has no view is not fused"
            given = broadcast(given.view(spec.shape, spec.strides), spec.shape)
        operands.append(given)
    epilogue = FusedExpression(conv.epilogue, tuple(operands))
    if conv.bias is None:
        return epilogue
    bias, shape = context.buffers[conv.bias], result.spec.shape
    by_channel = bias.view(shape, (0, *bias.spec.strides, *[0] * conv.problem.rank))
    return FusedExpression(_ADD_BIAS, (by_channel,)).then(epilogue)


def _with_epilogue(steps: list[Step], result: Buffer, epilogue: FusedExpression) -> list[Step] | None:
    """None if the node that writes the result refuses."""
    if not epilogue:
        return steps
    *earlier, last = steps
    if isinstance(turn := last.nodes[-1], TransposingCopy):  # it takes none, but what it copies may have one
        unturned = _with_epilogue(earlier, turn.source, epilogue)
        return None if unturned is None else [*unturned, last]
    *before, writer = last.nodes
    fused = writer.with_epilogue(result, epilogue)
    return None if isinstance(fused, str) else [*earlier, replace(last, nodes=(*before, fused))]


def _channels_first(buffer: Buffer, layout: AnyLayout | None) -> Buffer:
    if layout is None:
        return buffer
    spec = layout.view(buffer.spec)
    assert spec is not None, "the graph copies what has no view"
    return buffer.view(spec.shape, spec.strides)
