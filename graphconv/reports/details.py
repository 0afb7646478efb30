"""An operation's parameters, in words."""

from graphconv.core.problems import Direction
from graphconv.ir.axis_maps import Linear, Nearest, Quotient, Window
from graphconv.ir.expressions import Expression
from graphconv.ir.operations import (
    Carry,
    Concatenation,
    Convolution,
    Elementwise,
    Expansion,
    Flip,
    KeptTransform,
    Normalization,
    NormStatistics,
    Operation,
    Pad,
    Permutation,
    Rearrangement,
    Reduction,
    Resampling,
    Reshape,
    Slice,
    TileCopy,
    Value,
    WithEpilogue,
)
from graphconv.reports.wording import format_shape


def operation_detail(operation: Operation) -> str:
    return ", ".join(part for part in _parameters(operation) if part)


def _parameters(operation: Operation) -> list[str]:
    match operation:
        case Convolution():
            return _convolution(operation)
        case Elementwise():
            is_named_by_its_kind = (
                len(operation.expression.functions) < 2 and not operation.expression.numbers
            )
            return [] if is_named_by_its_kind else [_formula(operation.expression, operation.operands)]
        case Normalization():
            groups = f"{operation.groups} groups" if operation.kind == "group_norm" else ""
            return ["offset" if operation.offset else "", groups, _epilogue(operation)]
        case NormStatistics():
            return ["of the batch" if operation.joins_samples else f"{operation.groups} groups"]
        case KeptTransform():
            return [f"of {operation.form.role}", f"tiles of {format_shape(operation.form.tile)}"]
        case Reduction():
            return _reduction(operation)
        case Resampling():
            return _resampling(operation)
        case Pad():
            amounts = (f"axis {axis} by {pair}" for axis, pair in enumerate(operation.amounts) if any(pair))
            mode = f"with {operation.value:g}" if operation.value else operation.mode.value
            return [mode, *amounts, *["in place"] * operation.in_place]
        case Reshape() | Expansion():
            return []
        case Permutation() | Flip():
            return [f"axes {operation.axes}"]
        case Slice():
            sizes = enumerate(zip(operation.ranges, operation.source.shape, strict=True))
            return [
                f"axis {axis} from {taken.start} to {taken.stop}"
                + (f" by {taken.step}" if taken.step > 1 else "")
                for axis, (taken, size) in sizes
                if len(taken) < size
            ]
        case Concatenation():
            in_place = f"{len(operation.in_place)} of {len(operation.operands)} in place"
            return [f"axis {operation.axis}", in_place if operation.in_place else ""]
        case TileCopy():
            return [f"{format_shape(operation.loop.counts)} tiles"]
        case Carry():
            return [f"{operation.kept} kept along axis {operation.axis}", *["in place"] * operation.in_place]
        case Rearrangement():
            return [f"{'from' if operation.to_channels_first else 'to'} {operation.layout.letters}"]


def _convolution(conv: Convolution) -> list[str]:
    problem = conv.problem
    channels = problem.x.shape[1], problem.y.shape[1]
    return [
        "" if conv.kind == "linear" else format_shape(problem.filter_shape),
        "{} to {}".format(*channels[:: -1 if problem.direction is Direction.BACKWARD_DATA else 1]),
        _unless_ones("stride", problem.stride),
        _unless_ones("dilation", problem.dilation),
        f"{problem.groups} groups" if problem.groups > 1 else "",
        *dict.fromkeys(layout.letters for layout in conv.layouts if layout),
        "shared filters" if conv.shares_filters else "",
        "bias" if conv.bias else "",
        _epilogue(conv),
    ]


def _reduction(reduction: Reduction) -> list[str]:
    """r1, r2 and so on stand for the stages' totals."""
    names, steps = [operand.name for operand in reduction.operands], []
    for index, (reducer, expression) in enumerate(reduction.stages, start=1):
        steps.append(f"r{index} = {reducer}({expression.text(names)})")
        names.append(f"r{index}")
    is_bare = len(steps) == 1 and not (reduction.stages[0].expression or reduction.expression.functions)
    return [
        f"axes {reduction.axes}",
        "" if is_bare else "; ".join([*steps, reduction.expression.text(names)]),
    ]


def _resampling(operation: Resampling) -> list[str]:
    if windows := [axis for axis in operation.axes if isinstance(axis, Window)]:
        return [
            format_shape(tuple(window.length for window in windows)),
            _unless_ones("stride", tuple(window.stride for window in windows)),
            _unless_ones("dilation", tuple(window.dilation for window in windows)),
        ]
    method = {Nearest: "nearest", Quotient: "nearest", Linear: "linear"}.get(type(operation.axes[0]), "")
    return [method, f"to {format_shape(operation.result.shape[2:])}"]


def _unless_ones(name: str, steps: tuple[int, ...]) -> str:
    return f"{name} {format_shape(steps)}" if set(steps) != {1} else ""


def _epilogue(operation: WithEpilogue) -> str:
    """y stands for the operation's own value."""
    expression = operation.epilogue
    if len(expression.instructions) < 3:
        return "".join(expression.functions)
    return expression.text(["y", *(operand.name for operand in operation.epilogue_operands)])


def _formula(expression: Expression, operands: tuple[Value, ...]) -> str:
    return expression.text([operand.name for operand in operands])
