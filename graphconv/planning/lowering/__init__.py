"""From operations and their chosen variants to steps of nodes over buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.names import UniqueNames
from graphconv.ir.operations import Constant, Convolution, Operation, Program, Value, constant_values
from graphconv.ir.views import find_aliases
from graphconv.nodes.base import Buffer, Step
from graphconv.planning.lowering.context import LoweringContext
from graphconv.planning.lowering.convolutions import Method, lower_convolution, tensors_of
from graphconv.planning.lowering.operations import lower_operation
from graphconv.planning.lowering.padded_sources import without_needless_borders
from graphconv.planning.node_fusion import fuse_nodes
from graphconv.planning.node_fusion.dataflow import Dataflow, Origin
from graphconv.planning.structure import EarlierWork, with_buffers


@dataclass(frozen=True)
class Lowered:
    setup: tuple[Step, ...]  # these depend on constants alone, and run once
    steps: tuple[Step, ...]
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    constants: dict[Buffer, Constant]
    refusals: dict[str, str]  # by node: why its neighbour did not take it over
    origins: dict[Operation, tuple[Origin, Origin]]  # of each convolution's two sources


def lower(program: Program, methods: Mapping[Operation, Method], device: Device) -> Lowered:
    program = without_needless_borders(program, methods, device)
    buffers = _buffers(program)
    names = UniqueNames(value.name for value in buffers)
    known = constant_values(program)
    shared_filters = EarlierWork()
    setup: list[Step] = []
    steps: list[Step] = []
    for operation in program.operations:
        context = LoweringContext(operation.name, buffers, names, device)
        if isinstance(operation, Convolution):
            method = methods[operation]
            lowered = lower_convolution(
                operation, method.variant, method.in_flight, context, method.keeps_filters
            )
            ready = [operation.second] if method.keeps_filters else []
        else:
            lowered = lower_operation(operation, context)
            ready = [operand for operand in operation.operands if operand in known]
        if operation.result in known:
            setup += lowered
            continue
        once, on_each_run = hoist(
            lowered, {buffers[value].storage for value in ready}, buffers[operation.result]
        )
        if isinstance(operation, Convolution) and operation.shares_filters:
            once, on_each_run = _sharing(shared_filters, once, on_each_run)
        setup += once
        steps += on_each_run
    outputs = {name: buffers[value] for name, value in program.outputs.items()}
    # The probes of a weight gradient read its sources as they are, so no transform may take their place.
    probed = (
        buffers[source]
        for conv, method in methods.items()
        if isinstance(conv, Convolution) and conv.is_weight_gradient and method.variant.preparation
        for source in (conv.first, conv.second)
    )
    flow = Dataflow(steps, [*outputs.values(), *probed], names, device)
    if program.fuses_nodes:
        fuse_nodes(flow)
    return Lowered(
        tuple(setup),
        tuple(flow.steps),
        inputs={value.name: buffers[value] for value in program.inputs},
        outputs=outputs,
        constants={buffers[constant]: constant for constant in program.constants},
        refusals={node.name: reason for node, reason in flow.refusals.items()},
        origins={
            conv: _origins(conv, buffers, flow)
            for conv in program.operations
            if isinstance(conv, Convolution)
        },
    )


def _origins(conv: Convolution, buffers: Mapping[Value, Buffer], flow: Dataflow) -> tuple[Origin, Origin]:
    first, second, _ = tensors_of(conv, buffers)
    return flow.origin(first), flow.origin(second)


def _buffers(program: Program) -> dict[Value, Buffer]:
    buffers = {value: Buffer(value.name, value.spec) for value in program.values}
    for value, alias in find_aliases(program).items():
        buffers[value] = buffers[alias.owner].view(value.shape, alias.strides, alias.first)
    return buffers


def hoist(steps: list[Step], ready: set[Buffer], result: Buffer) -> tuple[list[Step], list[Step]]:
    """The steps that need nothing but what is `ready` before any run, and the rest.

    What the first lot writes joins `ready`.
    """
    once, on_each_run = [], []
    for step in steps:
        if ready.issuperset(step.reads) and result.storage not in step.writes:
            ready.update(step.writes)
            once.append(step)
        else:
            on_each_run.append(step)
    return once, on_each_run


def _sharing(earlier: EarlierWork, setup: list[Step], steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """One convolution's steps, without the setup if an earlier one prepared its weight in the same way."""
    made = (buffer for step in setup for buffer in step.buffers if buffer not in step.reads)
    if stand_ins := earlier.stand_ins(tuple(setup), made):
        return [], [with_buffers(step, stand_ins) for step in steps]
    return setup, steps
