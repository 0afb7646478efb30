"""A graph as it was built, before any pass. The stored names here are saved plan format 1: never change one.

An operation or a field that a graph gains needs an entry here, and saving refuses it until it has one.
"""

from typing import Any

from graphconv.core.dtypes import DType
from graphconv.core.errors import InvalidValueError
from graphconv.core.layouts import Layout, RowLayout
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.tensors import TensorSpec
from graphconv.ir import axis_maps, elementary, scalars
from graphconv.ir import operations as ops
from graphconv.ir.decompositions import ROWS
from graphconv.ir.expressions import Expression, Instruction
from graphconv.ir.keeping import has_kept_transforms
from graphconv.ir.reducers import Reducer, Stage
from graphconv.ir.table import ElementwiseRow
from graphconv.saving.codecs import (
    REAL,
    TEXT,
    TRUTH,
    WHOLE,
    Codec,
    case,
    optional,
    record,
    sequence,
    variant,
)
from graphconv.saving.container import Bytes, DataSection

FUNCTIONS = {
    function.name: function
    for function in (
        *(row.function for row in ROWS.values() if isinstance(row, ElementwiseRow)),
        *elementary.ROUNDINGS.values(),
    )
}

_SHAPE = sequence(WHOLE)
_PADDING = sequence(_SHAPE)
_RANGE = Codec(lambda taken: [taken.start, taken.stop, taken.step], lambda ends: range(*_SHAPE.decode(ends)))
_TENSOR = record(TensorSpec, shape=_SHAPE, dtype=Codec(str, DType), strides=_SHAPE)
_PROBLEM = record(
    ConvProblem, x=_TENSOR, w=_TENSOR, y=_TENSOR, stride=_SHAPE, padding=_PADDING, dilation=_SHAPE,
    groups=WHOLE, direction=Codec(str, Direction),
)  # fmt: skip
_LAYOUT = variant(
    "layout",
    {
        "axes": case(Layout, letters=TEXT, axes=_SHAPE, group_axis=optional(WHOLE)),
        "rows": case(RowLayout, leading=_SHAPE),
    },
)
_AXIS = {"size": WHOLE, "outputs": WHOLE}
_AXIS_MAP = variant(
    "map",
    {
        "window": case(
            axis_maps.Window, **_AXIS, length=WHOLE, stride=WHOLE, dilation=WHOLE, before=WHOLE, after=WHOLE,
            counts_padding=TRUTH,
        ),
        "adaptive": case(axis_maps.Adaptive, **_AXIS),
        "nearest": case(axis_maps.Nearest, **_AXIS, scale=REAL, centre=REAL),
        "linear": case(axis_maps.Linear, **_AXIS, scale=REAL, centre=REAL),
        "quotient": case(
            axis_maps.Quotient, **_AXIS, scale=REAL, centre=REAL, divisor=REAL, shift=REAL, bias=REAL,
            rounds_quotient=TRUTH,
        ),
    },
)  # fmt: skip


def _stored_instruction(instruction: Instruction) -> list[Any]:
    match instruction.head:
        case scalars.Operand(index):
            return ["operand", index]
        case scalars.Number(value):
            return ["number", REAL.encode(value)]
        case scalars.Literal(value):
            return ["literal", REAL.encode(value)]
        case function:
            return [FUNCTIONS[function.name].name, *instruction.arguments]


def _instruction(stored: list[Any]) -> Instruction:
    match stored:
        case ["operand", index]:
            return Instruction(scalars.Operand(WHOLE.decode(index)))
        case ["number", value]:
            return Instruction(scalars.Number(REAL.decode(value)))
        case ["literal", value]:
            return Instruction(scalars.Literal(REAL.decode(value)))
    return Instruction(FUNCTIONS[stored[0]], _SHAPE.decode(stored[1:]))


_EXPRESSION = Codec(
    lambda expression: list(map(_stored_instruction, expression.instructions)),
    lambda stored: Expression(tuple(map(_instruction, stored))),
)


def _operation_codec(earlier: dict[str, ops.Value]) -> Codec:
    """An operand is stored as its name. A result is stored with its shape, type and strides."""
    operand = Codec(lambda value: value.name, earlier.__getitem__)
    named = {"name": TEXT, "result": Codec(_stored_value, _value)}
    of_one, of_several = {**named, "source": operand}, {**named, "operands": sequence(operand)}
    maybe = optional(operand)
    stage = record(Stage, reducer=Codec(str, Reducer), expression=_EXPRESSION)
    return variant(
        "operation",
        {
            "convolution": case(
                ops.Convolution, **named, kind=TEXT, problem=_PROBLEM, first=operand, second=operand,
                bias=maybe, activation=("epilogue", _EXPRESSION), layouts=sequence(optional(_LAYOUT)),
                algorithm=optional(sequence(TEXT)), tolerance=optional(REAL),
            ),
            "elementwise": case(ops.Elementwise, **of_several, kind=TEXT, expression=_EXPRESSION),
            "normalization": case(
                ops.Normalization, **of_one, kind=TEXT, groups=WHOLE, eps=REAL, weight=maybe, bias=maybe,
                mean=maybe, variance=maybe,
            ),
            "norm_statistics": case(
                ops.NormStatistics, **of_one, groups=WHOLE, eps=REAL, joins_samples=TRUTH
            ),
            "reduction": case(
                ops.Reduction, **of_several, kind=TEXT, axes=_SHAPE, stages=sequence(stage),
                expression=_EXPRESSION,
            ),
            "resampling": case(ops.Resampling, **of_one, kind=TEXT, axes=sequence(_AXIS_MAP)),
            "pad": case(ops.Pad, **of_one, amounts=_PADDING, mode=Codec(str, axis_maps.PadMode), value=REAL),
            "reshape": case(ops.Reshape, **of_one, kind=TEXT),
            "permute": case(ops.Permutation, **of_one, axes=_SHAPE),
            "slice": case(ops.Slice, **of_one, kind=TEXT, ranges=sequence(_RANGE)),
            "flip": case(ops.Flip, **of_one, axes=_SHAPE),
            "expand": case(ops.Expansion, **of_one),
            "cat": case(ops.Concatenation, **of_several, axis=WHOLE),
            "rearrange": case(ops.Rearrangement, **of_one, layout=_LAYOUT, to_channels_first=TRUTH),
        },
    )  # fmt: skip


def _stored_value(value: ops.Value) -> dict[str, Any]:
    return {"name": value.name, **_TENSOR.encode(value.spec)}


def _name_and_spec(stored: dict[str, Any]) -> tuple[str, TensorSpec]:
    spec = _TENSOR.decode({key: stored[key] for key in ("shape", "dtype", "strides")})
    if len(spec.shape) != len(spec.strides) or min(spec.shape, default=0) < 0:
        raise ValueError(f"{stored['name']!r} has shape {spec.shape} and strides {spec.strides}")
    return TEXT.decode(stored["name"]), spec


def _value(stored: dict[str, Any]) -> ops.Value:
    return ops.Value(*_name_and_spec(stored))


def describe_graph(program: ops.Program, data: DataSection) -> dict[str, Any]:
    if has_kept_transforms(program):
        raise InvalidValueError(
            "save: this plan is one pass of a training step, and shares kept transforms with the other. "
            "Save the plan of a call without gradients, or this one's report, with the suffix .html"
        )
    read = {operand for operation in program.operations for operand in operation.operands}
    read.update(program.outputs.values())
    return {
        "inputs": list(map(_stored_value, program.inputs)),
        "constants": [
            _stored_value(constant) | {"offset": None if constant.data is None else data.add(constant.data)}
            for constant in program.constants
            if constant in read
        ],
        "operations": sequence(_operation_codec({})).encode(program.operations),
        "outputs": {name: value.name for name, value in program.outputs.items()},
    }


def restore_graph(stored: dict[str, Any], data: Bytes) -> ops.Program:
    """The constants are views of `data`."""
    values: dict[str, ops.Value] = {}

    def declared(value: Any) -> Any:
        if values.setdefault(value.name, value) is not value:
            raise ValueError(f"two values are named {value.name!r}")
        return value

    inputs = tuple(declared(_value(entry)) for entry in stored["inputs"])
    constants = tuple(declared(_constant(entry, data)) for entry in stored["constants"])
    codec, operations = _operation_codec(values), []
    for entry in stored["operations"]:
        operations.append(codec.decode(entry))
        declared(operations[-1].result)
    outputs = {name: values[value] for name, value in stored["outputs"].items()}
    return ops.Program(inputs, constants, tuple(operations), outputs)


def _constant(stored: dict[str, Any], data: Bytes) -> ops.Constant:
    name, spec = _name_and_spec(stored)
    if (offset := optional(WHOLE).decode(stored["offset"])) is None:
        return ops.Constant(name, spec)
    if not 0 <= offset <= data.size - spec.nbytes:
        raise ValueError(f"constant {name!r} lies outside the file")
    array = data[offset : offset + spec.nbytes].view(spec.dtype.numpy).reshape(spec.shape)
    return ops.Constant(name, spec, array)
