"""From operations and their chosen variants to steps of nodes over buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

from graphconv.devices import Device
from graphconv.errors import InvalidValueError
from graphconv.layouts import AnyLayout
from graphconv.names import UniqueNames
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.elementwise import ElementwiseMap
from graphconv.operations import Constant, Convolution, Elementwise, Operation, Program, Rearrangement, Value
from graphconv.planning.choice import Choice
from graphconv.solvers.base import Site
from graphconv.solvers.rearranging import elementwise_step, split_groups


@dataclass(frozen=True)
class Lowered:
    setup: tuple[Step, ...]  # these depend on constants alone, and run once
    steps: tuple[Step, ...]
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    constants: dict[Buffer, Constant]


def constant_values(program: Program) -> set[Value]:
    """The values known before any run. An output is written on every run, so it is never one."""
    known: set[Value] = set(program.constants)
    outputs = set(program.outputs.values())
    for operation in program.operations:
        if known.issuperset(operation.operands) and operation.result not in outputs:
            known.add(operation.result)
    return known


def lower(program: Program, choices: Mapping[Operation, Choice], device: Device) -> Lowered:
    values = (*program.inputs, *program.constants, *(operation.result for operation in program.operations))
    buffers = {value: Buffer(value.name, value.spec) for value in values}
    names = UniqueNames(value.name for value in values)
    known = constant_values(program)
    setup: list[Step] = []
    steps: list[Step] = []
    for operation in program.operations:
        ready = set()
        if isinstance(operation, Convolution):
            estimate = choices[operation].estimate
            lowered = estimate.variant.lower(_site(operation, buffers, names), estimate.in_flight)
            if estimate.keeps_filters:
                ready.add(buffers[operation.second])
        elif not isinstance(operation, Elementwise | Rearrangement):
            raise InvalidValueError(f"plan: {operation.kind} {operation.name!r} cannot be planned yet")
        else:
            lowered = _lower_elementwise(operation, buffers, device)
        for step in lowered:
            writes_result = buffers[operation.result] in step.writes
            if operation.result in known or (ready.issuperset(step.reads) and not writes_result):
                ready.update(step.writes)
                setup.append(step)
            else:
                steps.append(step)
    return Lowered(
        tuple(setup),
        tuple(steps),
        inputs={value.name: buffers[value] for value in program.inputs},
        outputs={name: buffers[value] for name, value in program.outputs.items()},
        constants={buffers[constant]: constant for constant in program.constants},
    )


def _site(conv: Convolution, buffers: Mapping[Value, Buffer], names: UniqueNames) -> Site:
    tensors = zip(
        conv.problem.direction.roles, (conv.first, conv.second, conv.result), conv.layouts, strict=True
    )
    return Site(
        conv.name,
        conv.problem,
        conv.epilogue,
        **{role: _channels_first(buffers[value], layout) for role, value, layout in tensors},
        bias=buffers[conv.bias] if conv.bias else None,
        residual=_channels_first(buffers[conv.residual], conv.layouts[2]) if conv.residual else None,
        names=names,
    )


def _channels_first(buffer: Buffer, layout: AnyLayout | None) -> Buffer:
    if layout is None:
        return buffer
    spec = layout.view(buffer.spec)
    assert spec is not None, "the graph copies what has no view"
    return buffer.view(spec.shape, spec.strides)


def _lower_elementwise(
    operation: Elementwise | Rearrangement, buffers: Mapping[Value, Buffer], device: Device
) -> list[Step]:
    operands, y = tuple(buffers[operand] for operand in operation.operands), buffers[operation.result]
    if isinstance(operation, Rearrangement):
        source = _split(operands[0], operation, is_laid_out=operation.to_channels_first)
        target = _split(y, operation, is_laid_out=not operation.to_channels_first)
        node = ElementwiseMap(operation=operation.name, operands=(source,), y=target)
    else:
        node = ElementwiseMap(operation=operation.name, operands=operands, y=y, links=operation.links)
    return [elementwise_step(node, device)] if node.extent else []


def _split(buffer: Buffer, operation: Rearrangement, *, is_laid_out: bool) -> Buffer:
    """Either side of the copy in the layout's split form, where the two have one shape."""
    layout = operation.layout
    if is_laid_out:
        spec = layout.split(buffer.spec)
        return buffer.view(spec.shape, spec.strides)
    return buffer if layout.group_axis is None else split_groups(buffer, layout.group_axis, operation.groups)
